"""The draft model's KV cache."""

import time

import numpy as np

from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, ForwardBatch, SequenceSlice, join_tables
from specfleet_engine.kv import prefix
from specfleet_engine.kv.pool import CachedPages, PagePool, PageTable
from specfleet_engine.scheduling.compaction import SINK_TOKENS, KvBudget, compact, slot_positions
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.util.arrays import Ints, expand_runs, ints
from specfleet_engine.util.stats import Stats

CHUNKS_PER_STEP = 4
"""The most prefill chunks that a draft computes in a step. It is several times smaller than its target, so they take no
longer than one of those."""
_STEP_SLACK_TOKENS = 2 * (MAX_TREE_NODES + 1)
"""What a step may compute besides: a tree or a probe, and the end of the backlog."""


class DraftCache:
    """The draft model's page table for each sequence.

    It takes only free pages of the pool, and the scheduler may reclaim them at any time. After that, or after a
    fallback, the draft catches up: it computes the tokens that it lacks, which are called its backlog.

    Where a method takes `uncached`, that many of the last tokens are computed even if the prefix cache has them,
    because their logits are needed.
    """

    def __init__(self, runner: ModelRunner, pool: PagePool, stats: Stats | None = None) -> None:
        self.tables: dict[Sequence, PageTable] = {}
        self.kv_budget: KvBudget | None = None
        """With a budget, the draft sees a sliding window, whichever eviction policy the target follows."""
        self._runner = runner
        self._pool = pool
        self._step_tokens = CHUNKS_PER_STEP * runner.prefill_tokens + _STEP_SLACK_TOKENS
        self._stats = stats or Stats()
        self._prefix_hits: dict[Sequence, int] = {}
        """For each empty table, the tokens that the prefix cache had when last asked. It only feeds cost estimates."""

    def backlog(self, sequence: Sequence, uncached: int = 1) -> int:
        """How many known tokens the draft has yet to compute."""
        table = self.tables.get(sequence)
        if table and table.pages:
            computed = table.computed + table.dropped
        else:
            if uncached > 1 or sequence not in self._prefix_hits:
                self._prefix_hits[sequence] = self._cached_prefix(sequence, uncached).computed
            computed = self._prefix_hits[sequence]
        length = len(sequence.tokens)
        if self.kv_budget:
            return min(length - computed, self.kv_budget.max_tokens(length))
        return length - computed

    def reserve(self, sequence: Sequence, tokens: int, headroom_pages: int, uncached: int = 1) -> bool:
        """Takes pages for this many tokens in all, or returns False. A sliding window takes those of one step.

        An empty table starts only if `headroom_pages` stay free, since a catch-up is wasted if its pages are reclaimed
        at once.
        """
        table = self.tables.get(sequence) or self._table(sequence)
        if self.kv_budget or not table.pages:
            self._slide_window(sequence, table)
        if not table.pages:
            cached = self._cached_prefix(sequence, uncached)
            needed_pages = table.pages_needed(tokens - table.dropped, cached.computed) - self._pool.in_use(cached.keys)
            if needed_pages + headroom_pages * table.groups > self._pool.free:
                return False
            self._prefix_hits.pop(sequence, None)
            if cached.keys:
                prefix.attach(table, cached)
            prefix.bookmark_windows(table, sequence.tokens, min(sequence.prompt_tokens, len(sequence.tokens)))
        return table.grow(tokens - table.dropped)

    def keep(self, sequence: Sequence, slots: list[int]) -> None:
        """Keeps the accepted nodes in these slots, counted from the end of the known tokens, and frees the others."""
        table = self.tables[sequence]
        if not table.pages:  # the scheduler has reclaimed them since the draft ran
            return
        self._runner.keep(table, slots)
        table.truncate(len(sequence.tokens) - table.dropped)
        if table.computed >= (table.num_cached_pages + 1) * table.page_tokens:  # Most steps are spared the call.
            prefix.cache_pages(table, sequence.tokens)

    def release(self, sequence: Sequence) -> None:
        """Frees a sequence's pages. The full ones stay in the prefix cache."""
        self._prefix_hits.pop(sequence, None)
        table = self.tables.pop(sequence, None)
        if table:
            prefix.cache_pages(table, sequence.tokens)
            table.truncate(0)

    def release_all(self, except_for: Sequence | None = None) -> None:
        for sequence in list(self.tables):
            if sequence is not except_for:
                self.release(sequence)

    def catch_up(self, ends: dict[Sequence, int]) -> None:
        """Computes each sequence's tokens up to the given position, in as few passes as they fit into."""
        slices: list[SequenceSlice] = []
        room = self._runner.max_tokens
        for sequence, end in ends.items():
            table = self.tables[sequence]
            while table.computed + table.dropped < end:
                chunk = self.advance(sequence, min(end, table.num_computed_tokens + room), sampled_rows=0)
                slices.append(chunk)
                room -= len(chunk.tokens)
                if not room:
                    self._runner.run(ForwardBatch.of(slices))
                    slices = []
                    room = self._runner.max_tokens
        if slices:
            self._runner.run(ForwardBatch.of(slices))

    def advance(self, sequence: Sequence, end: int, sampled_rows: int) -> SequenceSlice:
        """The slice that computes the known tokens up to `end`. They count as computed, so the caller must run it."""
        table = self.tables[sequence]
        first_slot = table.computed
        first_position = table.num_computed_tokens
        table.computed = end - table.dropped
        assert table.computed <= table.slots, "it has reserved too few pages"
        return SequenceSlice(
            pages=table.pages,
            start=first_slot,
            tokens=sequence.tokens[first_position:end],
            positions=list(range(first_position, end)),
            context_len=table.computed,
            masks=[],
            sampling_metadata=[sequence.sampling_metadata(position) for position in range(end - sampled_rows, end)],
        )

    def advance_all(self, sequences: list[Sequence], sampling: Ints) -> ForwardBatch:
        """The pass that computes each sequence's backlog, and samples after it. The caller must run it."""
        tables = [self.tables[sequence] for sequence in sequences]
        tokens: list[int] = []
        values: list[int] = []
        for sequence, table in zip(sequences, tables, strict=True):
            first_position = table.computed + table.dropped
            tokens += sequence.tokens[first_position:]
            values += (table.computed, first_position, len(sequence.tokens) - first_position)
            table.computed = len(sequence.tokens) - table.dropped
        starts, first_positions, sizes = ints(values).reshape(-1, 3).T
        owners, offsets = expand_runs(sizes)
        return ForwardBatch(
            *join_tables([table.pages for table in tables]),
            starts=starts,
            sizes=sizes,
            context_lens=starts + sizes,
            scored=np.ones_like(sizes),
            tokens=ints(tokens),
            positions=first_positions[owners] + offsets,
            masks=np.zeros_like(owners),
            sampling=sampling,
        )

    def _table(self, sequence: Sequence) -> PageTable:
        if sequence not in self.tables:
            self.tables[sequence] = self._runner.new_table(
                self._pool, pass_tokens=self._step_tokens, reclaimable=True, salt=sequence.kv.salt
            )
        return self.tables[sequence]

    def _cached_prefix(self, sequence: Sequence, uncached: int) -> CachedPages:
        length = len(sequence.tokens)
        if self.kv_budget and length > self.kv_budget.max_tokens(length):
            return CachedPages([], 0)
        return prefix.find(self._table(sequence), sequence.tokens, uncached)

    def _slide_window(self, sequence: Sequence, table: PageTable) -> None:
        """Evicts the tokens between the attention sinks and the window, or skips them if they are not computed yet."""
        length = len(sequence.tokens)
        if not table.pages:
            table.truncate(0)  # resets the count of dropped tokens
        if not self.kv_budget or length - table.dropped <= self.kv_budget.max_tokens(length):
            return
        if table.num_computed_tokens == length:
            return  # without a backlog, the table may hold a tree, which compaction would destroy
        started = time.perf_counter()
        window_start = length - self.kv_budget.tokens_to_keep(length) + SINK_TOKENS
        positions = slot_positions(table, table.computed)
        kept = np.union1d(np.argsort(positions)[:SINK_TOKENS], np.flatnonzero(positions >= window_start))
        if not compact(self._runner, table, kept):
            table.truncate(0)
            table.order = table.order[:0]
        table.dropped = max(table.dropped, window_start - table.computed)
        self._stats.compaction_seconds += time.perf_counter() - started
