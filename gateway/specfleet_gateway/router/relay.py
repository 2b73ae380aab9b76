"""A call to an engine that carries one request after another.

grpcio leaks an operation's memory if the task that awaits it is cancelled, as a request's is when its client leaves.
So other tasks await the operations, and they end with the call.
"""

import asyncio
import contextlib
from typing import Any

import grpc

from specfleet_api.proto import specfleet_pb2 as pb


class Relay:
    def __init__(self, call: Any) -> None:
        self._call = call
        self._replies = asyncio.Queue[Any]()
        self._wanted = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None
        self._reader = asyncio.create_task(self._read_ahead())

    def done(self) -> bool:
        return bool(self._call.done())

    def cancel(self) -> None:
        self._call.cancel()
        self._wanted.set()

    async def write(self, message: pb.Relayed) -> None:
        self._writer = writer = asyncio.create_task(self._write(message))
        await asyncio.wait([writer])
        if not writer.cancelled():
            writer.result()

    async def read(self) -> Any:
        """Gives or raises what the call's own `read` would."""
        self._wanted.set()
        reply = await self._replies.get()
        return await self._call.read() if reply is grpc.aio.EOF else reply  # a call that has ended says why at once

    async def _write(self, message: pb.Relayed) -> None:
        with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):  # reading says why the call ended
            await self._call.write(message)

    async def _read_ahead(self) -> None:
        """By two replies at most, so that what a slow client has yet to read stays on the engine."""
        try:
            with contextlib.suppress(grpc.aio.AioRpcError):
                while (reply := await self._call.read()) is not grpc.aio.EOF:
                    self._replies.put_nowait(reply)
                    if self._replies.qsize() > 1 and not self.done():
                        self._wanted.clear()
                        await self._wanted.wait()
        finally:
            self._replies.put_nowait(grpc.aio.EOF)
            if self._writer:  # on a call that was cancelled before it began, a write would wait for ever
                self._writer.cancel()
