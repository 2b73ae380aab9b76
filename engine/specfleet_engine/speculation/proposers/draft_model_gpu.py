"""The draft model on a GPU, where waiting for each level would cost more than stopping early could save.

The depth is chosen beforehand. The GPU then follows the few likeliest paths by itself, and is read once.
"""

from collections.abc import Iterator

from specfleet_engine.executor.cost_model import PassSize
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, Branch, ForwardBatch, SequenceSlice
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.proposers.base import WIDTH
from specfleet_engine.speculation.proposers.draft_model import DraftModelProposer
from specfleet_engine.speculation.sizing import Node, Sizer

_RESCUED = 0.3
"""The share of its misses in which the draft's second choice is right: fitted to SmolLM2-135M drafting for the 1.7B."""
_FREE = 1.1
"""A wider beam may make a level this many times dearer."""


class GpuDraftProposer(DraftModelProposer):
    def propose(self, sizer: Sizer) -> bool:
        """Has one turn in a step."""
        first, tree = next(iter(sizer.trees.items()))
        if not self.depth or sizer.floor >= 1 or self._state(first).tree is tree:
            return False
        beam = self._beam(sizer)
        depths = {
            sequence: depth
            for sequence, depth in sorted(self._depths(sizer, beam).items(), key=lambda entry: -entry[1])
            if self.cache.grow(sequence, len(sequence.tokens) + (depth - 1) * beam, len(sizer.trees))
        }
        if not depths:
            return False
        self._catch_up(depths, len(depths))
        levels = [self._level(depths, level, beam) for level in range(max(depths.values()))]
        self._graft(sizer, depths, beam, iter(self.runner.grow(levels, 1 if sizer.fixed else WIDTH)))
        return True

    def _beam(self, sizer: Sizer) -> int:
        """The rows that each sequence has in a level."""
        count, seconds = len(sizer.trees), self.runner.costs.seconds
        for beam in () if sizer.fixed else (WIDTH, 2):
            rows = count * beam
            if rows <= self.runner.max_tokens and seconds(PassSize(rows, 0, 0)) <= _FREE * seconds(
                PassSize(count, 0, 0)
            ):
                return beam
        return 1

    def _depths(self, sizer: Sizer, beam: int) -> dict[Sequence, int]:
        """Adds levels for as long as the nodes that they are hoped to bring would pay for them."""
        prospects = {sequence: self._prospect(sequence, sizer) for sequence in sizer.trees}
        limits = {one: min(deepest, 1 + MAX_TREE_NODES // beam) for one, (_, deepest) in prospects.items()}
        if sizer.fixed:
            return {sequence: limit for sequence, limit in limits.items() if limit > 0}
        reach = {sequence: rate for sequence, (rate, _) in prospects.items() if rate >= sizer.floor}
        if not reach:
            return {}
        nodes = sizer.nodes()
        covered = sizer.covered(nodes)
        depths: dict[Sequence, int] = {}
        gain = sizer.best(nodes)[1]
        for level in range(1, max(limits.values()) + 1):
            reach = {
                one: probability
                for one, probability in reach.items()
                if probability >= sizer.floor and level <= limits[one]
            }
            if not reach:
                break
            for sequence, probability in reach.items():
                rate, hope = self._states[sequence].rate.value, probability * (1 - covered.get((sequence, level), 0))
                rescued = (1 - rate) * _RESCUED
                nodes += Node(hope, sequence, -level), Node(hope / rate * rescued, sequence, -level)
                reach[sequence] *= rate + rescued if beam > 1 else rate
            keys, rows = sum(sequence.slots for sequence in reach), beam if level > 1 else 1
            chosen, deeper = sizer.best(nodes)
            if deeper - gain <= sizer.price * self.runner.costs.seconds(PassSize(len(reach) * rows, keys, keys * rows)):
                break
            gain = deeper
            depths |= {sequence: level for _, sequence, place in chosen if place == -level}
        return depths

    def _level(self, depths: dict[Sequence, int], level: int, beam: int) -> ForwardBatch:
        if not level:
            return [self.cache.advance(sequence, len(sequence.tokens), sampling_metadata=1) for sequence in depths]
        forward_batch, blank = [], [0] * beam
        for sequence in (sequence for sequence, depth in depths.items() if depth > level):
            table, position = self.cache.tables[sequence], len(sequence.tokens) - 1 + level
            start, sampling_metadata = (
                table.computed + (level - 1) * beam,
                [sequence.sampling_metadata(position)] * beam,
            )
            forward_batch.append(
                SequenceSlice(table.pages, start, blank, [position] * beam, table.computed, blank, sampling_metadata)
            )
        return forward_batch

    def _graft(self, sizer: Sizer, depths: dict[Sequence, int], beam: int, branches: Iterator[Branch]) -> None:
        """Puts each row's choices into its tree, unless the row has turned out too unlikely to be verified."""
        rows: dict[Sequence, list[int | None]] = {sequence: [0] for sequence in depths}
        for sequence in depths:
            self._branch(self._states[sequence], sizer.trees[sequence], 0, next(branches).choices)
        for level in range(1, max(depths.values())):
            for sequence in (sequence for sequence, depth in depths.items() if depth > level):
                state, tree, parents = self._states[sequence], sizer.trees[sequence], rows[sequence]
                rows[sequence] = [None] * beam
                for place in range(beam):
                    branch = next(branches)
                    if (parent := parents[branch.parent]) is None:
                        continue
                    node = tree.children[parent][state.guesses[parent].tokens[branch.rank]]
                    if tree.probabilities[node] >= sizer.floor:
                        rows[sequence][place], state.slots[node] = node, (level - 1) * beam + place
                        self._branch(state, tree, node, branch.choices)
