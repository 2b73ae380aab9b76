"""The gRPC `Drafting` service."""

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
from specfleet_engine.server.draft_messages import read_request, write_response, write_worker_info
from specfleet_gateway.grpc.service import Context

if TYPE_CHECKING:  # it imports torch, and the ports open first
    from specfleet_engine.speculation.remote.worker import DraftWorker

_Outbox = asyncio.Queue[pb.DraftResponse | ValueError | None]
"""One call's responses, ended by an error or None. It also identifies the call's engine to the worker."""


class DraftingService(DraftingServicer):
    """Passes requests from the event loop to a `DraftWorker` that has a thread to itself, and responses back."""

    def __init__(self, token: str) -> None:
        self.worker: DraftWorker | None = None
        """None while the model loads."""
        self.connected_engines = 0
        self.step_began: float | None = None
        self._token = token
        self._loop = asyncio.get_running_loop()
        self._inbox: SimpleQueue[tuple[_Outbox, pb.DraftRequest | None, float]] = SimpleQueue()
        """Each request with its call and its time of arrival. None in its place means that the call has ended."""

    def run_worker(self, load: Callable[[], DraftWorker], on_loaded: Callable[[], object]) -> None:
        """Loads the worker, and steps it for ever on the calling thread."""
        worker = load()
        self.worker = worker
        self._loop.call_soon_threadsafe(on_loaded)
        while True:
            while not (worker.busy and self._inbox.empty()):
                self._take_request(worker)
            self.step_began = time.monotonic()
            responses = worker.step()
            self.step_began = None
            for outbox, response in responses:
                assert isinstance(outbox, asyncio.Queue)
                self._loop.call_soon_threadsafe(outbox.put_nowait, write_response(response))

    async def Propose(self, requests: AsyncIterator[pb.DraftRequest], context: Context) -> None:  # type: ignore[override]
        await authorize(context, self._token)
        if self.worker is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the draft is loading")
        outbox = _Outbox()
        outbox.put_nowait(write_worker_info(self.worker.info))
        reader = asyncio.create_task(self._read_requests(requests, outbox))
        self.connected_engines += 1
        try:
            while (item := await outbox.get()) is not None:
                if isinstance(item, ValueError):
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(item))
                await context.write(item)
            await reader  # raises whatever ended it, such as a message that does not parse
        finally:
            reader.cancel()
            self.connected_engines -= 1
            self._inbox.put((outbox, None, 0))

    async def _read_requests(self, requests: AsyncIterator[pb.DraftRequest], outbox: _Outbox) -> None:
        try:
            async for message in requests:
                self._inbox.put((outbox, message, time.monotonic()))
        finally:
            outbox.put_nowait(None)

    def _take_request(self, worker: DraftWorker) -> None:
        """Waits for the next item of the inbox, and hands it to the worker."""
        outbox, message, arrived_at = self._inbox.get()
        if message is None:
            worker.disconnect(outbox)
            return
        try:
            worker.add(outbox, read_request(message), arrived_at)
        except ValueError as error:
            self._loop.call_soon_threadsafe(outbox.put_nowait, error)
