"""Routes one request to a replica, and resumes it on another if that replica goes.

Sampling is keyed on the seed and the position, so any replica of the same model continues with the same tokens.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from typing import Any, TypeVar

import grpc

from specfleet_api.adapters import adapted_fingerprint
from specfleet_api.generation import (
    Chunk,
    FinishReason,
    InvalidRequest,
    Logprob,
    Overloaded,
    PromptTooLong,
    RequestFailed,
    Unavailable,
)
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_gateway.generator import UnknownModel
from specfleet_gateway.grpc.convert import read_logprobs
from specfleet_gateway.grpc.service import FAILED, UNTRIED
from specfleet_gateway.router.fleet import Fleet
from specfleet_gateway.router.grpc_replica import GrpcReplica
from specfleet_gateway.router.load_balancer import is_saturated
from specfleet_gateway.router.placement import BegunReply, context_tokens, for_new_request, with_room
from specfleet_gateway.router.relay import Relay
from specfleet_gateway.router.retries import ReplicaLost, RetriedRequest
from specfleet_gateway.router.shared_prompt import SharedPrompt
from specfleet_gateway.telemetry.request_log import RequestRecord

T = TypeVar("T")


class RoutedRequest(RetriedRequest[GrpcReplica]):
    """One request in the gateway. It keeps the tokens generated so far, so that another replica can go on from them."""

    def __init__(
        self,
        fleet: Fleet[GrpcReplica],
        prompt: SharedPrompt,
        request: pb.GenerateRequest,
        caller: str,
        record: RequestRecord,
    ) -> None:
        """`request` holds all but the prompt."""
        super().__init__(fleet, request.model, caller, record, prompt.percentile)
        self._prompt = prompt
        self._request = request
        self._call: Any = None
        """The `Relay` or the unary gRPC call that carries the request."""
        self._report = pb.Report()
        """That of the replica which last admitted the request, as it was then."""
        self._first_reply: pb.GenerateReply | None = None
        """The reply that confirmed the admission, until `chunks` takes it."""
        self._running = False
        """Whether the current replica has admitted the request."""
        self._begun: BegunReply | None = None

    async def start(self) -> None:
        """Returns once a replica has admitted the request."""
        contexts = {context_tokens(replica.report) for replica in self._matching_replicas()}
        if len(contexts) > 1 and self._prompt.length_tokens is None:
            # A prompt that cannot be tokenised goes on to a replica, which says what is wrong with it.
            tokens = await self._route(self._tokenize)
            self.detach()
            self._prompt.length_tokens = None if tokens is None else len(tokens.ids)
        await self._route(self._send)
        self._admitted = True

    async def chunks(self, request_id: str) -> AsyncIterator[Chunk]:
        """Yields the reply of a request that has started, over as many replicas as it takes."""
        while True:
            reply = await self._next_reply()
            begun = self._begun or self._begin(reply)
            if begun.ran_out_of_context(reply, self._report):
                await self._resume(ReplicaLost(failed=False))
                continue
            finish_reason = FinishReason(reply.finish_reason) if reply.finish_reason else None
            self._record_progress(reply)
            prompt_logprobs: tuple[Logprob, ...] = ()
            if reply.prompt_logprobs:  # There can be so many that they would stall the event loop.
                prompt_logprobs = await asyncio.to_thread(read_logprobs, reply.prompt_logprobs)
            yield Chunk(
                request_id=request_id,
                token_ids=tuple(reply.token_ids),
                text=reply.text,
                prompt_tokens=reply.prompt_tokens,
                completion_tokens=reply.completion_tokens,
                finish_reason=finish_reason,
                cached_tokens=begun.cached_tokens,
                fingerprint=begun.fingerprint,
                model=self._request.model or self._report.model,
                logprobs=read_logprobs(reply.logprobs),
                prompt_logprobs=prompt_logprobs,
                in_thought=begun.in_thought,
                stop_string=reply.stop_string,
                reply_format=reply.reply_format,
                reasoning_tokens=reply.reasoning_tokens,
            )
            if finish_reason:
                return

    async def call_unary(self, method: str, message: object) -> Any:
        """Calls a method of `Generation` that has a single reply, with the same routing and retries."""
        reply = await self._route(lambda replica: self._call_on(replica, method, message))
        self._record.outcome = "stop"
        return reply

    def detach(self, finished: bool = False) -> None:
        """Leaves the current replica, if any. The call is reused if the request finished, and cancelled otherwise."""
        replica = self._replica
        if replica is None:
            return
        self._replica = None
        self._running = False
        replica.inflight.discard(self)
        if finished:
            replica.release_relay(self._call)
        else:
            self._call.cancel()

    def migrate(self) -> None:
        # The task that reads the call sees it cancelled, and resumes the request.
        self.detach()

    def migrate_if_capacity(self) -> None:
        if not self._destinations():
            return
        if self._running:
            self._call.interrupt()  # The task that reads the call then tries `_move`.
        else:
            self.migrate()

    def _begin(self, first: pb.GenerateReply) -> BegunReply:
        self._side.note_first_token()
        self._side.count_answer(self._fleet.serving(), self._request.model)
        self._begun = BegunReply(self._request, self._prompt, first, self._report)
        return self._begun

    def _matching_replicas(self) -> list[GrpcReplica]:
        if self._begun:
            return self._begun.same_model(self._fleet.serving(model=self._request.model))
        return self._fleet.serving(self._request.fingerprint, self._request.model)

    def _eligible_replicas(self) -> list[GrpcReplica]:
        matching = self._matching_replicas()
        model = self._request.model
        if not matching and self._fleet.awaits_adapter(model):
            return []
        if not matching and self._request.fingerprint and self._fleet.serving():
            raise InvalidRequest("fingerprint", "no replica runs the model that began the reply")
        if not matching and model and self._fleet.serving():
            raise UnknownModel("model", f"model {model!r:.200} is not served here; use {self._fleet.model.name!r}")
        if not self._begun:
            lengths = (self._prompt.length_tokens, self._request.sampling.max_tokens or None)
            fitting = with_room(matching, *lengths)
            for too_short in set(matching).difference(fitting):
                self._side.note_rejection(too_short)
            return for_new_request(self._side.narrow(fitting), *lengths)
        eligible = self._begun.can_go_on(matching)
        if matching and not eligible:
            raise Unavailable(self._begun.obstacle(matching))
        return self._side.narrow(eligible)

    def _destinations(self) -> list[GrpcReplica]:
        """Returns the replicas that have room, and would serve the request as well as its current one."""
        on_side = self._side.narrow(self._matching_replicas())
        others = [each for each in on_side if each is not self._replica and not is_saturated(each)]
        if self._begun:
            return self._begun.can_finish(others)
        length_tokens = context_tokens((self._replica and self._replica.report) or self._report)
        max_tokens = self._request.sampling.max_tokens
        if self._prompt.length_tokens is not None and max_tokens:
            length_tokens = min(length_tokens, self._prompt.length_tokens + max_tokens)
        return [each for each in others if context_tokens(each.report) >= length_tokens]

    def _choose(self, replicas: Sequence[GrpcReplica]) -> GrpcReplica:
        """A choice follows the others of its prompt, unless that is too short for a cache to matter."""
        prompt = self._prompt
        if prompt.hashes.digests and prompt.replica and prompt.replica in replicas:
            return prompt.replica
        return self._fleet.balancer.choose(replicas, prompt.hashes)

    def _record_progress(self, reply: pb.GenerateReply) -> None:
        """Keeps what a resume would need, and gives up the replica after the last reply."""
        self._request.generated.extend(reply.token_ids)
        self._failure_count = 0
        if reply.finish_reason:
            self._record.outcome = reply.finish_reason
            self._record.attributes["prompt_tokens"] = reply.prompt_tokens
            self._record.attributes["completion_tokens"] = reply.completion_tokens
            self.detach(finished=True)

    async def _call_on(self, replica: GrpcReplica, method: str, message: object) -> Any:
        self._call = getattr(replica.generation, method)(message, metadata=replica.credentials)
        return await self._call

    async def _tokenize(self, replica: GrpcReplica) -> pb.Tokens | None:
        """Returns the tokens that the replica makes of the prompt, or None if it refuses the prompt."""
        with contextlib.suppress(InvalidRequest):
            tokens: pb.Tokens = await self._translate_errors(self._call_on(replica, "Tokenize", self._prompt.message))
            return tokens
        return None

    async def _prompt_for(self, replica: GrpcReplica) -> pb.GenerateRequest:
        """Returns the prompt as the client gave it, unless a reply that has begun would then follow other tokens.

        The replica may have another chat template, or one that writes the date. Tokens are not always sent, since
        an engine can share a system prompt, and report a prefix to the gateways, only if it sees the chat.
        """
        encoded = self._begun and self._begun.encoded_prompt
        if not encoded:
            return self._prompt.message
        tokens = await self._tokenize(replica)
        if tokens is not None and tokens.SerializeToString() == encoded:
            return self._prompt.message
        return pb.GenerateRequest(tokens=pb.Tokens.FromString(encoded))

    async def _send(self, replica: GrpcReplica) -> None:
        """Returns once the replica has admitted the request."""
        report = replica.report
        self._prompt.replica = replica
        prompt = await self._prompt_for(replica)
        if self._replica is None:  # It was migrated just as the tokenizer's call ended.
            raise ReplicaLost(failed=False)
        relay = replica.acquire_relay()
        self._call = relay
        async with self._prompt.sending:
            if not relay.done():
                await relay.write(self._relayed(prompt, report))
        reply = None
        while reply is None:  # The call's last request may have left an interruption on it.
            reply = await self._read_reply()
        self._first_reply = reply
        self._report = report
        self._running = self._replica is replica

    def _relayed(self, prompt: pb.GenerateRequest, report: pb.Report) -> pb.Relayed:
        origin = self._record.origin
        message = pb.Relayed(request=prompt, request_id=origin.request_id, traceparent=origin.traceparent)
        message.request.MergeFrom(self._request)
        if self._begun:  # The engine checks that it is still the one that sent the report.
            adapter = report.adapters.get(self._request.model, "")
            message.request.fingerprint = adapted_fingerprint(report.fingerprint, adapter)
        return message

    async def _next_reply(self) -> pb.GenerateReply:
        """Returns the next reply that has a token or a finish reason, from whichever replica."""
        while True:
            try:
                reply = self._first_reply or await self._translate_errors(self._read_reply())
            except (ReplicaLost, Overloaded) as error:
                await self._resume(error)
                continue
            self._first_reply = None
            if reply is None:
                await self._move()
            elif reply.token_ids or reply.finish_reason:  # An empty reply only confirms the admission.
                return reply

    async def _read_reply(self) -> pb.GenerateReply | None:
        """Returns None if `migrate_if_capacity` has interrupted the call."""
        reply = await self._call.read()
        if not (reply is None or isinstance(reply, pb.GenerateReply)):  # The stream has ended before the reply did.
            raise ReplicaLost(failed=True)
        return reply

    async def _move(self) -> None:
        """Offers the request to another replica. It leaves its own only once the other has admitted it."""
        source = self._replica
        destinations = self._destinations()
        if source is None or not destinations:
            return
        relay: Relay = self._call
        source.inflight.discard(self)
        self._running = False
        try:
            await self._try_on(self._choose(destinations), self._send, began=time.monotonic())
        except (ReplicaLost, Overloaded, InvalidRequest, RequestFailed):
            self.detach()
            self._replica = source
            self._side.note_attempt(source)
            self._call = relay
            self._running = True
            source.inflight.add(self)
        else:
            self._record.attributes["resumes"] += 1
        finally:
            if self._call is not relay:
                relay.cancel()

    async def _resume(self, error: Exception) -> None:
        try:
            await self._prepare_retry(error)
            await self._route(self._send)
        except (InvalidRequest, Unavailable) as failure:
            self._record.outcome = "unavailable"
            raise Unavailable(f"the reply was cut short, and cannot go on: {failure}") from failure
        self._record.attributes["resumes"] += 1

    async def _translate_errors(self, operation: Awaitable[T]) -> T:
        """Awaits an operation on the call, and raises a gRPC status as the error that it stands for."""
        try:
            return await operation
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise ReplicaLost(failed=False) from None  # `migrate` has cancelled the call, and not this task.
        except grpc.aio.AioRpcError as error:
            trailers = {key: str(value) for key, value in error.trailing_metadata() or ()}
            details = error.details() or ""
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                self._side.note_rejection()
            if self._side.fall_back():  # Even a request that a canary calls invalid may be served by the old revision.
                raise ReplicaLost(failed=False) from None
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                kind = PromptTooLong if trailers.get("code") == PromptTooLong.CODE else InvalidRequest
                raise kind(trailers.get("param", "body"), details) from None
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise Overloaded(details) from None
            if error.code() == grpc.StatusCode.NOT_FOUND:  # It has dropped the adapter since its last report.
                raise ReplicaLost(failed=False) from None
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise RequestFailed("the replica runs an older release, which lacks this call") from None
            if FAILED in trailers:
                raise RequestFailed(details) from None
            raise ReplicaLost(failed=UNTRIED not in trailers) from None
