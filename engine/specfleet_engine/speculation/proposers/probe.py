"""Keeps an unused draft's acceptance measured, at a small share of the engine's time."""

import time
from collections.abc import Callable

from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.proposers.draft_model import DraftModelProposer

BURST_TRIALS = 32
_USUAL_SHARE, _LARGEST_SHARE = 0.01, 0.02
_SHORTEST_PAUSE_S, _PATIENCE_S = 1, 25


class Probe:
    def __init__(self, model: DraftModelProposer, clock: Callable[[], float] = time.monotonic) -> None:
        self._model, self.clock = model, clock
        self._due_at = self._owed_s = 0.0

    def postpone(self) -> None:
        """The draft is at work, which measures it."""
        self._due_at = max(self._due_at, self.clock() + _SHORTEST_PAUSE_S)

    def count_work(self, seconds: float) -> None:
        """Only time in steps pays for a probe. Or else, under light traffic, every request would bear one."""
        self._owed_s = max(0, self._owed_s - seconds)

    def run(self, sequences: list[Sequence]) -> None:
        started = self.clock()
        if started < self._due_at or self._owed_s:
            return
        shortest_first = sorted(sequences, key=self._model.cache.backlog)
        if tried := next((one for one in shortest_first if self._model.replay(one, BURST_TRIALS)), None):
            # Unless the draft is resting, that request may yet want what has just been read.
            self._model.cache.release_all(but=tried if self._model.depth else None)
            spent_s = self.clock() - started
            self._due_at = started + max(_SHORTEST_PAUSE_S, min(spent_s / _USUAL_SHARE, _PATIENCE_S))
            self._owed_s = spent_s / _LARGEST_SHARE
