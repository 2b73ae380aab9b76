"""Holds each tenant to its token rate, over all of an endpoint's pods.

Every pod keeps a tenant's whole token bucket, and takes out of it what the other pods report too. So a tenant gets its
rate however its requests are spread. A request is admitted while the bucket is not empty, and may overdraw it: no
request is too large for a rate, and no reply is cut.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from specfleet_gateway.openai.errors import RateLimited

BURST_S = 3
"""A bucket holds this many seconds of its rate, so saved tokens add at most 5% to a minute's."""
_RATIO_WEIGHT = 0.1
"""The weight of the latest request in the running means of estimated and used tokens."""


class Account(NamedTuple):
    """What one pod tells the others about a tenant."""

    charged_tokens: float
    """By this pod's own requests since it started, less refunds."""
    balance_tokens: float


class _Bucket:
    def __init__(self, tokens_per_minute: int, clock: Callable[[], float]) -> None:
        self.tokens_per_minute = tokens_per_minute
        self.share = 1.0
        """The part of the rate at which it refills."""
        self.charged_tokens = 0.0
        self._clock = clock
        self._balance_tokens = self.capacity_tokens
        self._refilled_at = clock()
        self._mean_estimate_tokens = 0.0
        self._mean_used_tokens = 0.0

    @property
    def capacity_tokens(self) -> float:
        return self.tokens_per_minute / 60 * BURST_S

    @property
    def tokens_per_s(self) -> float:
        return self.tokens_per_minute / 60 * self.share

    def refill(self) -> float:
        """Returns the balance, which is negative while the tenant is in debt."""
        now = self._clock()
        earned_tokens = (now - self._refilled_at) * self.tokens_per_s
        self._balance_tokens = min(self._balance_tokens + earned_tokens, self.capacity_tokens)
        self._refilled_at = now
        return self._balance_tokens

    def withdraw(self, tokens: float) -> None:
        self._balance_tokens = self.refill() - tokens

    def charge(self, tokens: float) -> None:
        """Withdraws for a request of this pod. A negative number is a refund."""
        self.withdraw(tokens)
        self.charged_tokens += tokens

    def advance_tokens(self, estimate_tokens: int) -> float:
        """What a request pays at admission, so that many which arrive together cannot all pass on the same tokens.

        Clients ask for far more `max_tokens` than they use, so the estimate is scaled by what earlier requests used.
        One huge estimate makes that scale tiny, so it takes no estimate below their mean use.
        """
        ratio = self._mean_used_tokens / self._mean_estimate_tokens if self._mean_estimate_tokens else 1
        scaled_tokens = max(estimate_tokens * ratio, min(estimate_tokens, self._mean_used_tokens))
        return min(scaled_tokens, self.capacity_tokens)

    def learn(self, estimate_tokens: int, used_tokens: int) -> None:
        self._mean_estimate_tokens += _RATIO_WEIGHT * (estimate_tokens - self._mean_estimate_tokens)
        self._mean_used_tokens += _RATIO_WEIGHT * (used_tokens - self._mean_used_tokens)


class Reservation:
    """One open request's claim on its tenant's bucket, if the tenant has one."""

    def __init__(self, bucket: _Bucket | None, estimate_tokens: int) -> None:
        self._bucket = bucket
        self._estimate_tokens = estimate_tokens
        self._used_tokens = 0
        self._paid_tokens = 0.0
        if bucket:
            self._pay_up_to(bucket.advance_tokens(estimate_tokens))

    def used(self, total_tokens: int) -> None:
        """Reports the prompt's and the reply's tokens so far."""
        self._used_tokens = total_tokens
        if total_tokens > self._paid_tokens:
            self._pay_up_to(total_tokens)

    def settle(self) -> None:
        """Refunds what was paid and not used."""
        self._pay_up_to(self._used_tokens)
        if self._bucket and self._used_tokens:
            self._bucket.learn(self._estimate_tokens, self._used_tokens)

    def _pay_up_to(self, total_tokens: float) -> None:
        if self._bucket:
            self._bucket.charge(total_tokens - self._paid_tokens)
        self._paid_tokens = total_tokens


class Quotas:
    """The token buckets of the tenants that have a rate."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._buckets: dict[str, _Bucket] = {}

    @property
    def limits_anyone(self) -> bool:
        return bool(self._buckets)

    def configure(self, tokens_per_minute: Mapping[str, int | None]) -> None:
        """Sets every tenant's rate. A tenant that keeps a rate keeps its balance, and one without is not limited."""
        rates = {tenant: rate for tenant, rate in tokens_per_minute.items() if rate}
        self._buckets = {
            tenant: self._buckets.get(tenant) or _Bucket(rate, self._clock) for tenant, rate in rates.items()
        }
        for tenant, bucket in self._buckets.items():
            bucket.refill()
            bucket.tokens_per_minute = rates[tenant]

    def is_in_debt(self, tenant: str) -> bool:
        return tenant in self._buckets and self._buckets[tenant].refill() <= 0

    @contextlib.contextmanager
    def reserve(self, tenant: str, estimate_tokens: int) -> Iterator[Reservation]:
        """Admits a request or raises `RateLimited`. In the end it costs what was last reported as used."""
        bucket = self._buckets.get(tenant)
        if bucket and self.is_in_debt(tenant):
            message = f"tenant {tenant} is over its rate of {bucket.tokens_per_minute} tokens a minute"
            raise RateLimited(message, retry_after_s=max(0, -bucket.refill()) / bucket.tokens_per_s)
        reservation = Reservation(bucket, estimate_tokens)
        try:
            yield reservation
        finally:
            reservation.settle()

    def accounts(self) -> dict[str, Account]:
        return {tenant: Account(bucket.charged_tokens, bucket.refill()) for tenant, bucket in self._buckets.items()}

    def follow(self, before: Mapping[str, Account], after: Mapping[str, Account]) -> None:
        """Withdraws what another pod has charged between two of its reports.

        With no earlier report, that pod's balance is taken if it is lower, so a new pod forgives no debt.
        """
        for tenant in after.keys() & self._buckets.keys():
            bucket = self._buckets[tenant]
            if tenant in before:
                bucket.withdraw(after[tenant].charged_tokens - before[tenant].charged_tokens)
            else:
                bucket.withdraw(max(0, bucket.refill() - after[tenant].balance_tokens))

    def set_share(self, share: float) -> None:
        """Refills at this part of each rate, and so leaves the rest to pods whose use is not known."""
        for bucket in self._buckets.values():
            bucket.refill()
            bucket.share = share
