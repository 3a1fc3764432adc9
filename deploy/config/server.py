"""From settings to what each part of the server is given. All that can be checked without a cluster is."""

import re
from dataclasses import dataclass
from pathlib import Path

from lockstep.cluster.engine.config import EngineConfig
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.ingress.config import IngressConfig, key_digest
from lockstep.cluster.ingress.inputs.defaults import read_defaults
from lockstep.cluster.router.router import RouterConfig
from lockstep.deploy.config.fingerprint import take_fingerprint
from lockstep.deploy.config.identity import identify_group
from lockstep.deploy.config.machine import local_gpus, require_local_room
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.errors import SettingsError
from lockstep.workers.loading.hub import fetch_description, fetch_weights, identify_weights, pin, pin_tokenizer
from lockstep.workers.loading.schemes import own_mode
from lockstep.workers.loading.shard_reader import ShardReader
from lockstep.workers.planning.precision import check_cache_dtype
from lockstep.workers.protocol.config import BackendName, Device, ModelSource, WorkerConfig
from lockstep.workers.specs.families import read_spec
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import plan_shards

CPU_RANKS = 2
_BATCHED_TOKENS = {"cpu": 512, "cuda": 8192}


@dataclass(frozen=True)
class Model:
    """A model whose files have been found and checked."""

    source: ModelSource
    tokenizer: ModelSource
    spec: ModelSpec
    max_model_len: int
    chat_template: str | None
    generation_config: str
    """`auto`, `vllm` or an absolute folder: a private Ray has another home, and actors other working folders."""


@dataclass(frozen=True)
class ServerConfig:
    engine: EngineConfig
    group: GroupConfig
    router: RouterConfig
    ingress: IngressConfig


def inspect_model(settings: Settings, *, download_weights: bool) -> Model:
    """Raise `ModelError` or `SettingsError` for anything that would stop the model from loading."""
    _settle_device(settings, gpus=0 if settings.backend == "cpu" else 1)  # On the cluster that would suit them best.
    template = None if settings.chat_template is None else _checked_template(settings.chat_template)
    source = pin(settings.model, settings.revision, settings.download_dir)
    spec = read_spec(fetch_description(source))
    own_mode(spec, settings.quantization)
    check_cache_dtype(spec, settings.kv_cache_dtype)
    shard = plan_shards(spec, 1 if settings.tensor_parallel_size == "auto" else settings.tensor_parallel_size)[0]
    max_model_len = settings.max_model_len or spec.max_positions
    if max_model_len > spec.max_positions:
        raise SettingsError(f"--max-model-len is {max_model_len}, but the model has {spec.max_positions} positions")
    if settings.disable_sliding_window:
        max_model_len = min([max_model_len, *filter(None, spec.windows)])
    generation_config = _checked_generation_config(settings.generation_config, fetch_description(source))
    tokenizer = pin_tokenizer(settings.tokenizer, None, settings.download_dir) if settings.tokenizer else source
    model = Model(source, tokenizer, spec, max_model_len, template, generation_config)
    if download_weights:  # They are for this machine.
        gpus = local_gpus()
        group = _group_config(settings, model, gpus.number, weights=None, one_host=True)
        require_local_room(spec, group, gpus, settings.data_parallel_size)
    if settings.load_format != "dummy" and (download_weights or source.commit is None):
        ShardReader(fetch_weights(source, settings.load_format), spec, shard, settings.load_format).check()
    return model


def configure_server(settings: Settings, model: Model, gpus: int, *, one_host: bool = False) -> ServerConfig:
    """Settle each `auto`, for a cluster with `gpus` GPUs."""
    weights = "dummy" if settings.load_format == "dummy" else identify_weights(model.source, settings.load_format)
    group = _group_config(settings, model, gpus, weights=weights, one_host=one_host)
    worker = group.worker
    beside_streams = settings.long_prefill_token_threshold
    engine = EngineConfig.matching(
        worker,
        enable_prefix_caching=settings.enable_prefix_caching,
        max_waiting_seqs=settings.max_waiting_seqs,
        recovery_timeout_s=settings.recovery_timeout,
        prompt_tokens_beside_streams=-(-worker.max_num_batched_tokens // 4)
        if beside_streams is None
        else beside_streams,
        speculation=settings.speculative_config and settings.speculative_config.settle(),
        stream_period_s=settings.stream_period,
    )
    router = RouterConfig(
        weights=identify_group(worker, model.tokenizer),
        max_model_len=model.max_model_len,
        max_waiting_seqs=settings.max_waiting_seqs,
        max_unread_bytes=settings.max_unread_bytes,
        block_size=settings.block_size,
        routing=settings.routing,
        controller_timeout_s=settings.controller_timeout,
        recovery_timeout_s=settings.recovery_timeout,
    )
    return ServerConfig(engine, group, router, _ingress_config(settings, model, weights))


def _group_config(settings: Settings, model: Model, gpus: int, *, weights: str | None, one_host: bool) -> GroupConfig:
    device, backend = _settle_device(settings, gpus)
    worker = WorkerConfig(
        model=model.source,
        weights=weights,
        max_model_len=model.max_model_len,
        device=device,
        backend=backend,
        dtype=settings.dtype,
        load_format=settings.load_format,
        quantization=own_mode(model.spec, settings.quantization),
        max_draft_tokens=settings.speculative_config.num_speculative_tokens if settings.speculative_config else 0,
        block_size=settings.block_size,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens or _BATCHED_TOKENS[device],
        gpu_memory_utilization=settings.gpu_memory_utilization,
        kv_cache_memory_bytes=settings.kv_cache_memory_bytes,
        kv_cache_dtype=settings.kv_cache_dtype,
        enforce_eager=settings.enforce_eager,
        deterministic=settings.deterministic,
        collective_timeout_s=max(120, 4 * settings.step_timeout),
        runner_cls=settings.runner_cls,
    )
    size = settings.tensor_parallel_size
    if size == "auto":
        size = max(1, gpus // settings.most_groups) if device == "cuda" else CPU_RANKS
        size = min(size, model.spec.num_heads)
    return GroupConfig(
        worker=worker,
        size=size,
        min_size=settings.min_tensor_parallel_size and min(size, settings.min_tensor_parallel_size),
        spares=settings.spare_workers,
        collective=settings.collective,
        num_blocks_override=settings.num_gpu_blocks_override,
        threads_per_rank=settings.threads_per_rank,
        groups_per_host=settings.most_groups if one_host else 1,
        step_timeout_s=settings.step_timeout,
        placement_timeout_s=settings.placement_timeout,
        load_timeout_s=settings.load_timeout,
        reshard_delay_s=settings.reshard_delay,
        tokenizer=model.tokenizer,
    )


def _settle_device(settings: Settings, gpus: int) -> tuple[Device, BackendName]:
    device: Device = ("cuda" if gpus else "cpu") if settings.device == "auto" else settings.device
    backend = device if settings.backend == "auto" else settings.backend
    if backend not in (device, "reference"):
        raise SettingsError(f"--backend {backend} cannot run on --device {device}")
    if settings.kv_cache_dtype != "auto" and backend != "cuda":
        raise SettingsError(f"--kv-cache-dtype {settings.kv_cache_dtype} needs the cuda back end, not {backend}")
    return device, backend


def _ingress_config(settings: Settings, model: Model, weights: str) -> IngressConfig:
    return IngressConfig(
        served_model_names=settings.served_model_name or [settings.model],
        tokenizer_folder=fetch_description(model.tokenizer),
        model_folder=fetch_description(model.source),
        vocab_size=model.spec.vocab_size,
        fingerprint=take_fingerprint(settings, model, weights),
        chat_template=model.chat_template,
        enable_auto_tool_choice=settings.enable_auto_tool_choice,
        tool_call_parser=settings.tool_call_parser,
        reasoning_parser=settings.reasoning_parser,
        generation_config=model.generation_config,
        seed=settings.seed,
        api_keys=[key_digest(key.encode()) for key in settings.api_key],
        allow_keyless=settings.allow_keyless,
        host=settings.host,
        root_path=settings.root_path,
        allowed_origins=settings.allowed_origins,
        allowed_methods=settings.allowed_methods or ["*"],
        allowed_headers=settings.allowed_headers or ["*"],
        allow_credentials=settings.allow_credentials,
        public_metrics=settings.public_metrics,
        metrics_prefix=settings.metrics_prefix,
        log_requests=not settings.disable_log_requests,
        max_body_bytes=settings.max_body_bytes,
        max_json_depth=settings.max_json_depth,
        max_json_items=settings.max_json_items,
        max_messages=settings.max_messages,
        max_sequences_per_request=settings.max_sequences_per_request,
        max_prompt_tokens_per_request=settings.max_prompt_tokens_per_request,
    )


def _checked_generation_config(value: str, model_folder: Path) -> str:
    resolved = value if value in ("auto", "vllm") else str(Path(value).expanduser().absolute())
    try:
        read_defaults(model_folder, resolved)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    return resolved


def _checked_template(value: str) -> str:
    from lockstep.cluster.text.template_dialect import compile_template  # Few starts need Jinja in this process.

    is_inline = "{{" in value or "{%" in value
    name, source = ("the template", value) if is_inline else (value, _read_template(Path(value).expanduser()))
    # JSON around a template can be valid Jinja, and would end up in every prompt.
    if re.match(r'\s*\{\s*"', source) and '"chat_template"' in source:
        raise SettingsError(f"--chat-template: {name} is JSON: save its chat_template value as a file of its own")
    try:
        compile_template(source)
    except ValueError as error:
        raise SettingsError(f"--chat-template: {name} is {error}") from None
    if "messages" not in source:
        raise SettingsError(f"--chat-template: {name} never uses `messages`, so it is not a chat template")
    return source


def _read_template(path: Path) -> str:
    try:
        utf16 = path.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff")
        return path.read_text("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise SettingsError(f"--chat-template: cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SettingsError(f"--chat-template: {path} is not UTF-8 or UTF-16 text") from None
