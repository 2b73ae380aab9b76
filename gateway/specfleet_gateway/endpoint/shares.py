"""Divides one of an endpoint's limits among its tenants, so that a flood from one leaves room for the others."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from specfleet_api.generation import Overloaded
from specfleet_api.settings import GatewaySettings
from specfleet_api.util.quantity import format_bytes
from specfleet_gateway.router.admission import MAX_OPEN_BYTES, MIN_FURTHER_CHOICES

_ALPHA = 2
"""A tenant gets more only while its_use <= _ALPHA * unused. This is the dynamic threshold of a switch's buffer.

So n tenants that flood together leave 1 / (1 + _ALPHA * n) of the limit to the rest.
"""


class Share:
    """One limit, and what each tenant uses of it."""

    def __init__(self, limit: int, description: str) -> None:
        self.total = 0
        self._limit = limit
        self._description = description
        self._used: Counter[str] = Counter()

    def check(self, tenant: str, amount: int, *, alone: bool) -> None:
        """Raises `Overloaded` unless the tenant may use so much more. One that is `alone` may use the whole limit."""
        unused = self._limit - self.total - amount
        if unused < 0:
            raise Overloaded(f"the endpoint is at its limit of {self._description}; try again shortly")
        if not alone and self._used[tenant] > _ALPHA * unused:
            raise Overloaded(f"tenant {tenant} has its share of the endpoint's {self._description}; try again shortly")

    @contextlib.contextmanager
    def using(self, tenant: str, amount: int) -> Iterator[None]:
        self.total += amount
        self._used[tenant] += amount
        try:
            yield
        finally:
            self.total -= amount
            self._used[tenant] -= amount
            if not self._used[tenant]:
                del self._used[tenant]


class Shares:
    """The limits that span all deployments. They are those of a gateway."""

    def __init__(self, settings: GatewaySettings) -> None:
        max_choices = max(settings.max_streams, MIN_FURTHER_CHOICES)
        self.requests = Share(settings.max_streams, f"{settings.max_streams} open requests")
        self.choices = Share(max_choices, f"{max_choices} further choices")
        self.bytes = Share(MAX_OPEN_BYTES, f"{format_bytes(MAX_OPEN_BYTES)} of prompts")
