"""What the proposers for trained heads share. A head predicts from the target's hidden states."""

import torch

from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.forward_batch import ForwardBatch
from specfleet_engine.kernels.interface import KvCache, ModelBackend
from specfleet_engine.models.head import Head
from specfleet_engine.speculation.proposers.draft_model import DraftModelProposer, Frontier
from specfleet_engine.speculation.sizing import Sizer


class HeadRunner(ModelRunner):
    """Runs a head, whose pass takes a hidden state with each token."""

    def __init__(self, head: Head, kernels: ModelBackend, cache: KvCache, vocabulary: int) -> None:
        self._head = head
        self.input_states: list[torch.Tensor] = []
        """Whoever adds tokens to the next pass appends their hidden states here, each as [tokens, hidden]."""
        super().__init__(head, kernels, cache, len(head.inputs), vocabulary)

    def _forward(self, forward_batch: ForwardBatch) -> torch.Tensor:
        self._load_inputs()
        logits = self.logits(forward_batch)
        return self._head.vocabulary(logits) if self._head.vocabulary else logits

    def _load_inputs(self) -> None:
        if self.input_states:  # a pass that is only timed has none
            states = list(self.input_states)
            self.input_states.clear()  # first, so that a pass that raises leaves none behind
            torch.cat(states, out=self._head.inputs[: sum(map(len, states))])


class HeadProposer(DraftModelProposer):
    """Drafts like a draft model, but each pass holds nodes of one depth only.

    EAGLE-3 needs a parent's output before it can run on the child, and Medusa has a separate head for each depth.
    """

    def _next_pass(self, sizer: Sizer, frontier: Frontier) -> Frontier:
        for level in _split_by_depth(sizer, frontier):
            reserved = self._reserve(sizer, level)
            if reserved:
                return reserved
        return {}

    def _draft_seconds(self, sizer: Sizer, frontier: Frontier) -> float:
        pass_seconds = super()._draft_seconds
        return sum(pass_seconds(sizer, level) for level in _split_by_depth(sizer, frontier))


def _split_by_depth(sizer: Sizer, frontier: Frontier) -> list[Frontier]:
    """A frontier for each depth, shallowest first."""
    levels: dict[int, Frontier] = {}
    for root, nodes in frontier.items():
        for node in nodes:
            level = levels.setdefault(sizer.forest.depths.item(node), {})
            level.setdefault(root, []).append(node)
    return [levels[depth] for depth in sorted(levels)]
