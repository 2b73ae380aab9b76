"""One model on its back end and its view of the pool."""

import time
from collections.abc import Callable, Mapping
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.kernels.forward_batch import EVERY_STAGE, Branch, ForwardBatch, TopK, dummy_batch
from specfleet_engine.kernels.interface import DeviceDrafter, KvCache, ModelBackend
from specfleet_engine.kv.pool import PageTable
from specfleet_engine.models.head import Head
from specfleet_engine.models.llama import Llama

_ATTENTION_SLOWDOWN = 3
"""A product in attention, against one in a packed matrix. It only starts the cost curve off."""

LogitsHook = Callable[[torch.Tensor], None]
"""Sees one span's logits before they are drawn from, and may change them."""


class ModelRunner:
    def __init__(
        self,
        model: Llama | Head,
        kernels: ModelBackend,
        cache: KvCache,
        max_tokens: int,
        vocabulary: int,
        spare_page: int = 0,
    ) -> None:
        self._spare_page = spare_page
        self.max_tokens, self.page_tokens, self.max_len = max_tokens, cache.page_tokens, len(cache.rope)
        self.prefill_tokens, self.on_gpu = kernels.prefill_tokens, cache.memory.is_cuda
        self._program = kernels.compile(model, cache, max_tokens)
        self.logits: Callable[[ForwardBatch], torch.Tensor] = self._program
        self._kernels, self._cache, self._vocabulary = kernels, cache, vocabulary
        config = model.config
        self.token_bytes = config.token_bytes(cache.dtype, cache.kv_dtype, cache.full_layers)
        key_share = self.token_bytes / model.matrix_bytes
        pair_share = _ATTENTION_SLOWDOWN * 2 * config.layers * config.heads * config.head_dim / config.matrix_weights
        kernels.sample(self._score(dummy_batch(1, page=spare_page)), [EVERY_STAGE], vocabulary, 2)
        # Each token of a small pass brings in more experts' weights. That ends only when nearly all are read.
        bend = {"knee": max(16, 4 * config.experts.count // config.experts.chosen)} if config.experts else {}
        self.costs = CostCurve.timed(self._time_pass, max_tokens, key_share, pair_share, **bend)

    @property
    def attention_scores(self) -> list[NDArray[np.float32]]:
        """The attention that the last pass's watched spans paid."""
        return self._program.attention_scores

    def run(
        self, forward_batch: ForwardBatch, width: int = 1, edits: Mapping[int, LogitsHook] | None = None
    ) -> list[list[TopK]]:
        """For each span, the best `width` tokens at each of its draws. `edits` go by the spans' places."""
        started = time.perf_counter()
        choices = iter(self._sample(forward_batch, width, edits))
        if all(
            2 * len(seq_slice.sampling_metadata) >= len(seq_slice.tokens) for seq_slice in forward_batch
        ):  # the curve is for passes that draw
            self.costs.observe(PassSize.of(forward_batch), time.perf_counter() - started)
        return [list(islice(choices, len(seq_slice.sampling_metadata))) for seq_slice in forward_batch]

    def grow(self, levels: list[ForwardBatch], width: int) -> list[Branch]:
        """See `DeviceDrafter`."""
        assert isinstance(self._kernels, DeviceDrafter)
        started = time.perf_counter()
        branches = self._kernels.grow(self.logits, levels, self._vocabulary, width)
        mean = PassSize(*(sum(sizes) // len(levels) for sizes in zip(*map(PassSize.of, levels), strict=True)))
        self.costs.observe(mean, (time.perf_counter() - started) / len(levels))
        return branches

    def keep(self, table: PageTable, slots: list[int]) -> None:
        """Makes the tree nodes in `slots` the table's next computed tokens."""
        if moves := [(slot, place) for place, slot in enumerate(slots, table.computed) if slot != place]:
            self._kernels.move(self._cache, table.pages, moves)
        table.computed += len(slots)

    def rearrange(self, pages: list[int], moves: list[tuple[int, int]]) -> None:
        """Moves that read pages which are about to be freed, or write to some that were: no others may go with them."""
        if moves:
            self._kernels.flush()
            self._kernels.move(self._cache, pages, moves)
            self._kernels.flush()

    def _score(self, forward_batch: ForwardBatch) -> torch.Tensor:
        """The logits to draw from."""
        return self.logits(forward_batch)

    def _sample(
        self, forward_batch: ForwardBatch, width: int, edits: Mapping[int, LogitsHook] | None = None
    ) -> list[TopK]:
        logits, sampling_metadata = (
            self._score(forward_batch),
            [draw for seq_slice in forward_batch for draw in seq_slice.sampling_metadata],
        )
        if edits:
            with torch.inference_mode():
                parts = logits[:, : self._vocabulary].split(
                    [len(seq_slice.sampling_metadata) for seq_slice in forward_batch]
                )
                for place, edit in edits.items():
                    edit(parts[place])
        return self._kernels.sample(logits, sampling_metadata, self._vocabulary, width) if sampling_metadata else []

    def _time_pass(self, tokens: int) -> float:
        forward_batch, started = dummy_batch(tokens, self._vocabulary, self._spare_page), time.perf_counter()
        self._sample(forward_batch, 1)
        return time.perf_counter() - started
