"""Where attention adds up the weights of watched tokens."""

from array import array

import numpy as np

from specfleet_engine.kernels.forward_batch import ForwardBatch
from specfleet_engine.kernels.interface import BLOCK_TOKENS, AttentionScores, KvCache


class Watch:
    """Each KV head and tile adds to rows of its own, so that threads share nothing and the sums come out alike."""

    def __init__(self, forward_batch: ForwardBatch, cache: KvCache, tile_rows: int) -> None:
        assert cache.return_attention_scores, "only a tallied cache can be watched"
        self.targets = array("q")
        """For each token, a `Target` of csrc/ops.h."""
        self._sums: list[tuple[AttentionScores, int, int]] = []
        self._share = np.float32(1 / (cache.layers * cache.heads))
        for seq_slice in forward_batch:
            first = len(seq_slice.tokens) - seq_slice.observed_tokens
            self.targets.extend((0, 0) * first)
            if not seq_slice.observed_tokens:
                continue
            (rows, slots), context_len = seq_slice.tally_shape, seq_slice.tally_rows().count(0)
            places = [token // tile_rows - first // tile_rows for token in range(first, first + context_len)]
            tiles = places[-1] + 1
            sums = np.zeros((cache.kv_heads, tiles + rows - 1, slots + -slots % BLOCK_TOKENS), np.float32)
            start, (head_bytes, row_bytes, _) = sums.ctypes.data, sums.strides
            for place in (*places, *range(tiles, tiles + rows - 1)):
                self.targets.extend((start + place * row_bytes, head_bytes))
            self._sums.append((sums, tiles, slots))

    def attention_scores(self) -> list[AttentionScores]:
        found = []
        for sums, tiles, slots in self._sums:
            rows = sums.sum(0)[:, :slots]
            rows[tiles - 1] = rows[:tiles].sum(0)
            found.append(rows[tiles - 1 :] * self._share)
        return found
