"""Estimates how likely draft tokens are to be accepted, and learns from which were."""

import math
from array import array
from operator import mul

from specfleet_engine.host.library import host, writable

Features = tuple[float, ...]

_MAX_LOGIT = 30
_INITIAL_SQUARED_GRADIENT = 10.0
_PRIOR_SAMPLES = 4
_RECENT_TRIALS = 32
_SHIFT_LOG_ODDS = 1.8
"""A sixfold change of the odds."""


class Calibration:
    """An online multinomial logistic regression over the tokens proposed at one node, and "none of them".

    probability(i) = exp(weights . features(i)) / (1 + sum over j of exp(weights . features(j)))

    host/csrc/predictions.c applies it to a draft model's choices. The methods here are for a node's only candidate.
    """

    def __init__(self, weights: Features) -> None:
        self._width = len(weights)
        self._state = array("d", [*weights, *[_INITIAL_SQUARED_GRADIENT] * len(weights)])
        self.pointer = writable(self._state)
        """The calibration as the C library takes it."""

    def probability(self, features: Features) -> float:
        odds = math.exp(min(_MAX_LOGIT, sum(map(mul, self._state, features))))
        return odds / (1 + odds)

    def learn(self, features: Features, accepted: bool) -> None:
        assert len(features) == self._width
        host().specfleet_learn(self.pointer, self._width, array("d", features).tobytes(), 1, 0 if accepted else -1)


class MovingAverage:
    """An exponential moving average over about `window` samples, such as an acceptance rate.

    The prior counts as a few samples.
    """

    def __init__(self, prior: float, window: float) -> None:
        self._prior = prior
        self._decay = 1 - 1 / window
        self._sum = 0.0
        self._count = 0.0

    @property
    def value(self) -> float:
        return self.value_given(self._prior)

    def value_given(self, prior: float) -> float:
        """The average with another prior, such as the whole engine's current rate."""
        return (self._sum + _PRIOR_SAMPLES * prior) / (self._count + _PRIOR_SAMPLES)

    def add(self, total: float, count: int = 1) -> None:
        """Adds `count` samples, at least one, each of `total / count`."""
        decay = self._decay**count
        weight = (1 - decay) / (1 - self._decay)
        self._sum = decay * self._sum + weight * total / count
        self._count = decay * self._count + weight


class ShiftingRate(MovingAverage):
    """An acceptance rate that drops its long history when the latest trials clearly differ from it."""

    def __init__(self, prior: float, window: float) -> None:
        super().__init__(prior, window)
        self._recent = MovingAverage(prior, _RECENT_TRIALS)

    def add(self, total: float, count: int = 1) -> None:
        super().add(total, count)
        self._recent.add(total, count)
        if abs(log_odds(self._recent.value) - log_odds(self.value)) > _SHIFT_LOG_ODDS:
            self._sum = self._recent._sum
            self._count = self._recent._count


def log_odds(probability: float) -> float:
    probability = min(max(probability, 1e-4), 1 - 1e-4)
    return math.log(probability / (1 - probability))
