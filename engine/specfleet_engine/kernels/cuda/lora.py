"""Adds each row's low-rank update to a matrix product, in two launches of fixed shape.

Both take tiles of rows, once for each slot. A block whose slot has no row in its tile reads no weight.
"""

import math

import torch
import triton
import triton.language as tl

from specfleet_engine.kernels.cuda.device_info import DeviceInfo, launch_dependents, load_sum, wait_for_previous
from specfleet_engine.kernels.interface import Lora

_TILE_RANKS = 16
_TILE_INPUTS = 128
_MAX_TILE_OUTPUTS = 128
_SPLITS = 8
"""The first product is split along its inputs into this many parts, since it has few outputs to share among blocks."""


def add_update(
    device_info: DeviceInfo, x: torch.Tensor, lora: Lora, adapters: torch.Tensor, product: torch.Tensor
) -> None:
    """Adds `x @ a.T @ b` to `product`, which is [rows, outputs] of float32. `adapters` has each row's slot."""
    (rows, inputs) = x.shape
    (slots, parts, max_rank, _) = lora.a.shape
    tile_rows = 16 if rows <= 128 or x.dtype == torch.float32 else 64
    row_tiles = triton.cdiv(rows, tile_rows)
    steps = triton.cdiv(inputs, _TILE_INPUTS)
    splits = min(_SPLITS, steps)
    low = device_info.empty(splits, rows, parts * max_rank)
    sizes = {"PARTS": parts, "MAX_RANK": max_rank, "TILE_ROWS": tile_rows, "TILE_RANKS": _TILE_RANKS}
    device_info.launch(
        _shrink,
        (row_tiles, splits * parts * max_rank // _TILE_RANKS, slots),
        x,
        lora.a,
        lora.ranks,
        adapters,
        low,
        rows,
        INPUTS=inputs,
        SPLIT_INPUTS=triton.cdiv(steps, splits) * _TILE_INPUTS,
        TILE_INPUTS=_TILE_INPUTS,
        **sizes,
    )
    tile_outputs = math.gcd(_MAX_TILE_OUTPUTS, *lora.widths)  # so that a tile lies in one part
    outputs = sum(lora.widths)
    device_info.launch(
        _expand,
        (row_tiles, outputs // tile_outputs, slots),
        low,
        lora.b,
        lora.ranks,
        adapters,
        product,
        rows,
        OUTPUTS=outputs,
        FIRST_END=lora.widths[0],
        SECOND_END=sum(lora.widths[:2]),
        SPLITS=splits,
        TILE_OUTPUTS=tile_outputs,
        **sizes,
    )


@triton.jit
def _rows_of_slot(adapters: tl.tensor, rows: tl.tensor, TILE_ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the rows of this block's tile, and a mask of those that have its slot."""
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    return row, tl.load(adapters + row, row < rows, 0) == tl.program_id(2) + 1


@triton.jit(do_not_specialize=["rows"])
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    adapters: tl.tensor,
    low: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    SPLIT_INPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes `x @ a.T` to `low`, [splits, rows, parts * max_rank]. The grid is (tile of rows, tile of `low`, slot)."""
    WIDTH: tl.constexpr = PARTS * MAX_RANK
    launch_dependents(OVERLAP)
    wait_for_previous(OVERLAP)
    row, live = _rows_of_slot(adapters, rows, TILE_ROWS)
    index = tl.program_id(2).to(tl.int64)
    split = tl.program_id(1) * TILE_RANKS // WIDTH
    first = tl.program_id(1) * TILE_RANKS % WIDTH
    rank = tl.load(ranks + index * PARTS + first // MAX_RANK)
    if (tl.max(live.to(tl.int32), 0) > 0) & (first % MAX_RANK < rank):
        channel = first + tl.arange(0, TILE_RANKS)
        total = tl.zeros((TILE_ROWS, TILE_RANKS), tl.float32)
        for step in range(0, SPLIT_INPUTS, TILE_INPUTS):
            column = (split * SPLIT_INPUTS + step + tl.arange(0, TILE_INPUTS))[None, :]
            x_tile = tl.load(x + row[:, None] * INPUTS + column, live[:, None] & (column < INPUTS), 0.0)
            a_tile = tl.load(a + (index * WIDTH + channel[:, None]) * INPUTS + column, column < INPUTS, 0.0)
            total = tl.dot(x_tile, tl.trans(a_tile), total, input_precision="ieee")
        tl.store(low + (split * rows + row[:, None]) * WIDTH + channel, total, live[:, None])


@triton.jit(do_not_specialize=["rows"])
def _expand(
    low: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    adapters: tl.tensor,
    product: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    FIRST_END: tl.constexpr,
    SECOND_END: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Adds `low @ b` to `product`. The grid is (tile of rows, tile of outputs, slot)."""
    WIDTH: tl.constexpr = PARTS * MAX_RANK
    launch_dependents(OVERLAP)
    wait_for_previous(OVERLAP)
    row, live = _rows_of_slot(adapters, rows, TILE_ROWS)
    index = tl.program_id(2).to(tl.int64)
    first_output = tl.program_id(1) * TILE_OUTPUTS
    part = (first_output >= FIRST_END).to(tl.int32) + (first_output >= SECOND_END).to(tl.int32)
    rank = tl.load(ranks + index * PARTS + part).to(tl.int32)
    if (tl.max(live.to(tl.int32), 0) > 0) & (rank > 0):
        output = first_output + tl.arange(0, TILE_OUTPUTS)
        at = product + row[:, None] * OUTPUTS + output
        total = tl.load(at, live[:, None], 0.0)
        for first in range(0, rank, TILE_RANKS):
            channel = first + tl.arange(0, TILE_RANKS)
            low_tile = load_sum(
                low + row[:, None] * WIDTH + part * MAX_RANK + channel, live[:, None], rows * WIDTH, SPLITS
            )
            b_tile = tl.load(b + (index * MAX_RANK + channel[:, None]) * OUTPUTS + output)
            total = tl.dot(low_tile.to(b_tile.dtype), b_tile, total, input_precision="ieee")
        tl.store(at, total, live[:, None])
