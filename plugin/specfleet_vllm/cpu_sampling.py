"""Repairs how vLLM 0.32's CPU build verifies the drafts of a request that samples.

Its C++ stand-in for a Triton kernel writes each token's temperature, top_p and top_k into a converted copy, so the
verifier reads uninitialised memory in their place, and replies do not follow the target's distribution. Its top_k
also ends the engine in a step that has no draft token.
"""

import importlib.util
from typing import Any


def repair() -> None:
    """Does nothing in a vLLM that lacks those stand-ins, or does not run on a CPU."""
    from vllm.platforms import current_platform

    if current_platform.is_cpu() and importlib.util.find_spec("vllm.utils.cpu_triton_utils"):
        from vllm.v1.sample import rejection_sampler

        rejection_sampler.expand_batch_to_tokens = expand_batch_to_tokens
        truncate = rejection_sampler.apply_top_k_top_p
        rejection_sampler.apply_top_k_top_p = lambda logits, k, p: truncate(logits, k, p) if len(logits) else logits


def expand_batch_to_tokens(
    x: Any, cu_num_tokens: Any, num_tokens: int, replace_from: int = 0, replace_to: int = 0
) -> Any:
    """Repeats each request's value for each of its draft tokens: [requests] to [num_tokens]."""
    counts = cu_num_tokens.diff(prepend=cu_num_tokens.new_zeros(1))
    return x.masked_fill(x == replace_from, replace_to).repeat_interleave(counts, output_size=num_tokens)
