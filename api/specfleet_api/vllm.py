"""Stock vLLM: its pinned images, and the flags that `spec.vllm.args` may hold.

A flag is listed only if no value of it loads code, reads a file or writes one, opens a port or a route, fetches a URL,
logs what users send, or sets what a field of the spec sets. It must be written in full, since vLLM's parser would also
take an abbreviation, underscores or a dotted key, and with `=`, so that it cannot take the next item as its value.
"""

import re

from specfleet_api.validation import Rule

VLLM_IMAGE = "vllm/vllm-openai:v0.36.0"
VLLM_CPU_IMAGE = "vllm/vllm-openai-cpu:v0.36.0"

SWITCHES = (
    "disable-custom-all-reduce",
    "disable-fastapi-docs",
    "disable-sliding-window",
    "disable-uvicorn-access-log",
    "enable-auto-tool-choice",
    "enable-expert-parallel",
    "enable-force-include-usage",
    "enable-prompt-tokens-details",
    "enable-request-id-headers",
    "enforce-eager",
    "exclude-tools-when-tool-choice-none",
    "language-model-only",
    "no-async-scheduling",
    "no-enable-flashinfer-autotune",
    "return-tokens-as-token-ids",
    "skip-mm-profiling",
)
"""The flags that take no value."""

OPTIONS = {
    r"[0-9][0-9.]*": (
        "block-size",
        "cpu-offload-gb",
        "long-prefill-token-threshold",
        "max-cudagraph-capture-size",
        "max-logprobs",
        "max-num-queued-reqs",
        "mm-processor-cache-gb",
        "optimization-level",
        "seed",
        "sse-keep-alive-interval",
        "stream-interval",
    ),
    # No dot, colon or slash, which would make it a class or a file.
    r"\w[-\w]*": (
        "attention-backend",
        "chat-template-content-format",
        "config-format",
        "logprobs-mode",
        "mamba-ssm-cache-dtype",
        "mm-encoder-tp-mode",
        "model-impl",
        "moe-backend",
        "performance-mode",
        "reasoning-parser",
        "safetensors-load-strategy",
        "scheduling-policy",
        "tokenizer-mode",
        "tool-call-parser",
    ),
    r"\{.*\}": ("default-chat-template-kwargs", "hf-overrides", "limit-mm-per-prompt", "override-generation-config"),
    r"(auto|vllm)": ("generation-config",),
    r"(safetensors|mistral)": ("load-format",),
    # The image's own templates, and those in a volume that the pod may mount.
    r"/(vllm-workspace/examples|mnt|models|data)(/\w[-.\w]*)+\.jinja": ("chat-template",),
}
"""The flags that take a value, by the pattern of that value."""

_PATTERN = "--({})".format("|".join([*SWITCHES, *(f"({'|'.join(names)})={value}" for value, names in OPTIONS.items())]))
FLAG_MESSAGE = (
    "is not a flag that vllm.args allows; write it in full as --flag or --flag=value, or use the spec's field for it."
    " The manual's page on pods lists the flags and their values"
)
FLAG_RULE: Rule = {"rule": f"self.matches(r'^{_PATTERN}$')", "message": FLAG_MESSAGE}


def is_allowed_flag(argument: str) -> bool:
    return re.fullmatch(_PATTERN, argument, re.ASCII) is not None
