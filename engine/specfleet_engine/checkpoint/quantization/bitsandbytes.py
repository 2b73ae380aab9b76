"""bitsandbytes in 4 bits: NF4 and FP4."""

import json
import math
from typing import Any

import torch

from specfleet_engine.checkpoint.quantization import base
from specfleet_engine.checkpoint.quantization.storage import Storage
from specfleet_engine.kernels.quantised import Quantised

_STORAGE = Storage("bitsandbytes", 4, 64)
"""The configuration does not give the block size, and transformers writes no other."""
_BYTES = (torch.uint8,)


class BitsAndBytes:
    """Reads 4-bit codes that index a table of 16 levels, with one scale (`absmax`) for each block of weights."""

    markers = ("weight.absmax",)

    def __init__(self, settings: dict[str, Any]) -> None:
        if not settings.get("load_in_4bit"):
            raise base.NotImplementedSetting("load_in_4bit is not set, and bitsandbytes is supported only in 4 bits")
        self._kind = base.one_of(settings, "bnb_4bit_quant_type", ("nf4", "fp4"), "fp4")
        self._left_out = base.names(settings, "llm_int8_skip_modules") or [base.HEAD]

    def storage(self, module: str) -> Storage | None:
        return None if any(f".{part}." in f".{module}." for part in self._left_out) else _STORAGE

    def read(self, tensors: base.Tensors, module: str, outputs: int, inputs: int) -> Quantised:
        name = f"{module}.weight"
        count = outputs * inputs
        state = json.loads(tensors.get(f"{name}.quant_state.bitsandbytes__{self._kind}", _BYTES).numpy().tobytes())
        # bnb_4bit_quant_storage may label the bytes as another dtype.
        pairs = tensors.get(name, (*_BYTES, torch.int8, *base.FLOATS)).flatten().view(torch.uint8)
        if state["shape"] != [outputs, inputs] or 2 * len(pairs) != count:
            raise ValueError(f"it is {state['shape']} in {len(pairs)} bytes, but config.json gives {[outputs, inputs]}")
        codes = base.signed(torch.stack([pairs >> 4, pairs & 15], dim=1).view(outputs, inputs), 4)
        block = _size(state, "blocksize")
        scales = _scales(tensors, name, state, -(-count // block))
        # Blocks run on from one row into the next, so the groups within a row have gcd(block, inputs) weights.
        scales = scales[torch.arange(0, count, math.gcd(block, inputs)) // block].view(outputs, -1)
        return Quantised(codes, scales, 4, levels=tensors.get(f"{name}.quant_map", base.FLOATS, (16,)).float())


def _scales(tensors: base.Tensors, name: str, state: dict[str, Any], blocks: int) -> torch.Tensor:
    """Reads each block's scale. With double quantisation, the scales are themselves 8-bit codes in blocks."""
    if "nested_blocksize" not in state:
        return tensors.get(f"{name}.absmax", base.FLOATS, (blocks,)).float()
    size = _size(state, "nested_blocksize")
    levels = tensors.get(f"{name}.nested_quant_map", base.FLOATS, (256,)).float()
    outer = tensors.get(f"{name}.nested_absmax", base.FLOATS, (-(-blocks // size),)).float()
    codes = tensors.get(f"{name}.absmax", _BYTES, (blocks,))
    return levels[codes.long()] * outer[torch.arange(blocks) // size] + float(state["nested_offset"])


def _size(state: dict[str, Any], key: str) -> int:
    """Reads a block size, which is a power of two from 32 to 4096."""
    return int(base.one_of(state, key, tuple(32 << power for power in range(8))))
