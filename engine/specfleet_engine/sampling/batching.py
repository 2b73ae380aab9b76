"""Addresses many requests' logits at once, in pieces of bounded size, without waiting for the device."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

PIECE_LOGITS = 12 * 2**20
"""The most logits in a piece of whole rows. Each takes up to 8 bytes of temporary memory, so a piece takes 96 MiB."""
PIECE_CELLS = 2**20
"""The most cells in a piece of blocks. Each takes under 100 bytes of temporary memory."""


def upload(parts: Sequence[ArrayLike], length: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Joins flat `parts`, of `length` values in all, and queues their copy to the device."""
    # PyTorch reuses pinned memory, but not before the copy from it has run.
    staging = torch.empty(length, dtype=dtype, pin_memory=device.type == "cuda")
    np.concatenate(parts, out=staging.numpy())
    return staging.to(device, non_blocking=True)


def row_pieces(num_rows: int, vocabulary: int) -> list[slice]:
    """Cuts whole rows into pieces of at most `PIECE_LOGITS` logits."""
    piece_rows = max(1, PIECE_LOGITS // vocabulary)
    return [slice(start, start + piece_rows) for start in range(0, num_rows, piece_rows)]


class Block(NamedTuple):
    """The logits of some distinct tokens in consecutive rows. Each is a cell, and cells are numbered row by row."""

    first_row: int
    num_rows: int
    tokens: array[int]
    values: array[float]
    """One for each token. It is uploaded once, however many rows share it."""
    parameters: tuple[float, ...] = ()
    """What all of its cells share. Blocks that are expanded together have equally many."""
    increments: Sequence[int] = ()
    """The cells whose value is one more, once for each time that they are listed."""


class Cells(NamedTuple):
    """The cells of several blocks, on the device."""

    rows: torch.Tensor  # [cells]
    tokens: torch.Tensor  # [cells]
    columns: torch.Tensor  # [cells], the token's index in its block
    values: torch.Tensor  # [cells]
    parameters: torch.Tensor  # [parameters, cells]


def block_pieces(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    """Groups blocks into pieces of at most `PIECE_CELLS` cells, or of one row. Empty blocks are left out."""
    piece: list[Block] = []
    piece_cells = 0
    for block in blocks:
        num_cells = block.num_rows * len(block.tokens)
        if num_cells > PIECE_CELLS:
            yield from ([part] for part in _split(block))
        elif piece_cells + num_cells > PIECE_CELLS:
            yield piece
            piece = [block]
            piece_cells = num_cells
        elif num_cells:
            piece.append(block)
            piece_cells += num_cells
    if piece:
        yield piece


def _split(block: Block) -> Iterator[Block]:
    width = len(block.tokens)
    part_rows = max(1, PIECE_CELLS // width)
    for row in range(0, block.num_rows, part_rows):
        num_rows = min(part_rows, block.num_rows - row)
        cells = range(row * width, (row + num_rows) * width)
        increments = [cell - cells.start for cell in block.increments if cell in cells]
        yield block._replace(first_row=block.first_row + row, num_rows=num_rows, increments=increments)


def expand(blocks: list[Block], device: torch.device) -> Cells:
    """Uploads the blocks, and lists their cells on the device."""
    layout: list[int] = []
    parameters: list[float] = []
    increments: list[int] = []
    num_cells = 0
    num_tokens = 0
    for block in blocks:
        width = len(block.tokens)
        layout += (block.num_rows * width, num_cells, num_tokens, width, block.first_row)
        parameters += block.parameters
        for cell in block.increments:
            increments.append(num_cells + cell)
        num_cells += block.num_rows * width
        num_tokens += width

    sizes = [len(layout), len(increments), num_tokens]
    integers = [array("i", layout), array("i", increments), *[block.tokens for block in blocks]]
    block_layout, incremented, tokens = upload(integers, sum(sizes), torch.int32, device).split(sizes)
    sizes = [len(parameters), num_tokens]
    floats = [array("f", parameters), *[block.values for block in blocks]]
    block_parameters, values = upload(floats, sum(sizes), torch.float32, device).split(sizes)

    block_cells, first_cells, first_tokens, widths, first_rows = block_layout.view(len(blocks), -1).unbind(1)
    # Without `output_size`, this would read the total from the device.
    owners = torch.repeat_interleave(block_cells, output_size=num_cells)  # [cells], each one's block
    offsets = torch.arange(num_cells, dtype=torch.int32, device=device) - first_cells.index_select(0, owners)
    cell_widths = widths.index_select(0, owners)
    row_offsets = offsets.div(cell_widths, rounding_mode="trunc")
    columns = offsets - row_offsets * cell_widths
    sources = first_tokens.index_select(0, owners) + columns
    cell_values = values.index_select(0, sources)
    if increments:
        cell_values.index_add_(0, incremented, values.new_ones(len(increments)))
    by_parameter = block_parameters.view(len(blocks), len(blocks[0].parameters)).T
    return Cells(
        rows=(first_rows.index_select(0, owners) + row_offsets).long(),
        tokens=tokens.index_select(0, sources).long(),
        columns=columns,
        values=cell_values,
        parameters=by_parameter.index_select(1, owners),
    )
