"""`lockstep serve`: check, deploy, stay in the foreground, and take everything down again."""

import asyncio
import logging
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from types import FrameType
from typing import Any

from lockstep.deploy.config.server import CPU_RANKS, ServerConfig
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.errors import ServeError
from lockstep.deploy.runtime.assembly import assemble_all
from lockstep.deploy.runtime.keyless import warn_if_open
from lockstep.deploy.runtime.listening import check_grpc, check_ports, describe_address, resolve_tls, serve_options
from lockstep.deploy.runtime.local_ray import grpc_environment, listening_environment, local_ray, proxy_environment
from lockstep.deploy.runtime.start_log import log_resolved, log_settings

logger = logging.getLogger("lockstep")

_ANSWER_TIMEOUT_S = 3
_ATTEMPTS = 3
_DIED = re.compile(r"^(ray\.exceptions\.)?Actor(Died|Unavailable)Error", re.MULTILINE)


def serve(models: list[Settings]) -> None:
    """Return after SIGTERM, once running requests have finished. Ctrl-C does not wait for them."""
    began = time.monotonic()
    for each in models:
        log_settings(each)
    settings = resolve_tls(models[0])  # What is the whole server's is the same in each.
    models, private = [settings, *models[1:]], settings.cluster_address is None
    check_grpc(settings)
    warn_if_open(settings, settings.host)
    if private:
        check_ports(settings)
        os.environ.update(listening_environment(settings, os.environ))
    logger.info("checking the model, and fetching any of its files that are missing")
    # Ray prints some of its warnings on standard output. They belong in the log.
    with redirect_stdout(sys.stderr), assemble_all(models, _cluster(models), is_local=private) as configs:
        for config in configs:
            log_resolved(config)
        try:
            asyncio.run(_attend(_deploy(models, configs, private), models, configs[0], began))
        except SystemExit:  # SIGTERM came while Serve was deploying.
            signal.signal(signal.SIGINT, _stop)
            asyncio.run(_drain_if_serving(settings))


@contextmanager
def _cluster(models: list[Settings]) -> Iterator[int]:
    """Start or join a Ray, and yield its number of GPUs. From here on, a signal has something to clean up."""
    if (address := models[0].cluster_address) is None:
        logger.info("starting a private Ray")
        cluster = local_ray(sum(map(_cpus_needed, models)), preload="lockstep.deploy.runtime.application")
    else:
        logger.info("joining the Ray cluster")
        from lockstep.deploy.runtime.joined_ray import joined_ray

        cluster = joined_ray(address, models[0])
    _on_signals(_stop)
    with cluster:
        try:
            _on_signals(_stop)  # Ray has put in a handler of its own.
            from lockstep.deploy.runtime.node_watch import watching_nodes
            from lockstep.deploy.runtime.ray_driver import count_gpus

            with watching_nodes():
                yield count_gpus()
        finally:
            _on_signals(signal.SIG_IGN)


async def _attend(ingress: Any, models: list[Settings], config: ServerConfig, began: float) -> None:
    """Announce the server and wait for a signal. Serve's handle needs an event loop that keeps running."""
    settings, signals = models[0], asyncio.Queue[int]()
    loop = asyncio.get_running_loop()
    _on_signals(lambda number, _: loop.call_soon_threadsafe(signals.put_nowait, number))
    announcing = asyncio.create_task(_announce(ingress, models, began))
    following = asyncio.create_task(_follow_key_file(settings, config))
    if await signals.get() == signal.SIGINT:
        return
    announcing.cancel()
    following.cancel()
    draining = asyncio.create_task(_drain(ingress, settings))
    draining.add_done_callback(lambda _: signals.put_nowait(signal.SIGINT))
    while await signals.get() != signal.SIGINT:
        continue


async def _follow_key_file(settings: Settings, config: ServerConfig) -> None:
    """On a cluster, the file may be on this machine alone."""
    from lockstep.cluster.ingress.keys.shared import SharedKeyFile
    from lockstep.deploy.runtime.application import APPLICATION

    if settings.cluster_address is not None:
        await SharedKeyFile(config.ingress, APPLICATION).follow()


async def _drain_if_serving(settings: Settings) -> None:
    """The first group to load takes requests while Serve waits for the rest. A server with none just stops."""
    import ray.serve

    from lockstep.deploy.runtime.application import APPLICATION

    with suppress(TimeoutError, ray.exceptions.RayError, ray.serve.exceptions.RayServeException):
        ingress = ray.serve.get_app_handle(APPLICATION)
        async with asyncio.timeout(_ANSWER_TIMEOUT_S):
            await ingress.wait_until_ready.remote(every_model=False)
        await _drain(ingress, settings)


async def _drain(ingress: Any, settings: Settings) -> None:
    from lockstep.deploy.runtime.custodian import drain

    logger.info("draining for up to %g s; Ctrl-C stops at once", settings.shutdown_timeout)
    await drain(ingress, settings.shutdown_timeout)


def _stop(number: int, _: FrameType | None) -> None:
    """Give up starting. Further signals are ignored, so that none cuts the cleaning up short."""
    _on_signals(signal.SIG_IGN)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(0)


def _on_signals(handler: Callable[[int, FrameType | None], object] | signal.Handlers) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)


def _deploy(models: list[Settings], configs: list[ServerConfig], private: bool) -> Any:
    import ray.serve

    settings = models[0]
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    variables = proxy_environment(os.environ) | grpc_environment(settings, os.environ)
    try:
        logger.info("starting Ray Serve")
        ray.serve.start(
            **serve_options(settings),
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
            controller_options=None if private else {"runtime_env": {"env_vars": variables}},
        )
        logger.info("starting the controllers and the ingresses")
        return _run(models, configs)
    except (RuntimeError, TimeoutError, ray.exceptions.RayError, ray.serve.exceptions.RayServeException) as error:
        deployment, message = _deployment_failure()
        which = f" {deployment}" if deployment.startswith("controller-") else ""  # It is named for its model.
        raise ServeError(f"could not start{which}: {_last_cause(message or str(error))}") from error


def _run(models: list[Settings], configs: list[ServerConfig], attempts: int = _ATTEMPTS) -> Any:
    """A replica that raises would only raise again. One that was killed, as a frozen one is, gets another try."""
    import ray.serve

    from lockstep.deploy.runtime.application import APPLICATION, bind

    try:
        return ray.serve.run(bind(models, configs), name=APPLICATION)
    except RuntimeError:
        if attempts == 1 or not _DIED.search(_deployment_failure()[1]):
            raise
    logger.warning("a controller or an ingress died as it started: starting them again")
    return _run(models, configs, attempts - 1)


def _deployment_failure() -> tuple[str, str]:
    """Serve's own error names only the deployment. What its replica raised is in the status."""
    import ray.serve

    from lockstep.deploy.runtime.application import APPLICATION

    with suppress(KeyError, ray.exceptions.RayError):
        deployments = ray.serve.status().applications[APPLICATION].deployments.items()
        return next(((name, each.message) for name, each in deployments if each.status == "DEPLOY_FAILED"), ("", ""))
    return "", ""


async def _announce(ingress: Any, models: list[Settings], began: float) -> None:
    await ingress.wait_until_ready.remote()
    names = ", ".join(each.model for each in models)
    logger.info("serving %s at %s after %.1f s", names, describe_address(models[0]), time.monotonic() - began)


def _cpus_needed(settings: Settings) -> int:
    size, stages = settings.tensor_parallel_size, settings.pipeline_parallel_size
    ranks = max(CPU_RANKS, stages) if size == "auto" else size * stages
    return ranks * settings.most_groups * (settings.threads_per_rank or 1)


def _last_cause(error: str) -> str:
    """Serve wraps a replica's error in tracebacks. Return what the last one says."""
    lines = re.findall(r"^[\w.]*(?:Error|Exception): (.+)$", error, re.MULTILINE)
    return str(lines[-1] if lines else error)
