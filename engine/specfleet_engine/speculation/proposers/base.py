"""Puts a draft model's choices into trees, and learns from which were right, wherever the model runs."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from specfleet_engine.kernels.forward_batch import TopK
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.calibration import Calibration, Features, Rate, ShiftingRate
from specfleet_engine.speculation.tree import Tree
from specfleet_engine.util.stats import Stats

WIDTH = 4
"""The choices that the model gives at each node."""
WEIGHTS = (0.5, 1.1, -1.1, 0.8)
"""Where calibration starts: fitted to SmolLM2-135M drafting for the 1.7B."""
OPTIMISM = 1.5
"""A level also reveals siblings and opens the way to deeper ones, which its best children alone do not show."""


class Guess(NamedTuple):
    tokens: list[int]
    """The model's first choice comes first."""
    features: list[Features]


@dataclass
class State:
    rate: Rate
    tree: Tree | None = None
    guesses: dict[int, Guess] = field(default_factory=dict)
    """For each of this step's nodes that the model has seen."""
    slots: dict[int, int] = field(default_factory=dict)
    """For each of those but the root, its place after the known tokens."""


class Guesser:
    def __init__(self, stats: Stats) -> None:
        self.calibration, self.rate, self._stats = Calibration(WEIGHTS), ShiftingRate(0.7, 200), stats
        self.depth = 0
        self._states: dict[Sequence, State] = {}

    def accept(self, sequence: Sequence, tokens: list[int]) -> None:
        state = self._states.get(sequence)
        if not state or not state.tree:
            return
        if state.guesses:
            nodes = [node for node in state.tree.follow(tokens) if node in state.guesses]
            for node, token in zip(nodes, tokens, strict=False):
                self._count(state, state.guesses[node], token)
            self._keep(sequence, nodes[1:])
        state.tree, state.guesses, state.slots = None, {}, {}

    def _keep(self, sequence: Sequence, nodes: list[int]) -> None:
        """Told of the accepted nodes that the model has seen."""

    def _state(self, sequence: Sequence) -> State:
        if sequence not in self._states:
            self._states[sequence] = State(Rate(self.rate, 24))
        return self._states[sequence]

    def _count(self, state: State, guess: Guess, token: int) -> None:
        hit = guess.tokens[0] == token
        self._stats.trials += 1
        self._stats.hits += hit
        state.rate.add(hit)
        if len(guess.tokens) >= WIDTH:
            self.calibration.learn(guess.features, [token == guessed for guessed in guess.tokens])

    def _branch(self, state: State, tree: Tree, node: int, choices: TopK) -> None:
        others = {token: tree.step_probabilities[child] for token, child in tree.children[node].items()}
        guess = state.guesses[node] = guess_of(choices, others)
        for token, probability in zip(guess.tokens, self.calibration.probabilities(guess.features), strict=True):
            tree.add(node, token, probability)


def guess_of(choices: TopK, others: dict[int, float]) -> Guess:
    """Weighs the model's choices together with what other proposers have put at the node, and their chances."""
    rest = max(1 - sum(choices.probabilities), 1e-4)
    probabilities = dict(zip(*choices, strict=True))
    for token in others:
        probabilities.setdefault(token, min(rest, choices.probabilities[-1]) / 4)
    features: list[Features] = [
        (
            1.0,
            math.log(max(probability, 1e-5)),
            math.log(rest),
            -math.log(1.001 - others.get(token, 0)),
        )
        for token, probability in probabilities.items()
    ]
    return Guess(list(probabilities), features)
