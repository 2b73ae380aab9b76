"""The proposer that runs a small model."""

from dataclasses import dataclass, field

from specfleet_engine.kernels.plan import Span
from specfleet_engine.kv.pool import PagePool, PageTable
from specfleet_engine.runner import Runner
from specfleet_engine.sequence import Sequence
from specfleet_engine.speculation.proposer import Draft
from specfleet_engine.speculation.tree import Path
from specfleet_engine.stats import Stats


@dataclass
class _State:
    kv: PageTable
    slots: dict[int, int] = field(default_factory=dict)
    """This step's draft nodes that the model has computed, and where."""
    guesses: dict[int, int] = field(default_factory=dict)
    """The model's first choice at each of this step's nodes."""


class DraftModel:
    """Its pages are on loan. After a rest or a recall it catches up from the sequence's tokens."""

    def __init__(self, runner: Runner, pool: PagePool, stats: Stats) -> None:
        self.runner, self._pool, self._stats = runner, pool, stats
        self.depth = 0
        self._states: dict[Sequence, _State] = {}

    def propose(self, drafts: list[Draft]) -> None:
        depths = {draft: self._reserve(draft, len(drafts)) for draft in drafts}
        tips = {draft: 0 for draft in drafts if depths[draft] > 0}
        self._catch_up([draft.sequence for draft in tips])
        while tips:
            plan = [self._span(draft, node) for draft, node in tips.items()]
            for (draft, node), rows in zip(tips.items(), self.runner.run(plan), strict=True):
                self._states[draft.sequence].guesses[node] = rows[0].tokens[0]
                tips[draft] = draft.tree.add(node, rows[0].tokens[0], rows[0].chances[0])
            tips = {draft: node for draft, node in tips.items() if draft.tree.depths[node] < depths[draft]}

    def accept(self, sequence: Sequence, path: Path) -> None:
        state = self._states.get(sequence)
        if not state or not state.guesses:
            return
        self._count([(state.guesses[node], token) for node, token in zip(*path, strict=True) if node in state.guesses])
        self.runner.keep(state.kv, [state.slots[node] for node in path.nodes[1:] if node in state.slots])
        state.kv.truncate(len(sequence.tokens))
        state.slots, state.guesses = {}, {}

    def forget(self, sequence: Sequence) -> None:
        if state := self._states.pop(sequence, None):
            state.kv.truncate(0)

    def rest(self) -> None:
        """Gives every page back."""
        for sequence in list(self._states):
            self.forget(sequence)

    def replay(self, sequence: Sequence, most: int) -> int:
        """Has the model guess the latest output, which the target has drawn already. Returns the trials made.

        The noise is keyed, so these are the guesses that it would have made as a draft, and they need no verifying.
        """
        end = len(sequence.tokens) - 1
        if end > self.runner.max_len or not self._grow(sequence, end, 1):
            return 0
        table = self._states[sequence].kv
        count = min(most, sequence.output_tokens, end - table.computed, self.runner.max_tokens)
        if count <= 0:
            return 0
        self._prefill({sequence: end - count})
        rows = self.runner.run([self._trunk_span(sequence, end, count)])[0]
        self._count([(row.tokens[0], token) for row, token in zip(rows, sequence.tokens[-count:], strict=True)])
        return count

    def _count(self, trials: list[tuple[int, int]]) -> None:
        self._stats.trials += len(trials)
        self._stats.hits += sum(guess == token for guess, token in trials)

    def _reserve(self, draft: Draft, headroom_pages: int) -> int:
        """The depth that the request, the model's context and the pool leave."""
        known = len(draft.sequence.tokens)
        depth = min(self.depth, draft.room, draft.sequence.max_depth, self.runner.max_len - known + 1)
        if known > self.runner.max_len:
            self.forget(draft.sequence)
        return depth if depth > 0 and self._grow(draft.sequence, known + depth - 1, headroom_pages) else 0

    def _grow(self, sequence: Sequence, slots: int, headroom_pages: int) -> bool:
        """A first loan needs headroom: one that is called in at once would waste a whole catch-up."""
        if sequence not in self._states:
            self._states[sequence] = _State(PageTable(self._pool, self.runner.page_tokens, loan=True))
        table = self._states[sequence].kv
        return bool(table.pages or table.pages_short(slots) + headroom_pages <= self._pool.free) and table.grow(slots)

    def _catch_up(self, sequences: list[Sequence]) -> None:
        """Leaves so few known tokens that they fit into the first level's pass."""
        ride = min(2, self.runner.max_tokens // max(1, len(sequences)))
        self._prefill({sequence: len(sequence.tokens) - ride for sequence in sequences})

    def _prefill(self, ends: dict[Sequence, int]) -> None:
        plan: list[Span] = []
        room = self.runner.max_tokens
        for sequence, end in ends.items():
            table = self._states[sequence].kv
            while table.computed < end:
                plan.append(self._trunk_span(sequence, min(end, table.computed + room), 0))
                room -= len(plan[-1].tokens)
                if not room:
                    self.runner.run(plan)
                    plan, room = [], self.runner.max_tokens
        if plan:
            self.runner.run(plan)

    def _trunk_span(self, sequence: Sequence, end: int, draws: int) -> Span:
        table = self._states[sequence].kv
        start, table.computed = table.computed, end
        wanted = [sequence.draw(position) for position in range(end - draws, end)]
        return Span(table.pages, start, sequence.tokens[start:end], list(range(start, end)), end, [], wanted)

    def _span(self, draft: Draft, node: int) -> Span:
        sequence, tree, state = draft.sequence, draft.tree, self._states[draft.sequence]
        known = len(sequence.tokens)
        if node == 0:
            return self._trunk_span(sequence, known, 1)
        slot = state.slots[node] = known + len(state.slots)
        position, mask = known - 1 + tree.depths[node], (1 << len(state.slots)) - 1
        return Span(state.kv.pages, slot, [tree.tokens[node]], [position], known, [mask], [sequence.draw(position)])
