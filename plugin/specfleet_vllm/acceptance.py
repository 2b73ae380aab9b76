"""Estimates how many draft tokens each request will accept."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specfleet_vllm.cost_model import Vector
from specfleet_vllm.policy import K_LIMIT

_HOPEFUL_START = (1.8, 2.0)
"""Hits and trials that a new server assumes, so that it tries its draft."""
_STEP_DECAY = 0.5 ** (1 / 24)
"""The pooled counts halve in 24 steps."""
_MAX_TRIALS = 32
"""The pool holds at most this many trials for each request of the batch, so that new traffic soon outweighs it."""
_POSITION_TRIALS = 24
"""A position's rate counts as much as the rate over all positions once it has this many trials."""
_REQUEST_TRIALS = 6
"""A request's own record counts as much as the pool's once it has this many trials."""
_REQUEST_DECAY = 0.95
"""What a request's record keeps at each of its drafts."""
_MAX_RATE = 0.98


@dataclass
class Record:
    """One request's recent trials and hits."""

    trials: float = 0
    hits: float = 0


class Acceptance:
    """Pools recent trials by their position in the draft. A trial is a draft token that verification reached."""

    def __init__(self) -> None:
        self._hits = np.zeros(K_LIMIT)
        self._trials = np.zeros(K_LIMIT)
        self._hits[0], self._trials[0] = _HOPEFUL_START
        self.rate = float(self._hits[0] / self._trials[0])
        """The share of trials that were hits."""

    def add(self, record: Record, *, drafted: int, accepted: int) -> int:
        """Counts a verified draft, and returns its trials."""
        trials = min(drafted, accepted + 1)
        self._trials[:trials] += 1
        self._hits[:accepted] += 1
        record.trials = _REQUEST_DECAY * record.trials + trials
        record.hits = _REQUEST_DECAY * record.hits + accepted
        return trials

    def end_step(self, requests: int) -> None:
        """Ages the counts. A larger batch keeps more of them, since a wrong guess costs it more."""
        total = self._trials.sum()
        self.rate = float(self._hits.sum() / total)
        if total > 3 + requests / 2:
            kept = min(_STEP_DECAY, _MAX_TRIALS * requests / total)
            self._hits *= kept
            self._trials *= kept

    def survival(self, records: Sequence[Record], length: int) -> Vector:
        """The chance that each draft token is accepted, and so all before it: [requests, length]."""
        by_position = (self._hits + _POSITION_TRIALS * self.rate) / (self._trials + _POSITION_TRIALS)
        trials, hits = np.array([(record.trials, record.hits) for record in records]).T
        offsets = (hits - self.rate * trials) / (trials + _REQUEST_TRIALS)
        rates: Vector = np.clip(by_position[:length] + offsets[:, None], 0, _MAX_RATE)
        return rates.cumprod(axis=1)
