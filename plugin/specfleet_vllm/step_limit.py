"""Keeps steps short while a tenant of a better priority may send a request, which would have to wait for them."""

import math
from collections import deque
from collections.abc import Callable
from statistics import median

from specfleet_store.tenants import Tenant

EXPECTED_S = 300
"""A priority is expected to return for this long after its last request."""
_MIN_TOKENS = 2
_MAX_CHANGE = 1.25
"""The most that one step changes the limit by, either way."""
_SAMPLES = 9


class ExpectedPriorities:
    """The priorities of the tenants that have lately sent a request."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._seen_at: dict[int, float] = {}

    def on_arrival(self, tenant: Tenant) -> None:
        """Requests without a tenant, such as a server's own at its start, count only among those that have one."""
        if tenant.name or self._seen_at:
            self._seen_at[tenant.priority] = self._clock()

    def best(self) -> float:
        """The best that is expected, or infinity."""
        since = self._clock() - EXPECTED_S
        return min((priority for priority, at in self._seen_at.items() if at > since), default=math.inf)


class StepLimit:
    """Finds by trial how many tokens fit into a short step.

    short_step_s = plain_step_s + urgent_prompt_s / (2 * steps_ahead)

    On a replica with one reply running, a request waits for `steps_ahead` plain steps and then for its prompt. Short
    steps add at most half of that. The limit starts at its least, which is how a plain step is timed.
    """

    def __init__(self, steps_ahead: int, clock: Callable[[], float]) -> None:
        """`steps_ahead` is how many steps may have been scheduled and not have ended."""
        self._steps_ahead = steps_ahead
        self.expected = ExpectedPriorities(clock)
        self._tokens = float(_MIN_TOKENS)
        self._plain_steps_s: deque[float] = deque(maxlen=_SAMPLES)
        self._urgent_prompts_s: deque[float] = deque(maxlen=_SAMPLES)

    @property
    def tokens(self) -> int:
        return int(self._tokens)

    def on_urgent_prompt(self, seconds: float) -> None:
        """Takes the time of a step that read a prompt of the best priority."""
        self._urgent_prompts_s.append(seconds)

    def on_limited_step(self, tokens: int, seconds: float) -> None:
        if tokens <= _MIN_TOKENS or not self._plain_steps_s or seconds < median(self._plain_steps_s):
            self._plain_steps_s.append(seconds)
        plain_s = median(self._plain_steps_s)
        prompt_s = max(plain_s, median(self._urgent_prompts_s or [0]))
        short_s = plain_s + prompt_s / (2 * self._steps_ahead)
        fitting = tokens * short_s / max(seconds, 1e-6)
        if seconds > short_s:
            self._tokens = max(_MIN_TOKENS, self._tokens / _MAX_CHANGE, min(self._tokens, fitting))
        else:  # A step that was not full may show that more would fit, and never that less would.
            self._tokens = max(self._tokens, min(self._tokens * _MAX_CHANGE, fitting + 1))
