"""The baselines: a K that never changes, and a HorizontalPodAutoscaler on a Pods metric."""

from collections import deque
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import product

import numpy as np

from specfleet_cli.simulate.fleet import Moment
from specfleet_cli.simulate.replica import Array

SYNC_S = 15
"""The time between an HPA's decisions, by Kubernetes' default."""
TOLERANCE = 0.1
"""An HPA does nothing while its metric is within this share of the target, by the same default."""
MAX_K = 8
"""The largest K that is tried."""


@dataclass(frozen=True)
class Tuning:
    """One baseline's settings: K, and the HPA's metric, target and scale-up behaviour."""

    k: int
    counts_waiting: bool
    """Whether the metric is running plus waiting requests. Running ones alone are in proportion to KV usage."""
    target: float
    unlimited: bool = False
    """Whether `behavior.scaleUp` lifts the default limit, of double or four more in each period."""

    def __str__(self) -> str:
        metric = "running + waiting" if self.counts_waiting else "running"
        parts = [f"{self.target:.0f} {metric}"]
        if self.k:
            parts.insert(0, f"K = {self.k}")
        if self.unlimited:
            parts.append("no rate limit")
        return ", ".join(parts)


def tunings(max_sequences: int) -> list[Tuning]:
    """Every tuning that is tried."""
    targets = range(4, max_sequences + 1)
    kinds = ((False, False), (False, True), (True, False), (True, True))
    return [
        Tuning(k, waiting, target, unlimited)
        for k, (waiting, unlimited), target in product(range(MAX_K + 1), kinds, targets)
    ]


class Hpa:
    """A `Controller` with one fleet for each tuning, which follows the HPA's algorithm.

    It reads its metric with no delay, which an HPA behind Prometheus and an adapter cannot.
    """

    def __init__(self, tunings: Sequence[Tuning], max_replicas: int, window_s: float) -> None:
        self.fleets = len(tunings)
        self._max_replicas = max_replicas
        self._k, self._counts_waiting, self._target, self._unlimited = np.array([*map(astuple, tunings)]).T.copy()
        self._window: deque[Array] = deque(maxlen=max(1, round(window_s / SYNC_S)))

    def engine(self, requests: Array, ready: Array, acceptance: float) -> tuple[Array, float]:
        return self._k, 1

    def replicas(self, moment: Moment) -> Array:
        current = moment.replicas
        ready = moment.ready
        if moment.now % SYNC_S:
            return current
        ratio = (moment.running + self._counts_waiting * moment.waiting) / self._target
        # Pods that load have no metric. They count as idle on the way up, and as on target on the way down.
        overall = (ratio * ready + (ratio < 1) * (current - ready)) / current
        holds = (abs(overall - 1) <= TOLERANCE) | ((ratio > 1) != (overall > 1))
        wanted = np.where(holds, current, np.ceil(overall * current - 1e-9))
        self._window.append(wanted)
        stable = np.maximum(wanted, np.minimum(current, np.max(self._window, axis=0)))
        most = np.where(self._unlimited, np.inf, np.maximum(2 * current, current + 4))
        return np.asarray(np.clip(stable, 1, np.minimum(most, self._max_replicas)))
