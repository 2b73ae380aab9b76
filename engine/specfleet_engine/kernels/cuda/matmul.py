"""Matrix products: cuBLAS, and our own kernel for quantised weights, which cuBLAS cannot multiply by 16-bit rows."""

import math

import torch
import triton
import triton.language as tl

from specfleet_engine.kernels.cuda.device_info import DeviceInfo, start_next, wait
from specfleet_engine.kernels.cuda.kv_formats import from_e4m3
from specfleet_engine.kernels.cuda.rowwise import activate
from specfleet_engine.kernels.quantised import Compact

_TILE_OUTPUTS, _TILE_INPUTS, _STAGES = 64, 128, 4
_BLOCKS_EACH, _MOST_PARTS = 1.8, 8
"""A product is split into parts until it has this many blocks for each processor."""

Matrix = Compact


def arguments(device_info: DeviceInfo, matrix: Matrix, tile_inputs: int) -> tuple[object, ...]:
    """What a kernel hands on to `tile`. FP8 goes as bytes, since Triton refuses the type on a GPU without it."""
    weight, kind = matrix.weight, "int4" if matrix.weight.dtype == torch.uint8 else "plain"
    if weight.dtype == torch.float8_e4m3fn:
        weight, kind = weight.view(torch.uint8), "fp8" if device_info.capability >= 89 else "fp8 by bits"
    group = matrix.inputs // (1 if matrix.factors is None else matrix.factors.shape[-1])
    return weight, *matrix[1:5], kind, group, math.gcd(group, tile_inputs)


def multiply(device_info: DeviceInfo, x: torch.Tensor, matrix: Matrix, out: torch.Tensor | None = None) -> torch.Tensor:
    """[parts, rows, outputs] of float32, whose sum is the product. `out` takes it in one part."""
    if matrix.scales is not None:
        return _launch(device_info, x, matrix, out, gated=False)
    out = device_info.empty(1, len(x), len(matrix.weight)) if out is None else out
    if x.is_cuda and x.dtype != torch.float32:
        torch.mm(x, matrix.weight.T, out_dtype=torch.float32, out=out[0])
    else:
        torch.mm(x.float(), matrix.weight.T.float(), out=out[0])
    return out


def swiglu(device_info: DeviceInfo, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    if matrix.scales is not None:
        return _launch(device_info, x, matrix, None, gated=True)[0]
    return activate(device_info, x @ matrix.weight.T)


def _launch(
    device_info: DeviceInfo, x: torch.Tensor, matrix: Matrix, out: torch.Tensor | None, gated: bool
) -> torch.Tensor:
    x = x if matrix.order is None else x.index_select(1, matrix.order)
    (rows, inputs), outputs, exact = x.shape, len(matrix.weight) // (1 + gated), x.dtype == torch.float32
    tile_rows, tile_inputs = (16, 32) if exact else (min(max(16, triton.next_power_of_2(rows)), 128), _TILE_INPUTS)
    column_bytes = _STAGES * (_TILE_OUTPUTS * (1 + gated) + tile_rows * x.itemsize)
    while tile_inputs > 32 and (tile_inputs > inputs or tile_inputs * column_bytes > device_info.shared_bytes / 2):
        tile_inputs //= 2
    grid = (triton.cdiv(rows, tile_rows), triton.cdiv(outputs, _TILE_OUTPUTS))
    steps, parts = triton.cdiv(inputs, tile_inputs), 1
    if out is None:
        wanted = 1 if gated else min(_MOST_PARTS, _BLOCKS_EACH * device_info.processors / (grid[0] * grid[1]))
        while parts < wanted and steps % (2 * parts) == 0:
            parts *= 2
        out = device_info.empty(parts, rows, outputs, dtype=x.dtype if gated else torch.float32)
    sizes = (outputs, inputs, steps // parts * tile_inputs, tile_rows, _TILE_OUTPUTS, tile_inputs, gated)
    device_info.launch(
        _multiply,
        (*grid, parts),
        x,
        *arguments(device_info, matrix, tile_inputs),
        out,
        rows,
        *sizes,
        num_stages=_STAGES,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    zeros: tl.tensor,
    levels: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    y: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STRETCH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    wait(OVERLAP)
    start = tl.program_id(2) * STRETCH
    line = (output % OUTPUTS).to(tl.int64)
    total = tile(
        x, row, row < rows, weight, scales, factors, zeros, levels, line, start,
        KIND, GROUP, RUN, OUTPUTS, INPUTS, STRETCH, TILE_INPUTS, GATED,
    )  # fmt: skip
    start_next(OVERLAP)
    at = (tl.program_id(2) * rows + row[None, :]) * OUTPUTS + output[:, None]
    tl.store(y + at, total, (row[None, :] < rows) & (output[:, None] < OUTPUTS))


@triton.jit
def tile(
    x: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    zeros: tl.tensor,
    levels: tl.tensor,
    line: tl.tensor,
    start: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STRETCH: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """[lines, rows]. Weights are the left operand, whose tiles must be tall, so a pass of few rows wastes little."""
    total = tl.zeros((line.shape[0], row.shape[0]), tl.float32)
    up = tl.zeros_like(total)
    for step in range(0, STRETCH, TILE_INPUTS):
        first = start + step
        column = (first + tl.arange(0, TILE_INPUTS))[None, :]
        live = (column < INPUTS) | (INPUTS % TILE_INPUTS == 0)
        xs = tl.trans(tl.load(x + row[:, None] * INPUTS + column, live & real[:, None], 0.0))
        ws = _weights(weight, factors, zeros, levels, line, first, KIND, GROUP, RUN, INPUTS, TILE_INPUTS)
        total = tl.dot(ws.to(xs.dtype), xs, total, input_precision="ieee")
        if GATED:
            ws = _weights(weight, factors, zeros, levels, line + OUTPUTS, first, KIND, GROUP, RUN, INPUTS, TILE_INPUTS)
            up = tl.dot(ws.to(xs.dtype), xs, up, input_precision="ieee")
    if scales is not None:
        total *= tl.load(scales + line)[:, None]
        if GATED:
            up *= tl.load(scales + OUTPUTS + line)[:, None]
    if GATED:
        total *= tl.sigmoid(total) * up
    return total


@triton.jit
def _weights(
    weight: tl.tensor,
    factors: tl.tensor,
    zeros: tl.tensor,
    levels: tl.tensor,
    line: tl.tensor,
    first: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """[lines, TILE_INPUTS], without each line's own scale. The tile falls into runs of inputs that share a factor."""
    EACH: tl.constexpr = 2 if KIND == "int4" else 1
    column = (first // EACH + tl.arange(0, TILE_INPUTS // EACH))[None, :]
    live = (column < INPUTS // EACH) | (INPUTS % TILE_INPUTS == 0)
    values = tl.load(weight + line[:, None] * (INPUTS // EACH) + column, live, 0)
    if KIND == "int4":
        nibbles = tl.interleave(values & 15, values >> 4)
        if levels is None:
            values = (nibbles.to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True) - tl.full((), 1032, tl.float16)
        else:
            values = tl.load(levels + nibbles.to(tl.int32))
    elif KIND != "plain":
        values = from_e4m3(values, KIND == "fp8")
    if factors is not None:
        group = tl.minimum(first + RUN * tl.arange(0, TILE_INPUTS // RUN), INPUTS - 1) // GROUP
        at = line[:, None] * (INPUTS // GROUP) + group[None, :]
        runs = tl.reshape(values.to(tl.float32), (line.shape[0], TILE_INPUTS // RUN, RUN))
        if zeros is not None:
            runs -= tl.load(zeros + at).to(tl.float32)[:, :, None]
        values = tl.reshape(runs * tl.load(factors + at).to(tl.float32)[:, :, None], (line.shape[0], TILE_INPUTS))
    return values
