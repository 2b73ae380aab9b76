"""The engine as a `Generator`. All state here belongs to the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from specfleet_api.generation import Chat, Chunk, ModelInfo, Overloaded, Prompt, Request, RequestFailed, Unavailable
from specfleet_api.policy import Policy
from specfleet_api.settings import STUCK_S, EngineSettings
from specfleet_engine.server.metrics import RequestMetrics, RequestTimer
from specfleet_engine.server.replica_service import PrefixIndex
from specfleet_engine.server.step_thread import StepReport, StepThread
from specfleet_gateway.telemetry.request_log import Telemetry
from specfleet_gateway.util.prefix_hash import hash_prefixes

if TYPE_CHECKING:
    from specfleet_engine.core.engine import Engine

LAST_READ_S = 30
"""How long a drain waits for slow clients, once their replies are all generated."""
LONG_PROMPT = 32_768
"""Characters or tokens. Tokenising takes memory and time in proportion, so longer prompts take turns."""
LONG_PROMPTS_AT_ONCE = 256

T = TypeVar("T")


class _Reply:
    """One request's mailbox. It holds a whole reply if it must, so a slow client never stalls a step."""

    def __init__(self, stopwatch: RequestTimer, request: Request) -> None:
        self.stopwatch = stopwatch
        self.request: Request | None = request
        """Dropped at its first token, when its prompt is in the cache."""
        self.mail: asyncio.Queue[Chunk | Exception | None] = asyncio.Queue()
        """None says that the request is admitted. Chunks follow."""

    async def take(self) -> Chunk | None:
        item = await self.mail.get()
        if isinstance(item, Exception):
            raise item
        return item

    async def chunks(self) -> AsyncIterator[Chunk]:
        while chunk := await self.take():
            yield chunk
            if chunk.finish_reason:
                return


class _Lane:
    """Threads for the tokenizer, with a bounded queue."""

    def __init__(self, name: str, threads: int, most_jobs: int) -> None:
        self._pool, self._most_jobs, self._jobs = ThreadPoolExecutor(threads, name), most_jobs, 0

    async def run(self, work: Callable[[], T]) -> T:
        if self._jobs >= self._most_jobs:
            raise Overloaded(f"{self._jobs} texts are already waiting for the tokenizer; try again shortly")
        self._jobs += 1
        try:
            return await asyncio.wrap_future(self._pool.submit(work))
        finally:
            self._jobs -= 1


class EngineGenerator:
    def __init__(
        self,
        settings: EngineSettings,
        load: Callable[[], Engine],
        metrics: RequestMetrics,
        telemetry: Telemetry | None = None,
        stuck_s: float = STUCK_S,
    ) -> None:
        loop = asyncio.get_running_loop()
        self._telemetry = telemetry or Telemetry("specfleet-engine")
        self.holdings = PrefixIndex(lambda key: self.engine is not None and key in self.engine.pool)
        self._settings, self._stuck_s = settings, stuck_s
        self._capacity = settings.max_sequences + settings.max_queue
        self._metrics = metrics
        self._unfinished: dict[str, _Reply] = {}
        self._readers = 0
        self._short_lane = _Lane("tokenize", 2, self._capacity)
        self._long_lane = _Lane("tokenize-long", 1, min(self._capacity, LONG_PROMPTS_AT_ONCE))
        self._schema_lane = _Lane("compile", 2, self._capacity)
        self._refusal: str | None = None
        self.engine: Engine | None = None
        self.loaded: asyncio.Future[None] = loop.create_future()
        self.exited: asyncio.Future[BaseException | None] = loop.create_future()
        """Set when the step thread ends, to its error if it had one."""
        self._stepper = StepThread(
            load,
            settings.max_queue,
            on_loaded=lambda engine: loop.call_soon_threadsafe(self._on_loaded, engine),
            on_step=lambda report: loop.call_soon_threadsafe(self._on_step, report),
            on_exit=lambda error: loop.call_soon_threadsafe(self._on_exit, error),
        )
        self.between_steps = self._stepper.call

    def start(self) -> None:
        self._stepper.thread.start()

    def model(self) -> ModelInfo:
        return self._serving().info

    @contextlib.asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        with self._telemetry.record("generate", request.origin) as record:
            reply = _Reply(RequestTimer(self._metrics), request)
            try:
                async with self._admitted(request, reply):
                    yield reply.chunks()
            finally:
                reply.stopwatch.report(record)

    @contextlib.asynccontextmanager
    async def _admitted(self, request: Request, reply: _Reply) -> AsyncIterator[None]:
        engine = self._serving()
        # A request counts from here, before it is tokenised, so a burst cannot slip past the limit.
        if len(self._unfinished) >= self._capacity:
            raise self._overloaded()
        self._unfinished[request.id] = reply
        self._readers += 1
        try:
            length = _length(request.prompt) + len(request.generated)
            lane = self._schema_lane if request.sampling.has_grammar else None
            sequence = reply.stopwatch.sequence = await self._off_loop(length, lambda: engine.prepare(request), lane)
            self._stepper.add(sequence)
            await reply.take()
            yield
        finally:
            self._readers -= 1
            if self._unfinished.pop(request.id, None):
                self._stepper.abort(request.id)

    async def tokenize(self, prompt: Prompt) -> list[int]:
        engine = self._serving()
        engine.tokenizer.check_size(prompt, engine.info.max_model_len)
        return await self._off_loop(_length(prompt), lambda: engine.tokenizer.encode(prompt))

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        tokenizer = self._serving().tokenizer
        return await self._off_loop(len(token_ids), lambda: tokenizer.decode(token_ids))

    def policy(self) -> Policy:
        return self._running().policy

    async def set_policy(self, policy: Policy) -> Policy:
        """Returns once the policy is in force. Raises `ValueError` if the engine refuses it."""
        self._running()
        return await asyncio.wrap_future(self._stepper.set_policy(policy))

    async def drain(self) -> None:
        """Refuses new requests, lets the admitted ones finish, and ends the step thread unless it is loading."""
        self._refusal = self._refusal or "the server is shutting down; try another replica"
        await self._wait_for_steps(lambda: not self._unfinished)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_READ_S):
                while self._readers:
                    await asyncio.sleep(0.05)
        self._stepper.stop()
        if self.engine is not None:
            await self._wait_for_steps(self.exited.done)  # a step may outlast every client

    @property
    def stepping_s(self) -> float:
        """How long the present step has taken."""
        began = self._stepper.step_began
        return 0 if began is None else time.monotonic() - began

    @property
    def stuck(self) -> bool:
        return self.stepping_s > self._stuck_s

    def check_alive(self) -> None:
        if self.stuck:
            raise Unavailable(f"the engine has been in one step for over {self._stuck_s:g} s")

    def fail(self, error: BaseException) -> None:
        """Ends every request without waiting for the step thread, which may be stuck."""
        self._on_exit(error)

    async def _wait_for_steps(self, done: Callable[[], bool]) -> None:
        """A wedged step ends the wait, and fails the engine."""
        while not (done() or self.stuck):
            await asyncio.sleep(0.05)
        if self.stuck:
            self.fail(TimeoutError(f"a step has taken over {self._stuck_s:g} s"))

    async def _off_loop(self, length: int, work: Callable[[], T], lane: _Lane | None = None) -> T:
        return await (self._long_lane if length > LONG_PROMPT else lane or self._short_lane).run(work)

    def _running(self) -> Engine:
        if self.engine is None or self.exited.done():
            raise Unavailable(self._refusal or "the model is loading; try again shortly")
        return self.engine

    def _serving(self) -> Engine:
        if self._refusal:
            raise Unavailable(self._refusal)
        self.check_alive()
        return self._running()

    def _overloaded(self) -> Overloaded:
        self._metrics.refused.inc()
        return Overloaded(f"the queue is full at {self._settings.max_queue} waiting requests; try again shortly")

    def _on_loaded(self, engine: Engine) -> None:
        self.engine = engine
        self.loaded.set_result(None)

    def _on_step(self, report: StepReport) -> None:
        # A request that is missing here has lost its client, and its abort is on the way.
        for request_id in report.admitted:
            if reply := self._unfinished.get(request_id):
                reply.mail.put_nowait(None)
        for request_id in report.refused:
            if reply := self._unfinished.pop(request_id, None):
                reply.mail.put_nowait(self._overloaded())
        for request_id in report.failed:
            if reply := self._unfinished.pop(request_id, None):
                reply.mail.put_nowait(RequestFailed("the engine failed on this request; its log has the cause"))
        for chunk in report.chunks:
            if reply := self._unfinished.get(chunk.request_id):
                reply.stopwatch.observe(chunk)
                if request := reply.request:
                    self.holdings.note(hash_prefixes(request.prompt, request.cache_salt), reply.stopwatch.sequence)
                    reply.request = None
                reply.mail.put_nowait(chunk)
                if chunk.finish_reason:
                    del self._unfinished[chunk.request_id]

    def _on_exit(self, error: BaseException | None) -> None:
        if self.exited.done():
            return
        if error is not None:
            self._refusal = "the engine has failed; its log has the cause"
        while self._unfinished:
            self._unfinished.popitem()[1].mail.put_nowait(Unavailable(self._refusal))
        self.exited.set_result(error)


def _length(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        return sum(map(len, prompt.texts()))
    return len(prompt)
