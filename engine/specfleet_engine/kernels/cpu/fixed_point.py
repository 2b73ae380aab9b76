"""BF16 weights as 16-bit integers, which AVX2 multiplies faster than floats."""

import torch
from torch.nn import functional

GROUP = 128
"""Inputs whose products are summed in 32 bits, as in csrc/linear.c."""
_LONGEST, _LARGEST = 2**16 - GROUP, 2**15 - 1
"""Bounds on a group's Euclidean length, with room for rounding, and on one weight."""
_ROWS_AT_ONCE = 256


def to_fixed_point(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[outputs, inputs] of int16, and a float32 scale for each output.

    Scales are powers of two, so only the weights that are tiny beside their row's others lose any bits.
    """
    numbers, scales = torch.empty_like(weight, dtype=torch.int16), torch.empty(len(weight))
    for part, rounded, scale in zip(*(whole.split(_ROWS_AT_ONCE) for whole in (weight, numbers, scales)), strict=True):
        wide = part.float()
        groups = functional.pad(wide, (0, -wide.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
        least = torch.maximum(groups.norm(dim=2).amax(dim=1) / _LONGEST, wide.abs().amax(dim=1) / _LARGEST)
        scale.copy_(least.clamp_min(1e-20).log2().ceil().exp2())
        rounded.copy_(wide.div_(scale[:, None]).round_())
    return numbers, scales
