"""The Ray Serve application: ingresses in front, and one controller for each group."""

import os
from typing import Any, NamedTuple

import ray
from ray import serve
from ray.serve import Application
from ray.serve.config import HTTPOptions, gRPCOptions
from ray.serve.context import _get_global_client

from lockstep.cluster.controller.actor import ControllerActor
from lockstep.cluster.controller.autoscaling import groups_needed
from lockstep.cluster.group.ray_launcher import collective_environment
from lockstep.cluster.ingress.actor import IngressActor
from lockstep.cluster.ingress.config import IngressConfig
from lockstep.cluster.ingress.inputs.processor import InputProcessor
from lockstep.deploy.config.server import Model, ServerConfig, configure_server, inspect_model
from lockstep.deploy.config.settings import Settings, field_of, make_settings
from lockstep.deploy.config.vllm_flags import without_vllm_flags
from lockstep.deploy.errors import SettingsError
from lockstep.deploy.runtime.haproxy_folders import head_has_haproxy, make_haproxy_folders_private
from lockstep.deploy.runtime.keyless import refuse_key_in_arguments, refuse_lost_key, warn_if_open
from lockstep.deploy.runtime.listening import check_same_grpc
from lockstep.deploy.runtime.local_ray import grpc_environment
from lockstep.deploy.runtime.ray_driver import ON_THE_HEAD, count_gpus

APPLICATION = "lockstep"

_STOPPING_S = 30
"""For a controller that has drained to end its ranks."""
_REQUESTS_AT_ONCE = 100_000
"""Serve's own queue is unbounded and blind. Requests go past it, to a limit that answers 429."""


class RunningOptions(NamedTuple):
    http: HTTPOptions
    grpc: gRPCOptions


def running_options() -> RunningOptions | None:
    """Return how this cluster's Serve listens, if it has one."""
    client: Any = _get_global_client(raise_if_no_controller_running=False) if ray.is_initialized() else None
    return (
        None
        if client is None
        else RunningOptions(client.http_config, ray.get(client._controller.get_grpc_config.remote()))
    )


def _deployed_ingresses() -> list[IngressConfig]:
    """Ask by deployment: after a refused update, Serve's status of the application lists none, though they run."""
    client: Any = _get_global_client()
    deployments = ray.get(client._controller.list_deployments_internal.remote())
    ours = {each.app_name for each in deployments if each.name == "controller"}
    ingresses = [info for each, (info, _) in deployments.items() if each.name == "ingress" and each.app_name in ours]
    return [each for info in ingresses for each in info.replica_config.init_args if isinstance(each, IngressConfig)]


def build(args: dict[str, Any]) -> Application:
    """The builder for `serve run` and `serve deploy`. `args` are settings, by flag or field name."""
    values = without_vllm_flags({field_of(name): value for name, value in args.items()})
    refuse_key_in_arguments(values)
    if misplaced := sorted(values.keys() & {"host", "port", "address"}):
        raise SettingsError(f"`{misplaced[0]}` cannot be in `args`: Serve listens where the file's `http_options` say")
    settings = make_settings(values)
    if settings.ssl_certfile is not None or settings.ssl_keyfile is not None:
        raise SettingsError("TLS cannot be set in `args` or by LOCKSTEP_SSL_*: put it in the file's `http_options`")
    if (running := running_options()) is not None:
        refuse_lost_key(settings, _deployed_ingresses())
        if settings.grpc_port is not None:
            check_same_grpc(running.grpc, settings)
        if head_has_haproxy():
            make_haproxy_folders_private()
    warn_if_open(settings, None if running is None else running.http.host)
    # In an update a new group may have to wait for the room of an old one that is still draining.
    wait_s = settings.placement_timeout + settings.shutdown_timeout + _STOPPING_S
    settings = settings.model_copy(update={"placement_timeout": wait_s})
    model = inspect_model(settings, download_weights=False)
    blueprint = configure_server(settings, model, count_gpus())
    InputProcessor(blueprint.ingress)  # Serve would go on to replace every group behind an ingress that cannot start.
    return bind(settings, model, blueprint)


def bind(settings: Settings, model: Model, blueprint: ServerConfig) -> Application:
    shared: dict[str, Any] = {
        "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
        "graceful_shutdown_wait_loop_s": 0.1,
    }
    controller = serve.deployment(
        name="controller",
        **_scaling(settings),
        max_surge_percent=int(settings.update_surge),  # Serve rounds up, to one group.
        graceful_shutdown_timeout_s=settings.shutdown_timeout + _STOPPING_S,
        ray_actor_options={"num_cpus": 0},
        health_check_period_s=1,
        max_constructor_retry_count=1,
        **shared,
    )(ControllerActor).bind(
        blueprint.engine, blueprint.group, blueprint.router.weights, settings.shutdown_timeout, collective_environment()
    )
    # Clients' connections cannot outlive an ingress, so a lone one stays on the node that the cluster needs anyway.
    options: dict[str, Any] = {"num_cpus": 0, "resources": ON_THE_HEAD if settings.api_server_count == 1 else {}}
    if variables := grpc_environment(settings, os.environ):  # In HAProxy mode it is the ingress that parses a call.
        options["runtime_env"] = {"env_vars": variables}
    ingress = serve.deployment(
        name="ingress",
        num_replicas=settings.api_server_count,
        ray_actor_options=options,
        max_surge_percent=100,
        max_ongoing_requests=_REQUESTS_AT_ONCE,
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
        max_constructor_retry_count=1,
        **shared,
    )(serve.ingress()(IngressActor))
    application: Application = ingress.bind(
        blueprint.ingress, blueprint.router, model.source, model.tokenizer, controller
    )
    return application


def _scaling(settings: Settings) -> dict[str, Any]:
    if settings.most_groups == settings.data_parallel_size:
        return {"num_replicas": settings.data_parallel_size}
    window_s = min(settings.upscale_delay, settings.downscale_delay)
    config = {
        "min_replicas": settings.data_parallel_size,
        "max_replicas": settings.most_groups,
        "upscale_delay_s": settings.upscale_delay,
        "downscale_delay_s": settings.downscale_delay,
        "look_back_period_s": window_s,
        "metrics_interval_s": window_s / 4,
        "policy": {"policy_function": groups_needed},
    }
    return {"autoscaling_config": config}
