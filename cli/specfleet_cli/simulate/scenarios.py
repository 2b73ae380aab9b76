"""The traffic that a fleet meets. Times are seconds from the end of the warm-up."""

import math
from collections.abc import Callable
from dataclasses import dataclass

HOUR_S = 3600
WARM_UP_S = 1800
"""An unscored time at the scenario's first rate, so that each policy starts from a count of its own choice."""


@dataclass(frozen=True)
class Scenario:
    """The request rate and the acceptance rate, as functions of time."""

    title: str
    seconds: float
    rate: Callable[[float], float]
    """Requests a second."""
    acceptance: Callable[[float], float] = lambda _: 0.8
    max_replicas: int = 60
    """About half as many again as plain decoding needs at the peak."""


def _wave(low: float, high: float, period_s: float) -> Callable[[float], float]:
    """A cosine that starts at `low`, and reaches `high` after half a period."""
    return lambda t: low + (high - low) * (1 - math.cos(2 * math.pi * t / period_s)) / 2


SCENARIOS = {
    "daily": Scenario("A daily cycle, from 100 to 1,000 requests a second", 24 * HOUR_S, _wave(100, 1000, 24 * HOUR_S)),
    "burst": Scenario("A tenfold burst of 15 minutes", HOUR_S, lambda t: 1000 if 600 <= t < 1500 else 100),
    "collapse": Scenario(
        "Acceptance falls from 0.8 to 0.1 for 20 minutes",
        HOUR_S,
        lambda _: 500,
        lambda t: 0.1 if 600 <= t < 1800 else 0.8,
        max_replicas=32,
    ),
    "large": Scenario("About 1,000 replicas", HOUR_S, _wave(27_000, 32_000, 2 * HOUR_S), max_replicas=2000),
}
