"""The Ray Serve application: ingresses in front, and one controller for each group."""

from typing import Any

import ray
from ray import serve
from ray.serve import Application

from cluster.controller.actor import ControllerActor
from cluster.group.ray_launcher import collective_environment
from cluster.ingress.actor import IngressActor
from deploy.blueprint import Blueprint, Model, draw_blueprint, inspect_model
from deploy.settings import Settings, field_of, make_settings
from deploy.vllm_flags import without_vllm_flags

_REQUESTS_AT_ONCE = 100_000
"""Serve's own queue is unbounded and blind. Requests go past it, to a limit that answers 429."""


def build(args: dict[str, Any]) -> Application:
    """The builder for `serve run` and `serve deploy`. `args` are settings, by flag or field name."""
    settings = make_settings(without_vllm_flags({field_of(name): value for name, value in args.items()}))
    model = inspect_model(settings, download_weights=False)
    return bind(settings, model, draw_blueprint(settings, model, count_gpus()))


def count_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0)) if ray.is_initialized() else 0


def bind(settings: Settings, model: Model, blueprint: Blueprint) -> Application:
    shared: dict[str, Any] = {
        "logging_config": {"enable_access_log": False, "log_level": "WARNING"},
        "graceful_shutdown_wait_loop_s": 0.1,
    }
    controller = serve.deployment(
        name="controller",
        num_replicas=settings.data_parallel_size,
        ray_actor_options={"num_cpus": 0},
        health_check_period_s=1,
        max_constructor_retry_count=1,
        **shared,
    )(ControllerActor).bind(blueprint.engine, blueprint.group, blueprint.router.weights, collective_environment())
    ingress = serve.deployment(
        name="ingress",
        # Clients' connections cannot outlive the ingress, so it stays on the one node that the cluster needs anyway.
        ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
        max_ongoing_requests=_REQUESTS_AT_ONCE,
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
        max_constructor_retry_count=1,
        **shared,
    )(serve.ingress()(IngressActor))
    application: Application = ingress.bind(
        blueprint.ingress, blueprint.router, model.source, model.tokenizer, controller
    )
    return application
