"""`quant_method: fp8`, in which Qwen and DeepSeek publish. Its scales for activations and KV are ignored."""

from typing import Any

import torch

from specfleet_engine.checkpoint.quantization import base
from specfleet_engine.checkpoint.quantization.storage import Storage
from specfleet_engine.kernels.quantised import Quantised

BLOCK = (128, 128)
"""The outputs and the inputs that usually share a scale."""


class Fp8:
    """Reads e4m3 weights, with a scale for each block or for the whole matrix."""

    markers = ("weight_scale_inv", "weight_scale")
    """In spite of its name, `weight_scale_inv` multiplies the codes, as `weight_scale` does."""

    def __init__(self, settings: dict[str, Any]) -> None:
        for key in ("expert_dtype", "store_dtype"):
            base.one_of(settings, key, ("fp8",), "fp8")
        base.one_of(settings, "fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
        has_blocks = settings.get("weight_block_size") is not None
        self._block = base.block_size(settings, "weight_block_size") if has_blocks else BLOCK
        self._storage = Storage("fp8-e4m3", 8, self._block[1] if has_blocks else None)
        listed = base.names(settings, "modules_to_not_convert") + base.names(settings, "ignored_layers")
        self._left_out = base.LeftOut([base.HEAD, *listed])

    def storage(self, module: str) -> Storage | None:
        return None if module in self._left_out else self._storage

    def read(self, tensors: base.Tensors, module: str, outputs: int, inputs: int) -> Quantised:
        marker = next(marker for marker in self.markers if f"{module}.{marker}" in tensors)
        scales = tensors.get(f"{module}.{marker}", (*base.FLOATS, torch.float8_e8m0fnu))
        codes = tensors.get(f"{module}.weight", (torch.float8_e4m3fn,), (outputs, inputs))
        return in_blocks(codes, scales, (outputs, inputs) if scales.numel() == 1 else self._block)


def in_blocks(codes: torch.Tensor, scales: torch.Tensor, block: tuple[int, int]) -> Quantised:
    """Builds a matrix from one scale for each `block` of (outputs, inputs). The last blocks may be short.

    Writers differ in which axes of length 1 they give the scales.
    """
    outputs, inputs = codes.shape
    block_outputs, block_inputs = block
    grid = [-(-outputs // block_outputs), -(-inputs // block_inputs)]
    if list(scales.squeeze().shape) != [side for side in grid if side != 1]:
        raise ValueError(f"its scales are {list(scales.shape)}, but its configuration gives {grid}")
    by_output = scales.float().reshape(grid)[torch.arange(outputs) // block_outputs]
    return Quantised.in_groups(codes, by_output, block_inputs, bits=8)
