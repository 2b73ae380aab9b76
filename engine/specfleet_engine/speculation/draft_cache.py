"""The draft model's KV for each sequence. Its pages are on loan: after a rest or a recall, it catches up."""

from specfleet_engine.kernels.plan import Span
from specfleet_engine.kv.pool import PagePool, PageTable
from specfleet_engine.runner import Runner
from specfleet_engine.sequence import Sequence


class DraftCache:
    def __init__(self, runner: Runner, pool: PagePool) -> None:
        self._runner, self._pool = runner, pool
        self.tables: dict[Sequence, PageTable] = {}

    def backlog(self, sequence: Sequence) -> int:
        """Known tokens that the model has yet to compute."""
        return len(sequence.tokens) - (self.tables[sequence].computed if sequence in self.tables else 0)

    def grow(self, sequence: Sequence, slots: int, headroom_pages: int) -> bool:
        """A first loan needs headroom: one that is called in at once would waste a whole catch-up."""
        if sequence not in self.tables:
            self.tables[sequence] = PageTable(self._pool, self._runner.page_tokens, loan=True)
        table = self.tables[sequence]
        return bool(table.pages or table.pages_short(slots) + headroom_pages <= self._pool.free) and table.grow(slots)

    def release(self, sequence: Sequence) -> None:
        if table := self.tables.pop(sequence, None):
            table.truncate(0)

    def release_all(self, but: Sequence | None = None) -> None:
        for sequence in [other for other in self.tables if other is not but]:
            self.release(sequence)

    def catch_up(self, ends: dict[Sequence, int]) -> None:
        """Computes each sequence's tokens up to its end, in as few passes as they fit into."""
        plan: list[Span] = []
        room = self._runner.max_tokens
        for sequence, end in ends.items():
            table = self.tables[sequence]
            while table.computed < end:
                plan.append(self.advance(sequence, min(end, table.computed + room), draws=0))
                room -= len(plan[-1].tokens)
                if not room:
                    self._runner.run(plan)
                    plan, room = [], self._runner.max_tokens
        if plan:
            self._runner.run(plan)

    def advance(self, sequence: Sequence, end: int, draws: int) -> Span:
        """The span for the known tokens up to `end`. They count as computed, so the caller must run it."""
        table = self.tables[sequence]
        start, table.computed = table.computed, end
        wanted = [sequence.draw(position) for position in range(end - draws, end)]
        return Span(table.pages, start, sequence.tokens[start:end], list(range(start, end)), end, [], wanted)
