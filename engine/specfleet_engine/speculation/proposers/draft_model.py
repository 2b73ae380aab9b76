"""The proposer that runs a small model, one pass for each level that is expected to pay."""

from collections.abc import Collection
from functools import partial

from specfleet_engine.executor.cost_model import PassSize
from specfleet_engine.executor.model_runner import LogitsHook, ModelRunner
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, SequenceSlice, TopK
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.calibration import Rate
from specfleet_engine.speculation.proposers.base import OPTIMISM, WIDTH, Guesser, guess_of
from specfleet_engine.speculation.proposers.draft_cache import DraftCache
from specfleet_engine.speculation.sizing import Node, Sizer
from specfleet_engine.speculation.tree import Tree
from specfleet_engine.util.stats import Stats

_HORIZON_STEPS = 40
"""A catch-up must pay for itself within this many steps, or before the request is expected to end."""
_STAKE_TOKENS, _PROOF = 2, 4
"""A reply may end at any token. So a catch-up that costs more than the stake waits for this many times the excess."""
_RIDING_TOKENS = 8
"""A backlog this short goes into the first level's pass."""
_DOUBT = 4
"""Only a nearly certain child of another proposer spares the model. It would firm up a doubtful one, and all below."""

Frontier = dict[Sequence, list[int]]
"""Nodes that the model has not seen."""


class DraftModelProposer(Guesser):
    def __init__(self, runner: ModelRunner, pool: PagePool, stats: Stats) -> None:
        super().__init__(stats)
        self.runner, self.cache = runner, DraftCache(runner, pool, stats)
        self._reply_tokens = Rate(_HORIZON_STEPS, 100)

    def propose(self, sizer: Sizer) -> bool:
        frontier = self._frontier(sizer) if self.depth and sizer.floor < 1 else {}
        frontier = self._next_pass(sizer, frontier)
        if not frontier:
            return False
        for (sequence, nodes), rows in zip(frontier.items(), self._choose(sizer, frontier), strict=True):
            for node, choices in zip(nodes, rows, strict=True):
                self._branch(self._states[sequence], sizer.trees[sequence], node, choices)
        return True

    def forget(self, sequence: Sequence) -> None:
        if sequence.finish_reason:
            self._reply_tokens.add(min(sequence.output_tokens, 2 * _HORIZON_STEPS))
        self._states.pop(sequence, None)
        self.cache.release(sequence)

    def replay(self, sequence: Sequence, most: int) -> bool:
        """Has the model guess the latest output, which the target has drawn already. Says whether it did.

        The noise is keyed, so these are the guesses that it would have made as a draft, and they need no verifying.
        """
        end = len(sequence.tokens) - 1
        most = min(most, self.runner.max_tokens)
        count = min(most, sequence.output_tokens, self.cache.backlog(sequence, most + 1) - 1)
        if count < self._least_replay(sequence, most):
            return False
        if end > self.runner.max_len or not self.cache.grow(sequence, end, 1, count + 1):
            return False
        self.cache.catch_up({sequence: end - count})
        state, rows = self._state(sequence), self.runner.run([self.cache.advance(sequence, end, count)], WIDTH)[0]
        for choices, token in zip(rows, sequence.tokens[-count:], strict=True):
            self._count(state, guess_of(choices, {}), token)
        return True

    def _least_replay(self, sequence: Sequence, most: int) -> float:
        """Reading the prompt is the dear part, so wait for as many tokens as the reply is likely to give."""
        return max(1, min(most, self._reply_tokens.value / 2, sequence.max_depth))

    def _next_pass(self, sizer: Sizer, frontier: Frontier) -> Frontier:
        return self._fit(frontier, len(sizer.trees))

    def _choose(self, sizer: Sizer, frontier: Frontier) -> list[list[TopK]]:
        """Runs the model on the nodes."""
        self._catch_up(frontier, sum(map(len, frontier.values())))
        forward_batch = [self._span(sequence, sizer.trees[sequence], nodes) for sequence, nodes in frontier.items()]
        return self.runner.run(forward_batch, 1 if sizer.fixed else WIDTH, self._edits(sizer, frontier))

    def _edits(self, sizer: Sizer, frontier: Frontier) -> dict[int, LogitsHook]:
        return {
            place: partial(sequence.logits_processor.edit, [sizer.trees[sequence].path(node) for node in nodes])
            for place, (sequence, nodes) in enumerate(frontier.items())
            if sequence.logits_processor
        }

    def _keep(self, sequence: Sequence, nodes: list[int]) -> None:
        self.cache.keep(sequence, [self._states[sequence].slots[node] for node in nodes])

    def _catch_up(self, sequences: Collection[Sequence], nodes: int) -> None:
        """Leaves each sequence the backlog that a pass of so many nodes has room for."""
        riding = 1 + min(_RIDING_TOKENS, (self.runner.max_tokens - nodes) // len(sequences))
        self.cache.catch_up({sequence: len(sequence.tokens) - riding for sequence in sequences})

    def _frontier(self, sizer: Sizer) -> Frontier:
        """The nodes to run the model on next: none, if the children hoped for would not pay for the pass."""
        nodes, hopes = sizer.nodes(), [hope for sequence in sizer.trees for hope in self._hopes(sequence, sizer)]
        if not hopes:
            return {}
        chosen, gain = sizer.best(nodes + hopes)
        wanted: dict[Sequence, set[int]] = {}
        for _, sequence, index in chosen:
            if index < 0:  # the model must have seen a node's ancestors, whoever proposed them
                wanted.setdefault(sequence, set()).update([0, *sizer.trees[sequence].lineage(~index)])
        frontier = {
            sequence: sorted(found - self._states[sequence].guesses.keys()) for sequence, found in wanted.items()
        }
        pays = sizer.fixed or OPTIMISM * (gain - sizer.best(nodes)[1]) > sizer.price * self._seconds(sizer, frontier)
        return frontier if pays else {}

    def _seconds(self, sizer: Sizer, frontier: Frontier) -> float:
        load = PassSize(
            sum(map(len, frontier.values())),
            sum(sequence.slots for sequence in frontier),
            sum(sequence.slots * len(found) for sequence, found in frontier.items()),
        )
        return self.runner.costs.seconds(load)

    def _hopes(self, sequence: Sequence, sizer: Sizer) -> list[Node]:
        """For each node that the model has not seen, a stand-in for its best child, with the index `~node`."""
        rate, deepest = self._prospect(sequence, sizer)
        state, tree, hopes = self._states[sequence], sizer.trees[sequence], []
        for node, probability in enumerate(tree.probabilities):
            if probability * rate >= sizer.floor and node not in state.guesses and tree.depths[node] < deepest:
                covered = sum(tree.step_probabilities[child] for child in tree.children[node].values())
                hopes.append(Node(probability * rate * (1 - covered**_DOUBT), sequence, ~node))
        return hopes

    def _prospect(self, sequence: Sequence, sizer: Sizer) -> tuple[float, int]:
        """The chance of a hit, less what a catch-up would cost in each step, and how deep the model may draft."""
        state = self._state(sequence)
        state.tree = sizer.trees[sequence]
        deepest = min(self.depth, sequence.max_depth, self.runner.max_len - len(sequence.tokens) + 1)
        if len(sequence.tokens) > self.runner.max_len:
            self.cache.release(sequence)
        rate, backlog = 1 if sizer.fixed else state.rate.value, self.cache.backlog(sequence)
        if backlog > _RIDING_TOKENS and deepest > 0 and not sizer.fixed:
            if sizer.filling:  # the larger batch may have no use for the draft
                return 0, 0
            seconds = self.runner.costs.seconds(PassSize(backlog, 0, backlog * sequence.slots // 2))
            cost_tokens = sizer.plain_price * seconds
            if sequence.output_tokens < _PROOF * (cost_tokens - _STAKE_TOKENS):
                return 0, 0
            expected = max(self._reply_tokens.value - sequence.output_tokens, sequence.output_tokens)
            rate -= cost_tokens / min(_HORIZON_STEPS, sequence.max_depth, expected)
        return rate, deepest

    def _fit(self, frontier: Frontier, headroom_pages: int) -> Frontier:
        """What the pass, the masks and the pool have room for."""
        fitted, room = {}, self.runner.max_tokens
        for sequence, wanted in frontier.items():
            used = len(self._states[sequence].slots)
            nodes = wanted[: min(room, MAX_TREE_NODES - used)]
            if nodes and self.cache.grow(sequence, len(sequence.tokens) + used + len(nodes), headroom_pages):
                fitted[sequence] = nodes
                room -= len(nodes)
        return fitted

    def _span(self, sequence: Sequence, tree: Tree, nodes: list[int]) -> SequenceSlice:
        slots, known = self._states[sequence].slots, len(sequence.tokens)
        seq_slice = self.cache.advance(sequence, known, sampling_metadata=int(nodes[0] == 0))
        seq_slice = seq_slice._replace(start=seq_slice.start + len(slots))
        for node in filter(None, nodes):
            slots[node] = len(slots)
            seq_slice.tokens.append(tree.tokens[node])
            seq_slice.positions.append(known - 1 + tree.depths[node])
            seq_slice.masks.append(sum(1 << slots[step] for step in tree.lineage(node)))
            seq_slice.sampling_metadata.append(sequence.sampling_metadata(seq_slice.positions[-1]))
        return seq_slice
