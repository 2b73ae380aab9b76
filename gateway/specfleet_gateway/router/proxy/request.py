"""Passes one request to a replica, and its reply to the client. Until the first token, another replica can step in."""

import asyncio
import contextlib
import io
from collections.abc import Collection
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import quote

import aiohttp
from starlette.requests import Request

from specfleet_api.generation import Overloaded, Unavailable
from specfleet_gateway.openai.body_limits import SMALL_BODY_BYTES
from specfleet_gateway.openai.delivery import Delivery
from specfleet_gateway.router.fleet import Fleet
from specfleet_gateway.router.proxy import headers
from specfleet_gateway.router.proxy.attempts import HttpAttempts
from specfleet_gateway.router.proxy.body import Body
from specfleet_gateway.router.proxy.events import ABORTED, EVENT_END, EventKind, classify, error_event, mentions_error
from specfleet_gateway.router.proxy.replica import HttpReplica
from specfleet_gateway.router.retries import ReplicaLost
from specfleet_gateway.telemetry.request_log import RequestRecord
from specfleet_gateway.util.tenancy import tenant_of

_HEAD_BYTES = 256 << 10
"""The most of a reply, or of one event, that is kept back until it is whole."""
_OUTCOMES = {HTTPStatus.TOO_MANY_REQUESTS.value: "overloaded", HTTPStatus.SERVICE_UNAVAILABLE.value: "unavailable"}


class _Head(NamedTuple):
    """A reply up to its first token, or all of one that is not streamed."""

    response: aiohttp.ClientResponse
    data: bytes
    broke_off: bool
    """Whether the data says that the reply has ended in an error, whatever its status."""


class ProxiedRequest(HttpAttempts):
    """One HTTP request in the proxy."""

    def __init__(
        self,
        fleet: Fleet[HttpReplica],
        request: Request,
        body: Body,
        *,
        aliases: Collection[str],
        delivery: Delivery,
        caller: str,
        record: RequestRecord,
    ) -> None:
        super().__init__(fleet, request.scope["path"], body, caller, record)
        self._request = request
        self._aliases = aliases
        self._delivery = delivery
        self._response: aiohttp.ClientResponse | None = None
        self._refusal: _Head | None = None
        self._started = False
        """Whether the client has its headers. A comment that keeps its connection alive may have needed them."""
        self._streaming = False
        self.cut = False
        """Set if the reply is incomplete. The caller must then close the connection, so that every client notices."""

    async def run(self, kept_body: contextlib.ExitStack) -> None:
        """Answers the client. `kept_body` is closed once no retry can need the body."""
        try:
            head = await self._find_reply()
            self._committed = True
            self._body.data = b""
            kept_body.close()
            await self._translate_errors(self._pass_on(head))
        except ReplicaLost:
            await self._end_in_error("the reply was cut short, since its replica has failed")
        except (Overloaded, Unavailable) as error:
            if not self._started:
                raise
            await self._end_in_error(str(error))
        finally:
            self.detach()

    def detach(self) -> None:
        super().detach()
        if self._response:
            self._response.close()  # Unless the reply was read to its end, this disconnects, and the engine aborts.
            self._response = None

    async def _find_reply(self) -> _Head:
        response_id = self._request.path_params.get("response_id") or self._body.response_id
        if response_id:
            self._holder = await self._find_holder(response_id)
        try:
            return await self._route(self._send)
        except Overloaded:
            if self._refusal is None:
                raise
            return self._refusal

    async def _find_holder(self, response_id: str) -> HttpReplica | None:
        """Asks every replica, since the response may have come through another gateway."""

        async def ask(replica: HttpReplica) -> HttpReplica | None:
            return replica if await replica.stores(response_id) else None

        asking = [asyncio.create_task(ask(each)) for each in self._fleet.replicas.values() if each.report.serving]
        try:
            for answer in asyncio.as_completed(asking):
                holder = await answer
                if holder:
                    return holder
            return None
        finally:
            for task in asking:
                task.cancel()

    async def _send(self, replica: HttpReplica) -> _Head:
        """Returns the start of a reply that the client should get. Raises if another replica may do better."""
        data = self._body.data
        if self._body.model in self._aliases and self._body.model not in replica.models:
            data = self._body.naming(replica.report.model)
        query = self._request.scope["query_string"].decode("latin-1")
        response = await replica.session.request(
            self._request.method,
            replica.url(quote(self._path) + (f"?{query}" if query else "")),
            headers=headers.for_replica(
                self._request.headers.items(), self._record.origin, tenant_of(self._request.scope)
            ),
            data=io.BytesIO(data) if len(data) > SMALL_BODY_BYTES else data or None,  # A file is sent in slices.
            allow_redirects=False,
        )
        self._response = response
        head = await (self._read_to_first_token(response) if _is_stream(response) else _read_whole(response))
        await self._check(replica, head)
        return head

    async def _read_to_first_token(self, response: aiohttp.ClientResponse) -> _Head:
        openers = b""
        unread = b""
        while len(openers) + len(unread) < _HEAD_BYTES:
            event, end, rest = unread.partition(EVENT_END)
            if not end:
                piece = await response.content.readany()
                if not piece:
                    return _Head(response, openers + unread, broke_off=True)
                unread += piece
                continue
            kind = classify(event)
            if kind is EventKind.COMMENT:
                await self._start(response)
                await self._delivery.write(event + end)
            elif kind is EventKind.OPENER:
                openers += event + end
            else:
                return _Head(response, openers + unread, broke_off=kind is EventKind.ERROR)
            unread = rest
        return _Head(response, openers + unread, broke_off=False)

    async def _check(self, replica: HttpReplica, head: _Head) -> None:
        status = head.response.status
        if (status >= HTTPStatus.BAD_REQUEST or head.broke_off) and self._side.fall_back():
            raise ReplicaLost(failed=False)  # Even a request that a canary calls invalid may suit the old revision.
        if status == HTTPStatus.SERVICE_UNAVAILABLE and head.response.headers.get("connection") == "close":
            raise ReplicaLost(failed=False)  # It drains, and has not looked at the request.
        if (status >= HTTPStatus.INTERNAL_SERVER_ERROR or head.broke_off) and not await replica.is_healthy():
            raise ReplicaLost(failed=True)
        if status in _OUTCOMES and head.response.content.at_eof():
            self._refusal = head
            raise Overloaded(f"the replicas are full, and answer {status}")
        if status == HTTPStatus.NOT_FOUND and self._body.model in replica.adapters and head.response.content.at_eof():
            self._refusal = head
            raise Overloaded("the replica has dropped the adapter since it was last polled")
        if status == HTTPStatus.BAD_REQUEST:
            self._retry_if_context_differs(replica)

    def _retry_if_context_differs(self, replica: HttpReplica) -> None:
        """In a rollout, a prompt that is too long for one replica may fit another."""
        context_tokens = replica.report.max_model_len
        if context_tokens and any(each.report.max_model_len > context_tokens for each in self._eligible_replicas()):
            self._too_short_tokens = context_tokens
            raise ReplicaLost(failed=False)

    async def _start(self, response: aiohttp.ClientResponse) -> None:
        if not self._started:
            self._started = True
            self._streaming = _is_stream(response)
            await self._delivery.start(headers.for_client(response.raw_headers), response.status)

    async def _pass_on(self, head: _Head) -> None:
        response = head.response
        is_stream = _is_stream(response)
        if self._started and not is_stream:
            raise Unavailable(f"the request's replica has failed, and the next has answered {response.status}")
        await self._start(response)
        data = head.data
        broke_off = head.broke_off or (is_stream and mentions_error(data))
        while not response.content.at_eof():
            # Only whole events are sent, so that an error can follow at any time.
            whole, end, _ = data.rpartition(EVENT_END)
            ready = len(whole) + len(end) if is_stream and len(data) < _HEAD_BYTES else len(data)
            await self._delivery.write(data[:ready])
            data = data[ready:] + await response.content.readany()
            broke_off = broke_off or (is_stream and mentions_error(data))
        self._record.attributes["status"] = response.status
        self._record.outcome = "error" if broke_off else _outcome(response.status)
        await self._delivery.write(data, last=True)

    async def _end_in_error(self, message: str) -> None:
        self._record.outcome = "unavailable"
        self.cut = True
        if self._streaming:
            await self._delivery.write(error_event(self._path, message))


async def _read_whole(response: aiohttp.ClientResponse) -> _Head:
    data = b""
    while len(data) < _HEAD_BYTES and not response.content.at_eof():
        data += await response.content.readany()
    return _Head(response, data, broke_off=ABORTED in data)


def _is_stream(response: aiohttp.ClientResponse) -> bool:
    return response.content_type == "text/event-stream"


def _outcome(status: int) -> str:
    if status < HTTPStatus.BAD_REQUEST:
        return "stop"
    return _OUTCOMES.get(status, "invalid" if status < HTTPStatus.INTERNAL_SERVER_ERROR else "error")
