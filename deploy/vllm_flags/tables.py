"""What vLLM's flags mean here. One that no table lists is Baton's own, or is unknown.

In IGNORED and REFUSED, `name` is a switch, `name=` takes a value, and `name=a|b` is only for those
values. A flag that both list is refused for its other values.
"""

RENAMED = {
    "ac": "attention-config",
    "cc": "compilation-config",
    "data-parallel": "data-parallel-size",
    "dcp": "decode-context-parallel-size",
    "device-memory-utilization": "gpu-memory-utilization",
    "disable-log-request": "disable-log-requests",
    "dp": "data-parallel-size",
    "dpa": "data-parallel-address",
    "dpb": "data-parallel-backend",
    "dpe": "data-parallel-external-lb",
    "dph": "data-parallel-hybrid-lb",
    "dpl": "data-parallel-size-local",
    "dpn": "data-parallel-rank",
    "dpp": "data-parallel-rpc-port",
    "dpr": "data-parallel-start-rank",
    "ep": "enable-expert-parallel",
    "n": "nnodes",
    "num-gpu-blocks-override": "num-blocks",
    "O": "optimization-level",
    "pcp": "prefill-context-parallel-size",
    "pp": "pipeline-parallel-size",
    "q": "quantization",
    "r": "node-rank",
    "rope-scaling": "hf-overrides.rope_scaling",
    "rope-theta": "hf-overrides.rope_theta",
    "sc": "speculative-config",
    "shutdown-timeout": "drain-seconds",
    "spec-tokens": "num-speculative-tokens",
    "tensor-parallel": "tensor-parallel-size",
    "tp": "tensor-parallel-size",
}

RENAMED_VALUES = {
    "dtype": {"half": "float16", "float": "float32"},
    "max-model-len": {"-1": "auto"},
    "tool-call-parser": {
        "glm45": "glm47",
        "granite4": "hermes",
        "llama4_json": "llama3_json",
        "qwen3_xml": "qwen3_coder",
    },
    "reasoning-parser": {"nano_v3": "nemotron_v3", "super_v3": "nemotron_v3"},
}

SIZES = ("max-model-len", "max-num-batched-tokens")
LISTS = ("api-key", "model-aliases", "served-model-name")
"""These take every word up to the next flag."""

IGNORED = {
    "Baton always does that": """
        enable-auto-tool-choice enable-chunked-prefill enable-prompt-tokens-details
        enable-reasoning enable-request-id-headers enable-tokenizer-info-endpoint
    """,
    "that is how Baton works anyway": """
        pipeline-parallel-size=1 decode-context-parallel-size=1 prefill-context-parallel-size=1
        runner=auto|generate task=auto|generate convert=auto|none model-impl=auto|vllm
        config-format=auto|hf logprobs-mode=raw_logprobs cpu-offload-gb=0 ssl-cert-reqs=0
        scheduling-policy=fcfs response-role=assistant seed=0 max-logprobs=20
    """,
    "Baton schedules its own steps": """
        async-scheduling num-scheduler-steps= long-prefill-token-threshold=
        max-num-partial-prefills= max-long-partial-prefills= stream-interval= performance-mode=
        enable-dbo dbo-decode-token-threshold= dbo-prefill-token-threshold= ubatch-size=
    """,
    "Baton picks its own kernels": """
        attention-backend= attention-config= kernel-config= moe-backend= linear-backend=
        mamba-backend= gdn-prefill-backend= all2all-backend= enable-flashinfer-autotune
        disable-cascade-attn disable-custom-all-reduce disable-nccl-for-dp-synchronization
        guided-decoding-backend=
    """,
    "Baton captures its own CUDA graphs, unless you pass --enforce-eager": """
        compilation-config= optimization-level= max-cudagraph-capture-size= max-seq-len-to-capture=
    """,
    "Baton lays out its own cache": """
        disable-hybrid-kv-cache-manager mamba-cache-mode= mamba-block-size=
        prefix-caching-hash-algo= enable-cumem-allocator
    """,
    "recurrent state is always float32": "mamba-cache-dtype= mamba-ssm-cache-dtype=",
    "experts stay on the ranks that loaded them": """
        enable-eplb eplb-config= expert-placement-strategy= enable-ep-weight-filter
    """,
    "Baton swaps nothing out; for a cache in host memory, use --host-blocks": "swap-space=",
    "Baton reads safetensors its own way": """
        load-format=auto|safetensors|fastsafetensors|runai_streamer|instanttensor
        safetensors-load-strategy= model-loader-extra-config= max-parallel-loading-workers=
        use-tqdm-on-load
    """,
    "the checkpoint says how it is quantized, and a 16-bit one stays as it is": """
        quantization=fp8|mxfp4|compressed-tensors|modelopt|modelopt_fp4|modelopt_mixed
    """,
    "Baton picks the tokenizer and the form of a message from the model": """
        tokenizer-mode=auto|hf|deepseek_v32|deepseek_v4 chat-template-content-format=
    """,
    "Baton has that parser built in, and doesn't run the file": """
        reasoning-parser-plugin=nano_v3_reasoning_parser.py|super_v3_reasoning_parser.py
    """,
    "Baton serves text only": """
        language-model-only limit-mm-per-prompt= skip-mm-profiling disable-chunked-mm-input
        mm-encoder-tp-mode= mm-encoder-attn-backend= mm-processor-cache-gb= mm-processor-cache-type=
        mm-processor-kwargs= media-io-kwargs= allowed-local-media-path=
    """,
    "Ray places the ranks; for several machines, start it on each and pass --address": """
        distributed-executor-backend= data-parallel-backend= nnodes= node-rank=0 master-addr=
        master-port= data-parallel-size-local= data-parallel-start-rank=0 data-parallel-address=
        data-parallel-rpc-port= data-parallel-hybrid-lb
    """,
    "a machine runs one router; for more machines, use --routers": "api-server-count=",
    "Baton has its own logs and metrics, with no prompt text": """
        disable-log-requests enable-log-requests disable-log-stats disable-uvicorn-access-log
        disable-access-log-for-endpoints= uvicorn-log-level= max-log-len= enable-log-outputs
        enable-server-load-tracking aggregate-engine-logging
    """,
    "Baton has no routes to sleep or wake": "enable-sleep-mode",
}  # fmt: skip

REFUSED = {
    "use --tensor-parallel-size or --data-parallel-size, which can span machines": """
        pipeline-parallel-size= prefill-context-parallel-size= cpu-offload-gb=
    """,
    "to divide the cache among the ranks, use --data-parallel-size": """
        decode-context-parallel-size=
    """,
    "run `ray start` on this machine, and `baton serve --address auto` once, on the head": """
        headless node-rank= data-parallel-rank= data-parallel-start-rank= data-parallel-external-lb
    """,
    "give each request a `seed`": "seed=",
    "give each request `chat_template_kwargs`, or set them in a --chat-template": """
        default-chat-template-kwargs=
    """,
    "set them in each request, or in the model's generation_config.json": """
        override-generation-config=
    """,
    "set `stream_options` in each request": "enable-force-include-usage",
    "use `logit_bias`, `bad_words` or a grammar in each request": "logits-processors=",
    "the limit is 20; leave it out": "max-logprobs=",
    "log-probabilities are the model's own, and labelled with text; leave it out": """
        logprobs-mode= return-tokens-as-token-ids
    """,
    "use --speculative mtp or --speculative ngram": "speculative-model= spec-model=",
    "use --quantization int8, or a checkpoint in FP8, NVFP4, MXFP4 or compressed-tensors' INT4": """
        quantization=awq|awq_marlin|gptq|gptq_marlin|gguf|bitsandbytes|experts_int8|moe_wna16|quark
    """,
    "use --num-blocks or --gpu-memory-utilization": "kv-cache-memory-bytes= kv-cache-memory=",
    "use --host-blocks": "kv-offloading-size= kv-offloading-backend=",
    "an FP8 cache takes its scales from the checkpoint; leave it out": "calculate-kv-scales",
    "Baton's routers follow the caches themselves; leave it out": "kv-events-config=",
    "Baton queues fairly, and ignores a request's `priority`; leave it out": "scheduling-policy=",
    "set CUDA_VISIBLE_DEVICES": "device-ids=",
    "set HF_TOKEN, or run `hf auth login`": "hf-token=",
    "every trace has all its stages, with --otlp-traces-endpoint": "collect-detailed-traces=",
    "give a model whose own folder has config.json, the tokenizer and safetensors weights": """
        tokenizer= tokenizer-mode= tokenizer-revision= code-revision= skip-tokenizer-init
        hf-config-path= config-format= load-format=
    """,
    "use --hf-overrides to change the model's config": "disable-sliding-window",
    "use --chat-template": "trust-request-chat-template response-role=",
    "merge the adapter into the weights": "enable-lora lora-modules= max-loras= max-lora-rank=",
    "Baton only generates text from text, with its own model code": """
        runner= task= convert= pooler-config= model-impl= enable-prompt-embeds enable-mm-embeds
    """,
    "Baton runs no plug-ins; leave out the parser's name too, and it follows the model": """
        tool-parser-plugin= reasoning-parser-plugin=
    """,
    "Baton runs no tools; let the client run them": "tool-server=",
    "let a proxy in front do that": """
        ssl-ca-certs= ssl-cert-reqs= ssl-ciphers= enable-ssl-refresh middleware= root-path= uds=
        allow-credentials allowed-methods= allowed-headers= disable-fastapi-docs
    """,
}  # fmt: skip
