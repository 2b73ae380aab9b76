"""Trained heads as the draft model. They are sized, calibrated and counted alike, and differ in what a pass takes."""

import torch

from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.forward_batch import ForwardBatch
from specfleet_engine.kernels.interface import KvCache, ModelBackend
from specfleet_engine.models.head import Head
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.proposers.draft_model import DraftModelProposer, Frontier
from specfleet_engine.speculation.sizing import Sizer


class HeadRunner(ModelRunner):
    def __init__(self, head: Head, kernels: ModelBackend, cache: KvCache, vocabulary: int) -> None:
        self._head = head
        self.states: list[torch.Tensor] = []
        """Whoever plans a span adds its tokens' hidden states. The next pass takes them."""
        super().__init__(head, kernels, cache, len(head.inputs), vocabulary)

    def _score(self, forward_batch: ForwardBatch) -> torch.Tensor:
        if self.states:  # a pass that is only timed has none
            states, self.states[:] = list(self.states), []  # first, so that a pass that raises leaves none behind
            torch.cat(states, out=self._head.inputs[: sum(map(len, states))])
        logits = self.logits(forward_batch)
        return self._head.vocabulary(logits) if self._head.vocabulary else logits


class HeadProposer(DraftModelProposer):
    """A pass takes nodes of one depth: EAGLE-3 needs the parent's output, and Medusa has a head for each depth."""

    def _next_pass(self, sizer: Sizer, frontier: Frontier) -> Frontier:
        fitted = (self._fit(level, len(sizer.trees)) for level in self._levels(sizer, frontier))
        return next(filter(None, fitted), {})

    def _seconds(self, sizer: Sizer, frontier: Frontier) -> float:
        return sum(DraftModelProposer._seconds(self, sizer, level) for level in self._levels(sizer, frontier))

    def _levels(self, sizer: Sizer, frontier: Frontier) -> list[Frontier]:
        levels: dict[int, dict[Sequence, list[int]]] = {}
        for sequence, nodes in frontier.items():
            for node in nodes:
                levels.setdefault(sizer.trees[sequence].depths[node], {}).setdefault(sequence, []).append(node)
        return [levels[depth] for depth in sorted(levels)]
