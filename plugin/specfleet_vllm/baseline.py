"""Decides when a draft that pays should rest all the same, so that a plain step is timed.

A batch that always drafts never shows what plain decoding would take at its size. The choice of K, the speed-up and
the saving all rest on that time.
"""

from specfleet_vllm.goodput import Forecast

_DEVIATION = 0.04
"""A plain step is timed once its predicted time is this uncertain, as a share of it."""
_PERIOD_STEPS = 256
"""At most one is timed in so many steps of drafting. Each costs the gain of two, and so under 0.5% of throughput."""


class Baseline:
    """Spaces the rests."""

    def __init__(self) -> None:
        self._steps_since = _PERIOD_STEPS // 2

    def rests(self, outlook: Forecast, *, decoding: bool) -> bool:
        """Called in each step that would draft. A rest lasts two steps, since the first still verifies a draft."""
        self._steps_since += 1
        is_uncertain = outlook.deviation_s[0] > _DEVIATION * outlook.step_s[0]
        if decoding and is_uncertain and self._steps_since >= _PERIOD_STEPS:
            self._steps_since = -1
        return self._steps_since <= 0
