"""MXFP4, in which gpt-oss keeps its experts."""

from typing import Any

import torch

from specfleet_engine.checkpoint.quantization import base
from specfleet_engine.checkpoint.quantization.storage import Storage
from specfleet_engine.kernels.quantised import Quantised

BLOCK = 32
"""How many inputs share a scale."""
_STORAGE = Storage("mxfp4", 4, BLOCK)
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
"""What the three low bits of an E2M1 code stand for. The fourth is the sign."""
_LEVEL_UNIT = 8
"""`Quantised.levels` lie within 1. Dividing them by a power of two loses nothing."""


class Mxfp4:
    """Says which modules are MXFP4. Only a layer's stacked experts can be, and `decode` reads one of them."""

    markers = ("weight_blocks",)

    def __init__(self, settings: dict[str, Any]) -> None:
        self._left_out = base.LeftOut(base.names(settings, "modules_to_not_convert"))

    def storage(self, module: str) -> Storage | None:
        return _STORAGE if ".experts." in module and module not in self._left_out else None

    def read(self, tensors: base.Tensors, module: str, outputs: int, inputs: int) -> Quantised:
        raise ValueError("only stacked experts may be MXFP4")


def decode(blocks: torch.Tensor, exponents: torch.Tensor) -> Quantised:
    """Reads one matrix from `blocks` of [outputs, groups, 16] bytes and `exponents` of [outputs, groups] bytes.

    A byte of a block has the even input in its low half.
    """
    codes = base.signed(torch.stack([blocks & 15, blocks >> 4], dim=3).flatten(1), 4)
    scales = exponents.view(torch.float8_e8m0fnu).float() * _LEVEL_UNIT
    # A block of zeros may have any exponent, and a large one would push its row's other scales out of float16's range.
    scales *= (blocks & 0x77).amax(dim=2) > 0
    magnitudes = torch.tensor(_MAGNITUDES) / _LEVEL_UNIT
    return Quantised(codes, scales, bits=4, levels=torch.cat([magnitudes, -magnitudes]))
