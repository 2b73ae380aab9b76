"""Specs and flags for runtime vLLM, which the operator, the API server and vLLM's own parser are each asked about."""

from specfleet_api.vllm import OPTIONS, SWITCHES

VLLM = {"runtime": "vLLM"}
ON_CPU = VLLM | {"device": "cpu"}

ACCEPTED = {
    "defaults": VLLM,
    "cpu": ON_CPU | {"draft": {"model": "/models/small", "quantization": "none"}, "kvCache": {"dtype": "fp8"}},
    "every-field": VLLM
    | {
        "target": {
            "model": "org/model",
            "revision": "v2",
            "maxModelLen": 4096,
            "dtype": "float16",
            "quantization": "fp8",
            "tensorParallel": 4,
            "pipelineParallel": 3,
            "nodes": 3,
        },
        "draft": {"model": "org/small", "revision": "v3", "quantization": "fp8"},
        "speculation": {"maxK": 6},
        "kvCache": {
            "size": "3Gi",
            "memoryFraction": 0.8,
            "dtype": "int8",
            "fullPrecisionLayers": [0, 31],
            "prefixCaching": False,
            "hostOffload": {"size": "1536Mi"},
        },
        "batching": {"maxSequences": 64, "maxTokens": 2048},
        "tracing": {"endpoint": "http://otel.monitoring:4317"},
        "apiKeySecret": "key",
        "vllm": {"args": ["--reasoning-parser=qwen3", "--enforce-eager"]},
    },
    "stages-only": VLLM | {"target": {"model": "gpt2", "pipelineParallel": 2, "nodes": 2}, "kvCache": {"dtype": "fp4"}},
    "adapters": VLLM
    | {"target": {"model": "m", "adapters": [{"name": "sql", "model": "org/sql"}], "maxAdapterRank": 100}},
    "urls": ON_CPU
    | {
        "target": {
            "model": "s3://bucket/a b/",
            "servedName": "chat",
            "adapters": [{"name": "a", "model": "oci://r/a"}],
        },
        "draft": {"model": f"oci://registry.example.com:5000/team/draft:v1@sha256:{'0' * 64}"},
        "storageSecret": "store",
    },
    "smallest-step": VLLM | {"batching": {"maxSequences": 18, "maxTokens": 18}},
}

REFUSED = [
    ({"vllm": {"args": ["--enforce-eager"]}}, "vllm.args needs runtime: vLLM"),
    ({"target": {"model": "m", "pipelineParallel": 2}}, "pipelineParallel needs runtime: vLLM"),
    (ON_CPU | {"target": {"model": "m", "pipelineParallel": 2}}, "pipelineParallel needs GPUs"),
    (VLLM | {"target": {"model": "--trust-remote-code"}}, "a hub id, an absolute path"),
    (VLLM | {"draft": {"model": "org/model:Q4_0"}}, "a hub id, an absolute path"),
    (VLLM | {"target": {"model": "m", "adapters": [{"name": "a", "model": "./a"}]}}, "each of target.adapters"),
    (VLLM | {"target": {"model": "m", "adapters": [], "tensorParallel": 2, "nodes": 2}}, "a replica of one pod"),
    (VLLM | {"target": {"model": "m", "quantization": "int4"}}, "remove target.quantization"),
    (ON_CPU | {"target": {"model": "m", "quantization": "fp8"}}, "remove target.quantization"),
    (VLLM | {"draft": {"model": "d", "quantization": "int8"}}, "remove draft.quantization"),
    (ON_CPU | {"draft": {"model": "d", "quantization": "fp8"}}, "remove draft.quantization"),
    (VLLM | {"draft": {"model": "d", "pool": {}}}, "remove draft.pool"),
    (ON_CPU | {"draft": {"model": "d", "learning": {"store": {"url": "s3://bucket"}}}}, "needs boto3"),
    (ON_CPU | {"kvCache": {"dtype": "int8"}}, "set kvCache.dtype to auto or fp8"),
    (VLLM | {"kvCache": {"dtype": "fp8", "fullPrecisionLayers": [0, -1]}}, "without negative numbers"),
    (ON_CPU | {"kvCache": {"hostOffload": {"size": "1Gi"}}}, "remove kvCache.hostOffload,"),
    (VLLM | {"kvCache": {"hostOffload": {"size": "1Gi", "dtype": "fp8"}}}, "remove kvCache.hostOffload.dtype"),
    (VLLM | {"kvCache": {"eviction": {"policy": "H2O", "budget": 64}}}, "remove kvCache.eviction"),
    (VLLM | {"batching": {"maxTokens": 255}}, "at least batching.maxSequences"),
    (VLLM | {"batching": {"maxSequences": 1, "maxTokens": 17}}, "speculation.maxK (16 unless set) plus 2"),
]
"""Each with some words of the one message that refuses it."""

_VALUES = {
    "block-size": "32",
    "cpu-offload-gb": "1.5",
    "attention-backend": "TRITON_ATTN",
    "chat-template-content-format": "string",
    "logprobs-mode": "raw_logprobs",
    "mm-encoder-tp-mode": "data",
    "performance-mode": "throughput",
    "reasoning-parser": "qwen3",
    "safetensors-load-strategy": "eager",
    "scheduling-policy": "priority",
    "tool-call-parser": "llama3_json",
    "default-chat-template-kwargs": '{"enable_thinking": false}',
    "hf-overrides": '{"rope_parameters": {"factor": 4.0}}',
    "limit-mm-per-prompt": '{"image": 2}',
    "override-generation-config": '{"temperature": 0.6}',
    "load-format": "mistral",
    "chat-template": "/vllm-workspace/examples/tool_chat_template_llama3.1_json.jinja",
}
ALLOWED_FLAGS = (
    *(f"--{name}" for name in SWITCHES),
    *(
        f"--{name}={_VALUES.get(name, '2' if pattern.startswith('[0-9]') else 'auto')}"
        for pattern, names in OPTIONS.items()
        for name in names
    ),
)
"""Every flag on the list, with a value that vLLM takes."""

REFUSED_FLAGS = (
    # Code, files, ports and URLs.
    "--trust-remote-code",
    "--worker-extension-cls=os.system",
    "--scheduler-cls=a.B",
    "--middleware=a.b",
    "--tool-parser-plugin=/cache/hub/parser.py",
    "--reasoning-parser-plugin=parser",
    '--compilation-config={"backend": "a.b"}',
    "--config=/cache/hub/flags.yaml",
    "--allowed-local-media-path=/",
    "--allowed-media-domains=example.com",
    '--kv-events-config={"enable_kv_cache_events": true}',
    "--enable-sleep-mode",
    "--enable-prompt-embeds",
    "--enable-log-requests",
    # What the spec or the operator sets.
    "--port=9000",
    "--api-key=k",
    "--max-model-len=8",
    "--data-parallel-size=2",
    '--speculative-config={"method": "ngram"}',
    # A listed flag with a value that would grant something.
    "--chat-template=/proc/self/environ",
    "--chat-template=/models/../etc/a.jinja",
    "--chat-template={{ 1 }}",
    "--generation-config=/etc",
    "--load-format=pt",
    "--attention-backend=os.path",
    # Other spellings.
    "--trust",
    "--trust_remote_code",
    "--enforce_eager",
    "--enforce",
    "--hf-overrides.auto_map=a",
    "--seed",
    "--seed 1",
    "--seed=1 --trust-remote-code",
    "--seed=1\n",
    "--enforce-eager\n--trust-remote-code",
    "--enforce-eager=--trust-remote-code",
    "-O3",
    "org/model",
    "",
)
