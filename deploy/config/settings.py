"""Every setting, once: for flags, YAML files, `LOCKSTEP_*` variables and the Serve application builder."""

import os
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from lockstep.cluster.ingress.tracing.exporter import choose_protocol
from lockstep.deploy.config.api_keys import resolve_keys
from lockstep.deploy.config.environment import ENV_PREFIX
from lockstep.deploy.config.setting_types import (
    Count,
    CountOrZero,
    Counts,
    Hosts,
    JsonNames,
    JsonObject,
    LoraModules,
    Names,
    OptionalPooler,
    ReasoningParser,
    Seconds,
    ToolCallParser,
)
from lockstep.deploy.config.speculation import OptionalSpeculation
from lockstep.deploy.errors import SettingsError
from lockstep.workers.logs import LogFormat, LogLevel

LOOPBACK = {"127.0.0.1", "localhost", "::1"}
MAX_LORA_RANK = 512

_MAY_BE_NONE = (
    *("chat_template", "kv_cache_memory_bytes", "max_num_batched_tokens", "num_gpu_blocks_override"),
    *("otlp_traces_endpoint", "revision", "seed", "tokenizer", "tokenizer_revision"),
)
_ALIASES: dict[str, dict[str, str | None]] = {
    "convert": {"none": "auto"},
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8", "fp8_per_token_head": "fp8"},
    "log_level": {"critical": "error", "notset": "debug", **{level: level for level in get_args(LogLevel)}},
    "max_model_len": {"auto": None, "-1": None, "none": None},
    "pipeline_parallel_size": dict.fromkeys(("", "none", "null", "false"), "1"),
    "reasoning_parser": {"": "auto"},
    "tool_call_parser": {"": "auto"},
    **{name: {"none": None} for name in _MAY_BE_NONE},
}
"""vLLM's words for a setting's values, in any case."""


class Settings(BaseSettings):
    """A field's docstring is its help text. A part of the server gets a setting by naming it in its config."""

    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX,
        env_ignore_empty=True,
        extra="forbid",
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
    )

    model: str
    """A Hugging Face name or a folder."""
    revision: str | None = None
    """The hub branch, tag or commit. It is pinned to a commit at start."""
    tokenizer: str | None = None
    """A name or folder to take the tokenizer from instead."""
    tokenizer_revision: str | None = None
    """The hub branch, tag or commit of the tokenizer, if it is not the model's."""
    hf_overrides: JsonObject = {}
    """Keys that replace those of `config.json`, as in `{"rope_theta": 1e6}`."""
    trust_remote_code: bool = False
    """A checkpoint's own code is never run. With this, one that needs it is refused."""
    download_dir: str | None = None
    """Where hub files are kept, instead of the Hugging Face cache."""
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = "auto"
    """`auto` takes safetensors, or else PyTorch's `.bin` files. `dummy` makes up random weights, for measuring."""
    quantization: str | None = None
    """`int8`, `int4` or `fp8` packs a 16-bit checkpoint as it loads. A quantized checkpoint needs no flag."""
    served_model_name: Names = []
    """The names that requests may use. The default is the model's."""
    chat_template: str | None = None
    """A Jinja file, or the template itself, to use instead of the model's."""
    default_chat_template_kwargs: JsonObject = {}
    """Variables for the chat template, as in `{"enable_thinking": false}`. A request's own win."""
    enable_auto_tool_choice: bool = True
    """Let the model choose whether to call a tool."""
    tool_call_parser: ToolCallParser = "auto"
    """How the model writes tool calls. `auto` tells from the chat template."""
    reasoning_parser: ReasoningParser = "auto"
    """How the model marks its reasoning. `auto` tells from the chat template."""
    generation_config: str = "auto"
    """Where sampling defaults come from: `auto` (the checkpoint), `vllm` (neutral values) or a folder."""
    override_generation_config: JsonObject = {}
    """Sampling defaults that replace those, as in `{"temperature": 0.6}`. Its `max_new_tokens` is a limit."""
    seed: int | None = None
    """Seeds the seeds of requests that bring none."""
    enable_force_include_usage: bool = False
    """End every chat or completion stream with its usage."""
    return_tokens_as_token_ids: bool = False
    """Name the tokens in logprobs as `token_id:123`, unless a request says otherwise."""

    enable_lora: bool = False
    """Keep slots for LoRA adapters."""
    lora_modules: LoraModules = []
    """Adapters to serve, each as `NAME=PATH`. A path is a folder that PEFT saved, or a Hugging Face name."""
    max_loras: Annotated[int, Field(ge=1, le=1024)] = 1
    """The most adapters in one step. Requests for others wait for a slot."""
    max_lora_rank: Annotated[int, Field(ge=1, le=MAX_LORA_RANK)] = 16
    """The largest rank that an adapter may have."""
    allow_runtime_lora_updating: bool = False
    """Let every client load and unload adapters. Also read from `VLLM_ALLOW_RUNTIME_LORA_UPDATING`."""
    runner: Literal["auto", "generate", "pooling"] = "auto"
    """Whether the model generates text, or makes a vector of it. `auto` tells from the checkpoint."""
    convert: Literal["auto", "embed", "classify"] = "auto"
    """Serve the checkpoint as an embedding model or a classifier, whatever it was saved as."""
    pooler_config: OptionalPooler = None
    """Replaces the checkpoint's pooling, as in `{"pooling_type": "MEAN", "use_activation": false}`."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=1, le=65535)] = 8000
    """The HTTP port."""
    grpc_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The gRPC port. Without it there is no gRPC."""
    root_path: str = ""
    """The path prefix that a proxy in front serves the routes under."""
    ssl_certfile: str | None = None
    """A PEM certificate chain. With it the HTTP port speaks only TLS, through a slower proxy. gRPC is then local."""
    ssl_keyfile: str | None = None
    """The certificate's PEM key, if it is not in the same file."""
    allowed_origins: JsonNames = []
    """The origins whose pages may call the API from a browser, or `*`."""
    allowed_methods: JsonNames = []
    """The methods that those pages may use. The default is all."""
    allowed_headers: JsonNames = []
    """The headers that those pages may send. The default is all."""
    allow_credentials: bool = False
    """Let those pages send cookies and client certificates."""
    api_key: Names = Field(default=[], repr=False)
    """Keys, one of which every request needs. Also read from `VLLM_API_KEY`."""
    api_key_file: str | None = None
    """A file of such keys, one on each line, or a folder with one in each file. It is read again when it changes."""
    allow_keyless: bool = False
    """Let an update that has no key replace a server that has one."""
    api_server_count: Count = 1
    """Ingresses. One stays on the Ray head; several are spread over the nodes."""
    public_metrics: bool = False
    """Let `/metrics` be read without a key."""
    disable_fastapi_docs: bool = False
    """Do not serve `/docs` or `/openapi.json`."""
    metrics_prefix: Annotated[str, Field(pattern=r"^([A-Za-z_][A-Za-z0-9_:]*)?$")] = "lockstep:"
    """What the metrics' names start with. `vllm:` feeds dashboards that were made for vLLM."""
    disable_log_requests: bool = False
    """Do not log a line for each request."""
    log_level: LogLevel = "info"
    """The least severe lines to log."""
    log_format: LogFormat = "text"
    """`json` logs one object on each line."""
    otlp_traces_endpoint: str | None = None
    """The OpenTelemetry collector to send a trace of each request to."""
    address: str | None = None
    """The Ray cluster to join. The default is `RAY_ADDRESS`, or else a private local one."""

    tensor_parallel_size: Annotated[int, Field(ge=1)] | Literal["auto"] = 1
    """Ranks that share each layer, up to the number of query heads. `auto` shares out every GPU, or two CPU ranks."""
    pipeline_parallel_size: Annotated[int, Field(ge=1)] = 1
    """Stages in a group, each with a run of the layers and `--tensor-parallel-size` ranks."""
    enable_expert_parallel: bool = False
    """Give each rank of a stage some experts whole, instead of a slice of every expert."""
    data_parallel_size: Count = 1
    """Groups, each with a whole copy of the model."""
    max_data_parallel_size: Count | None = None
    """The most groups that load may add up to. The default is no autoscaling."""
    upscale_delay: Seconds = 30.0
    """Seconds that the groups must be too few before one is added."""
    downscale_delay: Seconds = 600.0
    """Seconds that the groups must be too many before one is removed."""
    update_surge: bool = True
    """In a rolling update, start a new group before an old one stops. That needs room for one more."""
    routing: Literal["prefix", "round_robin"] = "prefix"
    """`prefix` sends a request to the least busy group, favouring one that has its prompt cached."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs if the cluster has any."""
    backend: Literal["auto", "cpu", "cuda", "reference"] = "auto"
    """The kernels. `auto` is the device's own; `reference` is plain PyTorch."""
    collective: Literal["auto", "gloo"] = "auto"
    """`auto` is NCCL on GPUs, shared memory between CPU ranks of one node, and gloo between nodes."""
    threads_per_rank: Count | None = None
    """CPU threads, and Ray CPUs reserved, for each rank. The default shares out the node's cores."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """`auto` keeps weights, and nearly every family's KV cache, in 16 bits."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """`fp8`, or `fp8_e4m3`, halves the KV cache on GPUs."""
    enforce_eager: bool = False
    """Do not use CUDA graphs."""
    deterministic: bool = False
    """On GPUs, make results independent of the batch. On CPUs they always are."""
    tuning_table: str | None = None
    """The file that `lockstep tune` writes and a server reads. The default is `~/.cache/lockstep/tuning.json`."""

    max_model_len: Annotated[Count, Field(ge=2)] | None = None
    """The context, in tokens. The default, or `auto`, is as much of the model's as the KV cache can hold."""
    disable_sliding_window: bool = False
    """Cap the context at the model's attention window, if it has one."""
    max_num_seqs: Count = 256
    """The most sequences that run at once in a group."""
    max_num_batched_tokens: Count | None = None
    """The most tokens in one step. The default is 512 on CPUs and 8192 on GPUs."""
    long_prefill_token_threshold: CountOrZero | None = None
    """The most prefill tokens in a step that has decodes; 0 is no limit. By default it follows measured step times."""
    speculative_config: OptionalSpeculation = None
    """Propose draft tokens by the method `ngram`, `draft_model` or `mtp`. The output stays the same."""
    stream_period: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The fewest seconds between a stream's chunks: faster tokens share one. The first never waits."""
    block_size: Count = 16
    """Tokens in a KV block."""
    num_gpu_blocks_override: Count | None = None
    """The number of KV blocks, on any device."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The share of each GPU's memory to use."""
    kv_cache_memory_bytes: Count | None = None
    """The size of each rank's KV cache. On CPUs the default is at most 4 GiB."""
    enable_prefix_caching: bool = True
    """Reuse the KV blocks of prompts that start alike."""

    step_timeout: Seconds = 30.0
    """Seconds without progress after which a rank counts as frozen."""
    controller_timeout: Annotated[Seconds, Field(ge=1)] = 10.0
    """Seconds without a heartbeat after which a controller counts as lost."""
    recovery_timeout: Seconds = 300.0
    """Seconds that requests wait for a recovery before they get a 503."""
    placement_timeout: Seconds = 300.0
    """Seconds to wait for the cluster to have room for the ranks."""
    load_timeout: Seconds = 3600.0
    """Seconds that downloading and loading may take."""
    shutdown_timeout: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 120.0
    """Seconds that running requests get to finish after SIGTERM, or on a group that is being removed."""
    spare_workers: Annotated[int, Field(ge=0)] | None = None
    """Warm processes in each group, ready to take a dead rank's place. By default, one on each of its nodes."""
    keep_memory: bool = True
    """Let a dead rank's replacement take over its weights and KV cache."""
    min_tensor_parallel_size: Count | None = None
    """The fewest ranks to re-shard each stage over while there is no room for a replacement."""
    reshard_delay: Seconds = 20.0
    """Seconds to wait before re-sharding over fewer ranks, or over more once they are back."""

    max_body_bytes: Count = 32 * 2**20
    """The largest request body."""
    max_json_depth: Count = 128
    """The deepest nesting in a request body."""
    max_json_items: Count = 2**18
    """The most arrays, objects and strings in a request body."""
    max_messages: Count = 2**14
    """The most messages in one chat."""
    max_sequences_per_request: Count = 2048
    """The most prompts times `n` in one request."""
    max_prompt_tokens_per_request: Count = 2**21
    """The most prompt tokens times `n` in one request. One whole context is always allowed."""
    max_waiting_seqs: Count = 8192
    """The most sequences that may wait in a group; more get a 429."""
    max_unread_bytes: Count = 16 * 2**20
    """The most output that a slow client may leave unread."""

    language_model_only: bool = False
    """Do not load the vision tower, and read no images."""
    limit_mm_per_prompt: Counts = {}
    """The most images in one prompt, as in `{"image": 4}`. The default is 999; 0 is as `--language-model-only`."""
    mm_processor_kwargs: JsonObject = {}
    """Changes to how images are resized, as in `{"max_pixels": 1048576}`."""
    allowed_media_domains: Hosts = []
    """The hosts that images may be fetched from. Without any, only `data:` URLs are read."""
    max_image_pixels: Annotated[Count, Field(le=178_956_970)] = 2**26
    """The most pixels of one image, as it is sent."""
    max_image_pixels_per_request: Count = 2**29
    """The most pixels of all of a request's images."""

    runner_cls: str = "lockstep.workers.rank.runner:Runner"
    """For Lockstep's own tests: the class that runs steps on a rank."""

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, value: object) -> object:
        """Kubernetes sets LOCKSTEP_PORT=tcp://... in every pod beside a Service named lockstep."""
        return cls.model_fields["port"].default if str(value).startswith("tcp://") else value

    @field_validator(*_ALIASES, mode="before")
    @classmethod
    def _accept_aliases(cls, value: object, info: ValidationInfo) -> object:
        return _ALIASES[str(info.field_name)].get(str(value).lower(), value)

    @model_validator(mode="after")
    def _resolve_api_key(self) -> Self:
        if keys := resolve_keys(self.api_key if "api_key" in self.model_fields_set else None, self.api_key_file):
            self.api_key = keys
        return self

    @model_validator(mode="after")
    def _check_adapters(self) -> Self:
        for name in ("lora_modules", "allow_runtime_lora_updating"):
            if getattr(self, name) and not self.enable_lora:
                raise ValueError(f"{flag_of(name)} needs --enable-lora")
        names = [*(self.served_model_name or [self.model]), *(module.name for module in self.lora_modules)]
        if repeated := [module.name for module in self.lora_modules if names.count(module.name) > 1]:
            raise ValueError(f"in --lora-modules, the name {repeated[0]} is taken: give each adapter its own")
        if self.enable_lora and "allow_runtime_lora_updating" not in self.model_fields_set:
            variable = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "")
            self.allow_runtime_lora_updating = variable.strip().lower() in ("1", "true")
        return self

    @model_validator(mode="after")
    def _check_traces_endpoint(self) -> Self:
        if self.otlp_traces_endpoint:
            choose_protocol(self.otlp_traces_endpoint)
        return self

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        size, fewest = self.tensor_parallel_size, self.min_tensor_parallel_size
        if fewest is not None and size != "auto" and fewest > size:
            raise ValueError(f"--min-tensor-parallel-size is {fewest}, above --tensor-parallel-size, which is {size}")
        if self.most_groups < self.data_parallel_size:
            groups = self.data_parallel_size
            raise ValueError(f"--max-data-parallel-size is {self.most_groups}, below --data-parallel-size, {groups}")
        return self

    @property
    def cluster_address(self) -> str | None:
        """The Ray cluster to join, if any. A Ray job sets the variable."""
        address = self.address or os.environ.get("RAY_ADDRESS")
        return None if address in ("", "local") else address

    @property
    def most_groups(self) -> int:
        return self.max_data_parallel_size or self.data_parallel_size


def flag_of(field: str) -> str:
    name, dot, key = field.partition(".")
    return "--" + name.replace("_", "-") + dot + key


def make_settings(values: dict[str, Any]) -> Settings:
    """Validate `values`, which outrank the environment, or raise `SettingsError`."""
    try:
        return Settings(**values)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in error.errors():
            name = str(problem["loc"][0]) if problem["loc"] else ""
            text = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                text = "there is no such setting"
            elif problem["type"] == "string_type":
                text = "this must be text: give it a value, in quotes"
            elif name and name != "api_key" and problem["type"] != "missing":
                text += f", not {problem['input']!r}"
            if name in ("speculative_config", "pooler_config") and len(problem["loc"]) > 1:
                text = f"{problem['loc'][1]}: {text}"
            problems.setdefault(name, f"{flag_of(name)}: {text}" if name else text)
        raise SettingsError("; ".join(problems.values())) from None


def field_of(flag: str) -> str:
    """What follows a dot is a key of a JSON object, and stays as it is."""
    name, dot, key = flag.partition(".")
    return name.lstrip("-").replace("-", "_") + dot + key
