"""Connects the event loop to the engine's step thread, as vLLM's `AsyncLLM` does."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from specfleet_api.adapters import adapted_fingerprint
from specfleet_api.generation import Chat, Chunk, ModelInfo, Overloaded, Prompt, Request, RequestFailed, Unavailable
from specfleet_api.policy import Policy
from specfleet_api.settings import STUCK_S, EngineSettings
from specfleet_engine.server.bounded_executor import BoundedExecutor
from specfleet_engine.server.capture import Capture
from specfleet_engine.server.metrics import RequestMetrics
from specfleet_engine.server.output_stream import RESPONSE_BUFFER_BYTES, OutputStream
from specfleet_engine.server.places import Places
from specfleet_engine.server.prefix_index import PrefixIndex
from specfleet_engine.server.request_timer import RequestTimer
from specfleet_engine.server.step_thread import StepReport, StepThread
from specfleet_engine.server.target_check import TargetCheck
from specfleet_gateway.generator import check_model_name
from specfleet_gateway.telemetry.request_log import Telemetry
from specfleet_gateway.util.prefix_hash import hash_request

if TYPE_CHECKING:
    from specfleet_engine.core.engine import Engine

_DRAIN_POLL_S = 0.05
"""How often a drain checks whether it is done."""
_RESUME_RETRY_S = 0.25
"""How long a suspended request waits before it asks a full queue again."""
_LONG_PROMPT_LENGTH = 32_768
"""In characters or tokens. Tokenising takes memory and time in proportion, so longer prompts share one thread."""
_MAX_LONG_PROMPTS = 256
"""How many long prompts may wait for that thread."""


class EngineGenerator:
    """The `Generator` that the HTTP and gRPC front ends call in an engine's process.

    It admits and tokenises requests, hands them to the step thread, and queues each step's chunks for their clients.
    All of its state belongs to the event loop.
    """

    def __init__(
        self,
        settings: EngineSettings,
        load: Callable[[], Engine],
        metrics: RequestMetrics,
        telemetry: Telemetry | None = None,
        stuck_s: float = STUCK_S,
        buffer_bytes: int = RESPONSE_BUFFER_BYTES,
        capture: Capture | None = None,
        aliases: Collection[str] = (),
        check: TargetCheck | None = None,
    ) -> None:
        loop = asyncio.get_running_loop()
        self._settings = settings
        self._metrics = metrics
        self._telemetry = telemetry or Telemetry("specfleet-engine")
        self._stuck_s = stuck_s
        self._buffer_bytes = buffer_bytes
        self._capture = capture
        self._aliases = aliases
        self._check = check

        max_requests = settings.max_sequences + settings.max_queue
        self._places = Places(max_requests)
        self._unfinished: dict[str, OutputStream] = {}
        """The requests that hold a place, by their ids in the engine."""
        self._choices = Counter[tuple[str, str]]()
        """The open requests of each caller, with those whose finished reply it is still reading."""
        self._unavailable_reason: str | None = None

        self._tokenize_executor = BoundedExecutor("tokenize", threads=2, max_jobs=max_requests, spare_threads=2)
        self._grammar_executor = BoundedExecutor("compile", threads=2, max_jobs=max_requests, spare_threads=2)
        self._long_prompt_executor = BoundedExecutor(
            "tokenize-long", threads=1, max_jobs=min(max_requests, _MAX_LONG_PROMPTS)
        )

        self.engine: Engine | None = None
        self.pending_adapters: frozenset[str] = frozenset()
        """The names of the adapters that have yet to load."""
        self.awaits_adapters = False
        """While it is set, no request is taken, as if the model were still loading."""
        self.prefix_index = PrefixIndex(lambda key: self.engine is not None and key in self.engine.pool)
        self.loaded: asyncio.Future[None] = loop.create_future()
        self.exited: asyncio.Future[BaseException | None] = loop.create_future()
        """Set when the step thread ends, to its error if it had one."""
        self._step_thread = StepThread(
            load,
            settings.max_queue,
            on_loaded=lambda engine: loop.call_soon_threadsafe(self._on_loaded, engine),
            on_step=lambda report: loop.call_soon_threadsafe(self._on_step, report),
            on_exit=lambda error: loop.call_soon_threadsafe(self._on_exit, error),
        )
        self.between_steps = self._step_thread.call

    def start(self) -> None:
        """Starts the step thread, which first loads the model."""
        self._step_thread.thread.start()

    def model(self) -> ModelInfo:
        info = self._serving_engine().adapters.info
        return replace(info, pending_adapters=self.pending_adapters) if self.pending_adapters else info

    @contextlib.asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        with self._telemetry.record("generate", request.origin) as record:
            engine = self._serving_engine()
            if self._settings.slots:  # Its adapter may have gone since the front end looked, and no other will do.
                check_model_name(self.model(), request.model, self._aliases)
            adapter = engine.adapters.find(request)  # This frame keeps it, for a suspended request to go on with.
            if adapter:
                request = replace(request, adapter=adapter.digest)
            stream = OutputStream(request, RequestTimer(self._metrics), self._buffer_bytes)
            if not self._places.has_room_for(stream.caller, stream.tenant):
                raise self._refusal(stream)
            self._choices[stream.caller] += 1
            try:
                await self._admit(engine, request, stream)
                yield self._chunks(stream)
            finally:
                self._choices[stream.caller] -= 1
                if not self._choices[stream.caller]:
                    del self._choices[stream.caller]
                self._abort(stream)
                stream.timer.write_phases(record)

    async def _admit(self, engine: Engine, request: Request, stream: OutputStream) -> None:
        """Returns once the scheduler has taken the request."""
        # A request counts from here, before it is tokenised, so a burst cannot slip past the limit.
        self._places.take(stream.caller, stream.tenant)
        self._unfinished[request.id] = stream
        length = _prompt_length(request.prompt) + len(request.generated)
        executor = self._executor_for(length, request.sampling.has_grammar)
        sequence = await executor.run(lambda: engine.prepare(request), stream.caller, stream.tenant)
        stream.timer.sequence = sequence
        stream.selected = bool(self._capture and self._capture.select(request, sequence))
        self._step_thread.add(sequence)
        await stream.get()

    async def _chunks(self, stream: OutputStream) -> AsyncIterator[Chunk]:
        while True:
            if stream.suspended and stream.empty:
                await self._resume(stream)
            chunk = await stream.get()
            assert chunk
            # Not sooner: a reply that is left unread may yet be resumed, and so captured, on another replica.
            if chunk.finish_reason and stream.selected and self._capture:
                self._capture.add(stream.request, stream.timer.sequence)
            yield chunk
            if chunk.finish_reason:
                return

    def _suspend(self, stream: OutputStream) -> None:
        self._abort(stream)
        stream.suspend()

    async def _resume(self, stream: OutputStream) -> None:
        """Puts a suspended request back. Its reply has begun, so it waits where a new one would be refused."""
        while True:
            try:
                await self._admit(self.running_engine(), stream.resume(), stream)
            except Overloaded:
                self._suspend(stream)
                await asyncio.sleep(_RESUME_RETRY_S)
            else:
                return

    def _abort(self, stream: OutputStream) -> None:
        """Takes a request out of the engine, if it is still there."""
        if stream.engine_id in self._unfinished:
            self._release(stream.engine_id)
            self._step_thread.abort(stream.engine_id)

    def _release(self, request_id: str) -> OutputStream:
        stream = self._unfinished.pop(request_id)
        self._places.release(stream.caller, stream.tenant)
        return stream

    async def tokenize(self, prompt: Prompt) -> list[int]:
        engine = self._serving_engine()
        engine.tokenizer.check_size(prompt, engine.info.max_model_len)
        return await self._executor_for(_prompt_length(prompt)).run(lambda: engine.tokenizer.encode(prompt))

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        tokenizer = self._serving_engine().tokenizer
        return await self._executor_for(len(token_ids)).run(lambda: tokenizer.decode(token_ids))

    async def token_names(self, token_ids: Sequence[int]) -> list[str]:
        tokenizer = self._serving_engine().tokenizer
        return await self._executor_for(len(token_ids)).run(lambda: tokenizer.token_names(token_ids))

    async def describe_tokenizer(self) -> str:
        return self._serving_engine().tokenizer.describe()

    def running_engine(self) -> Engine:
        """Returns the engine, even while it drains. Raises `Unavailable` while it loads and after it has exited."""
        if self.engine is None or self.exited.done():
            raise Unavailable(self._unavailable_reason or "the model is loading; try again shortly")
        return self.engine

    def policy(self) -> Policy:
        return self.running_engine().policy

    async def set_policy(self, policy: Policy) -> Policy:
        """Returns once the policy is in force. Raises `ValueError` if the engine refuses it."""
        self.running_engine()
        in_force = await asyncio.wrap_future(self._step_thread.set_policy(policy))
        if self._check:
            self._check.judge(in_force)
        return in_force

    async def drain(self) -> None:
        """Refuses new requests, waits until the others are read, and ends the step thread unless it is loading."""
        self._unavailable_reason = self._unavailable_reason or "the server is shutting down; try another replica"
        await self._wait_unless_stuck(lambda: self.exited.done() or not self.open_requests)
        self._step_thread.stop()
        if self.engine is not None:
            await self._wait_unless_stuck(self.exited.done)  # A step may outlast every client.

    @property
    def open_requests(self) -> int:
        """The requests whose clients are connected, whether they wait, run or have yet to be read."""
        return self._choices.total()

    @property
    def step_elapsed_s(self) -> float:
        """How long the current step has been running, or 0 between steps."""
        began = self._step_thread.step_began
        return 0 if began is None else time.monotonic() - began

    @property
    def stuck(self) -> bool:
        return self.step_elapsed_s > self._stuck_s

    def check_alive(self) -> None:
        """The liveness check: raises `Unavailable` while a step is stuck."""
        if self.stuck:
            raise Unavailable(f"the engine has been in one step for over {self._stuck_s:g} s")

    def fail(self, error: BaseException) -> None:
        """Ends every request without waiting for the step thread, which may be stuck."""
        self._on_exit(error)

    async def _wait_unless_stuck(self, done: Callable[[], bool]) -> None:
        """Waits for `done`. A stuck step ends the wait, and fails the engine."""
        while not (done() or self.stuck):
            await asyncio.sleep(_DRAIN_POLL_S)
        if self.stuck:
            self.fail(TimeoutError(f"a step has taken over {self._stuck_s:g} s"))

    def _executor_for(self, length: int, has_grammar: bool = False) -> BoundedExecutor:
        """Keeps long prompts and grammars on threads of their own, so that they do not delay ordinary requests."""
        if length > _LONG_PROMPT_LENGTH:
            return self._long_prompt_executor
        return self._grammar_executor if has_grammar else self._tokenize_executor

    def _serving_engine(self) -> Engine:
        """Returns the engine, or raises `Unavailable` if it cannot take new requests."""
        if self._unavailable_reason:
            raise Unavailable(self._unavailable_reason)
        self.check_alive()
        if self._check and self._check.obstacle:
            raise Unavailable(self._check.obstacle)
        if self.awaits_adapters and self.engine:
            raise Unavailable("the adapters are loading; try again shortly")
        return self.running_engine()

    def _refusal(self, stream: OutputStream) -> Overloaded:
        """Returns the error for a full queue. It is counted only for a new request, since a suspended one waits."""
        if not stream.has_chunks:
            self._metrics.refused.inc()
        return Overloaded(f"the queue is full at {self._settings.max_queue} waiting requests; try again shortly")

    def _on_loaded(self, engine: Engine) -> None:
        self.engine = engine
        if self._check:
            self._check.judge(engine.policy)
        if self._capture:
            self._capture.start(engine)
        self.loaded.set_result(None)

    def _on_step(self, report: StepReport) -> None:
        # A request that is missing from `_unfinished` has lost its client, and its abort is on the way.
        for request_id in report.admitted:
            if request_id in self._unfinished:
                self._unfinished[request_id].put_admission()
        for request_id in report.refused:
            if request_id in self._unfinished:
                self._end_with(request_id, self._refusal(self._unfinished[request_id]))
        for request_id, error in report.failed.items():
            if isinstance(error, RequestFailed):
                self._metrics.failed.inc()
            if request_id in self._unfinished:
                self._end_with(request_id, error)
        for chunk in report.chunks:
            stream = self._unfinished.get(chunk.request_id)
            if stream:
                self._deliver(chunk, stream)

    def _deliver(self, chunk: Chunk, stream: OutputStream) -> None:
        stream.timer.observe(chunk)
        if stream.request.adapter:
            assert self.engine
            chunk.model = stream.request.model
            chunk.fingerprint = adapted_fingerprint(self.engine.info.fingerprint, stream.request.adapter)
        if not stream.has_chunks:  # With the first token, its prompt is in the cache.
            self.prefix_index.add(hash_request(stream.request), stream.timer.sequence)
        stream.put_chunk(chunk)
        if chunk.finish_reason:
            self._release(chunk.request_id)
        elif stream.is_full(self._choices[stream.caller]):
            self._suspend(stream)

    def _end_with(self, request_id: str, error: Exception) -> None:
        self._release(request_id).put_error(error)

    def _on_exit(self, error: BaseException | None) -> None:
        if self.exited.done():
            return
        if error is not None:
            self._unavailable_reason = "the engine has failed; its log has the cause"
        for request_id in list(self._unfinished):
            self._end_with(request_id, Unavailable(self._unavailable_reason))
        self.exited.set_result(error)


def _prompt_length(prompt: Prompt) -> int:
    """Counts the characters of a text or a chat, or the tokens of a list of ids."""
    if isinstance(prompt, Chat):
        return sum(map(len, prompt.texts()))
    return len(prompt)
