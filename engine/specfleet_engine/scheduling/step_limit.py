"""Keeps steps short while a tenant of a better priority may send a request, which would have to wait for the step."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from statistics import median_low

from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_store.tenants import Tenant

EXPECTED_S = 300
"""A priority is expected to return for this long after its last request."""
_PROMPTS = 9
"""How many of a priority's latest prompts say how long the next will be."""


class StepLimit:
    """Says which priority is expected, and how many tokens fit into a short step.

    short_step_s = plain_step_s + urgent_prompt_s / 2

    On a replica with one reply running, a request waits for a plain step and then for its prompt. A short step adds at
    most half of that.
    """

    def __init__(self, costs: CostCurve, max_tokens: int, clock: Callable[[], float]) -> None:
        self._costs = costs
        self._max_tokens = max_tokens
        self._clock = clock
        self._seen_at: dict[int, float] = {}
        self._prompt_tokens: dict[float, deque[int]] = {}

    def on_arrival(self, tenant: Tenant, uncached_tokens: int) -> None:
        """Requests without a tenant, such as a server's own at its start, count only among those that have one."""
        if tenant.name or self._seen_at:
            self._seen_at[tenant.priority] = self._clock()
            self._prompt_tokens.setdefault(tenant.priority, deque(maxlen=_PROMPTS)).append(uncached_tokens)

    def best_priority(self) -> float:
        """The best that is expected, or infinity."""
        if not self._seen_at:
            return math.inf
        since = self._clock() - EXPECTED_S
        return min((priority for priority, at in self._seen_at.items() if at > since), default=math.inf)

    def tokens(self, best_priority: float) -> int:
        """How many fit into a short step while this priority is expected."""
        short_step_s = self._pass_s(1) + self._pass_s(median_low(self._prompt_tokens[best_priority])) / 2
        return max(1, bisect_right(range(1, self._max_tokens + 1), short_step_s, key=self._pass_s))

    def _pass_s(self, tokens: int) -> float:
        return self._costs.seconds(PassSize(tokens, keys=0, pairs=0))
