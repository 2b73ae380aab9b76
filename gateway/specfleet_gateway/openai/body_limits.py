"""Reads and parses HTTP bodies, within limits on each one and on all of them together."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from specfleet_api.generation import Overloaded
from specfleet_api.util.quantity import format_bytes
from specfleet_gateway.generator import MAX_REQUEST_BYTES
from specfleet_gateway.openai.errors import BodyTooLarge, BodyTooSlow

T = TypeVar("T")

BODY_S = 60
"""The time within which a body must arrive."""
MAX_ARRIVING_BYTES = 128 << 20
"""The limit on all bodies that are still arriving or wait to be parsed, together."""
SMALL_BODY_BYTES = 64 << 10
"""A body this small is parsed on the event loop. Larger ones take turns on a thread."""
_REST_RATIO = 2
"""That thread rests for this many times the CPU time of each job, since the JSON parser holds the GIL while it runs."""

_parser_thread = ThreadPoolExecutor(1, "parse")


class _Upload:
    """A body that is arriving, or waits for its turn to be parsed."""

    def __init__(self, deadline: asyncio.Timeout) -> None:
        self.data = bytearray()
        self.began = time.monotonic()
        self.deadline = deadline
        self.shed = False


class ArrivedBody:
    """A whole body, while it is its turn to be parsed."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.cpu_s = 0.0

    async def run(self, job: Callable[[], T]) -> T:
        """Runs a job whose time grows with the body's size."""
        if len(self.data) <= SMALL_BODY_BYTES:
            return job()
        return await asyncio.wrap_future(_parser_thread.submit(self._timed, job))

    def _timed(self, job: Callable[[], T]) -> T:
        began = time.thread_time()
        try:
            return job()
        finally:
            self.cpu_s += time.thread_time() - began


class BodyReader:
    """Reads the request bodies of one server.

    When they pass `max_bytes` together, it gives up the one with the most bytes * seconds, and not the newest. So
    uploads that stall or trickle cannot shut out one that arrives briskly, or a small one.
    """

    def __init__(
        self, timeout_s: float = BODY_S, max_bytes: int = MAX_ARRIVING_BYTES, max_body_bytes: int = MAX_REQUEST_BYTES
    ) -> None:
        self._max_body_bytes = max_body_bytes
        self._timeout_s = timeout_s
        self._max_bytes = max_bytes
        self._uploads: set[_Upload] = set()
        self._arriving_bytes = 0
        self._parser_turn = asyncio.Lock()
        """Held by one large body at a time, since parsing can take 35 times a body's size."""

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[ArrivedBody]:
        """Enters once the body has arrived and may be parsed."""
        body = ArrivedBody(await self._receive(request))
        try:
            yield body
        finally:
            if len(body.data) > SMALL_BODY_BYTES:
                asyncio.get_running_loop().call_later(_REST_RATIO * body.cpu_s, self._parser_turn.release)
            body.data = b""

    async def _receive(self, request: Request) -> bytes:
        """Returns the body, and takes the parser's turn if it is large."""
        self._check_size(int(request.headers.get("content-length", 0)))
        upload = _Upload(asyncio.timeout(self._timeout_s))
        try:
            async with upload.deadline:
                self._uploads.add(upload)
                async for piece in request.stream():
                    self._append(upload, piece)
                if upload.shed:
                    raise TimeoutError
                if len(upload.data) > SMALL_BODY_BYTES:
                    upload.deadline.reschedule(None)
                    await self._parser_turn.acquire()
            return bytes(upload.data)
        except TimeoutError:
            if upload.shed:
                limit = format_bytes(self._max_bytes)
                raise Overloaded(f"over {limit} of bodies are arriving, and this is the slowest; try again") from None
            raise BodyTooSlow("body", f"the body has not arrived within {self._timeout_s} s") from None
        finally:
            self._forget(upload)
            upload.data.clear()  # An error's traceback keeps this frame until the cycle collector runs.

    def _append(self, upload: _Upload, piece: bytes) -> None:
        if upload.shed:
            raise TimeoutError
        upload.data += piece
        self._arriving_bytes += len(piece)
        self._check_size(len(upload.data))  # A chunked body has no Content-Length.
        while self._arriving_bytes > self._max_bytes:
            self._shed_slowest()

    def _shed_slowest(self) -> None:
        now = time.monotonic()
        slowest = max(self._uploads, key=lambda upload: len(upload.data) * (now - upload.began))
        slowest.shed = True
        self._forget(slowest)
        if not slowest.deadline.expired():
            slowest.deadline.reschedule(0)

    def _forget(self, upload: _Upload) -> None:
        if upload in self._uploads:
            self._uploads.remove(upload)
            self._arriving_bytes -= len(upload.data)

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_body_bytes:
            raise BodyTooLarge("body", f"the body is over the limit of {format_bytes(self._max_body_bytes)}")
