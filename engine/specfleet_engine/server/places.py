"""Counts the places in a queue so that no tenant, and no few callers with many requests, can shut the others out."""

from collections import Counter
from collections.abc import Hashable


class Places:
    """`limit` places for each tenant.

    When all are taken, a caller that has none still gets one, unless there are `limit` callers. So a tenant never has
    2 * `limit`.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._taken = Counter[str]()
        self._callers: dict[str, Counter[Hashable]] = {}

    def has_room_for(self, caller: Hashable, tenant: str) -> bool:
        if self._taken[tenant] < self._limit:
            return True
        callers = self._callers.get(tenant, ())
        return caller not in callers and len(callers) < self._limit

    def taken(self, tenant: str) -> int:
        return self._taken[tenant]

    def taken_by(self, caller: Hashable, tenant: str) -> int:
        return self._callers[tenant][caller] if tenant in self._callers else 0

    def take(self, caller: Hashable, tenant: str) -> None:
        self._taken[tenant] += 1
        self._callers.setdefault(tenant, Counter())[caller] += 1

    def release(self, caller: Hashable, tenant: str) -> None:
        callers = self._callers[tenant]
        self._taken[tenant] -= 1
        callers[caller] -= 1
        if not callers[caller]:
            del callers[caller]
        if not callers:
            del self._callers[tenant]
            del self._taken[tenant]
