"""A plan as the words that kernels read.

    header   the number of items and where they start; the same for merges
    rows     for each row of the padded pass: token, position, cell, seen, mask, and the row that `select` puts there
    targets  only in a watched pass, for each row: where its row of a tally starts, or -1
    tables   each span's pages
    items    attention's work: first row, rows, table, first key, end key, where masks begin to matter, partial row
    merges   for each row whose keys were split among items: the row, its first partial row, their stride, their count

A cell is a slot's place in the pool, `page * page_tokens + offset`. A padding row has the cell -1 and is in no item.
"""

from array import array
from itertools import chain
from typing import NamedTuple

import triton.language as tl

from specfleet_engine.kernels.forward_batch import ForwardBatch, scored_rows

HEADER, ROW, ITEM, MERGE = (tl.constexpr(words) for words in (4, 6, 7, 4))
TOKEN, POSITION, CELL, SEEN, MASK, SELECTED = (tl.constexpr(HEADER.value + field) for field in range(6))
MOST_SPLITS = tl.constexpr(64)
_PADDING = array("q", [0, 0, -1, 0, 0, 0])


class Tiling(NamedTuple):
    """How attention cuts up its work."""

    lanes: int
    """Rows times the query heads of a group, which all share one reading of a KV head."""
    rows: int
    keys: int
    """Read at a time."""
    items: int
    """As many as keep every processor busy."""
    warps: int
    stages: int

    def blocks(self, rows: int) -> int:
        """For each KV head. A block takes several items if there are more."""
        return self.items + min(rows - 1, 4 * rows // self.rows)


class Shape(NamedTuple):
    """All that a graph fixes."""

    rows: int
    tiling: Tiling
    observed_tokens: bool = False


def capacity(rows: int, pages: int, items: int) -> int:
    """The most words that a plan takes."""
    return int(HEADER.value + rows * (ROW.value + 1 + MERGE.value) + pages + (rows + items) * ITEM.value)


def lay_out(forward_batch: ForwardBatch, shape: Shape, page_tokens: int, window: int | None = None) -> "array[int]":
    words, tables, tiles = array("q", [0] * HEADER.value), array("q"), []
    tables_at, tile_rows, count = HEADER.value + shape.rows * (ROW.value + shape.observed_tokens), shape.tiling.rows, 0
    for seq_slice in forward_batch:
        pages, size = seq_slice.pages, len(seq_slice.tokens)
        for token, position, slot, seen, mask in seq_slice.rows():
            words.extend(
                (token, position, pages[slot // page_tokens] * page_tokens + slot % page_tokens, seen, mask, 0)
            )
        for first in range(0, size, tile_rows):
            rows, slot = min(tile_rows, size - first), seq_slice.start + first
            oldest = (
                max(0, min(seq_slice.context_len, min(seq_slice.positions[first : first + rows]) + 1 - window))
                if window
                else 0
            )
            table, clear = tables_at + len(tables), min(slot + 1, seq_slice.context_len)
            tiles.append((slot + rows - oldest, count + first, rows, table, clear, oldest))
        tables.fromlist(pages[: -(-(seq_slice.start + size) // page_tokens)])
        count += size
    assert count <= shape.rows
    words += _PADDING * (shape.rows - count)
    for place, row in enumerate(scored_rows(forward_batch)):
        words[SELECTED.value + place * ROW.value] = row
    if shape.observed_tokens:
        words.extend(_targets(forward_batch) + [-1] * (shape.rows - count))
    words += tables
    items, merges = _share_out(sorted(tiles, reverse=True), shape.tiling)
    words[: HEADER.value] = array("q", (len(items), len(words), len(merges), len(words) + len(items) * ITEM.value))
    words.extend(chain(*items, *merges))
    return words


def _targets(forward_batch: ForwardBatch) -> list[int]:
    targets, start = [], 0
    for seq_slice in forward_batch:
        targets += [-1] * (len(seq_slice.tokens) - seq_slice.observed_tokens)
        if seq_slice.observed_tokens:
            rows, slots = seq_slice.tally_shape
            targets += [start + row * slots for row in seq_slice.tally_rows()]
            start += rows * slots
    return targets


def _share_out(
    tiles: list[tuple[int, int, int, int, int, int]], tiling: Tiling
) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """Splits each tile's keys by its share of all keys, so that one long context does not leave the GPU idle."""
    items: list[tuple[int, ...]] = []
    merges: list[tuple[int, ...]] = []
    total, partial = sum(tile[0] for tile in tiles), 0
    for keys, first, rows, table, clear, oldest in tiles:
        splits = min(max(1, keys * tiling.items // total), MOST_SPLITS.value)
        stretch = -(-keys // (splits * tiling.keys)) * tiling.keys
        end = oldest + keys
        if stretch >= keys:
            items.append((first, rows, table, oldest, end, clear, -1))
            continue
        starts = range(oldest, end, stretch)
        merges += [(first + row, partial + row, rows, len(starts)) for row in range(rows)]
        for start in starts:
            items.append((first, rows, table, start, min(start + stretch, end), clear, partial))
            partial += rows
    return items, merges
