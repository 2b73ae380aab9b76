"""Bounds the host time that one caller's grammars and log probabilities take from the steps."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

_BURST_S = 0.05
"""What a caller may spend at once. An ordinary mask takes a hundredth of that, or less."""
_SHARE_OF_STEP = 0.5
"""Each second of the rest of a step earns the callers this many, all together."""
_ALLOWANCE_S = 0.001
"""What each caller earns in a step besides, so that a large batch of ordinary grammars is never held back."""


class TimeBudget:
    """A token bucket of the step thread's CPU seconds.

    Work that has begun is not cut short, so the balance can go below zero. The caller then skips steps until it has
    earned the difference.
    """

    def __init__(
        self,
        timer: Callable[[], float] = time.thread_time,
        clock: Callable[[], float] = time.perf_counter,
        balance_s: float = _BURST_S,
    ) -> None:
        """`timer` gives the thread's CPU time, and `clock` the real time by which steps are measured."""
        self.elapsed_s = 0.0
        """The real time that its work has taken in this step. On a busy machine, that is more than it was charged."""
        self._timer = timer
        self._clock = clock
        self._balance_s = balance_s

    @property
    def exhausted(self) -> bool:
        return self._balance_s <= 0

    @property
    def full(self) -> bool:
        return self._balance_s >= _BURST_S

    @contextmanager
    def spend(self) -> Iterator[None]:
        started_at = self._clock()
        started = self._timer()
        try:
            yield
        finally:
            self._balance_s -= self._timer() - started
            self.elapsed_s += self._clock() - started_at

    @staticmethod
    @contextmanager
    def spend_together(weights: "Mapping[TimeBudget, int]") -> Iterator[None]:
        """Divides the time of batched work among one or more budgets, by their weights. They have the same clocks."""
        first = next(iter(weights))
        started_at = first._clock()
        started = first._timer()
        try:
            yield
        finally:
            spent_s = first._timer() - started
            elapsed_s = first._clock() - started_at
            total = sum(weights.values())
            for budget, weight in weights.items():
                share = weight / total
                budget._balance_s -= share * spent_s
                budget.elapsed_s += share * elapsed_s

    def charge(self, cpu_s: float) -> None:
        """Pays for work on another thread, for which the step's thread has waited."""
        self._balance_s -= cpu_s

    def earn(self, earned_s: float) -> None:
        self._balance_s = min(self._balance_s + earned_s, max(_BURST_S, earned_s))

    def forgive(self) -> None:
        """Fills the bucket, for when nobody else would gain from the caller's waiting."""
        self._balance_s = max(self._balance_s, _BURST_S)


def refill(budgets: Iterable[TimeBudget], step_s: float) -> None:
    """Pays out a step's earnings. The budgets' own work earns nothing, or it would pay for more of itself."""
    earners = []
    for budget in budgets:
        if budget.full and not budget.elapsed_s:
            continue
        step_s -= budget.elapsed_s
        budget.elapsed_s = 0
        if not budget.full:
            budget.earn(_ALLOWANCE_S)
        if not budget.full:
            earners.append(budget)
    for budget in earners:
        budget.earn(_SHARE_OF_STEP * max(0, step_s) / len(earners))


UNLIMITED = TimeBudget(balance_s=float("inf"))
"""For the work on a request before a scheduler has it."""
