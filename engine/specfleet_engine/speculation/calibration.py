"""Turns what proposers know about their candidates into chances, learnt from what the target accepts."""

import math
from operator import mul

Features = tuple[float, ...]
_RATE = 0.05
_MEMORY = 0.998


class Calibration:
    """A softmax over one node's candidates and "none of them", each scored by a weighted sum of its features."""

    def __init__(self, weights: Features) -> None:
        self.weights = list(weights)
        self._squares = [10.0] * len(weights)

    def chances(self, candidates: list[Features]) -> list[float]:
        odds = [math.exp(min(30, sum(map(mul, self.weights, features)))) for features in candidates]
        total = 1 + sum(odds)
        return [odd / total for odd in odds]

    def learn(self, candidates: list[Features], right: list[bool]) -> None:
        """One step up the likelihood. Each weight's step is scaled by its recent ones, so features need no units."""
        errors = [hit - chance for hit, chance in zip(right, self.chances(candidates), strict=True)]
        for index, column in enumerate(zip(*candidates, strict=True)):
            slope = sum(map(mul, errors, column))
            self._squares[index] = max(1, _MEMORY * self._squares[index]) + slope * slope
            self.weights[index] += _RATE * slope / math.sqrt(self._squares[index])


class Rate:
    """A recent share of hits, which starts from a prior worth a few trials."""

    def __init__(self, prior: float, memory_trials: float) -> None:
        self.value, self._trials, self._memory = prior, 4.0, memory_trials

    def add(self, hit: float) -> None:
        self._trials = min(self._trials + 1, self._memory)
        self.value += (hit - self.value) / self._trials


def log_odds(chance: float) -> float:
    chance = min(max(chance, 1e-4), 1 - 1e-4)
    return math.log(chance / (1 - chance))
