"""Predicts a step's time from its work, and learns from every step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Work:
    """What one step computes."""

    requests: int
    context_tokens: int
    """The tokens that the requests already hold, which attention reads."""
    target_tokens: float
    """The tokens in the target's pass: prompts, each reply's last token, and the drafts to verify."""
    verifies: bool = False
    draft_passes: int = 0
    draft_tokens: float = 0
    """The tokens in all of the draft's passes."""


_KNOTS = np.array([1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, np.inf])
"""The target's pass is linear in its tokens between each two of these."""
_SEGMENTS = len(_KNOTS) - 1
_PRIOR = {  # mean and standard deviation, in units of the first plain step
    "step": (0.7, 0.5),
    "request": (0, 0.01),
    "context_token": (0, 1e-5),
    "verification": (0.02, 0.05),
    "draft_pass": (0.06, 0.06),
    "draft_token": (0.002, 0.005),
}
_DRAFT_TOKEN = list(_PRIOR).index("draft_token")
_SLOPE_PRIOR = (0.02, 0.06)
"""The same for one more token in the target's pass."""
_SLOPE_CORRELATION = 0.9
"""Between the slopes of neighbouring segments."""
_NOISE = 0.06
"""The standard deviation of a step's time, as a share of it."""
_SPEED_DRIFT = 0.05
"""How much the whole machine's speed may change in a step. With less, single costs get the blame for a slowdown."""
_SHAPE_DRIFT = 0.003
"""How much a single cost may change in a step, as a share of it. So a length that is never tried grows uncertain."""
_OUTLIER_DEVIATIONS = 2.5
"""A step that is further from its prediction, such as one that compiled a kernel, counts as only this far."""
_WARM_UP_STEPS = 3
"""The quickest of this many first plain steps sets the unit of time."""


class CostModel:
    """A linear model, fitted by a Kalman filter, which also tells how sure each prediction is.

    time = step + requests + context + pass(target_tokens) + verification + draft passes + draft tokens
    """

    def __init__(self) -> None:
        self._warm_up: list[tuple[float, Work]] = []
        self._unit_s = 0.0
        means, deviations = np.array([*_PRIOR.values(), *[_SLOPE_PRIOR] * _SEGMENTS]).T
        correlation = np.eye(len(means))
        segments = np.arange(_SEGMENTS)
        correlation[-_SEGMENTS:, -_SEGMENTS:] = _SLOPE_CORRELATION ** abs(segments[:, None] - segments)
        self._costs: Vector = means
        self._covariance: Vector = correlation * np.outer(deviations, deviations)

    @property
    def ready(self) -> bool:
        """Whether it has seen enough plain steps to predict."""
        return self._unit_s > 0

    @property
    def draft_token_s(self) -> float:
        """What one more token adds to a pass of the draft."""
        return max(0, float(self._costs[_DRAFT_TOKEN])) * self._unit_s

    def predict(self, steps: Sequence[Work]) -> tuple[Vector, Vector]:
        """Each step's time in seconds, and its standard deviation relative to the best known of these steps."""
        features = _features(steps)  # [steps, costs]
        # No step is quicker than this, whatever the lines say far from the steps that were seen.
        time = np.maximum(features @ self._costs, 0.01)
        # The machine's speed scales all steps alike, so it does not matter to a choice between them.
        best_known = (self._deviations(features) / time).argmin()
        contrasts = features - np.outer(time / time[best_known], features[best_known])
        return time * self._unit_s, self._deviations(contrasts) * self._unit_s

    def observe(self, work: Work, seconds: float) -> None:
        if self.ready:
            self._update(work, seconds / self._unit_s)
        elif work.target_tokens == work.requests:
            self._warm_up.append((seconds, work))
            if len(self._warm_up) == _WARM_UP_STEPS:
                self._unit_s, quickest = min(self._warm_up, key=lambda step: step[0])
                self._update(quickest, 1)

    def _deviations(self, features: Vector) -> Vector:
        variances: Vector = ((features @ self._covariance) * features).sum(axis=1)
        return np.sqrt(np.maximum(variances, 0))

    def _update(self, work: Work, time: float) -> None:
        self._covariance += _SPEED_DRIFT**2 * np.outer(self._costs, self._costs)
        self._covariance += np.diag((_SHAPE_DRIFT * self._costs) ** 2)
        [features] = _features([work])
        predicted = features @ self._costs
        spread = self._covariance @ features
        variance = features @ spread + (_NOISE * min(time, max(predicted, time / 2))) ** 2
        limit = _OUTLIER_DEVIATIONS * np.sqrt(variance)
        self._costs += spread / variance * np.clip(time - predicted, -limit, limit)
        if abs(time - predicted) <= limit:  # a surprise must not make the filter surer
            self._covariance -= np.outer(spread, spread) / variance


def _features(steps: Sequence[Work]) -> Vector:
    """How many units of each cost the steps use: [steps, costs]."""
    counts = [(1, w.requests, w.context_tokens, w.verifies, w.draft_passes, w.draft_tokens) for w in steps]
    tokens = np.array([[work.target_tokens] for work in steps])
    return np.hstack([counts, np.clip(tokens, _KNOTS[:-1], _KNOTS[1:]) - _KNOTS[:-1]])
