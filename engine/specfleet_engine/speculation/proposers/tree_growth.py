"""Grows draft trees from a draft model's predictions. Local, on-device and remote drafting all use it."""

from typing import NamedTuple

import numpy as np

from specfleet_engine.host.library import host, writable
from specfleet_engine.kernels.forward_batch import BeamSearch, Branches, Choices, SequenceSlice
from specfleet_engine.scheduling.draft_forest import DraftForest
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.calibration import Calibration
from specfleet_engine.util.arrays import Ints

BRANCHING = 4
"""How many tokens the draft model predicts at each node."""
INITIAL_WEIGHTS = (0.5, 1.1, -1.1, 0.8)
"""The calibration's weights for the features in predictions.c, fitted to SmolLM2-135M drafting for the 1.7B."""
LOOKAHEAD_BONUS = 1.5
"""A draft pass is valued at this many times its best children: it also yields siblings, and opens deeper levels."""


class PathTrials(NamedTuple):
    """How the draft did along one accepted path."""

    root: int
    hits: int
    trials: int
    slots: list[int]
    """The draft's KV of the tried nodes below the root."""


class TreeGrowth:
    """The draft model's work on one step's forest."""

    def __init__(self, forest: DraftForest, sequences: list[Sequence], calibration: Calibration) -> None:
        self.forest = forest
        self.sequences = sequences
        self.used_slots = [0] * len(sequences)
        """How many slots of the draft's KV `add_rows` has given to each sequence's nodes."""
        self._calibration = calibration

    def add_rows(self, known: SequenceSlice, root: int, nodes: list[int]) -> SequenceSlice:
        """Extends the slice of a sequence's uncomputed known tokens with draft nodes, and gives each node a slot.

        The root is the last known token, so it is in the slice already.
        """
        forest = self.forest
        slots = forest.draft_slots
        sequence = self.sequences[root]
        seq_slice = known._replace(start=known.start + self.used_slots[root])
        for node in nodes:
            if node == root:
                continue
            slots[node] = self.used_slots[root]
            self.used_slots[root] += 1
            path = forest.path_nodes(node)
            position = len(sequence.tokens) - 1 + len(path)
            seq_slice.tokens.append(forest.tokens.item(node))
            seq_slice.positions.append(position)
            seq_slice.masks.append(sum(1 << slots.item(each) for each in path))
            seq_slice.sampling_metadata.append(sequence.sampling_metadata(position))
        return seq_slice

    def expand(self, nodes: Ints, choices: Choices, min_probability: float) -> None:
        """Adds the model's choices under these nodes, with calibrated probabilities, unless they are too unlikely."""
        assert len(nodes) <= len(choices.tokens)
        self.forest.make_room(BRANCHING * len(choices.tokens))
        host().specfleet_expand(
            self.forest.struct,
            nodes.tobytes(),
            len(nodes),
            *_packed(choices),
            self._calibration.pointer,
            min_probability,
        )

    def expand_beam(self, roots: Ints, search: BeamSearch, branches: Branches, min_probability: float) -> None:
        """Does the same for each row that a `DeviceDrafter` ran, unless the row's own node was too unlikely."""
        self.expand(roots, branches.choices, min_probability)
        row_nodes = np.empty(len(branches.parents), np.int64)
        row_nodes[: len(roots)] = roots
        host().specfleet_expand_beam(
            self.forest.struct,
            writable(row_nodes),
            len(roots),
            search.sequences.tobytes(),
            len(search.sequences),
            search.beam,
            branches.parents.tobytes(),
            branches.ranks.tobytes(),
            *_packed(branches.choices),
            self._calibration.pointer,
            min_probability,
        )

    def count_trials(self, nodes: Ints, tokens: Ints) -> list[PathTrials]:
        """Compares the predictions along accepted paths with the tokens that were sampled, and calibrates by them."""
        assert len(nodes) == len(tokens)
        results = np.empty(3 * len(nodes), np.int64)
        length = host().specfleet_count_trials(
            self.forest.struct,
            nodes.tobytes(),
            tokens.tobytes(),
            len(nodes),
            self._calibration.pointer,
            writable(results),
        )
        values = results[:length].tolist()
        paths = []
        first = 0
        while first < length:
            root, hits, trials = values[first : first + 3]
            paths.append(PathTrials(root, hits, trials, values[first + 3 : first + 2 + trials]))
            first += 2 + trials
        return paths


def _packed(choices: Choices) -> tuple[bytes, bytes, int]:
    return choices.tokens.tobytes(), choices.probabilities.tobytes(), choices.tokens.shape[1]
