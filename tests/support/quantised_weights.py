"""Random weights in every form of `Quantised`, with their values worked out apart from it."""

import torch

from specfleet_engine.kernels.quantised import Quantised

FORMS = {
    "int8 by rows": {"bits": 8, "group": 0},
    "int8 by rows, in order": {"bits": 8, "group": 0, "order": True},
    "int8 with zeros": {"bits": 8, "group": 96, "zeros": True},
    "int4": {"bits": 4, "group": 32},
    "int4 by rows": {"bits": 4, "group": 0},
    "int4 with zeros, in order": {"bits": 4, "group": 64, "zeros": True, "order": True},
    "levels": {"bits": 4, "group": 64, "levels": True},
    "fp8 by rows": {"bits": 8, "group": 0, "fp8": True},
    "fp8 in groups": {"bits": 8, "group": 192, "fp8": True},
}


def coded(outputs, inputs, bits, group, zeros=False, order=False, levels=False, fp8=False, seed=0):
    """The weight, and its values in float64, which are near 1 / sqrt(inputs)."""
    probability, group, top = torch.Generator().manual_seed(seed), group or inputs, 2 ** (bits - 1)
    codes = torch.randint(-top, top, (outputs, inputs), generator=probability, dtype=torch.int8)
    if fp8:
        codes = (torch.randn(outputs, inputs, generator=probability) ** 3 * 20).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.randn(outputs, inputs // group, generator=probability) / inputs**0.5 / (1 if levels else top)
    scales = scales.bfloat16().float()
    shifts = torch.randint(-top, top, scales.shape, generator=probability).float() if zeros else None
    table = torch.linspace(-1, 1, 16) ** 3 if levels else None
    places = torch.randperm(inputs, generator=probability) if order else None

    values = table[codes.long() + 8].double() if levels else codes.double()
    if zeros:
        values -= shifts.repeat_interleave(group, 1)
    values *= scales.repeat_interleave(group, 1)
    if order:
        values = torch.empty_like(values).index_copy_(1, places, values)
    return Quantised(codes, scales, bits, shifts, table, places), values
