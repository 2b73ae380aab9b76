"""Reads a reply over HTTP up to its first token, and passes it on to the client."""

import re
from http import HTTPStatus
from typing import NamedTuple

import aiohttp

from specfleet_api.generation import Unavailable
from specfleet_gateway.openai.delivery import Delivery
from specfleet_gateway.router.proxy import headers
from specfleet_gateway.router.proxy.events import ABORTED, EVENT_END, EventKind, classify, error_event, mentions_error
from specfleet_gateway.telemetry.request_log import RequestRecord

_HEAD_BYTES = 256 << 10
"""The most of a reply, or of one event, that is kept back until it is whole."""
REFUSALS = {HTTPStatus.TOO_MANY_REQUESTS.value: "overloaded", HTTPStatus.SERVICE_UNAVAILABLE.value: "unavailable"}
"""The statuses after which another server may do better, with their outcomes."""
_ERROR_CODE = re.compile(rb'"code": ?([45][0-9][0-9])\b')


class Head(NamedTuple):
    """A reply up to its first token, or all of one that is not streamed."""

    response: aiohttp.ClientResponse
    data: bytes
    broke_off: bool
    """Whether the data says that the reply has ended in an error, whatever its status."""

    @property
    def is_error(self) -> bool:
        return self.response.status >= HTTPStatus.BAD_REQUEST or self.broke_off

    @property
    def code(self) -> int:
        """The status, or that in its error event, since vLLM finds some faults only once it has begun with 200."""
        in_event = _ERROR_CODE.search(self.data) if self.broke_off else None
        return int(in_event[1]) if in_event else self.response.status

    @property
    def is_rejection(self) -> bool:
        """Whether it blames the request."""
        return outcome_of(self.code) == "invalid" or self.code == HTTPStatus.NOT_IMPLEMENTED


class ProxiedReply:
    """The reply to one client, which may come from any of the servers that are tried."""

    def __init__(self, path: str, delivery: Delivery, record: RequestRecord) -> None:
        self._path = path
        self._delivery = delivery
        self._record = record
        self._streaming = False
        self.started = False
        """Whether the client has its headers. A comment that keeps its connection alive may have needed them."""
        self.cut = False
        """Set if the reply is incomplete. The caller must then close the connection, so that every client notices."""

    async def read_head(self, response: aiohttp.ClientResponse) -> Head:
        return await (self._read_to_first_token(response) if _is_stream(response) else _read_whole(response))

    async def _read_to_first_token(self, response: aiohttp.ClientResponse) -> Head:
        openers = b""
        unread = b""
        while len(openers) + len(unread) < _HEAD_BYTES:
            event, end, rest = unread.partition(EVENT_END)
            if not end:
                piece = await response.content.readany()
                if not piece:
                    return Head(response, openers + unread, broke_off=True)
                unread += piece
                continue
            kind = classify(event)
            if kind is EventKind.COMMENT:
                await self._start(response)
                await self._delivery.write(event + end)
            elif kind is EventKind.OPENER:
                openers += event + end
            else:
                return Head(response, openers + unread, broke_off=kind is EventKind.ERROR)
            unread = rest
        return Head(response, openers + unread, broke_off=False)

    async def _start(self, response: aiohttp.ClientResponse) -> None:
        if not self.started:
            self.started = True
            self._streaming = _is_stream(response)
            await self._delivery.start(headers.for_client(response.raw_headers), response.status)

    async def pass_on(self, head: Head) -> None:
        response = head.response
        is_stream = _is_stream(response)
        if self.started and not is_stream:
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
        self._record.outcome = "error" if broke_off else outcome_of(response.status)
        await self._delivery.write(data, last=True)

    async def end_in_error(self, message: str) -> None:
        self._record.outcome = "unavailable"
        self.cut = True
        if self._streaming:
            await self._delivery.write(error_event(self._path, message))


async def _read_whole(response: aiohttp.ClientResponse) -> Head:
    data = b""
    while len(data) < _HEAD_BYTES and not response.content.at_eof():
        data += await response.content.readany()
    return Head(response, data, broke_off=ABORTED in data)


def _is_stream(response: aiohttp.ClientResponse) -> bool:
    return response.content_type == "text/event-stream"


def outcome_of(status: int) -> str:
    if status < HTTPStatus.BAD_REQUEST:
        return "stop"
    return REFUSALS.get(status, "invalid" if status < HTTPStatus.INTERNAL_SERVER_ERROR else "error")
