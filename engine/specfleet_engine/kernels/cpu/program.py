"""Replays a model's recorded operations in C.

A pass returns to Python only for a callback, which exchanges rows between ranks or between a target and its draft head.
"""

import ctypes
from array import array
from collections.abc import Callable

import numpy as np
import torch

from specfleet_engine.kernels.cpu import library
from specfleet_engine.kernels.cpu.attention_scores import CpuScoreBuffers
from specfleet_engine.kernels.cpu.library import Op
from specfleet_engine.kernels.cpu.recorder import Recorder
from specfleet_engine.kernels.forward_batch import ForwardBatch
from specfleet_engine.kernels.interface import AttentionScores, Forward, KvCache

_TILE_QUERIES = 48
"""The size of an attention tile, in query heads times tokens. A tile reads its KV head once."""


def address(values: "array[int] | array[float]") -> int:
    return values.buffer_info()[0]


class CpuProgram:
    """Implements `Compiled` by replaying the recorded operations in C."""

    def __init__(
        self,
        forward: Forward,
        cache: KvCache,
        max_tokens: int,
        staged_floats: Callable[[int, int], int],
        run: Callable[["ctypes.Array[Op]", library.CBatch], None],
    ) -> None:
        self._recorder = Recorder(cache, max_tokens, staged_floats)
        self._logits = forward(self._recorder).memory
        ops = self._recorder.ops
        self._segments = []  # runs of operations, each with the callback that follows it
        start = 0
        for end, callback in [*self._recorder.callbacks, (len(ops), lambda rows, scored: None)]:
            self._segments.append(((Op * (end - start))(*ops[start:end]), callback))
            start = end
        self._tile_rows = max(1, _TILE_QUERIES * cache.kv_heads // cache.heads)
        self._cache = cache
        self._groups = len(cache.groups)
        self._run = run
        self.attention_scores: list[AttentionScores] = []

    def __call__(self, forward_batch: ForwardBatch) -> torch.Tensor:
        count = len(forward_batch.tokens)
        slots = forward_batch.slots()
        tables = forward_batch.tables[forward_batch.owners]
        # C checks no bounds.
        assert count <= len(self._logits)
        table_ends = np.append(forward_batch.tables[1:], len(forward_batch.pages))
        blocks = (table_ends - forward_batch.tables) // self._groups
        assert (forward_batch.starts + forward_batch.sizes <= blocks * self._cache.page_tokens).all()
        visible_lens = forward_batch.visible_lens(slots)
        columns = (forward_batch.tokens, forward_batch.positions, slots, visible_lens, forward_batch.masks, tables)
        rows = np.array(columns).T.copy()
        tiles = np.array(forward_batch.tiles(self._tile_rows)).T.copy()
        scored = forward_batch.scored_rows()
        batch = library.CBatch(
            row_count=count,
            scored_count=len(scored),
            tile_count=len(tiles),
            rows=rows.ctypes.data,
            scored=scored.ctypes.data,
            pages=forward_batch.pages.ctypes.data,
            tiles=tiles.ctypes.data,
        )
        if forward_batch.adapters is not None:
            adapters = forward_batch.adapters[forward_batch.owners]
            assert 0 <= adapters.min() <= adapters.max() <= self._recorder.lora_slots
            batch.adapters = adapters.ctypes.data
        score_buffers = None
        if forward_batch.observed_tokens is not None:
            score_buffers = CpuScoreBuffers(forward_batch, self._cache, self._tile_rows)
            batch.score_targets = address(score_buffers.targets)
        for ops, callback in self._segments:
            if len(ops):
                self._run(ops, batch)
            callback(count, len(scored))
        self.attention_scores = score_buffers.read() if score_buffers else []
        return self._logits[: len(scored)]
