"""Runs one model's forward passes, and samples from their logits."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from specfleet_engine.executor.cost_model import CostCurve, LayerWindows, PassSize
from specfleet_engine.kernels.forward_batch import (
    WARMUP_SAMPLING,
    BeamSearch,
    Branches,
    Choices,
    ForwardBatch,
    dummy_batch,
    pack_sampling,
)
from specfleet_engine.kernels.interface import AttentionScores, Compiled, DeviceDrafter, KvCache, ModelBackend
from specfleet_engine.kv.pool import PagePool, PageSalt, PageTable
from specfleet_engine.kv.windowed_table import page_table
from specfleet_engine.models.head import Head
from specfleet_engine.models.kv_sizes import kv_token_bytes
from specfleet_engine.models.llama import Llama
from specfleet_engine.util.arrays import Ints, total

_ATTENTION_SLOWDOWN = 3
"""How much longer a multiplication takes in attention than in a packed matrix."""

LogitsHook = Callable[[torch.Tensor], None]
"""Is given a pass's logits, [scored rows, vocabulary], before they are sampled from. It may change them in place."""


class ModelRunner:
    """One model, compiled for its back end and its KV cache, with the cost curve of its passes."""

    def __init__(
        self,
        model: Llama | Head,
        kernels: ModelBackend,
        cache: KvCache,
        max_tokens: int,
        vocabulary: int,
        spare_page: int = 0,
        *,
        costs: CostCurve | None = None,
        program: Compiled | None = None,
    ) -> None:
        """Compiles the model unless its `program` is given, warms it up, and times it unless its `costs` are known.

        That overwrites `spare_page`, which no request may hold.
        """
        config = model.config
        self.max_tokens = max_tokens
        """The most tokens in one pass."""
        self.max_scored_rows = min(max_tokens, kernels.max_scored_rows)
        """The most of them that get logits."""
        self.prefill_tokens = kernels.prefill_tokens
        self.page_tokens = cache.page_tokens
        self.max_len = len(cache.rope)
        self.token_bytes = kv_token_bytes(config, cache.dtype, cache.kv_dtype, cache.full_layers)
        """The bytes of one token's KV."""
        self.windows = LayerWindows([layer.window for layer in cache.attention])
        self.key_share = self.token_bytes / model.matrix_bytes
        """The bytes of one token's KV over those of the weights."""
        pair_products = 2 * config.layers * config.heads * config.head_dim
        self.pair_share = _ATTENTION_SLOWDOWN * pair_products / config.matrix_weights
        """The time of one query-key pair over that of one token's matrix products."""
        self.on_gpu = cache.memory.is_cuda
        self.sharded = config.ranks > 1
        self._kernels = kernels
        self._cache = cache
        self._vocabulary = vocabulary
        self._spare_page = spare_page
        self._program = program or kernels.compile(model, cache, max_tokens)
        self.logits: Callable[[ForwardBatch], torch.Tensor] = self._program
        """Runs a pass, without sampling."""
        kernels.sample(
            self._forward(dummy_batch(1, page=spare_page)), pack_sampling([WARMUP_SAMPLING]), vocabulary, 2
        )()
        self.costs = costs or self._measure_costs(model)
        self.costs.windows = self.windows

    @property
    def attention_scores(self) -> list[AttentionScores]:
        """Those of each sequence that was observed in the last pass."""
        return self._program.attention_scores

    def new_table(
        self, pool: PagePool, *, pass_tokens: int = 0, reclaimable: bool = False, salt: PageSalt | None = None
    ) -> PageTable:
        """An empty page table for this model. See `WindowedTable` for `pass_tokens`, which is at least one pass."""
        pass_tokens = max(pass_tokens, self.max_tokens)
        layout = self._cache.layout
        return page_table(pool, self.page_tokens, layout, pass_tokens=pass_tokens, reclaimable=reclaimable, salt=salt)

    def run(
        self,
        forward_batch: ForwardBatch,
        width: int = 1,
        hook: LogitsHook | None = None,
        *,
        sampling: Callable[[], Ints] | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> Choices:
        """Runs a pass, and returns the best `width` tokens of each scored row.

        `sampling` is called once the pass has been launched, and its result stands in for the batch's own.
        `meanwhile` is called once all has been launched, before the wait for the device.
        """
        started = time.perf_counter()
        wait = self._launch(forward_batch, width, hook, sampling)
        size = PassSize.of(forward_batch, self.windows)
        # The curve is for decoding and verifying. A prefill computes few logits, so it is cheaper by the token.
        decoding = len(forward_batch.sampling) == size.tokens or (2 * forward_batch.scored >= forward_batch.sizes).all()
        if meanwhile:
            meanwhile()
        choices = wait()
        if decoding:
            self.costs.observe(size, time.perf_counter() - started)
        return choices

    def grow(self, roots: ForwardBatch, search: BeamSearch, width: int) -> Branches:
        """Drafts several levels of trees on the device, without waiting between them. See `DeviceDrafter`."""
        assert isinstance(self._kernels, DeviceDrafter)
        started = time.perf_counter()
        branches = self._kernels.grow(self.logits, roots, search, self._vocabulary, width)
        levels = 1 + len(search.sequences)
        tokens = (len(roots.tokens) + search.beam * int(search.sequences.sum())) // levels
        sequences = (len(roots.sizes) + int(search.sequences.sum())) / levels
        context = total(self.windows.attended(roots.starts)) // len(roots.sizes)
        mean_size = PassSize(tokens, keys=round(sequences * context), pairs=tokens * context)
        self.costs.observe(mean_size, (time.perf_counter() - started) / levels)
        return branches

    def keep(self, table: PageTable, offsets: list[int]) -> None:
        """Makes these slots, counted from the end of the table's computed tokens, its next computed tokens."""
        if offsets and offsets[-1] >= len(offsets):  # they rise, so otherwise each is in its place
            first = table.computed
            moves = [(first + offset, first + target) for target, offset in enumerate(offsets) if offset != target]
            self._kernels.move(self._cache, table.pages, moves)
        table.computed += len(offsets)

    def rearrange(self, pages: Sequence[int], moves: list[tuple[int, int]]) -> None:
        """Moves KV between slots at once, and apart from any queued moves.

        Use it where the moves read pages that are about to be freed, or write to pages that have just been freed.
        """
        if moves:
            self._kernels.flush()
            self._kernels.move(self._cache, pages, moves)
            self._kernels.flush()

    def copy_block(self, sources: Sequence[int], targets: Sequence[int], tokens: int) -> None:
        """Copies the KV of a block's first `tokens`, and the hidden states that a trained head keeps behind it."""
        self.rearrange([*sources, *targets], [(slot, self.page_tokens + slot) for slot in range(tokens)])
        kv_bytes = self._cache.kv_bytes
        self._cache.memory[targets[0], kv_bytes:] = self._cache.memory[sources[0], kv_bytes:]

    def _forward(self, forward_batch: ForwardBatch) -> torch.Tensor:
        """The logits to sample from, [sampled rows, vocabulary or more]."""
        return self.logits(forward_batch)

    def _launch(
        self,
        forward_batch: ForwardBatch,
        width: int,
        hook: LogitsHook | None = None,
        sampling: Callable[[], Ints] | None = None,
    ) -> Callable[[], Choices]:
        logits = self._forward(forward_batch)
        if hook and len(logits):
            with torch.inference_mode():
                hook(logits[:, : self._vocabulary])
        return self._kernels.sample(logits, sampling() if sampling else forward_batch.sampling, self._vocabulary, width)

    def _measure_costs(self, model: Llama | Head) -> CostCurve:
        config = model.config
        knee = 16
        if config.experts:
            # In a small pass, each token brings in more experts' weights. That ends only when nearly all are read.
            knee = max(knee, 4 * config.experts.count // config.experts.chosen)
        costs = CostCurve.timed(self._time_pass, self.max_tokens, self.key_share, self.pair_share, knee=knee)
        if self.on_gpu:  # there a long prefill is much cheaper by the token than the curve's last size
            tokens = min(self.max_tokens, self.prefill_tokens)
            costs.prefill_token_s = min(self._time_pass(tokens, scored=False) for _ in range(2)) / tokens
        return costs

    def _time_pass(self, tokens: int, scored: bool = True) -> float:
        forward_batch = dummy_batch(tokens, self._vocabulary, self._spare_page)
        if not scored:
            forward_batch = replace(forward_batch, scored=0 * forward_batch.scored, sampling=forward_batch.sampling[:0])
        started = time.perf_counter()
        self._launch(forward_batch, 1)()
        return time.perf_counter() - started
