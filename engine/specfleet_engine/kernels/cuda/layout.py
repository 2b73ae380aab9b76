"""Encodes a `ForwardBatch` as the batch metadata that kernels read: one flat array of int64.

It has these sections, in order:

    header   the number of items and their offset, then the number of merges and their offset
    rows     for each row of the padded batch: token, position, pool slot, visible length, tree mask, and the row that
             `select_logit_rows` puts there
    targets  only with attention scores, for each row: the offset of the row of scores that it adds to, or -1
    tables   each slice's page table
    items    attention's units of work: first row, rows, table offset, first key, end key, first key that may be masked,
             and first row of the partial result, or -1 if the item has all the keys
    merges   for each row whose keys are split among items: the row, its first partial row, their stride, their count

A pool slot is `page * page_tokens + offset`. A padding row has the pool slot -1, and is in no item.
"""

from array import array
from itertools import chain
from typing import NamedTuple

import triton.language as tl

from specfleet_engine.kernels.forward_batch import ForwardBatch, scored_rows

# The length of each kind of entry, in int64.
HEADER = tl.constexpr(4)
ROW = tl.constexpr(6)
ITEM = tl.constexpr(7)
MERGE = tl.constexpr(4)

# A field of row r is at `r * ROW + field`.
TOKEN = tl.constexpr(HEADER.value)
POSITION = tl.constexpr(HEADER.value + 1)
POOL_SLOT = tl.constexpr(HEADER.value + 2)
VISIBLE_LEN = tl.constexpr(HEADER.value + 3)
MASK = tl.constexpr(HEADER.value + 4)
SELECTED = tl.constexpr(HEADER.value + 5)

MAX_SPLITS = tl.constexpr(64)
"""The most items that one row's keys are split among."""
_PADDING_ROW = array("q", [0, 0, -1, 0, 0, 0])


class Tiling(NamedTuple):
    """How the attention kernel divides its work."""

    lanes: int
    """The queries in a tile, which reads its KV head once: rows * query heads for each KV head."""
    rows: int
    """The tokens in a tile."""
    keys: int
    """The keys that are read at a time."""
    items: int
    """How many units of work for each KV head keep every multiprocessor busy."""
    warps: int
    stages: int

    def blocks(self, rows: int) -> int:
        """The blocks to launch for each KV head. If a batch has more items, a block takes several."""
        return self.items + min(rows - 1, 4 * rows // self.rows)


class GraphShape(NamedTuple):
    """Everything that one CUDA graph fixes."""

    rows: int
    tiling: Tiling
    return_attention_scores: bool = False


def max_metadata_length(rows: int, pages: int, items: int) -> int:
    """The greatest length that the metadata can have."""
    return int(HEADER.value + rows * (ROW.value + 1 + MERGE.value) + pages + (rows + items) * ITEM.value)


def encode_batch(
    forward_batch: ForwardBatch, shape: GraphShape, page_tokens: int, window: int | None = None
) -> "array[int]":
    """Encodes a batch, padded to `shape`."""
    metadata = array("q", [0] * HEADER.value)
    tables = array("q")
    tiles = []
    row_length = ROW.value + 1 if shape.return_attention_scores else ROW.value
    tables_offset = HEADER.value + shape.rows * row_length
    tile_rows = shape.tiling.rows
    count = 0
    for seq_slice in forward_batch:
        pages = seq_slice.pages
        size = len(seq_slice.tokens)
        for token, position, slot, visible_len, mask in seq_slice.rows():
            pool_slot = pages[slot // page_tokens] * page_tokens + slot % page_tokens
            metadata.extend((token, position, pool_slot, visible_len, mask, 0))
        for first in range(0, size, tile_rows):
            rows = min(tile_rows, size - first)
            slot = seq_slice.start + first
            first_key = 0
            if window:
                window_start = min(seq_slice.positions[first : first + rows]) + 1 - window
                first_key = max(0, min(seq_slice.context_len, window_start))
            table = tables_offset + len(tables)
            first_masked = min(slot + 1, seq_slice.context_len)
            tiles.append((slot + rows - first_key, count + first, rows, table, first_masked, first_key))
        tables.fromlist(pages[: -(-(seq_slice.start + size) // page_tokens)])  # only the pages that are read
        count += size
    assert count <= shape.rows
    metadata += _PADDING_ROW * (shape.rows - count)
    for index, row in enumerate(scored_rows(forward_batch)):
        metadata[SELECTED.value + index * ROW.value] = row
    if shape.return_attention_scores:
        metadata.extend(_score_targets(forward_batch) + [-1] * (shape.rows - count))
    metadata += tables
    items, merges = _split_keys(sorted(tiles, reverse=True), shape.tiling)
    items_offset = len(metadata)
    merges_offset = items_offset + len(items) * ITEM.value
    metadata[: HEADER.value] = array("q", (len(items), items_offset, len(merges), merges_offset))
    metadata.extend(chain(*items, *merges))
    return metadata


def _score_targets(forward_batch: ForwardBatch) -> list[int]:
    """For each token, the offset of the row of attention scores that it adds to, or -1 if it is not observed."""
    targets = []
    start = 0
    for seq_slice in forward_batch:
        targets += [-1] * (len(seq_slice.tokens) - seq_slice.observed_tokens)
        if seq_slice.observed_tokens:
            rows, slots = seq_slice.attention_scores_shape
            targets += [start + row * slots for row in seq_slice.attention_scores_rows()]
            start += rows * slots
    return targets


def _split_keys(
    tiles: list[tuple[int, int, int, int, int, int]], tiling: Tiling
) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """Turns tiles into items and merges, as FlashDecoding does, so that one long context does not idle the GPU.

    A tile is (keys, first row, rows, table offset, first key that may be masked, first key). Its keys are split into
    `tiling.items * keys / all tiles' keys` items, at least 1 and at most `MAX_SPLITS`.
    """
    items: list[tuple[int, ...]] = []
    merges: list[tuple[int, ...]] = []
    total = sum(tile[0] for tile in tiles)
    partial = 0
    for keys, first, rows, table, first_masked, first_key in tiles:
        splits = min(max(1, keys * tiling.items // total), MAX_SPLITS.value)
        split_keys = -(-keys // (splits * tiling.keys)) * tiling.keys
        end = first_key + keys
        if split_keys >= keys:
            items.append((first, rows, table, first_key, end, first_masked, -1))
            continue
        starts = range(first_key, end, split_keys)
        merges += [(first + row, partial + row, rows, len(starts)) for row in range(rows)]
        for start in starts:
            items.append((first, rows, table, start, min(start + split_keys, end), first_masked, partial))
            partial += rows
    return items, merges
