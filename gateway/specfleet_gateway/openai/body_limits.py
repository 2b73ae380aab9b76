"""Reads HTTP bodies, within limits on each one and on all that are still arriving."""

import asyncio

from starlette.requests import Request

from specfleet_api.generation import Overloaded
from specfleet_api.util.quantity import format_bytes
from specfleet_gateway.generator import MAX_REQUEST_BYTES
from specfleet_gateway.openai.errors import BodyTooLarge, BodyTooSlow

BODY_S = 60
"""The time within which a body must arrive."""
MAX_ARRIVING_BYTES = 128 << 20
"""The limit on all bodies that are still arriving, together."""
SMALL_BODY_BYTES = 64 << 10
"""A body this small is always read, so that stalled uploads cannot shut ordinary requests out."""


class BodyReader:
    """Reads the request bodies of one server, and keeps count of the bytes that are still arriving."""

    def __init__(self, timeout_s: float = BODY_S) -> None:
        self._timeout_s = timeout_s
        self._arriving_bytes = 0

    async def read(self, request: Request) -> bytes:
        """Returns the body. It checks the bytes that arrive as well as Content-Length, which a chunked body lacks."""
        _check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(self._timeout_s):
                async for piece in request.stream():
                    body += piece
                    self._arriving_bytes += len(piece)
                    _check_size(len(body))
                    if self._arriving_bytes > MAX_ARRIVING_BYTES and len(body) > SMALL_BODY_BYTES:
                        limit = format_bytes(MAX_ARRIVING_BYTES)
                        raise Overloaded(f"over {limit} of bodies are still arriving; try again shortly")
            return bytes(body)
        except TimeoutError:
            raise BodyTooSlow("body", f"the body has not arrived within {self._timeout_s} s") from None
        finally:
            self._arriving_bytes -= len(body)
            body.clear()  # An error's traceback keeps this frame until the cycle collector runs.


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_REQUEST_BYTES:
        raise BodyTooLarge("body", f"the body is over the limit of {format_bytes(MAX_REQUEST_BYTES)}")
