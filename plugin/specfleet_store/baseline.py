"""Decides when a step runs without drafts though they would pay, so that plain decoding is timed.

A batch that always drafts never shows what plain decoding would take at its size. The choice of K, the speed-up and
the saving all depend on that time.
"""

_FIRST_PERIOD_STEPS = 32
_GROWTH_STEPS = 8
"""Each period is this much longer than the last, since a replica that has run for long has many timings."""
_LAST_PERIOD_STEPS = 256
"""A timing costs the gain of one or two steps: up to 4% of throughput in the first period, and 0.5% in the last."""


class Baseline:
    """Spaces the plain steps."""

    def __init__(self) -> None:
        self._period_steps = _FIRST_PERIOD_STEPS
        self._drafted_steps = 0

    @property
    def is_due(self) -> bool:
        return self._drafted_steps >= self._period_steps

    def count_drafted_step(self) -> None:
        self._drafted_steps += 1

    def restart(self) -> None:
        """Begins a new period, after a step that was plain because it was due, or for any other reason."""
        if self.is_due:
            self._period_steps = min(self._period_steps + _GROWTH_STEPS, _LAST_PERIOD_STEPS)
        self._drafted_steps = 0
