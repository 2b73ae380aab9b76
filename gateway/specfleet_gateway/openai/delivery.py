"""Sends HTTP responses at their clients' pace, with what is unsent on the account of `ReplyBuffers`."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from specfleet_gateway.util.reply_buffers import Reply, ReplyBuffers

DISCONNECT = "disconnect"
"""The key in a request's `scope["state"]` of the function that closes its connection."""
_SLICE_BYTES = 32 << 10
"""A body is written in slices, since the server takes a write of any size into a buffer that nothing counts."""


class Delivery:
    """The sending side of one response."""

    def __init__(self, reply: Reply, send: Send) -> None:
        self.reply = reply
        self._send = send

    async def start(self, headers: Sequence[tuple[bytes, bytes]], status: int = 200) -> None:
        await self.reply.write(self._send({"type": "http.response.start", "status": status, "headers": headers}))

    async def write(self, data: bytes, last: bool = False) -> None:
        self.reply.held_bytes += len(data)
        for start in range(0, max(len(data), int(last)), _SLICE_BYTES):
            if start:
                await asyncio.sleep(0)  # A write to a fast client never waits, and others need their turn.
            end = start + _SLICE_BYTES
            more_body = end < len(data) or not last
            message = {"type": "http.response.body", "body": data[start:end], "more_body": more_body}
            await self.reply.write(self._send(message))
        self.reply.held_bytes -= len(data)

    async def write_json(self, content: bytes, headers: Mapping[str, str] | None = None) -> None:
        """Sends a whole response."""
        await self.start(Response(content, headers=headers, media_type="application/json").raw_headers)
        await self.write(content, last=True)


@contextlib.contextmanager
def delivering(buffers: ReplyBuffers, scope: Scope, send: Send) -> Iterator[Delivery]:
    with buffers.open(lambda: scope["state"][DISCONNECT]()) as reply:
        yield Delivery(reply, send)


async def until_disconnect(respond: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Runs `respond`, and cancels it if the client leaves."""
    responding = asyncio.create_task(respond)
    disconnect = asyncio.create_task(wait_for_disconnect(receive))
    try:
        await asyncio.wait([responding, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        responding.cancel()
        disconnect.cancel()
        await asyncio.wait([responding, disconnect])
    if not responding.cancelled():
        responding.result()


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class LargeJsonResponse(Response):
    """A response whose size the client chooses."""

    def __init__(self, content: bytes, buffers: ReplyBuffers) -> None:
        super().__init__()
        self._content = content
        self._buffers = buffers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with delivering(self._buffers, scope, send) as delivery:
            await delivery.write_json(self._content)
