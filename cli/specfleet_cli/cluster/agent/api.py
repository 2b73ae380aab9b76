"""The agent's client of the API server. Objects stay plain JSON.

The `kubernetes` package is not used here, because importing its asyncio client takes about five times the CPU time of
aiohttp alone and doubles the agent's memory, and every start of a cluster would wait for that.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any

import aiohttp

from specfleet_api.util.lines import split_lines

Json = dict[str, Any]
log = logging.getLogger(__name__)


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

    async def watch(self, path: str) -> AsyncIterator[Json]:
        """Yields events until the watch ends or breaks, after which the caller lists again. `path` has a query."""
        try:
            timeout = aiohttp.ClientTimeout(total=330, connect=15)
            async with self._session.get(
                f"{self.server}{path}&watch=1&timeoutSeconds=300", timeout=timeout
            ) as response:
                response.raise_for_status()
                async for line in split_lines(response.content.iter_any()):
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        return
                    yield event
        except (aiohttp.ClientError, TimeoutError) as error:
            log.warning("the watch broke: %r", error)
