"""The proposer that runs a small draft model, one pass for each level of the trees."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from specfleet_api.policy import Policy
from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.executor.model_runner import LogitsHook, ModelRunner
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, SequenceSlice, TopK
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.scheduling.compaction import KvBudget
from specfleet_engine.scheduling.draft_tree import ROOT
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.calibration import MovingAverage
from specfleet_engine.speculation.proposers.base import BaseDraftProposer
from specfleet_engine.speculation.proposers.catch_up import INLINE_BACKLOG_TOKENS, CatchUpBudget
from specfleet_engine.speculation.proposers.draft_cache import DraftCache
from specfleet_engine.speculation.proposers.probe import PROBE_TOKENS, ProbeTimer
from specfleet_engine.speculation.proposers.tree_growth import BRANCHING, LOOKAHEAD_BONUS, GrowingTree
from specfleet_engine.speculation.sizing import Candidate, Sizer
from specfleet_engine.util.stats import Stats

_PAYBACK_STEPS = 40
"""A catch-up must pay for itself within this many steps, and before the reply is expected to end."""
_FREE_CATCH_UP_TOKENS = 2
"""A catch-up that takes no longer than this many plainly decoded tokens may start at once."""
_OUTPUT_PER_CATCH_UP_TOKEN = 4
"""A dearer one waits until output_tokens >= 4 * (cost_tokens - 2), since a short reply may never repay it."""
_COVERAGE_EXPONENT = 4
"""The value of expanding a node is multiplied by 1 - coverage ** 4.

The coverage is the probability that a child which another proposer has put there is accepted.
So only a nearly certain child spares the pass. The model would confirm a doubtful one, and all that is below it.
"""
_PROBE_TIME_SHARE = 0.01
_MAX_PROBE_STEP_SHARE = 0.02
"""Probes never take more of the time spent in steps. Under light traffic, every request would otherwise bear one."""

Frontier = dict[Sequence, list[int]]
"""For each sequence, the nodes to expand next."""


class Outlook(NamedTuple):
    """What drafting for a sequence is expected to bring."""

    acceptance: float
    """Its acceptance rate, less the cost of a catch-up in tokens for each step."""
    max_depth: int


class DraftModelProposer(BaseDraftProposer):
    """Expands the likeliest nodes with a draft model, level by level, while another pass is expected to pay."""

    def __init__(self, runner: ModelRunner, pool: PagePool, stats: Stats) -> None:
        super().__init__(stats, ProbeTimer(_PROBE_TIME_SHARE))
        self.runner = runner
        self.cache = DraftCache(runner, pool, stats)
        self._catch_up_budget = CatchUpBudget(runner)
        self._reply_tokens = MovingAverage(prior=_PAYBACK_STEPS, window=100)
        self._probe_debt_s = 0.0
        """The time that must be spent in steps before the next probe."""

    @property
    def costs(self) -> CostCurve:
        return self.runner.costs

    def begin_step(self, scheduled: Collection[Sequence]) -> list[Sequence]:
        self._catch_up_budget.begin_step(scheduled)
        return []

    def propose(self, sizer: Sizer) -> bool:
        if not (self.k and sizer.has_room):
            return False
        frontier = self._next_pass(sizer, self._choose_frontier(sizer))
        if not frontier:
            return False
        for (sequence, nodes), rows in zip(frontier.items(), self._predict(sizer, frontier), strict=True):
            for node, top_k in zip(nodes, rows, strict=True):
                self._growing[sequence].expand(node, top_k)
        return True

    def forget(self, sequence: Sequence) -> None:
        if sequence.finish_reason:
            self._reply_tokens.add(min(sequence.output_tokens, 2 * _PAYBACK_STEPS))
        super().forget(sequence)
        self.cache.release(sequence)

    def set_policy(self, policy: Policy) -> None:
        super().set_policy(policy)
        if not self.k:
            self.cache.release_all()

    def set_kv_budget(self, kv_budget: KvBudget | None) -> None:
        self.cache.kv_budget = kv_budget

    def close(self) -> None:
        super().close()
        self.cache.release_all()
        self._catch_up_budget = CatchUpBudget(self.runner)

    def end_step(self, step_s: float) -> None:
        self._probe_debt_s = max(0, self._probe_debt_s - step_s)

    def probe(self, sizer: Sizer, drafted: bool) -> None:
        timer = self.probe_timer
        if drafted:
            timer.postpone()
            return
        wanted = self._probes_in_fallback or (self.k and not sizer.fixed)
        has_turn = self._catch_up_budget.resumed or (timer.due and not self._probe_debt_s)
        if not wanted or sizer.prefilling or not has_turn:
            return
        started_at = timer.clock()
        for sequence in sorted(sizer.trees, key=self.cache.backlog):
            count = self._reserve_probe(sequence)
            if count:
                finished = self._probe_sequence(sequence, count)
                # Outside fallback, this sequence may yet use the KV that has just been computed.
                self.cache.release_all(except_for=sequence if self.k or not finished else None)
                probe_s = timer.clock() - started_at
                timer.record(started_at, probe_s)
                self._probe_debt_s += probe_s / _MAX_PROBE_STEP_SHARE
                return

    def _reserve_probe(self, sequence: Sequence) -> int:
        """Takes pages for a probe, and returns how many of the latest tokens it can predict: 0 if too few."""
        if not self._catch_up_budget.allows(self.cache, sequence):
            return 0
        end = len(sequence.tokens) - 1
        max_count = min(PROBE_TOKENS, self.runner.max_tokens)
        count = min(max_count, sequence.output_tokens, self.cache.backlog(sequence, uncached=max_count + 1) - 1)
        if count < self._min_probe_tokens(sequence, max_count) or end > self.runner.max_len:
            return 0
        return count if self.cache.reserve(sequence, end, headroom_pages=1, uncached=count + 1) else 0

    def _probe_sequence(self, sequence: Sequence, count: int) -> bool:
        """Has the model predict the sequence's last `count` tokens. Returns False while it is still catching up."""
        if not self._catch_up_budget.pay(self.cache, sequence, spare=count + 1):
            return False
        end = len(sequence.tokens) - 1
        self.cache.catch_up({sequence: end - count})
        (predicted,) = self.runner.run([self.cache.advance(sequence, end, sampled_rows=count)], BRANCHING)
        self._count_probe(self._acceptance(sequence), predicted, sequence.tokens[-count:])
        return True

    def _min_probe_tokens(self, sequence: Sequence, max_count: int) -> float:
        """The prompt's prefill is the dear part of a probe, so it waits for as many tokens as a reply usually gives."""
        return max(1, min(max_count, self._reply_tokens.value / 2, sequence.max_depth))

    def _choose_frontier(self, sizer: Sizer) -> Frontier:
        """The nodes to expand next. It is empty if the children expected of them would not pay for the pass."""
        expected = [child for sequence in sizer.trees for child in self._expected_children(sequence, sizer)]
        if not expected:
            return {}
        existing = sizer.candidates()
        selection = sizer.select(existing + expected)
        wanted: dict[Sequence, set[int]] = {}
        for _, sequence, node in selection.candidates:
            if node < 0:  # the model needs the KV of the parent and its ancestors, whoever proposed them
                wanted.setdefault(sequence, set()).update([ROOT, *sizer.trees[sequence].path_nodes(~node)])
        frontier = {
            sequence: sorted(nodes - self._growing[sequence].predictions.keys()) for sequence, nodes in wanted.items()
        }
        if sizer.fixed:
            return frontier
        gain = LOOKAHEAD_BONUS * (selection.gain - sizer.select(existing).gain)
        return frontier if gain > sizer.tokens_per_s * self._draft_seconds(sizer, frontier) else {}

    def _expected_children(self, sequence: Sequence, sizer: Sizer) -> list[Candidate]:
        """For each node that could be expanded, a candidate that stands for its best child, numbered `~node`."""
        acceptance, max_depth = self._outlook(sequence, sizer)
        tree = sizer.trees[sequence]
        expanded = self._growing[sequence].predictions
        children = []
        for node, probability in enumerate(tree.probabilities):
            child_probability = probability * acceptance
            if child_probability >= sizer.min_probability and node not in expanded and tree.depths[node] < max_depth:
                coverage = sum(tree.edge_probabilities[child] for child in tree.children[node].values())
                children.append(Candidate(child_probability * (1 - coverage**_COVERAGE_EXPONENT), sequence, ~node))
        return children

    def _outlook(self, sequence: Sequence, sizer: Sizer) -> Outlook:
        """Starts to follow the sequence's tree, and says how well and how deep the model would draft for it."""
        self._growing_tree(sequence, sizer.trees[sequence])
        length = len(sequence.tokens)
        max_depth = min(self.k, sequence.max_depth, self.runner.max_len - length + 1)
        if length > self.runner.max_len:
            self.cache.release(sequence)
        if sizer.fixed:
            return Outlook(1, max_depth)
        acceptance = self._acceptance(sequence).value
        backlog = self.cache.backlog(sequence)
        if backlog <= INLINE_BACKLOG_TOKENS or max_depth <= 0:
            return Outlook(acceptance, max_depth)

        if sizer.prefilling:  # the larger batch that is coming may have no use for the draft
            return Outlook(0, 0)
        catch_up_s = self.runner.costs.seconds(PassSize(backlog, 0, backlog * sequence.slots // 2))
        cost_tokens = sizer.plain_tokens_per_s * catch_up_s
        if sequence.output_tokens < _OUTPUT_PER_CATCH_UP_TOKEN * (cost_tokens - _FREE_CATCH_UP_TOKENS):
            return Outlook(0, 0)
        remaining_tokens = max(self._reply_tokens.value - sequence.output_tokens, sequence.output_tokens)
        payback_steps = min(_PAYBACK_STEPS, sequence.max_depth, remaining_tokens)
        return Outlook(acceptance - cost_tokens / payback_steps, max_depth)

    def _draft_seconds(self, sizer: Sizer, frontier: Frontier) -> float:
        """How long it would take to expand the frontier."""
        size = PassSize(
            tokens=sum(map(len, frontier.values())),
            keys=sum(sequence.slots for sequence in frontier),
            pairs=sum(sequence.slots * len(nodes) for sequence, nodes in frontier.items()),
        )
        return self.runner.costs.seconds(size)

    def _next_pass(self, sizer: Sizer, frontier: Frontier) -> Frontier:
        """The part of the frontier that the next pass expands."""
        return self._reserve(frontier, headroom_pages=len(sizer.trees))

    def _reserve(self, frontier: Frontier, headroom_pages: int) -> Frontier:
        """Takes KV slots for as much of the frontier as the pass, the masks and the pool have room for."""
        reserved = {}
        room = self.runner.max_tokens
        for sequence, wanted in frontier.items():
            used_slots = len(self._growing[sequence].slots)
            nodes = wanted[: min(room, MAX_TREE_NODES - used_slots)]
            if nodes and self._make_ready(sequence, len(sequence.tokens) + used_slots + len(nodes), headroom_pages):
                reserved[sequence] = nodes
                room -= len(nodes)
        return reserved

    def _make_ready(self, sequence: Sequence, tokens: int, headroom_pages: int) -> bool:
        """Takes pages for this many tokens. Says whether it got them, and can compute its backlog in this step."""
        return (
            self._catch_up_budget.allows(self.cache, sequence)
            and self.cache.reserve(sequence, tokens, headroom_pages)
            and self._catch_up_budget.pay(self.cache, sequence)
        )

    def _predict(self, sizer: Sizer, frontier: Frontier) -> list[list[TopK]]:
        """Runs the model on the frontier, and returns its best tokens at each node."""
        self._catch_up(frontier, num_nodes=sum(map(len, frontier.values())))
        forward_batch = [self._slice(self._growing[sequence], nodes) for sequence, nodes in frontier.items()]
        return self.runner.run(forward_batch, 1 if sizer.fixed else BRANCHING, self._logits_hooks(sizer, frontier))

    def _catch_up(self, sequences: Collection[Sequence], num_nodes: int) -> None:
        """Computes each sequence's backlog, except for the end that fits into the pass of `num_nodes` nodes."""
        inline_tokens = 1 + min(INLINE_BACKLOG_TOKENS, (self.runner.max_tokens - num_nodes) // len(sequences))
        self.cache.catch_up({sequence: len(sequence.tokens) - inline_tokens for sequence in sequences})

    def _slice(self, growing: GrowingTree, nodes: list[int]) -> SequenceSlice:
        sequence = growing.sequence
        known = self.cache.advance(sequence, len(sequence.tokens), sampled_rows=int(nodes[0] == ROOT))
        return growing.add_rows(known, nodes)

    def _logits_hooks(self, sizer: Sizer, frontier: Frontier) -> dict[int, LogitsHook]:
        """The draft's logits get the same penalties and grammar as the target's, so that it predicts the same token."""
        hooks: dict[int, LogitsHook] = {}
        for index, (sequence, nodes) in enumerate(frontier.items()):
            if sequence.logits_processor:
                paths = [sizer.trees[sequence].path_tokens(node) for node in nodes]
                hooks[index] = partial(sequence.logits_processor.edit, paths)
        return hooks

    def _keep_accepted(self, growing: GrowingTree, nodes: list[int]) -> None:
        self.cache.keep(growing.sequence, [growing.slots[node] for node in nodes])
