"""Repairs how vLLM 0.32's CPU build mixes LoRA adapters with the base model in one batch.

It marks a token of the base model with the slot -1, and then indexes the adapters' weights with that. So such a token
gets the adapter in the last slot.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.platforms import current_platform

_NO_SLOT = -1


def repair() -> None:
    """Does nothing in a vLLM that is right, or does not run on a CPU."""
    if not current_platform.is_cpu():
        return
    from vllm.lora.ops.torch_ops import lora_ops
    from vllm.lora.punica_wrapper import punica_cpu

    output = torch.zeros(1, 1)
    lora_ops.bgmv_expand(torch.ones(1, 1), torch.ones(1, 1, 1), output, torch.tensor([_NO_SLOT]))
    if not output.any():
        return
    for name in ("bgmv_expand", "bgmv_expand_slice"):
        repaired = _sparing_base_tokens(getattr(lora_ops, name))
        for module in (lora_ops, punica_cpu):
            setattr(module, name, repaired)


def _sparing_base_tokens(expand: Callable[..., None]) -> Callable[..., None]:
    def repaired(inputs: Any, weights: Any, output: Any, slots: Any, *rest: Any, **keywords: Any) -> None:
        expand(inputs.masked_fill((slots == _NO_SLOT)[:, None], 0), weights, output, slots, *rest, **keywords)

    return repaired
