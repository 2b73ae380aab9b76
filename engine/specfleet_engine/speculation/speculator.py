"""Turns the policy into a tree for each sequence of a batch."""

from specfleet_api.policy import Mode, Policy
from specfleet_engine.kernels.plan import MAX_TREE_NODES
from specfleet_engine.scheduler import Batch
from specfleet_engine.sequence import Sequence
from specfleet_engine.speculation.draft_model import DraftModel
from specfleet_engine.speculation.probe import Probe
from specfleet_engine.speculation.proposer import Draft, Proposer
from specfleet_engine.speculation.tree import Path, Tree


class Speculator:
    def __init__(self, model: DraftModel | None) -> None:
        self.model = model
        self.proposers: list[Proposer] = [model] if model else []
        self.probe = Probe(model) if model else None
        self.policy = Policy(Mode.DISABLED, 0)

    @property
    def k(self) -> int:
        return self.policy.k if self.model and self.policy.mode != Mode.DISABLED else 0

    def set_policy(self, policy: Policy) -> None:
        self.policy = policy
        if self.model:
            self.model.depth = self.k
            if not self.k:
                self.model.rest()

    def propose(self, batch: Batch) -> list[Tree]:
        trees = {sequence: Tree(sequence.tokens[-1]) for sequence in batch.counts}
        decoding = [sequence for sequence in trees if sequence.decoding]
        if decoding and self.policy.mode != Mode.DISABLED:
            if self.k:
                room = min(batch.spare_tokens // len(decoding), MAX_TREE_NODES, self.k)
                drafts = [Draft(sequence, trees[sequence], _reserve(sequence, room)) for sequence in decoding]
                for proposer in self.proposers:
                    proposer.propose(drafts)
            elif self.probe and self.policy.probe:
                self.probe.run(decoding)
        return list(trees.values())

    def accept(self, sequence: Sequence, path: Path) -> None:
        for proposer in self.proposers:
            proposer.accept(sequence, path)

    def forget(self, sequence: Sequence) -> None:
        for proposer in self.proposers:
            proposer.forget(sequence)


def _reserve(sequence: Sequence, nodes: int) -> int:
    """The target's slots for a tree. Drafts take only free pages, and never cause a preemption."""
    known = len(sequence.tokens)
    return nodes if sequence.kv.grow(known + nodes) else min(nodes, sequence.kv.slots - known)
