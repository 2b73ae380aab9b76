"""What the fleets and the limits know of the client that the running task works for."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from starlette.requests import ClientDisconnect

from specfleet_gateway.endpoint.keys import Client
from specfleet_gateway.endpoint.shares import Share, Shares
from specfleet_gateway.endpoint.usage import Labels, Usage, UsageMetrics
from specfleet_gateway.openai.errors import RateLimited, describe
from specfleet_gateway.router.fleet import Fleet
from specfleet_gateway.router.proxy.reply import outcome_of


class Visit:
    """One HTTP request or WebSocket, from its key to its end."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.labels = Labels(client.name)
        self.usage = Usage()
        self.outcome = "cancelled"
        self.begun = False
        """Whether a replica has admitted it or the client has a part of its reply, so that it can go nowhere else."""
        self.was_held = False
        self.spilled = False

    async def before_hold(self, fleet: Fleet[Any]) -> None:
        """Called each time that it is about to wait for a replica. It may raise, to end the wait."""

    def take(self, share: Share, amount: int) -> contextlib.AbstractContextManager[None]:
        """Raises `Overloaded` if the tenant has its share."""
        share.check(self.client.name, amount, alone=self.client.alone)
        return share.using(self.client.name, amount)

    @contextlib.contextmanager
    def open(self, shares: Shares, metrics: UsageMetrics) -> Iterator[None]:
        """Counts it while it is open, and records its usage at the end."""
        token = current_visit.set(self)
        try:
            with self.take(shares.requests, 1):
                yield
        except Exception as error:
            self.outcome = _outcome(error)
            raise
        finally:
            current_visit.reset(token)
            metrics.record(self.labels, self.outcome, self.usage, spilled=self.spilled)


current_visit: ContextVar[Visit] = ContextVar("current_visit")


def _outcome(error: Exception) -> str:
    if isinstance(error, ClientDisconnect):
        return "cancelled"
    return "rate_limited" if isinstance(error, RateLimited) else outcome_of(describe(error).status)
