"""Presents a fleet of bundled engines to the front ends as one `Generator`."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from specfleet_api.generation import Chunk, InvalidRequest, ModelInfo, Origin, Prompt, Request
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.util.quantity import format_bytes
from specfleet_gateway.generator import MAX_REQUEST_BYTES
from specfleet_gateway.grpc.convert import write_options, write_prompt, write_tokens
from specfleet_gateway.router.admission import Admission, own_caller
from specfleet_gateway.router.fleet import Fleet
from specfleet_gateway.router.grpc_replica import GrpcReplica
from specfleet_gateway.router.routed_request import RoutedRequest
from specfleet_gateway.router.shared_prompt import SharedPrompt
from specfleet_gateway.router.split import request_percentile
from specfleet_gateway.util.prefix_hash import NO_HASHES, hash_request


class Router:
    """The gateway's `Generator`. It makes each request that is admitted a `RoutedRequest`."""

    def __init__(self, fleet: Fleet[GrpcReplica], admission: Admission, aliases: Collection[str] = ()) -> None:
        self._fleet = fleet
        self._admission = admission
        self._aliases = aliases
        self._prompts: dict[tuple[str, int], SharedPrompt] = {}
        """By the caller and the identity of the prompt, which is one object in all the choices of a request."""

    def model(self) -> ModelInfo:
        return self._admission.model()

    @contextlib.asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        options = write_options(request)
        model = self._fleet.model
        # The name of a model or of an adapter selects its replicas. An alias takes any replica.
        if request.model not in self._aliases or request.model in (model.name, *model.others):
            options.model = request.model
        if request.model in model.adapters:
            request = replace(request, adapter=model.adapters[request.model])
        # The gateway picks the seed, so that a request keeps it when it resumes.
        if request.sampling.seed is None:
            options.sampling.seed = secrets.randbits(63)
        caller = request.caller or own_caller()
        with (
            self._share_prompt(request, caller) as prompt,
            self._open("request", request.origin, prompt, options, caller, size_bytes=options.ByteSize()) as routed,
        ):
            await routed.start()
            yield routed.chunks(request.id)

    async def tokenize(self, prompt: Prompt) -> list[int]:
        reply = await self._call_unary("Tokenize", write_prompt(prompt))
        return list(reply.ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        reply = await self._call_unary("Detokenize", write_tokens(token_ids, "tokens"))
        return str(reply.text)

    async def token_names(self, token_ids: Sequence[int]) -> list[str]:
        reply = await self._call_unary("NameTokens", write_tokens(token_ids, "tokens"))
        return list(reply.texts)

    async def describe_tokenizer(self) -> str:
        reply = await self._call_unary("DescribeTokenizer", pb.Empty())
        return str(reply.text)

    async def _call_unary(self, method: str, message: pb.GenerateRequest | pb.Tokens | pb.Empty) -> Any:
        empty = pb.GenerateRequest()
        prompt = SharedPrompt(empty, NO_HASHES)
        with self._open(method.lower(), Origin(), prompt, empty, own_caller(), size_bytes=message.ByteSize()) as routed:
            return await routed.call_unary(method, message)

    @contextlib.contextmanager
    def _share_prompt(self, request: Request, caller: str) -> Iterator[SharedPrompt]:
        """Keeps and counts a prompt once, for as long as any of its choices is open."""
        key = (caller, id(request.prompt))
        if key not in self._prompts:
            message = write_prompt(request.prompt)
            percentile = request_percentile(request) if self._fleet.has_canary else None
            self._prompts[key] = SharedPrompt(message, hash_request(request), percentile)
            self._prompts[key].kept.enter_context(self._admission.keeping(self._prompts[key].size_bytes))
        prompt = self._prompts[key]
        prompt.open_choices += 1
        try:
            yield prompt
        finally:
            prompt.open_choices -= 1
            if not prompt.open_choices:
                del self._prompts[key]
                prompt.kept.close()

    @contextlib.contextmanager
    def _open(
        self, name: str, origin: Origin, prompt: SharedPrompt, options: pb.GenerateRequest, caller: str, size_bytes: int
    ) -> Iterator[RoutedRequest]:
        """Counts a request against the limits while it is open, and records its outcome under `name`.

        `size_bytes` is what it holds besides the prompt.
        """
        with self._admission.keeping(size_bytes), self._admission.open(name, origin, caller) as record:
            if prompt.size_bytes + size_bytes > MAX_REQUEST_BYTES:
                raise InvalidRequest("body", f"the request is over the limit of {format_bytes(MAX_REQUEST_BYTES)}")
            routed = RoutedRequest(self._fleet, prompt, options, caller, record)
            try:
                yield routed
            finally:
                routed.detach()
