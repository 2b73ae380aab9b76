"""Random weights in every form of `Quantised`, with their values computed independently of it."""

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


def random_quantised(outputs, inputs, bits, group, zeros=False, order=False, levels=False, fp8=False, seed=0):
    """Returns a `Quantised`, and its values in float64, which are near 1 / sqrt(inputs)."""
    generator = torch.Generator().manual_seed(seed)
    group = group or inputs
    code_limit = 2 ** (bits - 1)
    codes = torch.randint(-code_limit, code_limit, (outputs, inputs), generator=generator, dtype=torch.int8)
    if fp8:
        codes = (torch.randn(outputs, inputs, generator=generator) ** 3 * 20).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.randn(outputs, inputs // group, generator=generator) / inputs**0.5 / (1 if levels else code_limit)
    scales = scales.bfloat16().float()
    zero_points = torch.randint(-code_limit, code_limit, scales.shape, generator=generator).float() if zeros else None
    table = torch.linspace(-1, 1, 16) ** 3 if levels else None
    input_order = torch.randperm(inputs, generator=generator) if order else None

    values = table[codes.long() + 8].double() if levels else codes.double()
    if zeros:
        values -= zero_points.repeat_interleave(group, 1)
    values *= scales.repeat_interleave(group, 1)
    if order:
        values = torch.empty_like(values).index_copy_(1, input_order, values)
    return Quantised(codes, scales, bits, zeros=zero_points, levels=table, order=input_order), values
