"""What requests and WebSockets share on their way to a replica: the choice of one, and the meaning of its errors."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import TypeVar

import aiohttp

from specfleet_gateway.router.fleet import Fleet
from specfleet_gateway.router.load_balancer import is_saturated
from specfleet_gateway.router.proxy.body import Body
from specfleet_gateway.router.proxy.replica import HttpReplica
from specfleet_gateway.router.proxy.routes import BUNDLED_ROUTES
from specfleet_gateway.router.retries import ReplicaLost, RetriedRequest
from specfleet_gateway.telemetry.request_log import RequestRecord

T = TypeVar("T")


class HttpAttempts(RetriedRequest[HttpReplica]):
    """A request that travels over HTTP. It can change its replica only until it is `_committed`."""

    def __init__(self, fleet: Fleet[HttpReplica], path: str, body: Body, caller: str, record: RequestRecord) -> None:
        super().__init__(fleet, "", caller, record, body.percentile)
        self._path = path
        self._body = body
        self._committed = False
        """Whether the client has been sent a part of this replica's reply."""
        self._holder: HttpReplica | None = None
        """The replica that stores the response which the request names."""
        self._too_short_tokens = 0
        """The longest context whose replica has called the request invalid, while a longer one served."""
        self._interruption: asyncio.Timeout | None = None

    def detach(self) -> None:
        if self._replica:
            self._replica.inflight.discard(self)
            self._replica = None

    def migrate(self) -> None:
        if self._interruption and not self._interruption.expired():
            self._interruption.reschedule(0)

    def migrate_if_capacity(self) -> None:
        others = [each for each in self._eligible_replicas() if each is not self._replica and not is_saturated(each)]
        if others and not (self._committed or self._holder):
            self.migrate()

    def _eligible_replicas(self) -> list[HttpReplica]:
        """Each rule yields if no replica meets it, so that the client gets a replica's own error."""
        holder = self._holder
        if holder and holder.report.serving and holder.canary_weight != 0 and holder in self._fleet.replicas.values():
            return self._side.narrow([holder])
        replicas = self._fleet.serving()
        if self._path not in BUNDLED_ROUTES:
            replicas = [each for each in replicas if not each.is_bundled] or replicas
        replicas = [each for each in replicas if self._body.model in each.models] or replicas
        replicas = [each for each in replicas if each.report.max_model_len > self._too_short_tokens] or replicas
        return self._side.narrow(replicas)

    def _choose(self, replicas: Sequence[HttpReplica]) -> HttpReplica:
        return self._fleet.balancer.choose(replicas, self._body.hashes)

    async def _translate_errors(self, operation: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(None) as self._interruption:
                return await operation
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise ReplicaLost(failed=False) from None
        except (aiohttp.ClientError, TimeoutError):  # A request may also be what has frozen its replica.
            raise ReplicaLost(failed=True) from None
        finally:
            self._interruption = None
