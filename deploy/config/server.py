"""From settings to what each part of the server is given. All that can be checked without a cluster is.

Each part's config is filled by name, so this file mentions only the values that have to be worked out.
"""

from dataclasses import dataclass, replace
from typing import Any

from lockstep.cluster.engine.config import BurstLimits, EngineConfig
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.ingress.config import IngressConfig
from lockstep.cluster.router.router import RouterConfig
from lockstep.cluster.text.tokenizer_files import check_tokenizer_files
from lockstep.deploy.config.api_keys import digest_keys, file_to_follow
from lockstep.deploy.config.by_name import fill
from lockstep.deploy.config.drafter import check_drafter_ranks, check_drafter_weights
from lockstep.deploy.config.fingerprint import take_fingerprint
from lockstep.deploy.config.identity import identify_group
from lockstep.deploy.config.machine import local_gpus, require_local_room
from lockstep.deploy.config.model import Model, find_model, weights_id
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.config.stages import read_partition, with_stages
from lockstep.deploy.config.tuning_table import shape_name, table_to_serve_with
from lockstep.deploy.errors import SettingsError
from lockstep.workers.layers.slices import Shard
from lockstep.workers.loading.hub import fetch_description, fetch_weights
from lockstep.workers.loading.shard_reader import ShardReader
from lockstep.workers.protocol.config import BackendName, Device, WorkerConfig
from lockstep.workers.specs.sharding import most_ranks, plan_shards

CPU_RANKS = 2
_BATCHED_TOKENS = {"cpu": 512, "cuda": 8192}

Resolved = dict[str, Any]
"""The settings by name, with a value in place of each that the model or the cluster decides."""


@dataclass(frozen=True)
class ServerConfig:
    engine: EngineConfig
    group: GroupConfig
    router: RouterConfig
    ingress: IngressConfig


def inspect_model(settings: Settings, *, download_weights: bool, needs_tokenizer: bool = False) -> Model:
    """Raise `ModelError` or `SettingsError` for anything that would stop the model from loading."""
    _resolve_device(settings, gpus=0 if settings.backend == "cpu" else 1)  # On the cluster that would suit them best.
    model = find_model(settings)
    if needs_tokenizer:
        check_tokenizer_files(fetch_description(model.tokenizer))
    plan_shards(model.spec, 1 if settings.tensor_parallel_size == "auto" else settings.tensor_parallel_size)
    read_partition(settings, model.spec)
    if download_weights:  # They are for this machine.
        gpus = local_gpus()
        group = _group_config(settings, model, _resolve(settings, model, gpus.number), weights=None, one_host=True)
        require_local_room(model.spec, group, gpus, settings.data_parallel_size)
    if settings.load_format != "dummy" and (download_weights or model.source.commit is None):
        folder = fetch_weights(model.source, settings.load_format)
        ShardReader(folder, model.spec, Shard(), settings.load_format).check()
    check_drafter_weights(settings, model.source, model.spec, model.drafter, download=download_weights)
    return model


def configure_server(settings: Settings, model: Model, gpus: int, *, one_host: bool = False) -> ServerConfig:
    """Resolve each `auto`, for a cluster with `gpus` GPUs."""
    weights, resolved = weights_id(settings, model), _resolve(settings, model, gpus)
    group = _tuned(_group_config(settings, model, resolved, weights=weights, one_host=one_host), settings, model)
    threshold, quarter = settings.long_prefill_token_threshold, -(-group.worker.max_num_batched_tokens // 4)
    engine = fill(
        EngineConfig,
        resolved,
        prompt_tokens_beside_streams=quarter if threshold is None else threshold,
        pace_prefills=threshold is None and group.worker.device == "cpu",
        bursts=BurstLimits(settings.stream_period) if group.worker.device == "cpu" else None,
        speculation=settings.speculative_config and settings.speculative_config.resolve(model.drafter),
    )
    router = fill(RouterConfig, resolved, weights=identify_group(group.worker, model.tokenizer))
    ingress = fill(
        IngressConfig,
        resolved,
        served_model_names=settings.served_model_name or [settings.model],
        tokenizer_folder=fetch_description(model.tokenizer),
        model_folder=fetch_description(model.source),
        vocab_size=model.spec.vocab_size,
        fingerprint=take_fingerprint(settings, model, weights),
        api_keys=digest_keys(settings.api_key),
        api_key_file=file_to_follow(settings.api_key_file),
        log_requests=not settings.disable_log_requests,
    )
    return ServerConfig(engine, group, router, ingress)


def _resolve(settings: Settings, model: Model, gpus: int) -> Resolved:
    device, backend = _resolve_device(settings, gpus)
    size = settings.tensor_parallel_size
    if size == "auto":
        ranks = gpus // settings.most_groups if device == "cuda" else CPU_RANKS
        size = min(max(1, ranks // settings.pipeline_parallel_size), most_ranks(model.spec))
    check_drafter_ranks(model.drafter, size)
    # Ray stores the configs, so none of them may ask for the keys by name.
    return {name: value for name, value in settings if name != "api_key"} | {
        **model.resolved,
        "device": device,
        "backend": backend,
        "tensor_parallel_size": size,
        "max_num_batched_tokens": settings.max_num_batched_tokens
        or max(_BATCHED_TOKENS[device], model.least_batched_tokens),
        "allowed_methods": settings.allowed_methods or ["*"],
        "allowed_headers": settings.allowed_headers or ["*"],
    }


def _resolve_device(settings: Settings, gpus: int) -> tuple[Device, BackendName]:
    device: Device = ("cuda" if gpus else "cpu") if settings.device == "auto" else settings.device
    backend = device if settings.backend == "auto" else settings.backend
    if backend not in (device, "reference"):
        raise SettingsError(f"--backend {backend} cannot run on --device {device}")
    if settings.kv_cache_dtype != "auto" and backend != "cuda":
        raise SettingsError(f"--kv-cache-dtype {settings.kv_cache_dtype} needs the cuda back end, not {backend}")
    return device, backend


def _tuned(group: GroupConfig, settings: Settings, model: Model) -> GroupConfig:
    if group.worker.backend != "cuda":
        return group
    table = table_to_serve_with(settings.tuning_table)
    tuning = table.for_shape(shape_name(model.spec, group.worker, group.tensor_size))
    return replace(group, worker=replace(group.worker, tuning=tuning))


def _group_config(
    settings: Settings, model: Model, resolved: Resolved, *, weights: str | None, one_host: bool
) -> GroupConfig:
    worker = fill(
        WorkerConfig,
        resolved,
        weights=weights,
        max_draft_tokens=settings.speculative_config.num_speculative_tokens if settings.speculative_config else 0,
        collective_timeout_s=max(120, 4 * settings.step_timeout),
    )
    size, stages = resolved["tensor_parallel_size"], settings.pipeline_parallel_size
    return fill(
        GroupConfig,
        resolved,
        worker=with_stages(settings, model.spec, worker),
        size=size * stages,
        min_size=settings.min_tensor_parallel_size and min(size, settings.min_tensor_parallel_size) * stages,
        spares=settings.spare_workers,
        num_blocks_override=settings.num_gpu_blocks_override,
        groups_per_host=settings.most_groups if one_host else 1,
    )
