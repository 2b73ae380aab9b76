"""The buffers in which the C attention kernel accumulates attention scores."""

from array import array
from typing import NamedTuple

import numpy as np

from specfleet_engine.kernels.forward_batch import ForwardBatch
from specfleet_engine.kernels.interface import BLOCK_TOKENS, AttentionScores, KvCache

_NO_TARGET = (0, 0)


class _PartialScores(NamedTuple):
    """One slice's scores, before they are summed over KV heads and over the tiles of its context tokens."""

    sums: AttentionScores  # [kv_heads, context_tiles + tree nodes, slots padded to whole blocks]
    context_tiles: int
    slots: int


class CpuScoreBuffers:
    """Collects the attention scores of one pass.

    Each KV head and each tile adds to rows of its own. So threads share no memory, and the sums do not depend on the
    order in which they run.
    """

    def __init__(self, forward_batch: ForwardBatch, cache: KvCache, tile_rows: int) -> None:
        assert cache.return_attention_scores, "observed tokens need return_attention_scores"
        self.targets = array("q")
        """A `ScoreTarget` of csrc/ops.h for each token."""
        self._partials: list[_PartialScores] = []
        self._mean_factor = np.float32(1 / (cache.layers * cache.heads))
        for seq_slice in forward_batch:
            first_observed = len(seq_slice.tokens) - seq_slice.observed_tokens
            self.targets.extend(_NO_TARGET * first_observed)
            if not seq_slice.observed_tokens:
                continue
            rows, slots = seq_slice.attention_scores_shape
            nodes = rows - 1
            observed_context = range(first_observed, len(seq_slice.tokens) - nodes)
            assert observed_context and first_observed >= 0  # C checks no bounds
            context_rows = [token // tile_rows - first_observed // tile_rows for token in observed_context]
            tiles = context_rows[-1] + 1
            sums = np.zeros((cache.kv_heads, tiles + nodes, slots + -slots % BLOCK_TOKENS), np.float32)
            address = sums.ctypes.data
            head_bytes, row_bytes, _ = sums.strides
            for row in (*context_rows, *range(tiles, tiles + nodes)):
                self.targets.extend((address + row * row_bytes, head_bytes))
            self._partials.append(_PartialScores(sums, tiles, slots))

    def read(self) -> list[AttentionScores]:
        """Returns the scores of each observed slice, once the pass has run."""
        scores = []
        for sums, tiles, slots in self._partials:
            rows = sums.sum(0)[:, :slots]
            rows[tiles - 1] = rows[:tiles].sum(0)
            scores.append(rows[tiles - 1 :] * self._mean_factor)
        return scores
