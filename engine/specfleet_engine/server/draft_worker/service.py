"""The gRPC `Drafting` service, over a `DraftWorker` that has a thread to itself."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING

import grpc

from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import DraftingServicer
from specfleet_engine.server.control_service import authorize
from specfleet_engine.server.draft_worker.convert import read_ask, write_answer
from specfleet_gateway.grpc.service import Context

if TYPE_CHECKING:
    from specfleet_engine.speculation.remote.worker import DraftWorker

_Outbox = asyncio.Queue[pb.DraftResponse | ValueError | None]


class DraftingService(DraftingServicer):
    def __init__(self, token: str) -> None:
        self.drafter: DraftWorker | None = None
        self.targets = 0
        self.step_began: float | None = None
        self._token, self._loop = token, asyncio.get_running_loop()
        self._inbox: SimpleQueue[tuple[_Outbox, pb.DraftRequest | None, float]] = SimpleQueue()

    def work(self, load: Callable[[], DraftWorker], on_loaded: Callable[[], object]) -> None:
        """The thread's life."""
        drafter = self.drafter = load()
        self._loop.call_soon_threadsafe(on_loaded)
        while True:
            while not (drafter.busy and self._inbox.empty()):
                outbox, message, came_at = self._inbox.get()
                try:
                    drafter.drop(outbox) if message is None else drafter.take(outbox, read_ask(message), came_at)
                except ValueError as error:
                    self._loop.call_soon_threadsafe(outbox.put_nowait, error)
            self.step_began = time.monotonic()
            answers, self.step_began = drafter.step(), None
            for target, answer in answers:
                assert isinstance(target, asyncio.Queue)
                self._loop.call_soon_threadsafe(target.put_nowait, write_answer(answer))

    async def Propose(self, asks: AsyncIterator[pb.DraftRequest], context: Context) -> None:  # type: ignore[override]
        await authorize(context, self._token)
        if self.drafter is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the draft is loading")
        outbox = _Outbox()
        outbox.put_nowait(pb.DraftResponse(greeting=pb.WorkerInfo(**self.drafter.greeting._asdict())))
        reader = asyncio.create_task(self._read(asks, outbox))
        self.targets += 1
        try:
            while (item := await outbox.get()) is not None:
                if isinstance(item, ValueError):
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(item))
                await context.write(item)
            await reader  # raises what ended it, such as a message that is no `Ask`
        finally:
            reader.cancel()
            self.targets -= 1
            self._inbox.put((outbox, None, 0))

    async def _read(self, asks: AsyncIterator[pb.DraftRequest], outbox: _Outbox) -> None:
        try:
            async for message in asks:
                self._inbox.put((outbox, message, time.monotonic()))
        finally:
            outbox.put_nowait(None)
