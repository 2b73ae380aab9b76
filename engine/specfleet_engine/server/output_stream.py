"""The buffer between the engine's steps and one request's client."""

import asyncio
from array import array
from dataclasses import replace

from specfleet_api.generation import Chunk, Request
from specfleet_engine.server.request_timer import RequestTimer
from specfleet_gateway.util.reply_buffers import LOGPROB_BYTES, count_logprobs, open_reply

RESPONSE_BUFFER_BYTES = 32 << 20
"""How far the engine runs ahead of a client. The choices of one response share it."""
_CROWDED_BUFFER_BYTES = 64 << 10
"""The most for one choice, while the process holds many unread replies."""
_CHUNK_BYTES = 400
"""The memory of a chunk, without its text and log probabilities."""
_TOKEN_BYTES = 40
"""The memory of an int in a list."""


class OutputStream:
    """One request's chunks that its client has yet to take, and what it takes to go on after them.

    A slow client never stalls a step. When its buffer is full the request is suspended: it leaves the engine, and comes
    back with its tokens so far once the buffer is empty, as a request does that a gateway moves.
    """

    def __init__(self, request: Request, timer: RequestTimer, buffer_bytes: int) -> None:
        self.request = request
        self.timer = timer
        self.tenant = request.tenant.name
        self.caller = (self.tenant, request.caller or request.id)
        self.engine_id = request.id
        """Its id in the engine. Each resume takes a new one, so that a chunk from before it is not mistaken."""
        self.has_chunks = False
        self.suspended = False
        self.selected = False
        """Whether the reply is to be captured once it has finished."""
        self._buffer_bytes = buffer_bytes
        self._buffered_bytes = 0
        self._queue: asyncio.Queue[tuple[Chunk | Exception | None, int]] = asyncio.Queue()
        """Each item with its size. None says that the request is admitted, and chunks follow."""
        self._reply = open_reply.get()
        self._generated = array("I")
        self._cached_tokens = 0
        self._resumes = 0

    @property
    def empty(self) -> bool:
        return self._queue.empty()

    def is_full(self, choices: int) -> bool:
        """Whether it has used its part of a buffer that so many choices share."""
        limit_bytes = self._buffer_bytes // choices
        if self._reply and self._reply.buffers.crowded:
            limit_bytes = min(limit_bytes, _CROWDED_BUFFER_BYTES)
        return self._buffered_bytes > limit_bytes

    def put_admission(self) -> None:
        self._put(None, 0)

    def put_error(self, error: Exception) -> None:
        self._put(error, 0)

    def put_chunk(self, chunk: Chunk) -> None:
        if not self.has_chunks:
            self.has_chunks = True
            self._cached_tokens = chunk.cached_tokens
        if self._resumes:
            chunk = replace(chunk, request_id=self.request.id, cached_tokens=self._cached_tokens)
        self._generated.extend(chunk.token_ids)
        # The prompt's log probabilities come all at once, so no pause can save them. The front end accounts for them.
        self._put(chunk, _CHUNK_BYTES + len(chunk.text) + LOGPROB_BYTES * count_logprobs(chunk.logprobs))

    async def get(self) -> Chunk | None:
        item, size_bytes = await self._queue.get()
        self._account(-size_bytes)
        if isinstance(item, Exception):
            raise item
        return item

    def suspend(self) -> None:
        self.suspended = True
        self._hold(self._sequence_bytes())

    def resume(self) -> Request:
        """Returns the request that goes on after the last chunk."""
        self.suspended = False
        self._hold(-self._sequence_bytes())
        self._resumes += 1
        self.engine_id = f"{self.request.id}+{self._resumes}"
        sequence = self.timer.sequence
        return replace(
            self.request,
            id=self.engine_id,
            prompt=tuple(sequence.tokens[: sequence.prompt_tokens]),  # A chat template may write the date.
            sampling=replace(self.request.sampling, seed=sequence.seed),
            generated=(*self.request.generated, *self._generated),
        )

    def _sequence_bytes(self) -> int:
        return _TOKEN_BYTES * (self.timer.sequence.prompt_tokens + len(self._generated))

    def _put(self, item: Chunk | Exception | None, size_bytes: int) -> None:
        self._queue.put_nowait((item, size_bytes))
        self._account(size_bytes)

    def _account(self, size_bytes: int) -> None:
        self._buffered_bytes += size_bytes
        self._hold(size_bytes)

    def _hold(self, size_bytes: int) -> None:
        if self._reply:
            self._reply.held_bytes += size_bytes
