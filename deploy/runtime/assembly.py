"""The one way from settings to a server, for every command and for the builder. This does not import Ray.

What `assemble_all` gives is then run under Serve, by `application.bind`, or in this process, by `embedded.embed`.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from lockstep.deploy.config.machine import fit_here, share_host
from lockstep.deploy.config.model import Model
from lockstep.deploy.config.model_list import naming_the_model
from lockstep.deploy.config.server import ServerConfig, configure_server, inspect_model
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.errors import SettingsError

Cluster = AbstractContextManager[int]
"""Where the ranks are to run. Entering starts or joins it, and gives its number of GPUs."""


@contextmanager
def assemble(settings: Settings, cluster: Cluster, *, is_local: bool) -> Iterator[ServerConfig]:
    with assemble_all([settings], cluster, is_local=is_local) as (config,):
        yield config


@contextmanager
def assemble_all(models: Sequence[Settings], cluster: Cluster, *, is_local: bool) -> Iterator[list[ServerConfig]]:
    """Check the models, then enter `cluster` and configure each for it. So a mistake shows before Ray starts.

    `is_local` says that the cluster is this machine alone. It cannot grow, so too little room is an error at once.
    """
    found = []
    for settings in models:
        with naming_the_model(settings, models):
            found.append(inspect_model(settings, download_weights=is_local, needs_tokenizer=True))
    with cluster as gpus:
        configs = [configure_server(*each, gpus, one_host=is_local) for each in zip(models, found, strict=True)]
        if is_local:
            _require_gpus(models, configs, gpus)
        if is_local and models[1:]:
            _require_memory(models, found, configs)
            groups = sum(settings.most_groups for settings in models)
            configs = [replace(each, group=replace(each.group, groups_per_host=groups)) for each in configs]
        yield configs


def _require_gpus(models: Sequence[Settings], configs: list[ServerConfig], gpus: int) -> None:
    ranks = sum(
        config.group.size * settings.data_parallel_size
        for settings, config in zip(models, configs, strict=True)
        if config.group.worker.device == "cuda"
    )
    if ranks > gpus == 0:
        raise SettingsError(
            "--device cuda needs a GPU, but this machine has none: check nvidia-smi, or pass --device cpu"
        )
    if ranks > gpus:
        stages = ", --pipeline-parallel-size" * any(settings.pipeline_parallel_size > 1 for settings in models)
        raise SettingsError(
            f"{ranks} ranks need {ranks} GPUs, but this machine has {gpus}: "
            f"lower --tensor-parallel-size{stages} or --data-parallel-size, or pass --device cpu"
        )


def _require_memory(models: Sequence[Settings], found: list[Model], configs: list[ServerConfig]) -> None:
    """Each model on CPUs is known to fit this machine alone."""
    on_cpus = [
        (settings, fit)
        for settings, model, config in zip(models, found, configs, strict=True)
        if (fit := fit_here(model.spec, config.group, None, settings.data_parallel_size))
    ]
    for (settings, _), fit in zip(on_cpus, share_host([fit for _, fit in on_cpus]), strict=True):
        with naming_the_model(settings, models):
            fit.require_room()
