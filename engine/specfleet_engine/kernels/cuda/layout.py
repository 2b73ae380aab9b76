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

A pool slot is `page * page_tokens + offset`. With several groups of layers, each has a page of its own, so `page` is
where the metadata lists those pages. A padding row has the pool slot -1, and is in no item.
"""

from array import array
from typing import NamedTuple

import numpy as np
import triton.language as tl

from specfleet_engine.host.library import Batch, host, writable
from specfleet_engine.kernels.forward_batch import ForwardBatch
from specfleet_engine.util.arrays import Ints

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
_MAX_SPLIT_ROWS = 512
"""Partial results have room for this many rows with every split. In a pass that needs more, the rest are not split."""
_BATCH_ARRAYS = ("pages", "tables", "starts", "sizes", "context_lens", "scored", "tokens", "positions", "masks")


class Tiling(NamedTuple):
    """How the attention kernel divides its work."""

    lanes: int
    """The queries in a tile, which reads its KV head once: rows * query heads for each KV head."""
    rows: int
    """The tokens in a tile."""
    keys: int
    """The keys that are read at a time."""
    splits: int
    """The most items that a tile is split into. So many for each KV head keep every multiprocessor busy."""
    warps: int
    stages: int
    split_keys: int = 512
    """An item has a multiple of this many keys, unless it is the last of its tile. `keys` must divide it."""

    def blocks(self, rows: int) -> int:
        """The blocks to launch for each KV head. If a batch has more items, a block takes several."""
        return min(rows * self.splits, max(4 * self.splits, 8 * rows // self.rows))

    def partial_rows(self, rows: int) -> int:
        """The room for partial results in a pass of this many rows."""
        return self.splits * min(rows, _MAX_SPLIT_ROWS)


class GraphShape(NamedTuple):
    """Everything that one CUDA graph fixes."""

    rows: int
    tiling: Tiling
    return_attention_scores: bool = False


def max_metadata_length(rows: int, pages: int, partial_rows: int) -> int:
    """The greatest length that the metadata can have."""
    return int(HEADER.value + rows * (ROW.value + 1 + MERGE.value) + pages + (rows + partial_rows) * ITEM.value)


def encode_batch(
    forward_batch: ForwardBatch,
    shape: GraphShape,
    page_tokens: int,
    window: int | None = None,
    *,
    groups: int = 1,
    out: Ints | None = None,
) -> Ints:
    """Encodes a batch, padded to `shape`, into the start of `out` if that is given. See host/csrc/layout.c."""
    tiling = shape.tiling
    partial_rows = tiling.partial_rows(shape.rows)
    max_length = max_metadata_length(shape.rows, len(forward_batch.pages), partial_rows)
    out = np.empty(max_length, np.int64) if out is None else out
    assert not tiling.split_keys % tiling.keys
    assert len(forward_batch.tokens) <= shape.rows and max_length <= len(out)
    arrays = [getattr(forward_batch, name).tobytes() for name in _BATCH_ARRAYS]
    batch = Batch(*arrays, len(forward_batch.pages), len(forward_batch.sizes))
    sizes = (shape.rows, shape.return_attention_scores, page_tokens, groups, window or 0)
    splitting = (tiling.rows, tiling.splits, tiling.split_keys, partial_rows)
    length = host().specfleet_encode_batch(batch, array("q", sizes + splitting).tobytes(), writable(out))
    assert length, "a slice is empty, or lacks pages"
    if shape.return_attention_scores:
        targets = _score_targets(forward_batch)
        first = HEADER.value + shape.rows * ROW.value
        out[first : first + shape.rows] = targets + [-1] * (shape.rows - len(targets))
    return out[:length]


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
