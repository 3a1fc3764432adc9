"""`lockstep tune`: find the fastest choices for a model on this machine's cards, and keep them in the tuning table."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from lockstep.deploy.config.machine import local_gpus
from lockstep.deploy.config.server import configure_server, inspect_model
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.config.tuning_table import read_table, shape_name, table_path, write_table
from lockstep.deploy.errors import ServeError, SettingsError
from lockstep.workers.backends.interface import RankContext
from lockstep.workers.kernel_check.launch import check_kernels
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.messages import Placement
from lockstep.workers.tuning.children import TrialError
from lockstep.workers.tuning.search import NAMES, SYMMETRIC, Search
from lockstep.workers.watch import Watch

_say = partial(print, flush=True)


def tune(settings: Settings, only: Collection[str] | None) -> None:
    names, gpus = only or NAMES, local_gpus().number
    if unknown := [name for name in names if name not in NAMES]:
        raise SettingsError(f"--only {unknown[0]} is not tuned; these are: {', '.join(NAMES)}")
    if settings.device == "cpu" or settings.backend not in ("auto", "cuda") or not gpus:
        raise SettingsError(
            "only the cuda back end has anything to tune: run this on a machine with the GPUs that will serve"
        )
    if settings.deterministic:
        raise SettingsError("--deterministic fixes the kernels' choices, so there is nothing to tune")
    path = table_path(settings.tuning_table)
    write_table(path, read_table(path, required=False))  # So that no search is lost to a folder that is read-only.
    settings = settings.model_copy(update={"load_format": "dummy"})
    model = inspect_model(settings, download_weights=False)
    group = configure_server(settings, model, gpus, one_host=True).group
    size = group.tensor_size
    worker = replace(group.worker, stage_layers=None)  # Every stage runs the same kernels at the same sizes.
    if SYMMETRIC in names and size > gpus:
        _say(f"The all-reduce is not tried, as it needs {size} GPUs and this machine has {gpus}.")
        names = [name for name in names if name != SYMMETRIC]
    config = _without_failing_kernels(RankContext(worker, Placement(0, size, threads=1), model.spec, Watch()))
    tune_into(path, config, size, shape_name(model.spec, worker, size), names)


def _without_failing_kernels(context: RankContext) -> WorkerConfig:
    """A server would not run them, so they must not be what a candidate has to beat."""
    while failures := check_kernels(context):
        for failure in failures:
            _say(f"{failure.operation} fails its check, and is left out: {failure.reason}")
            context = replace(context, config=context.config.avoiding(failure.operation))
    if context.config.backend != "cuda":
        raise ServeError("the cuda back end fails its check on this card, so there is nothing to tune")
    return context.config


def tune_into(path: Path, config: WorkerConfig, ranks: int, shape: str, names: Collection[str]) -> None:
    _say(f"Tuning {shape}")
    try:
        tuned = Search(config, ranks, _say).run(names)
    except TrialError as error:
        raise ServeError(f"the present choices could not be timed: {error}") from error
    table = read_table(path, required=False)
    table.cards.setdefault(tuned.card, {}).setdefault(shape, {}).update(tuned.choices)
    write_table(path, table)
    _say(f"{path} now has the choices for {tuned.card}. Servers read it as they start.")
