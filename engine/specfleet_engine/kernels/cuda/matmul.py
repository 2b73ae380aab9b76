"""Matrix products: a Triton kernel for quantised weights and for passes of few rows, and cuBLAS for the rest.

With few rows a product only streams its weights. Ours starts to fetch them while the kernel before it still runs.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from specfleet_engine.kernels.cuda.activation import activate, activation_arguments
from specfleet_engine.kernels.cuda.device_info import DeviceInfo, launch_dependents, wait_for_previous
from specfleet_engine.kernels.cuda.kv_formats import from_e4m3
from specfleet_engine.kernels.cuda.rowwise import activate_parts
from specfleet_engine.kernels.interface import SILU, Activation
from specfleet_engine.kernels.quantised import Compact

_TILE_OUTPUTS = 64
_TILE_INPUTS = 128
"""The most inputs in a tile. It is halved until the tile fits shared memory."""
_STAGES = 4
"""The depth of Triton's software pipeline."""
_BLOCKS_PER_PROCESSOR = 1.8
"""A product is split along its inputs (split-K) until it has this many blocks for each multiprocessor."""
_MAX_PARTS = 8
"""The most parts of such a split."""
_MAX_STREAMING_ROWS = 64
"""With more rows of 16-bit weights, cuBLAS is as fast on an H100."""
_PREFETCH_LINES = tl.constexpr(8)
"""How many 128-byte cache lines of each output's weights are fetched ahead."""


class _Tile(NamedTuple):
    """How the kernel divides a product."""

    rows: int
    outputs: int
    inputs: int
    stages: int = _STAGES
    warps: int = 4


def matrix_arguments(device_info: DeviceInfo, matrix: Compact, tile_inputs: int) -> dict[str, object]:
    """The keyword arguments that describe a matrix to a kernel, which hands them on to `matmul_tile`."""
    weight = matrix.weight
    kind = "int4" if weight.dtype == torch.uint8 else "plain"
    if weight.dtype == torch.float8_e4m3fn:
        weight = weight.view(torch.uint8)  # Triton refuses the FP8 type on a GPU without FP8 instructions
        kind = "fp8" if device_info.capability >= 89 else "fp8 by bits"
    group = matrix.inputs // (1 if matrix.factors is None else matrix.factors.shape[-1])
    return {
        "weight": weight,
        "scales": matrix.scales,
        "factors": matrix.factors,
        "zeros": matrix.zeros,
        "levels": matrix.levels,
        "KIND": kind,
        "GROUP": group,
        "RUN": math.gcd(group, tile_inputs),
    }


def multiply(
    device_info: DeviceInfo, x: torch.Tensor, matrix: Compact, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Returns `x @ matrix.T` as [parts, rows, outputs] of float32, whose sum over the parts is the product.

    If `out` is given, the product is written to it in one part.
    """
    if _suits_our_kernel(device_info, x, matrix):
        return launch_product(device_info, x, matrix, out, gated=False)
    out = device_info.empty(1, len(x), len(matrix.weight)) if out is None else out
    device_info.gemm(x, matrix.weight, out[0])
    return out


def swiglu(device_info: DeviceInfo, x: torch.Tensor, matrix: Compact, activation: Activation = SILU) -> torch.Tensor:
    """Returns `activation(gate(x), up(x))`, as [rows, outputs / 2] in the dtype of `x`."""
    if _suits_our_kernel(device_info, x, matrix):
        return launch_product(device_info, x, matrix, None, gated=True, activation=activation)[0]
    return activate_parts(device_info, (x @ matrix.weight.T)[None], x.dtype, activation)


def _suits_our_kernel(device_info: DeviceInfo, x: torch.Tensor, matrix: Compact) -> bool:
    streaming = device_info.overlaps_kernels and x.dtype != torch.float32 and len(x) <= _MAX_STREAMING_ROWS
    return (streaming and matrix.weight.is_contiguous()) or matrix.scales is not None


def launch_product(
    device_info: DeviceInfo,
    x: torch.Tensor,
    matrix: Compact,
    out: torch.Tensor | None,
    gated: bool,
    activation: Activation = SILU,
) -> torch.Tensor:
    """Chooses the tile sizes and the number of parts, and launches our kernel."""
    x = x if matrix.order is None else x.index_select(1, matrix.order)
    rows, inputs = x.shape
    projections = 2 if gated else 1
    outputs = len(matrix.weight) // projections
    tile = _choose_tile(device_info, x, matrix, projections)
    grid = (triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs))
    steps = triton.cdiv(inputs, tile.inputs)
    parts = 1
    if out is None:
        blocks = _BLOCKS_PER_PROCESSOR * device_info.processors * _TILE_OUTPUTS / tile.outputs
        wanted_parts = 1 if gated else min(_MAX_PARTS, blocks / (grid[0] * grid[1]))
        while parts < wanted_parts and steps % (2 * parts) == 0:
            parts *= 2
        out = device_info.empty(parts, rows, outputs, dtype=x.dtype if gated else torch.float32)
    device_info.launch(
        _multiply,
        (*grid, parts),
        x,
        **matrix_arguments(device_info, matrix, tile.inputs),
        y=out,
        rows=rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
        PART_INPUTS=steps // parts * tile.inputs,
        TILE_ROWS=tile.rows,
        TILE_OUTPUTS=tile.outputs,
        TILE_INPUTS=tile.inputs,
        GATED=gated,
        **activation_arguments(activation),
        num_stages=tile.stages,
        num_warps=tile.warps,
    )
    return out


def _choose_tile(device_info: DeviceInfo, x: torch.Tensor, matrix: Compact, projections: int) -> _Tile:
    rows, inputs = x.shape
    if x.dtype == torch.float32:
        return _Tile(16, _TILE_OUTPUTS, 32)
    tile_rows = min(max(16, triton.next_power_of_2(rows)), 128)
    is_plain_int8 = matrix.weight.dtype == torch.int8 and matrix.factors is None
    if is_plain_int8 and device_info.capability == 90 and inputs >= 256:  # a draft's usual form, tuned on an H100
        if rows <= 16:
            return _Tile(tile_rows, 32, 256, stages=3, warps=2)
        if projections == 2 and rows <= 128:
            return _Tile(tile_rows, _TILE_OUTPUTS, _TILE_INPUTS, stages=6 if rows <= 32 else 3)
    tile_inputs = _TILE_INPUTS
    column_bytes = _STAGES * (_TILE_OUTPUTS * projections * matrix.weight.itemsize + tile_rows * x.itemsize)
    # Two blocks share a multiprocessor, unless one block's two projections of 16 bits keep the memory busy.
    room_bytes = device_info.shared_bytes // (1 if projections == 2 and matrix.scales is None else 2)
    while tile_inputs > 32 and (tile_inputs > inputs or tile_inputs * column_bytes > room_bytes):
        tile_inputs //= 2
    return _Tile(tile_rows, _TILE_OUTPUTS, tile_inputs)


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
    PART_INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (tile of rows, tile of outputs, part)."""
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    start = tl.program_id(2) * PART_INPUTS
    channel = (output % OUTPUTS).to(tl.int64)
    if OVERLAP:
        _prefetch_weights(weight, channel, start, KIND, INPUTS)
    wait_for_previous(OVERLAP)
    total, up = matmul_tile(
        x, row, row < rows, weight, scales, factors, zeros, levels, channel, start,
        KIND, GROUP, RUN, OUTPUTS, INPUTS, PART_INPUTS, TILE_INPUTS, GATED,
    )  # fmt: skip
    if GATED:
        total = activate(total, up, SLOPE, CUBIC, LIMIT, UP_OFFSET)
    launch_dependents(OVERLAP)
    at = (tl.program_id(2) * rows + row[None, :]) * OUTPUTS + output[:, None]
    tl.store(y + at, total, (row[None, :] < rows) & (output[:, None] < OUTPUTS))


@triton.jit
def _prefetch_weights(
    weight: tl.tensor, channel: tl.tensor, start: tl.tensor, KIND: tl.constexpr, INPUTS: tl.constexpr
) -> None:
    """Starts to bring each channel's first weights from `start` into the L2 cache."""
    PER_ELEMENT: tl.constexpr = 2 if KIND == "int4" else 1
    WIDTH: tl.constexpr = INPUTS // PER_ELEMENT
    LINE: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth
    column = tl.minimum(start // PER_ELEMENT + LINE * tl.arange(0, _PREFETCH_LINES), WIDTH - 1)
    lines = weight + channel[:, None] * WIDTH + column[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def matmul_tile(
    x: tl.tensor,
    row: tl.tensor,
    row_live: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    zeros: tl.tensor,
    levels: tl.tensor,
    channel: tl.tensor,
    start: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PART_INPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Multiplies `PART_INPUTS` inputs from `start`. Returns [channels, rows] of float32, and a gated matrix's up half.

    The weights are the left operand, whose tiles must be tall, so a pass of few rows wastes little.
    """
    total = tl.zeros((channel.shape[0], row.shape[0]), tl.float32)
    up = tl.zeros_like(total)
    for step in range(0, PART_INPUTS, TILE_INPUTS):
        first = start + step
        column = (first + tl.arange(0, TILE_INPUTS))[None, :]
        live = (column < INPUTS) | (INPUTS % TILE_INPUTS == 0)
        x_tile = tl.trans(tl.load(x + row[:, None] * INPUTS + column, live & row_live[:, None], 0.0))
        weight_tile = _load_weights(
            weight, factors, zeros, levels, channel, first, KIND, GROUP, RUN, INPUTS, TILE_INPUTS
        )
        total = tl.dot(weight_tile.to(x_tile.dtype), x_tile, total, input_precision="ieee")
        if GATED:
            weight_tile = _load_weights(
                weight, factors, zeros, levels, channel + OUTPUTS, first, KIND, GROUP, RUN, INPUTS, TILE_INPUTS
            )
            up = tl.dot(weight_tile.to(x_tile.dtype), x_tile, up, input_precision="ieee")
    if scales is not None:
        total *= tl.load(scales + channel)[:, None]
        if GATED:
            up *= tl.load(scales + OUTPUTS + channel)[:, None]
    return total, up


@triton.jit
def _load_weights(
    weight: tl.tensor,
    factors: tl.tensor,
    zeros: tl.tensor,
    levels: tl.tensor,
    channel: tl.tensor,
    first: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """Dequantises [channels, TILE_INPUTS], except for each channel's own scale.

    The tile falls into runs of `RUN` inputs that share a factor.
    """
    PER_BYTE: tl.constexpr = 2 if KIND == "int4" else 1
    column = (first // PER_BYTE + tl.arange(0, TILE_INPUTS // PER_BYTE))[None, :]
    live = (column < INPUTS // PER_BYTE) | (INPUTS % TILE_INPUTS == 0)
    values = tl.load(weight + channel[:, None] * (INPUTS // PER_BYTE) + column, live, 0)
    if KIND == "int4":
        nibbles = tl.interleave(values & 15, values >> 4)
        if levels is None:  # the bits 0x6400 | n are the float16 1024 + n, and the code is n - 8
            values = (nibbles.to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True) - tl.full((), 1032, tl.float16)
        else:
            values = tl.load(levels + nibbles.to(tl.int32))
    elif KIND != "plain":
        values = from_e4m3(values, KIND == "fp8")
    if factors is not None:
        group = tl.minimum(first + RUN * tl.arange(0, TILE_INPUTS // RUN), INPUTS - 1) // GROUP
        at = channel[:, None] * (INPUTS // GROUP) + group[None, :]
        runs = tl.reshape(values.to(tl.float32), (channel.shape[0], TILE_INPUTS // RUN, RUN))
        if zeros is not None:
            runs -= tl.load(zeros + at).to(tl.float32)[:, :, None]
        values = tl.reshape(runs * tl.load(factors + at).to(tl.float32)[:, :, None], (channel.shape[0], TILE_INPUTS))
    return values
