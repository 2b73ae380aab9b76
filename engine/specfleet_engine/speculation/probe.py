"""Keeps an unused draft's acceptance measured, at a small share of the engine's time."""

import time
from collections.abc import Callable

from specfleet_engine.sequence import Sequence
from specfleet_engine.speculation.draft_model import DraftModel

BURST_TRIALS = 32
_TIME_SHARE = 0.01
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 1, 25


class Probe:
    def __init__(self, model: DraftModel, clock: Callable[[], float] = time.monotonic) -> None:
        self._model, self.clock = model, clock
        self._due_at, self._spent_s, self._trials = 0.0, 0.0, 0

    def postpone(self) -> None:
        """The draft is at work, which measures it."""
        self._due_at, self._spent_s, self._trials = self.clock() + _SHORTEST_PAUSE_S, 0, 0

    def run(self, sequences: list[Sequence]) -> None:
        started = self.clock()
        if started < self._due_at:
            return
        for sequence in sequences:  # the oldest that the model can take
            if trials := self._model.replay(sequence, BURST_TRIALS - self._trials):
                self._trials += trials
                break
        self._spent_s += self.clock() - started
        if self._trials >= BURST_TRIALS:
            self._model.cache.release_all()
            self._due_at = started + min(max(self._spent_s / _TIME_SHARE, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
            self._spent_s, self._trials = 0, 0
