"""Sends a request to other endpoints, one after another, until one answers it."""

import asyncio
import io
import logging
import math
import ssl
import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import aiohttp
from starlette.requests import Request
from yarl import URL

from specfleet_api.endpoint_config import ConfigError, SpilloverConfig
from specfleet_gateway.endpoint.keys import Client
from specfleet_gateway.endpoint.payload import Payload, is_metered
from specfleet_gateway.openai.body_limits import SMALL_BODY_BYTES
from specfleet_gateway.router.proxy import headers
from specfleet_gateway.router.proxy.replica import probing_socket
from specfleet_gateway.router.proxy.reply import Head, ProxiedReply
from specfleet_gateway.telemetry.request_log import RequestRecord

log = logging.getLogger(__name__)

SPILLED_HEADER = "x-specfleet-spilled"
"""Marks a request that an endpoint has sent on. It is then served at once or refused, so the mark gains nothing."""

_CONNECT_S = 3
_STREAM_SILENCE_S = 60
_WHOLE_SILENCE_S = 600
"""A reply that is not streamed is silent until it is whole."""
_REST_S = 2
"""A target that cannot be reached is left alone for this long."""
_KEEP_ALIVE_S = 30
_PASSED_HEADERS = ("accept", "anthropic-version", "anthropic-beta")
"""No other header of the client's leaves the cluster, since any may be a credential."""
_RETURNED_HEADERS = (b"content-type", b"content-length", b"cache-control", b"x-accel-buffering", b"x-request-id")
_INVALID_REQUEST = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
"""The errors that are about the request, so the client gets them. Any other is about the target."""
_UNSALTED_PATHS = ("/cohere/v2/chat",)
_RESPONSES_PATH = "/v1/responses"


def can_spill(request: Request, payload: Payload) -> bool:
    """A request stays if it needs a stored response, or has no salt with which to keep its tenant apart."""
    path = request.scope["path"]
    is_stored = path.startswith(_RESPONSES_PATH) and bool(
        payload.previous_response_id or payload.asks_to_store or payload.background
    )
    takes_salt = not payload.is_form and payload.cache_salt is not None and path not in _UNSALTED_PATHS
    return bool(payload.data) and takes_salt and not is_stored


def spilled_fields(path: str, payload: Payload, client: Client) -> dict[str, Any]:
    """Returns what to set in a body. The target takes all of this endpoint's tenants for one."""
    fields: dict[str, Any] = {}
    if not is_metered("POST", path):
        return fields
    if client.name:
        fields["cache_salt"] = client.scoped(payload.cache_salt or "")
    if client.name and payload.has_priority:  # It would put the request before those of other tenants.
        fields["priority"] = 0
    if path == _RESPONSES_PATH:  # No later request could reach it there.
        fields["store"] = False
    return fields


class Target:
    """One other endpoint."""

    def __init__(self, config: SpilloverConfig) -> None:
        self.config = config
        self._resting_until = -math.inf
        self._problem = ""
        try:
            self.tls = ssl.create_default_context(cadata=config.ca_certificate.removeprefix("\ufeff") or None)
        except (ssl.SSLError, TypeError, ValueError):
            raise ConfigError(f"the caCertificate of {config.url} is not a certificate in PEM") from None

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._resting_until

    def note(self, problem: str, *, rest: bool = False) -> None:
        """Logs a problem once, however many requests meet it."""
        if problem and problem != self._problem:
            log.warning("spillover to %s has failed: %s", self.config.url, problem)
        self._problem = problem
        if rest:
            self._resting_until = time.monotonic() + _REST_S


class Spillover:
    """The targets, and the connections to them."""

    def __init__(self) -> None:
        self.targets: list[Target] = []
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S, socket_factory=probing_socket),
            skip_auto_headers=("accept-encoding", "user-agent"),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=False,
        )

    def configure(self, targets: Sequence[SpilloverConfig]) -> None:
        """Raises `ConfigError`, and then changes nothing."""
        known = {target.config: target for target in self.targets}
        self.targets = [known.get(config) or Target(config) for config in targets]

    async def close(self) -> None:
        await self._session.close()

    async def open(
        self, target: Target, request: Request, data: bytes, *, stream: bool, reply: ProxiedReply, record: RequestRecord
    ) -> Head | None:
        """Returns the start of the target's answer, whose response the caller must close, or None if it refuses."""
        passed = [(name, value) for name, value in request.headers.items() if name in _PASSED_HEADERS]
        own = [("content-type", "application/json"), (SPILLED_HEADER, "true")]
        if target.config.api_key:
            own.append(("authorization", f"Bearer {target.config.api_key}"))
        silence_s = _STREAM_SILENCE_S if stream else _WHOLE_SILENCE_S
        response = None
        head = None
        try:
            async with asyncio.timeout(silence_s):  # `sock_read` does not cover an upload that stalls.
                response = await self._session.post(
                    URL(target.config.url + quote(request.scope["path"]), encoded=True),
                    headers=headers.for_replica(passed, record.origin) + own,
                    data=io.BytesIO(data) if len(data) > SMALL_BODY_BYTES else data,
                    allow_redirects=False,
                    ssl=target.tls,
                    timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_S, sock_read=silence_s),
                )
            head = await _read_answer(target, response, reply)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            target.note(str(error), rest=True)
        except (aiohttp.ClientError, TimeoutError) as error:
            target.note(type(error).__name__, rest=isinstance(error, TimeoutError))
        finally:
            if response and not head:
                response.release()
        return head


async def _read_answer(target: Target, response: aiohttp.ClientResponse, reply: ProxiedReply) -> Head | None:
    if response.status not in (HTTPStatus.OK, *_INVALID_REQUEST):
        is_busy = response.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
        if not is_busy:
            target.note(f"it answers {response.status}")
        return None
    head = await reply.read_head(response)
    has_failed = head.broke_off and head.code not in _INVALID_REQUEST
    target.note("its reply has broken off" if has_failed else "")
    return None if has_failed else head


def returned_headers(all_headers: Sequence[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Those of a target's reply that the client gets. A cookie, say, is meant for this endpoint."""
    return [(name, value) for name, value in all_headers if name in _RETURNED_HEADERS]
