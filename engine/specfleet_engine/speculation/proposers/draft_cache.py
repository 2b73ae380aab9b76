"""The draft model's KV for each sequence. Its pages are on loan: after a rest or a recall, it catches up."""

import time

import numpy as np

from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.forward_batch import SequenceSlice
from specfleet_engine.kv import prefix
from specfleet_engine.kv.pool import CachedPages, PagePool, PageTable
from specfleet_engine.scheduling.compaction import SINKS, KvBudget, compact, positions
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.util.stats import Stats


class DraftCache:
    def __init__(self, runner: ModelRunner, pool: PagePool, stats: Stats | None = None) -> None:
        self._runner, self._pool, self._stats = runner, pool, stats or Stats()
        self._hits: dict[Sequence, int] = {}
        """While a table is empty, what the prefix cache had for it when last asked. It only sets a price."""
        self.tables: dict[Sequence, PageTable] = {}
        self.kv_budget: KvBudget | None = None
        """With one, the model sees a sliding window, whatever rule the target follows."""

    def backlog(self, sequence: Sequence, fresh: int = 1) -> int:
        """Known tokens that the model has yet to compute. The last `fresh` are not taken from the prefix cache."""
        known, table = len(sequence.tokens), self._table(sequence)
        if not table.pages and (fresh > 1 or sequence not in self._hits):
            self._hits[sequence] = self._found(sequence, fresh).computed
        backlog = known - (table.num_computed_tokens if table.pages else self._hits[sequence])
        return min(backlog, self.kv_budget.most(known)) if self.kv_budget else backlog

    def grow(self, sequence: Sequence, slots: int, headroom_pages: int, fresh: int = 1) -> bool:
        """Makes room for the tokens before the position `slots`.

        A first loan needs headroom: one that is called in at once would waste a whole catch-up.
        """
        table = self._table(sequence)
        self._slide(sequence, table)
        if not table.pages:
            found = self._found(sequence, fresh)
            needed = table.pages_short(slots - table.dropped) - self._pool.in_use(found.keys)
            if needed + headroom_pages > self._pool.free:
                return False
            self._hits.pop(sequence, None)
            if found.keys:
                prefix.attach(table, found)
        return table.grow(slots - table.dropped)

    def keep(self, sequence: Sequence, nodes: list[int]) -> None:
        """Takes the accepted nodes, given by their places after the known tokens, and frees the others."""
        table = self.tables[sequence]
        self._runner.keep(table, [table.computed + node for node in nodes])
        table.truncate(len(sequence.tokens) - table.dropped)
        prefix.cache_pages(table, sequence.tokens)

    def release(self, sequence: Sequence) -> None:
        self._hits.pop(sequence, None)
        if table := self.tables.pop(sequence, None):
            prefix.cache_pages(table, sequence.tokens)
            table.truncate(0)

    def release_all(self, but: Sequence | None = None) -> None:
        for sequence in [other for other in self.tables if other is not but]:
            self.release(sequence)

    def catch_up(self, ends: dict[Sequence, int]) -> None:
        """Computes each sequence's tokens up to its end, in as few passes as they fit into."""
        forward_batch: list[SequenceSlice] = []
        room = self._runner.max_tokens
        for sequence, end in ends.items():
            table = self.tables[sequence]
            while table.num_computed_tokens < end:
                forward_batch.append(
                    self.advance(sequence, min(end, table.num_computed_tokens + room), sampling_metadata=0)
                )
                room -= len(forward_batch[-1].tokens)
                if not room:
                    self._runner.run(forward_batch)
                    forward_batch, room = [], self._runner.max_tokens
        if forward_batch:
            self._runner.run(forward_batch)

    def advance(self, sequence: Sequence, end: int, sampling_metadata: int) -> SequenceSlice:
        """The span for the known tokens up to `end`. They count as computed, so the caller must run it."""
        table = self.tables[sequence]
        start, first, table.computed = table.computed, table.num_computed_tokens, end - table.dropped
        wanted = [sequence.sampling_metadata(position) for position in range(end - sampling_metadata, end)]
        return SequenceSlice(
            table.pages, start, sequence.tokens[first:end], list(range(first, end)), table.computed, [], wanted
        )

    def _table(self, sequence: Sequence) -> PageTable:
        if sequence not in self.tables:
            self.tables[sequence] = PageTable(
                self._pool, self._runner.page_tokens, reclaimable=True, salt=sequence.kv.salt
            )
        return self.tables[sequence]

    def _found(self, sequence: Sequence, fresh: int) -> CachedPages:
        known = len(sequence.tokens)
        if self.kv_budget and known > self.kv_budget.most(known):
            return CachedPages([], 0)
        return prefix.find(self._table(sequence), sequence.tokens, fresh)

    def _slide(self, sequence: Sequence, table: PageTable) -> None:
        """Drops or skips what lies before the window. While there is a backlog, the table holds no tree."""
        known = len(sequence.tokens)
        if not table.pages:
            table.truncate(0)
        if (
            not self.kv_budget
            or table.num_computed_tokens == known
            or known - table.dropped <= self.kv_budget.most(known)
        ):
            return
        started = time.perf_counter()
        first, held = known - self.kv_budget.keep(known) + SINKS, positions(table, table.computed)
        kept = np.union1d(np.argsort(held)[:SINKS], np.flatnonzero(held >= first))
        if not compact(self._runner, table, kept):
            table.truncate(0)
            table.order = table.order[:0]
        table.dropped = max(table.dropped, first - table.computed)
        self._stats.compaction_seconds += time.perf_counter() - started
