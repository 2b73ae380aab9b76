"""The proposer that runs a small draft model, one pass for each level of the trees."""

from collections.abc import Collection
from functools import partial
from itertools import chain

import numpy as np

from specfleet_api.policy import Policy
from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.executor.model_runner import LogitsHook, ModelRunner
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, Choices, ForwardBatch, SequenceSlice
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.sampling.logits_processor import LogitsEdit, edit_logits
from specfleet_engine.scheduling.compaction import KvBudget
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.proposers.base import BaseDraftProposer
from specfleet_engine.speculation.proposers.catch_up import INLINE_BACKLOG_TOKENS, CatchUpBudget, CatchUpPrice
from specfleet_engine.speculation.proposers.draft_cache import DraftCache
from specfleet_engine.speculation.proposers.probe import PROBE_TOKENS, ProbeTimer
from specfleet_engine.speculation.proposers.tree_growth import BRANCHING, LOOKAHEAD_BONUS, TreeGrowth
from specfleet_engine.speculation.sizing import HOST_S_PER_SEQUENCE, Outlook, Sizer
from specfleet_engine.util.arrays import ints, total
from specfleet_engine.util.stats import Stats

_COVERAGE_EXPONENT = 4
"""The value of expanding a node is multiplied by 1 - coverage ** 4.

The coverage is the probability that a child which another proposer has put there is accepted.
So only a nearly certain child spares the pass. The model would confirm a doubtful one, and all that is below it.
"""
_PROBE_TIME_SHARE = 0.01
_MAX_PROBE_STEP_SHARE = 0.02
"""Probes never take more of the time spent in steps. Under light traffic, every request would otherwise bear one."""

Frontier = dict[int, list[int]]
"""For each sequence's root, the nodes to expand next."""


class DraftModelProposer(BaseDraftProposer):
    """Expands the likeliest nodes with a draft model, level by level, while another pass is expected to pay."""

    def __init__(self, runner: ModelRunner, pool: PagePool, stats: Stats) -> None:
        super().__init__(stats, ProbeTimer(_PROBE_TIME_SHARE))
        self.runner = runner
        self.cache = DraftCache(runner, pool, stats)
        self._catch_up_budget = CatchUpBudget(runner)
        self._catch_up_price = CatchUpPrice(runner.costs)
        self._probe_debt_s = 0.0
        """The time that must be spent in steps before the next probe."""

    @property
    def costs(self) -> CostCurve:
        return self.runner.costs

    def begin_step(self, scheduled: Collection[Sequence]) -> list[Sequence]:
        self._catch_up_budget.begin_step(scheduled)
        return []

    def limit_prefill(self, target_work: float) -> None:
        self._catch_up_budget.limit(target_work)

    def propose(self, sizer: Sizer) -> bool:
        if not (self.k and sizer.has_room):
            return False
        frontier = self._next_pass(sizer, self._choose_frontier(sizer))
        if not frontier:
            return False
        sizer.drafting_s += self._draft_seconds(sizer, frontier)
        choices = self._predict(sizer, frontier)
        self._growth_of(sizer).expand(ints(chain(*frontier.values())), choices, sizer.min_probability)
        return True

    def forget(self, sequence: Sequence) -> None:
        if sequence.finish_reason:
            self._catch_up_price.count_reply(sequence)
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
        if not wanted or sizer.state.prefilling or not has_turn:
            return
        started_at = timer.clock()
        for sequence in sorted((sizer.sequences[root] for root in sizer.speculating), key=self.cache.backlog):
            count = self._reserve_probe(sequence)
            if count:
                finished = self._probe_sequence(sequence, count)
                sizer.busy |= not finished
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
        predicted = self.runner.run(ForwardBatch.of([self.cache.advance(sequence, end, sampled_rows=count)]), BRANCHING)
        self._count_probe(self._acceptance(sequence), predicted, sequence.tokens[-count:])
        return True

    def _min_probe_tokens(self, sequence: Sequence, max_count: int) -> float:
        """The prompt's prefill is the dear part of a probe, so it waits for as many tokens as a reply usually gives."""
        return max(1, min(max_count, self._catch_up_price.usual_reply_tokens / 2, sequence.max_depth))

    def _choose_frontier(self, sizer: Sizer) -> Frontier:
        """The nodes to expand next. It is empty if the children expected of them would not pay for the pass."""
        forest = sizer.forest
        outlook = self._outlook(sizer)
        child_probabilities = forest.probabilities * outlook.net_acceptance[forest.owners]
        expandable = (child_probabilities >= sizer.min_probability) & (
            forest.depths < outlook.max_depths[forest.owners]
        )
        expanded = forest.expanded
        nodes = (expandable & ~expanded).nonzero()[0]
        if not len(nodes):
            return {}
        coverage = forest.edge_probabilities[forest.hints[nodes]] * (forest.hints[nodes] > 0)
        token_values = sizer.token_values[forest.owners[nodes]]
        expected = child_probabilities[nodes] * (1 - coverage**_COVERAGE_EXPONENT) * token_values
        chosen = sizer.select(expected).nodes - len(forest)
        wanted: dict[int, set[int]] = {}
        for node in nodes[chosen[chosen >= 0]].tolist():
            root = forest.owners.item(node)  # the model needs the KV of the node's ancestors, whoever proposed them
            wanted.setdefault(root, {root}).update(forest.path_nodes(node))
        frontier = {root: sorted(path for path in paths if not expanded[path]) for root, paths in wanted.items()}
        if sizer.fixed or not frontier:
            return frontier
        draft_s = self._draft_seconds(sizer, frontier)
        gain = LOOKAHEAD_BONUS * (sizer.select(expected, draft_s).gain - sizer.select().gain)
        return frontier if gain > sizer.tokens_per_s * draft_s else {}

    def _outlook(self, sizer: Sizer) -> Outlook:
        """Says how well and how deep the model would draft for each sequence."""
        state = sizer.state
        max_depths = np.minimum(state.max_depths, self.k)
        if state.root_positions.max() + self.k > self.runner.max_len:
            room = np.maximum(self.runner.max_len - state.root_positions, 0)
            max_depths = np.minimum(max_depths, room)
            for root in (room == 0).nonzero()[0].tolist():
                self.cache.release(sizer.sequences[root])
        if sizer.fixed:
            return Outlook(np.ones(len(max_depths)), np.ones(len(max_depths)), max_depths)
        acceptance = self._acceptance_rates(sizer.sequences)
        hopeful = ((max_depths > 0) & (acceptance >= sizer.min_probability)).tolist()
        backlog = self.cache.backlog
        backlogs = [backlog(each) if wanted else 0 for each, wanted in zip(sizer.sequences, hopeful, strict=True)]
        if max(backlogs) <= INLINE_BACKLOG_TOKENS:
            return Outlook(acceptance, acceptance, max_depths)
        catch_up_tokens = self._catch_up_price.tokens_per_step(sizer, ints(backlogs), acceptance)
        return Outlook(acceptance, acceptance - catch_up_tokens, max_depths)

    def _draft_seconds(self, sizer: Sizer, frontier: Frontier) -> float:
        """How long it would take to expand the frontier."""
        contexts = self.runner.windows.attended(sizer.state.slots[list(frontier)])
        sizes = ints(map(len, frontier.values()))
        size = PassSize(total(sizes), total(contexts), int(contexts @ sizes))
        return self.runner.costs.seconds(size) + HOST_S_PER_SEQUENCE * len(frontier)

    def _next_pass(self, sizer: Sizer, frontier: Frontier) -> Frontier:
        """The part of the frontier that the next pass expands."""
        return self._reserve(sizer, frontier)

    def _reserve(self, sizer: Sizer, frontier: Frontier) -> Frontier:
        """Takes KV slots for as much of the frontier as the pass, the masks and the pool have room for."""
        reserved = {}
        room = self.runner.max_scored_rows
        used_slots = self._growth_of(sizer).used_slots
        for root, wanted in frontier.items():
            nodes = wanted[: min(room, MAX_TREE_NODES - used_slots[root])]
            if nodes and self._make_ready(sizer, sizer.sequences[root], used_slots[root] + len(nodes)):
                reserved[root] = nodes
                room -= len(nodes)
        return reserved

    def _make_ready(self, sizer: Sizer, sequence: Sequence, nodes: int) -> bool:
        """Takes pages for the known tokens and so many nodes. Says whether it got them, and can catch up now."""
        tokens = len(sequence.tokens) + nodes
        headroom_pages = len(sizer.speculating)
        if self.cache.backlog(sequence) <= INLINE_BACKLOG_TOKENS and not self._catch_up_budget.resumed:
            return self.cache.reserve(sequence, tokens, headroom_pages)
        budget = self._catch_up_budget
        if not (budget.allows(self.cache, sequence) and self.cache.reserve(sequence, tokens, headroom_pages)):
            return False
        sizer.catching_up |= self.cache.backlog(sequence) > INLINE_BACKLOG_TOKENS
        return budget.pay(self.cache, sequence)

    def _predict(self, sizer: Sizer, frontier: Frontier) -> Choices:
        """Runs the model on the frontier, and returns its best tokens at each node."""
        self._catch_up([sizer.sequences[root] for root in frontier], num_nodes=sum(map(len, frontier.values())))
        slices = [self._slice(self._growth_of(sizer), root, nodes) for root, nodes in frontier.items()]
        width = 1 if sizer.fixed else BRANCHING
        return self.runner.run(ForwardBatch.of(slices), width, self._logits_hook(sizer, frontier))

    def _catch_up(self, sequences: Collection[Sequence], num_nodes: int) -> None:
        """Computes each sequence's backlog, except for the end that fits into the pass of `num_nodes` nodes."""
        inline_tokens = 1 + min(INLINE_BACKLOG_TOKENS, (self.runner.max_tokens - num_nodes) // len(sequences))
        self.cache.catch_up({sequence: len(sequence.tokens) - inline_tokens for sequence in sequences})

    def _slice(self, growth: TreeGrowth, root: int, nodes: list[int]) -> SequenceSlice:
        sequence = growth.sequences[root]
        known = self.cache.advance(sequence, len(sequence.tokens), sampled_rows=int(nodes[0] == root))
        return growth.add_rows(known, root, nodes)

    def _logits_hook(self, sizer: Sizer, frontier: Frontier) -> LogitsHook | None:
        """The draft's logits get the same penalties and grammar as the target's, so that it predicts the same token."""
        edits = []
        first_row = 0
        for root, nodes in frontier.items():
            processor = sizer.sequences[root].logits_processor
            if processor:
                edits.append(LogitsEdit(processor, first_row, list(map(sizer.forest.path_tokens, nodes))))
            first_row += len(nodes)
        return partial(edit_logits, edits=edits) if edits else None

    def _keep_accepted(self, sequence: Sequence, slots: list[int]) -> None:
        self.cache.keep(sequence, slots)
