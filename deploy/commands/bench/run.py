"""One benchmark: try a request, run each load, and report."""

import asyncio
import json
import os
import random
import resource
import time
from argparse import Namespace
from dataclasses import fields
from itertools import product
from pathlib import Path

import httpx

from lockstep.deploy.commands.bench.figures import Figures, summarize
from lockstep.deploy.commands.bench.load import Load, Run, Target
from lockstep.deploy.commands.bench.view import describe, draw
from lockstep.deploy.commands.bench.workload import Workload
from lockstep.deploy.commands.clients.server import Server, find_server
from lockstep.deploy.commands.clients.terminal import plain_line
from lockstep.deploy.errors import ServeError, SettingsError


def bench(options: Namespace) -> None:
    """Raise `ServeError` if any request fails, once the figures of the others are out."""
    host = f"[{options.host}]" if ":" in options.host else options.host
    server = find_server(options.base_url or f"{host}:{options.port}", options.api_key)
    path = _result_path(options) if options.save_result or options.result_filename else None
    options.is_chat = options.backend == "openai-chat" or (options.endpoint or "").endswith("chat/completions")
    options.model = options.served_model_name or options.model or _first_model(server, options.timeout)
    endpoint = options.endpoint or ("/v1/chat/completions" if options.is_chat else "/v1/completions")
    target = Target(f"{server.url}/{endpoint.lstrip('/')}", server.api_key, options.timeout)
    workload = Workload(**{field.name: getattr(options, field.name) for field in fields(Workload)})
    chance = random.Random(options.seed)
    _allow_many_connections()

    def run(count: int, load: Load) -> Run:
        return asyncio.run(target.run(workload.draw(count, chance), load, chance))

    for count in filter(None, (1, options.num_warmups)):  # A lone request first, so that a mistake shows at once.
        _require_success([run(count, Load(options.max_concurrency[0]))])
    runs, sweep = [], []
    for concurrency, rate in product(options.max_concurrency, options.request_rate):
        runs.append(run(options.num_prompts, Load(concurrency, rate, options.burstiness)))
        figures = summarize(runs[-1], options.metric_percentiles, dict(options.goodput))
        sweep.append(
            {"backend": options.backend, "model_id": options.model, "num_prompts": options.num_prompts} | figures
        )
        print(*describe(figures, options.metric_percentiles), "", sep="\n", flush=True)
        if path is not None:
            _save(path, sweep)
    if len(answered := [figures for figures in sweep if figures["completed"]]) > 1:
        print(draw(answered))
    if path is not None:
        print(f"The figures are in {path}")
    _require_success(runs)


def _first_model(server: Server, timeout_s: float) -> str:
    try:
        with httpx.Client(**server.client_options(timeout_s)) as client:
            return server.read_models(client.get("/v1/models"))[0]
    except httpx.RequestError as error:
        raise ServeError(server.explain_silence(error)) from None


def _require_success(runs: list[Run]) -> None:
    if failures := [failure for run in runs for failure in run.failures]:
        which = "a request failed" if len(failures) == 1 else f"{len(failures)} requests failed. The first"
        raise ServeError(f"{which}: {plain_line(failures[0])}")


def _result_path(options: Namespace) -> Path:
    """Found before the run, so that no run is lost to a folder that cannot be written."""
    path: Path = options.result_dir.expanduser() / (
        options.result_filename or time.strftime("bench-%Y%m%d-%H%M%S.json")
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingsError(f"cannot make {path.parent}: {error.strerror}") from None
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SettingsError(f"cannot write {path}: change --result-dir or --result-filename")
    return path


def _save(path: Path, sweep: list[Figures]) -> None:
    """A line for each run. So one run is a JSON document, as in vLLM."""
    path.write_text("".join(json.dumps(figures) + "\n" for figures in sweep))


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files is below a default run's connections."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
