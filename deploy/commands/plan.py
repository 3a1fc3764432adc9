"""`lockstep plan`: what each rank would hold, and whether that fits, from `config.json` alone."""

import json
import shutil
import tempfile
from pathlib import Path

from lockstep.deploy.commands.plan_cluster import choose_layout
from lockstep.deploy.commands.plan_text import Report, describe, describe_all
from lockstep.deploy.config.machine import Gpus, fit_here, local_gpus, share_host
from lockstep.deploy.config.model_list import names_of, naming_the_model
from lockstep.deploy.config.server import configure_server, inspect_model
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.errors import SettingsError
from lockstep.deploy.runtime.listening import check_grpc, resolve_tls
from lockstep.workers.loading.schemes import own_mode
from lockstep.workers.planning.fit import USEFUL_CONTEXT, Fit, RankBytes, Remedy
from lockstep.workers.planning.footprint import count_model_parameters
from lockstep.workers.planning.layouts import ClusterShape
from lockstep.workers.planning.speed import slow_operations
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.stages import stage_specs


def plan(models: list[Settings], gpu_bytes: int | None, cluster: ClusterShape | None, *, as_json: bool) -> None:
    """Plan for GPUs of `gpu_bytes`, or else for this machine. docs/planning.md describes the fields."""
    check_grpc(resolve_tls(models[0]))
    if cluster and models[1:]:
        raise SettingsError(f"`models` has {len(models)} entries, but --gpus-per-node lays out one model at a time")
    fits, layouts = [], None
    for settings in models:
        with naming_the_model(settings, models):
            fits.append(_fit(settings, gpu_bytes, cluster))
            if cluster:
                fits[0], layouts = choose_layout(settings, fits[0], cluster)
    reports = [_report(*each) | {"cluster": layouts} for each in zip(models, share_host(fits), strict=True)]
    if models[1:]:
        report, lines = _add_up(models, reports), describe_all
    else:
        report, lines = reports[0], describe
    print(json.dumps(report, indent=2) if as_json else "\n".join(lines(report)))


def _add_up(models: list[Settings], reports: list[Report]) -> Report:
    entries: list[Report] = [
        {"served_model_name": names_of(settings)[0], "groups": settings.most_groups} | report
        for settings, report in zip(models, reports, strict=True)
    ]
    gpus = sum(each["groups"] * len(each["ranks"]) for each in entries if each["device"] == "cuda")
    return {"models": entries, "gpus": gpus, "fits": all(each["fits"] for each in entries)}


def _report(settings: Settings, fit: Fit) -> Report:
    spec, config, stages = fit.spec, fit.config, stage_specs(fit.spec, fit.config)
    fits = fit.context >= (config.max_model_len if settings.max_model_len else 2)
    wanted = config.max_model_len if fits or settings.max_model_len else min(USEFUL_CONTEXT, config.max_model_len)
    remedies = fit.remedies(wanted) if fit.context < config.max_model_len else []
    if not fits and fit.context >= 2:
        remedies.append(Remedy(f"--max-model-len {fit.context}", fit.context, fit.world_size))
    lengths = sorted({min(USEFUL_CONTEXT, fit.context), fit.context}) if fit.context >= 2 else []
    return {
        "model": settings.model,
        "family": spec.family,
        "parameters": count_model_parameters(spec),
        "quantization": spec.quantization.method if spec.quantization else own_mode(spec, config.quantization),
        "device": config.device,
        "memory_bytes": fit.memory_bytes,
        "tensor_parallel_size": fit.size,
        "pipeline_parallel_size": config.stages,
        "stage_layers": [len(stage.held_layers) for stage in stages],
        "enable_expert_parallel": config.model.expert_parallel,
        "max_model_len": config.max_model_len,
        "ranks": [
            {
                "rank": number,
                "stage": rank.stage,
                "heads": len(spec.main_attention.head_ranges(rank.shard)[0]),
                "kv_heads": len(spec.main_attention.head_ranges(rank.shard)[1]),
                "experts": _count_experts(stages[rank.stage], rank),
                "weight_bytes": rank.weights,
                "working_bytes": rank.working + fit.reserve_bytes,
                "kv_bytes": rank.block * fit.num_blocks,
            }
            for number, rank in enumerate(fit.ranks)
        ],
        "spare_workers": fit.spares,
        "spare_bytes": fit.spares * fit.spare_bytes,
        "kv_blocks": fit.num_blocks,
        "kv_tokens": fit.kv_tokens,
        "context": fit.context,
        "concurrent_requests": [{"tokens": tokens, "requests": fit.requests(tokens)} for tokens in lengths],
        "slow_operations": slow_operations(spec, config),
        "fits": fits,
        "reason": None if fits else fit.shortfall() or _cache_shortfall(fit),
        "remedies": [remedy._asdict() for remedy in remedies],
    }


def _count_experts(stage: ModelSpec, rank: RankBytes) -> int:
    """Count the routed experts of one layer that a rank holds, whole or in part."""
    layers = {stage.layers[index] for index in stage.held_layers}
    held = (layer.slices(stage.hidden_size, rank.shard).get("expert_down") for layer in layers)
    return max(part.experts if part else 0 for part in held)


def _fit(settings: Settings, gpu_bytes: int | None, cluster: ClusterShape | None) -> Fit:
    """Settle the settings as `serve` does, but for weights that need not be there."""
    if (gpu_bytes or cluster) and "cpu" in (settings.device, settings.backend):
        flag = "--gpu-memory" if gpu_bytes else "--gpus-per-node"
        raise SettingsError(f"{flag} plans for GPUs, but the settings ask for CPUs: leave out one or the other")
    gpus = local_gpus()
    if cluster:
        gpus = Gpus(cluster.gpus, gpu_bytes or gpus.memory_bytes)
    elif gpu_bytes:
        if settings.tensor_parallel_size == "auto" and not gpus.number:
            raise SettingsError("--tensor-parallel-size auto takes every GPU, but this machine has none: give a number")
        gpus = Gpus(gpus.number or 1, gpu_bytes)
    with tempfile.TemporaryDirectory() as folder:
        changes = {"load_format": "dummy"}
        if (path := Path(settings.model).expanduser()).is_file():
            shutil.copyfile(path, Path(folder, "config.json"))
            changes["model"] = folder
        settings = settings.model_copy(update=changes)
        model = inspect_model(settings, download_weights=False)
        group = configure_server(settings, model, gpus.number, one_host=True).group
    fit = fit_here(model.spec, group, gpus.memory_bytes, settings.most_groups)
    if fit is None:
        raise SettingsError("there is no GPU here whose size can be read: give one, as in --gpu-memory 24GiB")
    return fit


def _cache_shortfall(fit: Fit) -> str:
    if fit.context >= 2:
        return f"the KV cache has room for a context of {fit.context:,} tokens, not {fit.config.max_model_len:,}"
    if fit.config.kv_cache_memory_bytes or fit.num_blocks_override:
        return "the KV cache that the settings fix is too small to use, or too large to fit beside the weights"
    return "the weights and the working memory leave no room for a KV cache"
