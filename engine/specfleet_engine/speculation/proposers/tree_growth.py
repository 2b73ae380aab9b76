"""Grows a draft tree from a draft model's predictions. Local, on-device and remote drafting all use it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from specfleet_engine.kernels.forward_batch import SequenceSlice, TopK
from specfleet_engine.scheduling.draft_tree import ROOT, DraftTree
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.calibration import Calibration, Features

BRANCHING = 4
"""How many tokens the draft model predicts at each node."""
INITIAL_WEIGHTS = (0.5, 1.1, -1.1, 0.8)
"""The calibration's weights for the features in `Prediction.of`, fitted to SmolLM2-135M drafting for the 1.7B."""
LOOKAHEAD_BONUS = 1.5
"""A draft pass is valued at this many times its best children: it also yields siblings, and opens deeper levels."""


class Prediction(NamedTuple):
    """The tokens that may follow one node, each with its features for calibration."""

    tokens: list[int]
    """The draft model's first choice comes first."""
    features: list[Features]

    @classmethod
    def of(cls, top_k: TopK, proposed: dict[int, float]) -> "Prediction":
        """Joins the model's best tokens with those that other proposers have `proposed`, given with probabilities.

        A token's features are a constant, the log of the model's probability for it, the log of the probability
        outside the model's best tokens, and -log(1 - another proposer's probability for it).
        """
        tail = max(1 - sum(top_k.probabilities), 1e-4)
        probabilities = dict(zip(top_k.tokens, top_k.probabilities, strict=True))
        for token in proposed:
            probabilities.setdefault(token, min(tail, top_k.probabilities[-1]) / 4)
        features: list[Features] = [
            (1.0, math.log(max(probability, 1e-5)), math.log(tail), -math.log(1.001 - proposed.get(token, 0)))
            for token, probability in probabilities.items()
        ]
        return cls(list(probabilities), features)


@dataclass(eq=False)
class GrowingTree:
    """One sequence's tree in one step, with what the draft model has computed on it."""

    sequence: Sequence
    tree: DraftTree
    calibration: Calibration
    predictions: dict[int, Prediction] = field(default_factory=dict)
    """For each node that has been expanded, which means that the model has run on it."""
    slots: dict[int, int] = field(default_factory=dict)
    """For each of those but the root, its slot in the draft's KV, counted from the end of the known tokens."""

    def add_rows(self, known: SequenceSlice, nodes: list[int]) -> SequenceSlice:
        """Extends the slice of the sequence's uncomputed known tokens with draft nodes, and gives each node a slot.

        The root is the last known token, so it is in the slice already.
        """
        seq_slice = known._replace(start=known.start + len(self.slots))
        for node in nodes:
            if node == ROOT:
                continue
            self.slots[node] = len(self.slots)
            position = len(self.sequence.tokens) - 1 + self.tree.depths[node]
            seq_slice.tokens.append(self.tree.tokens[node])
            seq_slice.positions.append(position)
            seq_slice.masks.append(sum(1 << self.slots[each] for each in self.tree.path_nodes(node)))
            seq_slice.sampling_metadata.append(self.sequence.sampling_metadata(position))
        return seq_slice

    def expand(self, node: int, top_k: TopK) -> list[int]:
        """Adds the model's best tokens under a node, with calibrated probabilities. Returns their nodes, best first."""
        tree = self.tree
        proposed = {token: tree.edge_probabilities[child] for token, child in tree.children[node].items()}
        prediction = Prediction.of(top_k, proposed)
        self.predictions[node] = prediction
        probabilities = self.calibration.probabilities(prediction.features)
        return [
            tree.add(node, token, probability)
            for token, probability in zip(prediction.tokens, probabilities, strict=True)
        ]
