"""The speculator, which turns the policy into draft trees."""

import logging
from collections.abc import Callable, Collection
from typing import NamedTuple

from specfleet_api.policy import Mode, Policy
from specfleet_engine.executor.cost_model import CostCurve
from specfleet_engine.scheduling.batch import Batch, Proposal, StepOutputs, VerifyResult
from specfleet_engine.scheduling.compaction import KvBudget
from specfleet_engine.scheduling.draft_forest import DraftForest
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.scheduling.sequence_errors import SequenceErrors
from specfleet_engine.speculation.goodput import DecodeTiming, GoodputTracker
from specfleet_engine.speculation.proposer import DraftProposer, Emitted, Proposer
from specfleet_engine.speculation.proposers.grammar import GrammarProposer
from specfleet_engine.speculation.proposers.ngram import NgramProposer
from specfleet_engine.speculation.sizing import Sizer
from specfleet_engine.util.arrays import ints
from specfleet_store.baseline import Baseline

log = logging.getLogger(__name__)


class StepTiming(NamedTuple):
    """Where a step's time went."""

    step_s: float
    lookup_s: float
    draft_s: float
    """With its catch-ups and probes. If the draft ran, this has lookup's time too, which is then next to nothing."""
    verify_s: float
    decode: DecodeTiming | None
    """Only a step without prefill has one."""


class Speculator:
    """Has the proposers grow a tree for each decoding sequence, and tells them what the target accepted."""

    def __init__(
        self,
        target_costs: CostCurve,
        draft: DraftProposer | None,
        *,
        max_k: int,
        errors: SequenceErrors,
        clock: Callable[[], float],
        defer: Callable[[Callable[[], None]], None],
    ) -> None:
        self.policy = Policy(Mode.DISABLED, 0)
        self.draft = draft
        self.proposers: list[Proposer] = [NgramProposer(clock, defer), GrammarProposer()]
        """In the order of their turns. The draft is last, so that it runs only where the cheap ones fall short."""
        if draft:
            self.proposers.append(draft)
        self.goodput = GoodputTracker(target_costs)
        self._target_costs = target_costs
        self._max_k = max_k
        self._errors = errors
        self._clock = clock
        self._proposed_at = 0.0
        self._lookup_s = 0.0
        self._draft_s = 0.0
        self._sizer: Sizer | None = None
        """That of this step, if the proposers have had turns in it."""
        self._rest_steps = 0
        self._baseline = Baseline()

    def choose_deferred(self, scheduled: Collection[Sequence]) -> list[Sequence]:
        """Lets the draft begin the step, and returns the sequences that it wants to draft for during this pass."""
        return self.draft.begin_step(scheduled) if self.draft else []

    def propose(self, batch: Batch) -> Proposal:
        """Grows the trees, and ranks the nodes that are worth verifying."""
        self._rest_steps = max(-1, self._rest_steps - 1)
        self._sizer = None
        if self.draft and batch.spare_work is not None:
            self.draft.limit_prefill(batch.spare_work)
        if self.policy.mode != Mode.DISABLED and not self._rests(batch) and batch.state.speculates.any():
            proposal = self._plan(batch)
        else:
            proposal = Proposal(DraftForest(batch.state.root_tokens), ints(()))
        self._proposed_at = self._clock()
        return proposal

    def update(self, batch: Batch, result: VerifyResult, outputs: StepOutputs) -> StepTiming:
        """Tells the proposers what was accepted and what has finished, so that they learn and free their KV."""
        sizer = self._sizer
        self._sizer = None
        if sizer:
            self._accept(batch, result, outputs)
        for sequence in outputs.finished:
            self.forget(sequence)
        if result.trees.num_drafts:
            self._baseline.count_drafted_step()
        elif not batch.state.prefilling:
            self._baseline.restart()
        propose_s = self._proposed_at - batch.started_at
        verify_s = self._clock() - self._proposed_at
        if self.draft:
            self.draft.end_step(propose_s + verify_s)
        catch_up_s = max(0, propose_s - sizer.drafting_s) if sizer and sizer.catching_up else 0
        if sizer or batch.deferred:
            self.goodput.update_lag(batch, result.trees, outputs, propose_s - catch_up_s)
        decode = self.goodput.update_speedup(
            batch, result.trees, outputs, propose_s=propose_s, verify_s=verify_s, catch_up_s=catch_up_s
        )
        lookup_s = self._lookup_s if sizer else 0
        draft_s = self._draft_s if sizer else 0
        return StepTiming(propose_s + verify_s, lookup_s=lookup_s, draft_s=draft_s, verify_s=verify_s, decode=decode)

    def forget(self, sequence: Sequence) -> None:
        for proposer in self.proposers:
            proposer.forget(sequence)

    @property
    def k(self) -> int:
        return self.draft.k if self.draft else 0

    @property
    def draft_costs(self) -> CostCurve | None:
        return self.draft.costs if self.draft else None

    def set_policy(self, policy: Policy) -> None:
        if policy.k > self._max_k:
            raise ValueError(f"k is {policy.k}, and this engine's --max-k is {self._max_k}")
        self.policy = policy
        self._rest_steps = 0
        for proposer in self.proposers:
            proposer.set_policy(policy)

    def set_draft(self, draft: DraftProposer | None) -> None:
        if self.draft:
            self.draft.close()
            self.proposers.remove(self.draft)
        self.draft = draft
        if draft:
            draft.set_policy(self.policy)
            self.proposers.append(draft)

    def set_kv_budget(self, kv_budget: KvBudget | None) -> None:
        if self.draft:
            self.draft.set_kv_budget(kv_budget)

    def _rests(self, batch: Batch) -> bool:
        """Proposers rest after a turn that brought nothing, and now and then so that a plain step is timed."""
        can_be_plain = self.policy.mode != Mode.FIXED and not batch.state.prefilling and not batch.deferred
        return self._rest_steps >= 0 or (self._baseline.is_due and can_be_plain)

    def _plan(self, batch: Batch) -> Proposal:
        started_at = self._clock()
        sizer = Sizer(
            batch,
            self._target_costs,
            speedup=self.goodput.speedup,
            fixed=self.policy.mode == Mode.FIXED,
            objective_s=self.policy.time_per_output_token_s,
        )
        self._sizer = sizer
        contributors = self._take_turns(sizer)
        proposal = sizer.proposal()
        planning_s = self._clock() - started_at
        self._lookup_s = 0 if sizer.draft_has_worked else planning_s
        if self.draft:
            self.draft.probe(sizer, drafted=self.draft in contributors)
        self._draft_s = self._clock() - started_at - self._lookup_s if self.draft else 0
        if not (len(proposal.nodes) or sizer.fixed or sizer.draft_has_worked or batch.state.prefilling):
            self._rest_steps = self.goodput.rest_steps(planning_s, sizer.plain_step_s)
        return proposal

    def _accept(self, batch: Batch, result: VerifyResult, outputs: StepOutputs) -> None:
        trees = result.trees
        rows, tokens, _ = result.paths
        if outputs.finished or self._errors.collected:
            kept = trees.depths[rows] < outputs.emitted[trees.owners[rows]]
            rows = rows[kept]
            tokens = tokens[kept]
        emitted = Emitted(trees.forest, trees.nodes[rows], tokens)
        try:
            for proposer in self.proposers:
                proposer.accept(emitted)
        except Exception:
            if not self._errors.collecting:
                raise
            log.exception("a proposer raised, and starts afresh on this batch")  # it cannot have changed an answer
            for sequence in batch.scheduled_tokens:
                self.forget(sequence)

    def _take_turns(self, sizer: Sizer) -> set[Proposer]:
        """Lets the proposers extend each other's nodes until none has more to add. Returns those that added any."""
        contributors: set[Proposer] = set()
        while True:
            added = [proposer for proposer in self.proposers if proposer.propose(sizer)]
            if not added:
                return contributors
            contributors.update(added)
