"""One request's way over the replicas. Output is keyed on seed and position, so any of them can go on with it."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import grpc

from specfleet_api.generation import Chunk, FinishReason, InvalidRequest, Overloaded, RequestFailed, Unavailable
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_gateway.grpc.convert import read_logprobs
from specfleet_gateway.grpc.service import FAILED, UNTRIED
from specfleet_gateway.router.fleet import Fleet
from specfleet_gateway.router.load_balancer import crowded
from specfleet_gateway.router.replica import Replica
from specfleet_gateway.telemetry.request_log import RequestRecord
from specfleet_gateway.util.prefix_hash import PrefixHashes

T = TypeVar("T")

_REFUSALS = 3
"""Full replicas that a new request tries before it gets 429."""
_STRIKES = 3
"""Engines that may fail under a request with no token in between. It may be what brings them down."""
_SETTLE_S = 0.05
"""After a break: time to hear of other replicas that went with it."""


class _Broken(Exception):
    """The replica is of no more use to this request."""

    def __init__(self, blameless: bool) -> None:
        self.blameless = blameless


class RoutedRequest:
    def __init__(self, fleet: Fleet, relayed: pb.Relayed, marks: PrefixHashes, record: RequestRecord) -> None:
        self._fleet, self._marks, self._record = fleet, marks, record
        self._relayed, self._message = relayed, relayed.request
        relayed.request_id, relayed.traceparent = record.origin.request_id, record.origin.traceparent
        self._replica: Replica | None = None
        self._call: Any = None
        self._unread: pb.GenerateReply | None = None
        self._admitted, self._strikes, self._model = False, 0, ""
        self.resumes = 0

    async def open(self) -> None:
        async def send(replica: Replica) -> pb.GenerateReply:
            self._call, self._model = replica.relay(), replica.report.model
            await self._call.write(self._relayed)
            return await self._read()

        self._unread, self._admitted = await self._place(send), True

    async def _read(self) -> pb.GenerateReply:
        if not isinstance(reply := await self._call.read(), pb.GenerateReply):
            raise _Broken(blameless=False)
        return reply

    async def ask(self, method: str, message: object) -> Any:
        """A call with a single reply."""

        async def send(replica: Replica) -> Any:
            self._call = getattr(replica.generation, method)(message, metadata=replica.credentials)
            return await self._call

        reply = await self._place(send)
        self._record.outcome = "stop"
        return reply

    async def chunks(self, request_id: str) -> AsyncIterator[Chunk]:
        message, cached = self._message, None
        while True:
            try:
                reply, self._unread = self._unread or await self._guarded(self._read()), None
            except (_Broken, Overloaded) as error:
                await self._resume(error)
                continue
            if not (reply.token_ids or reply.finish_reason):  # it only says that the request is admitted
                continue
            message.generated.extend(reply.token_ids)
            message.fingerprint, self._strikes = reply.fingerprint, 0
            cached = reply.cached_tokens if cached is None else cached
            reason = FinishReason(reply.finish_reason) if reply.finish_reason else None
            counts = reply.prompt_tokens, reply.completion_tokens
            if reason:
                self._record.outcome = reason.value
                self._record.facts |= dict(zip(("prompt_tokens", "completion_tokens"), counts, strict=True))
                self.leave(finished=True)
            tokens = tuple(reply.token_ids)
            of_prompt = await asyncio.to_thread(read_logprobs, reply.prompt_logprobs) if reply.prompt_logprobs else ()
            scores = read_logprobs(reply.logprobs), of_prompt
            yield Chunk(
                request_id, tokens, reply.text, *counts, reason, cached, reply.fingerprint, self._model, *scores
            )
            if reason:
                return

    def leave(self, finished: bool = False) -> None:
        replica, self._replica = self._replica, None
        if replica:
            replica.guests.discard(self)
            replica.take_back(self._call) if finished else self._call.cancel()

    def leave_if_welcome(self) -> None:
        if not all(map(crowded, self._fleet.serving(self._message.fingerprint, self._message.model))):
            self.leave()

    async def _resume(self, error: Exception) -> None:
        try:
            await self._after(error)
            await self.open()
        except (InvalidRequest, Unavailable) as failure:
            self._record.outcome = "unavailable"
            raise Unavailable(f"the reply was cut short, and cannot go on: {failure}") from failure
        self.resumes += 1

    async def _place(self, send: Callable[[Replica], Awaitable[T]]) -> T:
        fleet, began = self._fleet, time.monotonic()
        # Only the refusals' texts: an error that is kept here forms a cycle with this frame, which holds the prompt.
        tried, refusals = set[Replica](), list[str]()
        while True:
            matching = fleet.serving(self._message.fingerprint, self._message.model)
            if not matching and self._message.fingerprint and fleet.serving():
                raise InvalidRequest("fingerprint", "no replica runs the model that began the reply")
            untried = [replica for replica in matching if replica not in tried]
            if refusals and not self._admitted and (not untried or len(refusals) >= _REFUSALS):
                raise Overloaded(refusals[-1])
            if not untried:
                await fleet.hold(began, self._admitted, self._message.model)
                tried.clear()
                continue
            tried.add(replica := fleet.placement.choose(untried, self._marks))
            self._replica = replica
            replica.guests.add(self)
            try:
                result = await self._guarded(send(replica))
            except (_Broken, Overloaded) as error:
                refusals += [str(error)] if isinstance(error, Overloaded) else []
                await self._after(error)
            else:
                self._record.phase("route", began, time.monotonic(), replica=replica.name)
                return result

    async def _after(self, error: Exception) -> None:
        self.leave()
        if isinstance(error, _Broken) and not error.blameless:
            self._strikes += 1
            if self._strikes >= _STRIKES:
                raise Unavailable(f"{_STRIKES} replicas in a row have failed under this request")
            await asyncio.sleep(_SETTLE_S)

    async def _guarded(self, step: Awaitable[T]) -> T:
        try:
            return await step
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise _Broken(blameless=True) from None  # `leave` has cancelled the call
        except grpc.aio.AioRpcError as error:
            trailing, text = {key: str(value) for key, value in error.trailing_metadata() or ()}, error.details() or ""
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise InvalidRequest(trailing.get("param", "body"), text) from None
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise Overloaded(text) from None
            if FAILED in trailing:
                raise RequestFailed(text) from None
            raise _Broken(blameless=UNTRIED in trailing) from None
