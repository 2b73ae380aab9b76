"""Estimates how likely draft tokens are to be accepted, and learns from which were."""

import math
from operator import mul

Features = tuple[float, ...]

_LEARNING_RATE = 0.3
_GRADIENT_DECAY = 0.998
_MAX_LOGIT = 30
_PRIOR_SAMPLES = 4
_RECENT_TRIALS = 32
_SHIFT_LOG_ODDS = 1.8
"""A sixfold change of the odds."""


class Calibration:
    """An online multinomial logistic regression over the tokens proposed at one node, and "none of them".

    probability(i) = exp(weights . features(i)) / (1 + sum over j of exp(weights . features(j)))
    """

    def __init__(self, weights: Features) -> None:
        self.weights = list(weights)
        self._squared_gradients = [10.0] * len(weights)

    def probabilities(self, candidates: list[Features]) -> list[float]:
        odds = [math.exp(min(_MAX_LOGIT, sum(map(mul, self.weights, features)))) for features in candidates]
        total = 1 + sum(odds)
        return [each / total for each in odds]

    def learn(self, candidates: list[Features], accepted: list[bool]) -> None:
        """Takes one gradient step on the log-likelihood.

        As in AdaGrad, each weight's step is divided by the size of its recent gradients, so features need no scaling.
        """
        errors = [hit - probability for hit, probability in zip(accepted, self.probabilities(candidates), strict=True)]
        for index, feature in enumerate(zip(*candidates, strict=True)):
            gradient = sum(map(mul, errors, feature))
            squares = max(1, _GRADIENT_DECAY * self._squared_gradients[index]) + gradient * gradient
            self._squared_gradients[index] = squares
            self.weights[index] += _LEARNING_RATE * gradient / math.sqrt(squares)


class MovingAverage:
    """An exponential moving average over about `window` samples, such as an acceptance rate.

    The prior counts as a few samples. If it is itself an average, such as the whole engine's, it gets each sample too.
    """

    def __init__(self, prior: "float | MovingAverage", window: float) -> None:
        self._prior = prior
        self._decay = 1 - 1 / window
        self._sum = 0.0
        self._count = 0.0

    @property
    def value(self) -> float:
        prior = self._prior.value if isinstance(self._prior, MovingAverage) else self._prior
        return (self._sum + _PRIOR_SAMPLES * prior) / (self._count + _PRIOR_SAMPLES)

    def add(self, sample: float) -> None:
        self._sum = self._decay * self._sum + sample
        self._count = self._decay * self._count + 1
        if isinstance(self._prior, MovingAverage):
            self._prior.add(sample)


class ShiftingRate(MovingAverage):
    """An acceptance rate that drops its long history when the latest trials clearly differ from it."""

    def __init__(self, prior: float, window: float) -> None:
        super().__init__(prior, window)
        self._recent = MovingAverage(prior, _RECENT_TRIALS)

    def add(self, sample: float) -> None:
        super().add(sample)
        self._recent.add(sample)
        if abs(log_odds(self._recent.value) - log_odds(self.value)) > _SHIFT_LOG_ODDS:
            self._sum = self._recent._sum
            self._count = self._recent._count


def log_odds(probability: float) -> float:
    probability = min(max(probability, 1e-4), 1 - 1e-4)
    return math.log(probability / (1 - probability))
