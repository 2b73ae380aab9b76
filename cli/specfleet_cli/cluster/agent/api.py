"""The agent's client of the API server. Objects stay plain JSON."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from datetime import UTC, datetime
from typing import Any

import aiohttp
from kubernetes.aio.client import ApiException
from kubernetes.aio.watch import Watch

Json = dict[str, Any]
log = logging.getLogger(__name__)

_WATCH_S = 300
_MAX_EVENT_BYTES = 4 << 20
"""More than the API server stores for one object."""


class ApiError(Exception):
    """The API server refused the request, and would refuse it again."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def timestamp(precision: str = "seconds") -> str:
    """The present time as Kubernetes writes it. A Lease needs the precision "microseconds"."""
    return datetime.now(UTC).isoformat(timespec=precision).replace("+00:00", "Z")


class Api:
    """Calls and watches the API server at the URL `server`, with the credentials of `session`."""

    def __init__(self, server: str, session: aiohttp.ClientSession) -> None:
        self.server = server
        self._session = session

    async def call(self, method: str, path: str, body: Json | None = None) -> Json:
        """Returns the reply, and retries for as long as the API server is away. Raises ApiError for a refusal."""
        content_type = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        while True:
            try:
                async with self._session.request(
                    method,
                    self.server + path,
                    json=body,
                    headers={"Content-Type": content_type},
                    timeout=aiohttp.ClientTimeout(total=15),
                ) as response:
                    if response.status >= 500 or response.status == 429:
                        response.raise_for_status()
                    reply: Json = await response.json()
                    if not response.ok:
                        raise ApiError(response.status, reply.get("message", ""))
                    return reply
            except (aiohttp.ClientError, TimeoutError) as error:
                log.warning("%s %s will be tried again: %r", method, path, error)
                await asyncio.sleep(1)

    async def watch(self, path: str, resource_version: str) -> AsyncGenerator[Json, None]:
        """Yields events until the watch ends or breaks, after which the caller lists again."""

        async def connect(**_: Any) -> aiohttp.ClientResponse:
            return await self._session.get(
                self.server + path,
                params={"watch": "true", "resourceVersion": resource_version, "timeoutSeconds": _WATCH_S},
                timeout=aiohttp.ClientTimeout(total=_WATCH_S + 30, connect=15),
                read_bufsize=_MAX_EVENT_BYTES,
                raise_for_status=True,
            )

        try:
            # With `timeout_seconds`, `Watch` ends with its first connection and does not reconnect.
            async with Watch(return_type="object").stream(connect, timeout_seconds=_WATCH_S) as events:
                async for event in events:
                    if isinstance(event, str):  # a line that was cut, and so is not JSON
                        return
                    yield event
        except (aiohttp.ClientError, TimeoutError, ApiException) as error:
            log.warning("the watch broke: %r", error)
