"""Turns what proposers know about their candidates into chances, learnt from what the target accepts."""

import math
from operator import mul

Features = tuple[float, ...]
_RATE = 0.3
_MEMORY = 0.998
_PRIOR_TRIALS = 4
_LATEST_TRIALS = 32
_SHIFT_LOG_ODDS = 1.8


class Calibration:
    """A softmax over one node's candidates and "none of them", each scored by a weighted sum of its features."""

    def __init__(self, weights: Features) -> None:
        self.weights = list(weights)
        self._squares = [10.0] * len(weights)

    def probabilities(self, candidates: list[Features]) -> list[float]:
        odds = [math.exp(min(30, sum(map(mul, self.weights, features)))) for features in candidates]
        total = 1 + sum(odds)
        return [odd / total for odd in odds]

    def learn(self, candidates: list[Features], right: list[bool]) -> None:
        """One step up the likelihood. Each weight's step is scaled by its recent ones, so features need no units."""
        errors = [hit - probability for hit, probability in zip(right, self.probabilities(candidates), strict=True)]
        for index, column in enumerate(zip(*candidates, strict=True)):
            slope = sum(map(mul, errors, column))
            self._squares[index] = max(1, _MEMORY * self._squares[index]) + slope * slope
            self.weights[index] += _RATE * slope / math.sqrt(self._squares[index])


class Rate:
    """A recent mean, such as a share of hits. Its prior counts as a few trials, and may be a wider rate."""

    def __init__(self, prior: "float | Rate", memory_trials: float) -> None:
        self._prior, self._keep = prior, 1 - 1 / memory_trials
        self._sum = self._trials = 0.0

    @property
    def value(self) -> float:
        prior = self._prior.value if isinstance(self._prior, Rate) else self._prior
        return (self._sum + _PRIOR_TRIALS * prior) / (self._trials + _PRIOR_TRIALS)

    def add(self, hit: float) -> None:
        self._sum, self._trials = self._keep * self._sum + hit, self._keep * self._trials + 1
        if isinstance(self._prior, Rate):
            self._prior.add(hit)


class ShiftingRate(Rate):
    """A share of hits that drops its long memory when the latest trials clearly differ from it."""

    def __init__(self, prior: float, memory_trials: float) -> None:
        super().__init__(prior, memory_trials)
        self._latest = Rate(prior, _LATEST_TRIALS)

    def add(self, hit: float) -> None:
        super().add(hit)
        self._latest.add(hit)
        if abs(log_odds(self._latest.value) - log_odds(self.value)) > _SHIFT_LOG_ODDS:
            self._sum, self._trials = self._latest._sum, self._latest._trials


def log_odds(probability: float) -> float:
    probability = min(max(probability, 1e-4), 1 - 1e-4)
    return math.log(probability / (1 - probability))
