"""Estimates how many draft tokens each request will accept.

Traffic can change abruptly, as when a burst arrives. So the estimate has three levels, each the prior of the next: the
pool of recent trials, the trials of the requests that are running, and each request's own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specfleet_vllm.cost_model import Vector
from specfleet_vllm.policy import K_LIMIT

_HOPEFUL_START = (1.8, 2.0)
"""Hits and trials that a new server assumes, so that it tries its draft."""
_STEP_DECAY = 0.5 ** (1 / 24)
"""The pooled counts halve in 24 steps."""
_MAX_TRIALS = 48
"""The pool holds at most this many trials for each request of the batch, so that new traffic soon outweighs it."""
_POSITION_TRIALS = 24
"""A position's rate counts as much as the rate over all positions once it has this many trials."""
_BATCH_TRIALS = 8
"""The running requests' records count as much as the pool once they have this many trials in all."""
_REQUEST_TRIALS = 12
"""A request's own record counts as much as the batch's once it has this many trials."""
_REQUEST_DECAY = 0.95
"""What a request's record keeps at each step."""
_ORDINARY_RATE = 0.85
_ASSUMED_MISSES = 2
"""Hits come in runs, so only the pool can show a rate above the ordinary one.

max_rate = max(_ORDINARY_RATE, the pool's hits / (its trials + _ASSUMED_MISSES))
"""
_BASE_DRAFT_TOKENS = 12
"""The draft tokens that a step may spend on requests of which nothing is known."""
_DRAFT_TOKENS_PER_TRIAL = 4
_UNTRIED_TRIALS = 0.5
"""A batch whose requests have fewer trials than this in all, after their decay, counts as untried."""
_BEST_RATE_DECAY = 0.5 ** (1 / 2000)
"""The best pooled rate is half forgotten after 2,000 trials."""
_FIRST_DRAFT_DECAY = 0.9
"""What the best rate keeps of its lead over the pooled rate, at each step that drafts because of that lead."""


@dataclass
class Record:
    """One request's recent trials and hits."""

    trials: float = 0
    hits: float = 0


@dataclass(frozen=True)
class Estimate:
    """What a batch is expected to accept."""

    survival: Vector
    """The chance that each draft token is accepted, and so all before it: [requests, length]."""
    budget_tokens: int
    """The most draft tokens to spend on it. A burst may not suit the draft, so it is tried on a few requests first.

    budget = max(_BASE_DRAFT_TOKENS + _DRAFT_TOKENS_PER_TRIAL * the batch's trials, 2 * a recent step's hits)
    """
    is_untried: bool
    """Whether its requests have next to no recent trials."""


class Acceptance:
    """Pools recent trials by their position in the draft. A trial is a draft token that verification reached."""

    def __init__(self) -> None:
        self._hits = np.zeros(K_LIMIT)
        self._trials = np.zeros(K_LIMIT)
        self._hits[0], self._trials[0] = _HOPEFUL_START
        self.rate = float(self._hits[0] / self._trials[0])
        """The share of trials that were hits."""
        self._most_step_hits = 0.0
        self.best_rate = 0.0
        """The highest that `rate` has recently been."""

    def add(self, record: Record, *, drafted: int, accepted: int) -> int:
        """Counts a verified draft, and returns its trials."""
        trials = min(drafted, accepted + 1)
        self._trials[:trials] += 1
        self._hits[:accepted] += 1
        self.best_rate *= _BEST_RATE_DECAY**trials
        record.trials += trials
        record.hits += accepted
        return trials

    def end_step(self, records: Sequence[Record], *, hits: int) -> None:
        """Ages the counts. A larger batch keeps more of them, since a wrong guess costs it more."""
        for record in records:
            record.trials *= _REQUEST_DECAY
            record.hits *= _REQUEST_DECAY
        self._most_step_hits = max(hits, _STEP_DECAY * self._most_step_hits)
        requests = len(records)
        total = self._trials.sum()
        self.rate = float(self._hits.sum() / total)
        if total >= _BATCH_TRIALS:
            self.best_rate = max(self.best_rate, self.rate)
        if total > 3 + requests / 2:
            kept = min(_STEP_DECAY, _MAX_TRIALS * requests / total)
            self._hits *= kept
            self._trials *= kept

    def decay_best_rate(self) -> None:
        """Makes the drafts that only the best rate justifies grow rare, unless their hits restore it."""
        self.best_rate = self.rate + _FIRST_DRAFT_DECAY * (self.best_rate - self.rate)

    def batch_rate(self, records: Sequence[Record]) -> float:
        """The acceptance rate to expect of these requests together."""
        hits = sum(record.hits for record in records)
        trials = sum(record.trials for record in records)
        return (hits + _BATCH_TRIALS * self.rate) / (trials + _BATCH_TRIALS)

    def estimate(self, records: Sequence[Record], length: int) -> Estimate:
        trials, hits = np.array([(record.trials, record.hits) for record in records]).T  # [requests]
        batch_rate = self.batch_rate(records)
        request_rates = (hits + _REQUEST_TRIALS * batch_rate) / (trials + _REQUEST_TRIALS)
        by_position = (self._hits + _POSITION_TRIALS * self.rate) / (self._trials + _POSITION_TRIALS)
        max_rate = max(_ORDINARY_RATE, self._hits.sum() / (self._trials.sum() + _ASSUMED_MISSES))
        rates = np.clip(request_rates[:, None] + by_position[:length] - self.rate, 0, max_rate)
        return Estimate(
            survival=rates.cumprod(axis=1),
            budget_tokens=int(
                max(_BASE_DRAFT_TOKENS + _DRAFT_TOKENS_PER_TRIAL * trials.sum(), 2 * self._most_step_hits)
            ),
            is_untried=bool(trials.sum() < _UNTRIED_TRIALS),
        )
