"""When to probe an unused draft.

A probe has the draft predict tokens that the target has already emitted. The sampling noise is keyed by position, so
these are the predictions that it would have made as a draft, and they need no verification.
"""

import time
from collections.abc import Callable

PROBE_TOKENS = 32
"""The most tokens that one probe predicts."""
MIN_PAUSE_S = 1
MAX_PAUSE_S = 25


class ProbeTimer:
    """Spaces probes so that they take a given share of the time, with pauses between the two limits."""

    def __init__(self, time_share: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.due_at = 0.0
        self._time_share = time_share

    @property
    def due(self) -> bool:
        return self.clock() >= self.due_at

    def pause(self, seconds: float) -> None:
        """Sets the next probe for this long from now."""
        self.due_at = self.clock() + seconds

    def postpone(self) -> None:
        """Allows no probe for a moment, since the draft is at work, which measures it."""
        self.due_at = max(self.due_at, self.clock() + MIN_PAUSE_S)

    def record(self, started_at: float, probe_s: float) -> None:
        """Sets the next probe, after one that took `probe_s`."""
        self.due_at = started_at + max(MIN_PAUSE_S, min(probe_s / self._time_share, MAX_PAUSE_S))
