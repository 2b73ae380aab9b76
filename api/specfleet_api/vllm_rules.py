"""What a runtime cannot honour. The API server checks each rule in CEL, and the operator in Python."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from specfleet_api.validation import Rule
from specfleet_api.vllm import FLAG_MESSAGE, is_allowed_flag

_MODEL = r"(/|s3://|oci://).*|\w[-.\w]*(/[-.\w]+)?"
"""A folder, a URL that the plugin fetches, or a hub id.

vLLM would take other names as a flag, or as a bucket to read with the node's identity.
"""


class _Need(NamedTuple):
    """Something that must be true of a spec, in CEL and in Python, and what to write if it is not."""

    cel: str
    holds: Callable[[Any], object]
    message: str


_NEEDS = {
    "Specfleet": (
        _Need(
            "!has(self.vllm) || !has(self.vllm.args) || size(self.vllm.args) == 0",
            lambda spec: not (spec.vllm and spec.vllm.args),
            "vllm.args needs runtime: vLLM; set that, or remove vllm.args",
        ),
        _Need(
            "self.target.pipelineParallel == 1",
            lambda spec: spec.target.pipeline_parallel == 1,
            "target.pipelineParallel needs runtime: vLLM; set that, or use target.tensorParallel",
        ),
    ),
    "vLLM": (
        _Need(
            f"self.target.model.matches(r'^({_MODEL})$')"
            f" && (!has(self.draft) || self.draft.model.matches(r'^({_MODEL})$'))",
            lambda spec: all(re.fullmatch(_MODEL, each.model, re.ASCII) for each in (spec.target, spec.draft) if each),
            "under vLLM, target.model and draft.model must each be a hub id, an absolute path, or an s3:// or"
            " oci:// URL",
        ),
        _Need(
            f"!has(self.target.adapters) || self.target.adapters.all(each, each.model.matches(r'^({_MODEL})$'))",
            lambda spec: all(re.fullmatch(_MODEL, each.model, re.ASCII) for each in spec.target.adapters or ()),
            "under vLLM, the model of each of target.adapters must be a hub id, an absolute path, or an s3:// or"
            " oci:// URL",
        ),
        # Every worker reads an adapter from the path that the leader names, and only the leader has a copy there.
        _Need(
            "self.target.nodes == 1 || !has(self.target.adapters) && !has(self.target.adapterSlots)",
            lambda spec: spec.target.nodes == 1 or not spec.target.slots,
            "under vLLM, adapters need a replica of one pod; set target.nodes to 1, or use runtime: Specfleet",
        ),
        # Its CPU runner fails in every stage but the last once it speculates, or if it has not compiled the model.
        _Need(
            "self.target.pipelineParallel == 1 || self.device == 'cuda'",
            lambda spec: spec.target.pipeline_parallel == 1 or spec.device == "cuda",
            "target.pipelineParallel needs GPUs; on a CPU, use target.tensorParallel",
        ),
        _Need(
            "self.target.quantization == 'none' || self.target.quantization == 'fp8' && self.device == 'cuda'",
            lambda spec: spec.target.quantization == "none" or _is_fp8_on_gpu(spec.target, spec),
            "vLLM rounds weights at load only to fp8, and on a GPU; remove target.quantization, and name a checkpoint"
            " that comes quantised",
        ),
        _Need(
            "!has(self.draft) || self.draft.quantization in ['auto', 'none']"
            " || self.draft.quantization == 'fp8' && self.device == 'cuda'",
            lambda spec: (
                not spec.draft or spec.draft.quantization in ("auto", "none") or _is_fp8_on_gpu(spec.draft, spec)
            ),
            "vLLM rounds weights at load only to fp8, and on a GPU; remove draft.quantization, and name a checkpoint"
            " that comes quantised",
        ),
        _Need(
            "!has(self.draft) || !has(self.draft.pool)",
            lambda spec: not spec.pool,
            "vLLM runs the draft in the engine's pod; remove draft.pool, or use runtime: Specfleet",
        ),
        _Need(
            "self.device == 'cuda' || has(self.image) || !self.?draft.?learning.?store.?url.hasValue()",
            lambda spec: spec.device == "cuda" or spec.image or not (spec.learning and spec.learning.store.url),
            "a bucket needs boto3, which vLLM's CPU build does not bring; use draft.learning.store.claimName, or name"
            " an image that has it",
        ),
        _Need(
            "self.device == 'cuda' || self.kvCache.dtype in ['auto', 'fp8']",
            lambda spec: spec.device == "cuda" or spec.kv_cache.dtype in ("auto", "fp8"),
            "on a CPU, vLLM has no int8 or fp4 KV cache; set kvCache.dtype to auto or fp8",
        ),
        _Need(
            "!has(self.kvCache.fullPrecisionLayers) || self.kvCache.fullPrecisionLayers.all(layer, layer >= 0)",
            lambda spec: all(layer >= 0 for layer in spec.kv_cache.full_precision_layers or ()),
            "vLLM counts layers only from the first; write kvCache.fullPrecisionLayers without negative numbers",
        ),
        _Need(
            "!has(self.kvCache.hostOffload) || self.device == 'cuda'",
            lambda spec: not spec.kv_cache.host_offload or spec.device == "cuda",
            "vLLM offloads KV only from a GPU; remove kvCache.hostOffload, and raise kvCache.size",
        ),
        _Need(
            "!has(self.kvCache.hostOffload) || self.kvCache.hostOffload.dtype == 'auto'",
            lambda spec: not spec.kv_cache.host_offload or spec.kv_cache.host_offload.dtype == "auto",
            "vLLM offloads KV in the pool's format; remove kvCache.hostOffload.dtype",
        ),
        _Need(
            "!has(self.kvCache.eviction)",
            lambda spec: not spec.kv_cache.eviction,
            "vLLM drops no tokens; remove kvCache.eviction, or use runtime: Specfleet",
        ),
        _Need(
            "self.batching.maxTokens >= self.batching.maxSequences"
            " && self.batching.maxTokens > self.speculation.maxK + 1",
            lambda spec: spec.batching.max_tokens >= max(spec.batching.max_sequences, spec.speculation.max_k + 2),
            "under vLLM, batching.maxTokens must be at least batching.maxSequences (256 unless set), and at least"
            " speculation.maxK (16 unless set) plus 2; raise it, or lower those",
        ),
    ),
}
"""By the runtime's name."""


def runtime_rules() -> list[Rule]:
    """The rules of a spec that keep it to what its runtime honours."""
    return [
        {"rule": f"self.runtime != '{runtime}' || ({need.cel})", "message": need.message}
        for runtime, needs in _NEEDS.items()
        for need in needs
    ]


def refusals(spec: Any) -> list[str]:
    """The messages with which the API server refuses this `Spec`, for those rules and for its `vllm.args`."""
    flags = (spec.vllm and spec.vllm.args) or ()
    return [
        *(need.message for need in _NEEDS[spec.runtime] if not need.holds(spec)),
        *(f"{flag!r:.80} {FLAG_MESSAGE}" for flag in flags if not is_allowed_flag(flag)),
    ]


def _is_fp8_on_gpu(model: Any, spec: Any) -> bool:
    return bool(model.quantization == "fp8" and spec.device == "cuda")
