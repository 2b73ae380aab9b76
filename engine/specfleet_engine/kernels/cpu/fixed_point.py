"""Converts bfloat16 weights to 16-bit fixed point, which AVX2 multiplies faster than floats."""

import torch
from torch.nn import functional

_SUM_INPUTS = 128
"""The size of a group of inputs whose products are summed in 32 bits, as in csrc/linear.c."""
_MAX_GROUP_NORM = 2**16 - _SUM_INPUTS
"""The bound on a group's Euclidean norm that keeps its sum from overflowing, with room for rounding."""
_MAX_WEIGHT = 2**15 - 1
"""The largest int16."""
_CHUNK_ROWS = 256
"""Rows that are converted at once, which bounds the float32 copy."""


def to_fixed_point(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns [outputs, inputs] of int16, and a float32 scale for each output.

    Scales are powers of two, so only weights that are tiny beside the others in their row lose any bits.
    """
    integers = torch.empty_like(weight, dtype=torch.int16)
    scales = torch.empty(len(weight))
    for part, rounded, scale in zip(*(whole.split(_CHUNK_ROWS) for whole in (weight, integers, scales)), strict=True):
        wide = part.float()
        groups = functional.pad(wide, (0, -wide.shape[1] % _SUM_INPUTS)).unflatten(1, (-1, _SUM_INPUTS))
        min_scale = torch.maximum(
            groups.norm(dim=2).amax(dim=1) / _MAX_GROUP_NORM, wide.abs().amax(dim=1) / _MAX_WEIGHT
        )
        scale.copy_(min_scale.clamp_min(1e-20).log2().ceil().exp2())
        rounded.copy_(wide.div_(scale[:, None]).round_())
    return integers, scales
