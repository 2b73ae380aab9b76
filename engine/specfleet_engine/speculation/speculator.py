"""Turns the policy into a tree for each sequence of a batch."""

from specfleet_api.policy import Mode, Policy
from specfleet_engine.executor.cost_model import CostCurve
from specfleet_engine.scheduling.scheduler import Batch
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.proposer import Proposer
from specfleet_engine.speculation.proposers.draft_model import DraftModelProposer
from specfleet_engine.speculation.proposers.grammar import GrammarProposer
from specfleet_engine.speculation.proposers.ngram import NgramProposer
from specfleet_engine.speculation.proposers.probe import Probe
from specfleet_engine.speculation.remote.proposer import RemoteProposer
from specfleet_engine.speculation.sizing import Sizer
from specfleet_engine.speculation.tree import Tree


class Speculator:
    def __init__(self, target_costs: CostCurve, model: DraftModelProposer | None) -> None:
        self._costs, self.lookup, self.policy = target_costs, NgramProposer(), Policy(Mode.DISABLED, 0)
        self._forced = GrammarProposer()
        self.model: DraftModelProposer | None = None
        self.set_draft(model)

    def set_draft(self, draft: DraftModelProposer | RemoteProposer | None) -> None:
        if self.model:
            self.model.cache.release_all()
        self.model = draft if isinstance(draft, DraftModelProposer) else None
        self.remote = draft if isinstance(draft, RemoteProposer) else None
        self.proposers: list[Proposer] = [self.lookup, self._forced, *([draft] if draft else [])]
        self.probe = Probe(self.model) if self.model else None
        self.set_policy(self.policy)

    @property
    def draft_costs(self) -> CostCurve | None:
        return self.model.runner.costs if self.model else self.remote.costs if self.remote else None

    @property
    def k(self) -> int:
        return self.policy.k if (self.model or self.remote) and self.policy.mode != Mode.DISABLED else 0

    def set_policy(self, policy: Policy) -> None:
        self.policy = policy
        self._forced.enabled = policy.mode == Mode.ADAPTIVE
        self.lookup.enabled = policy.lookup and policy.mode == Mode.ADAPTIVE
        if self.model:
            self.model.depth = self.k
            if not self.k:
                self.model.cache.release_all()
        if self.remote:
            self.remote.set_depth(self.k)

    def propose(self, batch: Batch, speedup: float) -> list[Tree]:
        """`speedup`, the recent gain, sets the price of time. Part of the batch may be put to rest."""
        trees = {}
        if self.remote:
            self.remote.stagger(batch)
        if self.policy.mode != Mode.DISABLED and any(sequence.speculates for sequence in batch.counts):
            sizer, used = Sizer(batch, self._costs, speedup, self.policy.mode == Mode.FIXED), set()
            while added := [proposer for proposer in self.proposers if proposer.propose(sizer)]:
                used.update(added)
            trees = sizer.pruned()
            if self.probe and self.model in used:
                self.probe.postpone()
            elif self.probe and not sizer.filling and (self.policy.probe or (self.k and not sizer.fixed)):
                self.probe.run(list(sizer.trees))
            elif self.remote and (self.policy.probe or self.k):
                self.remote.probe(list(sizer.trees))
        return [trees.get(sequence) or Tree(sequence.tokens[-1]) for sequence in batch.counts]

    def count_work(self, seconds: float) -> None:
        if self.probe:
            self.probe.count_work(seconds)

    def accept(self, sequence: Sequence, tokens: list[int]) -> None:
        for proposer in self.proposers:
            proposer.accept(sequence, tokens)

    def forget(self, sequence: Sequence) -> None:
        for proposer in self.proposers:
            proposer.forget(sequence)
