"""The part of `lockstep plan` that chooses a layout for a cluster's shape."""

from typing import Any

from lockstep.deploy.config.settings import Settings
from lockstep.deploy.errors import SettingsError
from lockstep.workers.planning.fit import Fit
from lockstep.workers.planning.layouts import ClusterShape, Fixed, Layout, find_layouts


def choose_layout(settings: Settings, given: Fit, cluster: ClusterShape) -> tuple[Fit, dict[str, Any]]:
    """Return the best layout that keeps to the sizes in `settings`, and the report's `cluster`."""
    chosen = settings.model_fields_set
    fixed = Fixed(
        size="tensor_parallel_size" in chosen,
        stages="pipeline_parallel_size" in chosen,
        experts="enable_expert_parallel" in chosen,
        context=settings.max_model_len is not None,
        groups=settings.most_groups if "data_parallel_size" in chosen or settings.max_data_parallel_size else None,
    )
    if (needed := given.world_size * settings.most_groups) > cluster.gpus:
        raise SettingsError(
            f"{needed} ranks need {needed} GPUs, but --nodes and --gpus-per-node give {cluster.gpus}: "
            "lower --tensor-parallel-size, --pipeline-parallel-size or --data-parallel-size, or leave them out"
        )
    layouts = find_layouts(given, cluster, fixed)
    entries = [_report(layout, settings) for layout in layouts]
    recommended = entries[0]["flags"] if layouts[0].fits else None
    return layouts[0].fit, cluster._asdict() | {"recommended": recommended, "layouts": entries}


def _report(layout: Layout, settings: Settings) -> dict[str, Any]:
    fit, traffic = layout.fit, layout.traffic
    stages, whole_experts = fit.config.stages, fit.config.model.expert_parallel
    groups = settings.data_parallel_size if layout.fixed.groups else layout.groups
    flags = f"--tensor-parallel-size {fit.size}" + f" --pipeline-parallel-size {stages}" * (stages > 1)
    flags += " --enable-expert-parallel" * whole_experts + f" --data-parallel-size {groups}" * (groups > 1)
    return {
        "flags": flags,
        "tensor_parallel_size": fit.size,
        "pipeline_parallel_size": stages,
        "enable_expert_parallel": whole_experts,
        "data_parallel_size": groups,
        "gpus": layout.gpus,
        "fits": layout.fits,
        "context": fit.context,
        "kv_tokens": fit.kv_tokens,
        "network_bytes_per_token": traffic.bytes_per_token,
        "network_exchanges_per_step": traffic.exchanges,
    }
