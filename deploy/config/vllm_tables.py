"""The flags of `vllm serve`, present and past, that are not settings. Each table goes from a reason to its flags.

`name` is a switch, `name=` takes a value, and `name=...` takes several. `name.key` is a key of a flag's JSON object.
"""

SHORT = {
    "-ac": "attention-config",
    "-asc": "api-server-count",
    "-cc": "compilation-config",
    "-dc": "diffusion-config",
    "-dcp": "decode-context-parallel-size",
    "-dp": "data-parallel-size",
    "-dpa": "data-parallel-address",
    "-dpb": "data-parallel-backend",
    "-dpe": "data-parallel-external-lb",
    "-dph": "data-parallel-hybrid-lb",
    "-dpl": "data-parallel-size-local",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-dpn": "data-parallel-rank",
    "-dpp": "data-parallel-rpc-port",
    "-dpr": "data-parallel-start-rank",
    "-ep": "enable-expert-parallel",
    "-n": "nnodes",
    "-O": "optimization-level",
    "-pcp": "prefill-context-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-q": "quantization",
    "-r": "node-rank",
    "-sc": "speculative-config",
    "-tp": "tensor-parallel-size",
}

RENAMED = {
    "device-memory-utilization": "gpu-memory-utilization",
    "logging-config.log_level": "log-level",
    "logging-config.formatter": "log-format",
    "ngram-prompt-lookup-max": "speculative-config.prompt_lookup_max",
    "ngram-prompt-lookup-min": "speculative-config.prompt_lookup_min",
    "num-speculative-tokens": "speculative-config.num_speculative_tokens",
    "override-pooler-config": "pooler-config",
    "reasoning-config.reasoning_parser": "reasoning-parser",
    "rope-scaling": "hf-overrides.rope_scaling",
    "rope-theta": "hf-overrides.rope_theta",
    "spec-method": "speculative-config.method",
    "spec-model": "speculative-config.model",
    "spec-tokens": "speculative-config.num_speculative_tokens",
    "speculative-disable-by-batch-size": "speculative-config.disable_by_batch_size",
    "speculative-model": "speculative-config.model",
    "structured-outputs-config.reasoning_parser": "reasoning-parser",
}
"""Each takes a value, which goes to the setting on the right."""

OPPOSITES = {"enable-log-requests": "disable-log-requests"}

IGNORED = {
    "Lockstep chooses its own kernels": """
        attention-backend= attention-config= kernel-config= linear-backend= moe-backend= ir-op-priority=
        enable-flashinfer-autotune disable-cascade-attn enable-batch-sharded-sampling performance-mode=
        model-impl=auto|vllm|transformers enable-cumem-allocator allow-deprecated-quantization monokernel
    """,
    "there is no torch.compile, and CUDA graphs are captured unless `--enforce-eager` is set": """
        compilation-config= optimization-level= cudagraph-capture-sizes=... max-cudagraph-capture-size=
        cuda-graph-sizes=... max-seq-len-to-capture= max-context-len-to-capture= jit-monitor-mode= jit-monitor-verbose
    """,
    "GPUs always use NCCL": "disable-custom-all-reduce disable-nccl-for-dp-synchronization",
    "Ray places the ranks, and Lockstep connects them": """
        distributed-executor-backend= data-parallel-backend= data-parallel-size-local= data-parallel-address=
        data-parallel-rpc-port= master-addr= master-port= worker-use-ray engine-use-ray numa-bind numa-bind-nodes=...
        numa-bind-cpus=... max-parallel-loading-workers= enable-shm-tensor-arena shm-tensor-arena-slots=
        shm-tensor-arena-slot-mb=
    """,
    "groups always recover, within `--step-timeout` and `--recovery-timeout`": """
        enable-fault-tolerance fault-tolerance-config= distributed-timeout-seconds= cpu-distributed-timeout-seconds=
        data-parallel-supervisor-port= dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=
        dp-supervisor-probe-failure-threshold= dp-sync-interval= watchdog-config=
    """,
    "experts have fixed places on their stage's ranks, and their outputs join its all-reduce": """
        all2all-backend= enable-ep-weight-filter expert-placement-strategy= enable-eplb
        eplb-config= num-redundant-experts= eplb-window-size= eplb-step-interval= eplb-log-balancedness enable-dbo
        ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold= elastic-ep-max-dp-size=
    """,
    "the KV cache is split by heads": """
        decode-context-parallel-size= dcp-comm-backend= dcp-q-replicate dcp-kv-cache-interleave-size=
        cp-kv-cache-interleave-size=
    """,
    "prefill is always chunked": """
        enable-chunked-prefill max-num-partial-prefills= max-long-partial-prefills= prefill-schedule-interval=
        long-prefill-token-threshold-adaptive
    """,
    "planning is always one step ahead": """
        async-scheduling num-scheduler-steps= multi-step-stream-outputs num-lookahead-slots= scheduler-delay-factor=
        disable-async-output-proc
    """,
    "`--max-num-seqs` and `--max-num-batched-tokens` bound a step": "max-num-active-seqs= max-num-scheduled-tokens=",
    "a request's priority always counts": "scheduling-policy=",
    "a preempted sequence is computed again, not swapped": "swap-space= preemption-mode=",
    "Lockstep manages its KV blocks in one way, and names them by SHA-256": """
        watermark= scheduler-reserve-full-isl use-v2-block-manager disable-hybrid-kv-cache-manager
        prefix-caching-hash-algo= prefix-cache-retention-interval= prefix-match-unit= enable-extensible-kv-cache
    """,
    "the KV cache has 16 bits or more unless it is fp8": "kv-cache-dtype=bfloat16|float16",
    "an fp8 cache always has a scale for each head of each token": "calculate-kv-scales quantization-param-path=",
    "the checkpoint's Hugging Face config, tokenizer and weights are read": """
        load-format=hf|mistral|fastsafetensors|instanttensor|runai_streamer|npcache config-format=auto|hf|mistral
        tokenizer-mode=auto|hf|slow|mistral|deepseek_v32
    """,
    "each rank reads its own slices of only the files that it needs": """
        safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size=
        model-loader-extra-config= ignore-patterns=... pt-load-map-location= use-tqdm-on-load
    """,
    "a checkpoint's own code is never run": "code-revision=",
    "`--api-server-count` sets how many processes tokenize": """
        renderer-num-workers= tokenizer-pool-size= tokenizer-pool-type= tokenizer-pool-extra-config=
        disable-frontend-multiprocessing
    """,
    "grammars always use llguidance": """
        structured-outputs-config.backend= structured-outputs-config.disable_fallback guided-decoding-backend=
        guided-decoding-disable-fallback
    """,
    "Lockstep always does this": """
        enable-prompt-tokens-details enable-request-id-headers exclude-tools-when-tool-choice-none enable-offline-docs
        enable-reasoning
    """,
    "`--stream-period` spaces chunks, and a silent stream gets a comment every 10 s": """
        stream-interval= sse-keep-alive-interval=
    """,
    "replies have no `system_fingerprint`": "fingerprint-mode=full|hash|none",
    "images are prepared in one way, and no video or audio is read": """
        media-io-kwargs=
        trust-request-mm-kwargs mm-processor-cache-gb= mm-processor-cache-type= mm-processor-device=
        disable-mm-preprocessor-cache mm-hasher-algorithm= mm-shm-cache-max-object-size-mb= mm-encoder-tp-mode=
        enable-multimodal-encoder-data-parallel mm-encoder-attn-backend= mm-encoder-attn-dtype=
        mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= mm-encoder-fp8-scale-save-margin= mm-tensor-ipc=
        mm-ipc-gpu-memory-gb= mm-device-do-normalize interleave-mm-strings skip-mm-profiling disable-chunked-mm-input
        video-pruning-rate= video-pruning-method= ec-manager-config=
    """,
    "recurrent states are always float32": """
        mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-cache-philox-rounds= enable-mamba-cache-stochastic-rounding
    """,
    "Lockstep has its own kernels and caches for recurrent and sparse layers": """
        mamba-backend= mamba-ssu-algorithm= mamba-block-size= mamba-cache-mode= enable-mamba-shared-prefix-checkpoint
        use-replayssm replayssm-buffer-len= gdn-prefill-backend= kda-prefill-backend= kda-decode-backend=
        sparse-indexer-topk-backend=
    """,
    "it is for models that Lockstep does not serve": """
        kv-sharing-fast-prefill swa-bounded-replay enable-hc-sp engram-config= cohere-format= cohere-is-reasoning-model
        enable-flash-late-interaction
    """,
    "an adapter is sharded as its base is, and read from its files when it takes a slot": """
        max-cpu-loras= lora-dtype= fully-sharded-loras specialize-active-lora
    """,
    "an adapter that needs it is refused as it loads": """
        lora-extra-vocab-size= max-lora-cls-labels= enable-lora-bias enable-tower-connector-lora
        enable-mixed-moe-lora-format enable-moe-shared-loras
    """,
    "it only tunes a feature that is off": """
        max-prompt-adapters=
        max-prompt-adapter-token= offload-backend= offload-num-in-group= offload-prefetch-step= offload-params=...
        cpu-offload-params=... kv-offloading-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names=...
        sleep-mode-backend= enable-nccl-comm-suspend speculative-draft-tensor-parallel-size= speculative-max-model-len=
    """,
    "Ray Serve runs the HTTP server": "uvicorn-log-level=",
    "the only access log is the one that `--disable-log-requests` turns off": """
        disable-uvicorn-access-log disable-access-log-for-endpoints=
    """,
    "statistics are not logged": "disable-log-stats aggregate-engine-logging enable-logging-iteration-details",
    "prompts and replies are never logged": "enable-log-outputs enable-log-deltas max-log-len=",
    "`--log-level` and `--log-format` shape the log": """
        logging-config.configure_logging logging-config.pylogging_config_file= log-config-file= log-error-stack
    """,
    "the metrics and the spans of a trace are fixed": """
        show-hidden-metrics-for-version= kv-cache-metrics kv-cache-metrics-sample= cudagraph-metrics enable-mfu-metrics
        custom-histogram-buckets= collect-detailed-traces=... enable-server-load-tracking
    """,
    "there is no profiler": "profiler-config= enable-layerwise-nvtx-tracing ray-workers-use-nsight",
    "vLLM's variables are not checked": "fail-on-environ-validation",
}
"""These change no result. Where values are listed, only those are ignored."""

REFUSED = {
    "a prompt is not split among ranks by position": "prefill-context-parallel-size=1",
    "one command runs every node: start Ray on each, and pass `--address`": """
        nnodes=1 node-rank=0 headless data-parallel-rank= data-parallel-start-rank=0 data-parallel-hybrid-lb
        data-parallel-external-lb data-parallel-multi-port-external-lb
    """,
    "groups are added and removed whole: use `--max-data-parallel-size`": "enable-elastic-ep",
    "choose the GPUs with CUDA_VISIBLE_DEVICES": "device-ids=",
    "only LoRA adapters are served, each whole and by its name: use `--lora-modules`": """
        default-mm-loras= qlora-adapter-name-or-path= enable-prompt-adapter prompt-adapters=... lora-target-modules=...
        long-lora-scaling-factors=...
    """,
    "use `--runner pooling`, or `--convert`": "task=auto|generate",
    "only causal models generate text": "diffusion-config= attention-config.use_non_causal mm-encoder-only",
    "no local file or embedding is read": "allowed-local-media-path= enable-mm-embeds enable-prompt-embeds",
    "weights stay on the device: use more ranks, or `--quantization`": "cpu-offload-gb=0 offload-group-size=0",
    "the KV cache stays within its group": """
        kv-transfer-config= kv-events-config= kv-offloading-size=0 ec-transfer-config=
    """,
    "the KV cache is `auto` or `fp8`, which is e4m3, in every layer": """
        kv-cache-dtype=auto|fp8|fp8_e4m3|fp8_per_token_head kv-cache-dtype-skip-layers=...
    """,
    "use `--quantization` and `--dtype`, which apply to the whole model": """
        quantization-config= override-attention-dtype=
    """,
    "the model's own config.json is read: change it with `--hf-overrides`": "hf-config-path= config-format=",
    "the checkpoint's Hugging Face tokenizer is always loaded: name another with `--tokenizer`": """
        tokenizer-mode= skip-tokenizer-init tokens-only
    """,
    "Ray would store and show it: set HF_TOKEN on every node": "hf-token=true",
    "Lockstep runs no plug-in code": """
        middleware= tool-parser-plugin= reasoning-parser-plugin= structured-outputs-config.reasoning_parser_plugin=
        io-processor-plugin= logits-processors=... logits-processor-pattern= worker-cls=auto worker-extension-cls=
        scheduler-cls= model-class-overrides= model-impl=
    """,
    "it is for other hardware": "additional-config= override-neuron-config=",
    "a server cannot be suspended, nor its weights changed": """
        enable-sleep-mode weight-transfer-config= checkpoint-prepare-on-startup
    """,
    "a token has at most 20 logprobs, taken before any sampling setting": "max-logprobs=20 logprobs-mode=raw_logprobs",
    "the sampler has no such mode": "use-fp64-gumbel enable-trace-replay watermark-config=",
    "replies have no such field": """
        enable-return-routed-experts return-sampling-mask aux-output-config= enable-per-request-metrics
        per-request-spec-decode-metrics= fingerprint-mode= fingerprint-value=
    """,
    "the role of a reply is always `assistant`": "response-role=assistant",
    "a template gets each message's content as a string": "chat-template-content-format=auto|string",
    "a request cannot bring a template: use `--chat-template`": "trust-request-chat-template",
    "each request says how strict its tools are, and how much to reason": """
        tool-strict-level=auto anthropic-disabled-thinking-effort=auto
    """,
    "the client runs the tools": "tool-server=",
    "`--reasoning-parser` decides how reasoning is marked": "reasoning-config=",
    "a grammar follows the request's schema, and starts after any reasoning": """
        structured-outputs-config= guided-decoding-disable-any-whitespace guided-decoding-disable-additional-properties
    """,
    "limit the queue with `--max-waiting-seqs`": "max-num-queued-reqs= max-num-queued-tokens=",
    "there are no such routes": "enable-scale-out enable-tokenizer-info-endpoint",
    "gRPC is Lockstep's own service, on `--grpc-port`": "grpc",
    "Ray Serve's HTTP server has no such option: put a proxy in front": """
        uds= ssl-ca-certs= ssl-cert-reqs=0 ssl-ciphers= enable-ssl-refresh h11-max-incomplete-event-size=4194304
        h11-max-header-count=256
    """,
}
"""A switch that is off, an empty value and the values that are listed ask for nothing, and are accepted."""
