"""Corrects the price of a plain pass that is inferred from a pass with drafts."""

from collections import deque
from statistics import median
from typing import NamedTuple

from specfleet_engine.executor.cost_model import CostCurve, PassSize

_PAIRS = 8
"""How many of the latest pairs of passes count."""
_MAX_BIAS = 1.5
"""A pair that is further off, either way, had a stall."""
_MIN_DRAFT_SHARE = 0.3
"""A pass with fewer drafts is too like a plain one to say anything."""


class TimedPass(NamedTuple):
    """A pass without prefill."""

    size: PassSize
    drafts: int
    seconds: float

    @property
    def draft_share(self) -> float:
        return self.drafts / self.size.tokens


class PlainCalibration:
    """Compares each plain pass with the drafted one just before it, when the machine had the same speed.

    The cost curve learns slowly at a size that seldom runs. That is good enough to size trees, but the saving is a
    difference, which multiplies the error.
    """

    def __init__(self, costs: CostCurve) -> None:
        self._costs = costs
        self._last: TimedPass | None = None
        self._pairs: deque[tuple[TimedPass, TimedPass]] = deque(maxlen=_PAIRS)
        self._bias = 1.0
        """correction = bias ** draft_share, so that a pass without drafts needs none."""

    def note_prefill(self) -> None:
        """The passes before and after it are no pair, since the batch changes and hours may lie between."""
        self._last = None

    def correction(self, timed: TimedPass) -> float:
        """Learns from a pass, and returns the factor for a plain pass's price that is scaled from it."""
        if not timed.drafts and self._last and self._last.draft_share >= _MIN_DRAFT_SHARE:
            self._pairs.append((self._last, timed))
            self._bias = median([1, *(self._bias_of(drafted, plain) for drafted, plain in self._pairs)])
        self._last = timed
        return float(self._bias**timed.draft_share)

    def _bias_of(self, drafted: TimedPass, plain: TimedPass) -> float:
        """Returns the bias that would price `plain` exactly, by the present curve, which has learnt a part of it."""
        price_s = drafted.seconds * self._costs.seconds(plain.size) / self._costs.seconds(drafted.size)
        ratio = plain.seconds / price_s if price_s else 1
        return min(max(float(ratio ** (1 / drafted.draft_share)), 1 / _MAX_BIAS), _MAX_BIAS)
