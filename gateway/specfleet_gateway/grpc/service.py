"""The gRPC `Generation` service over a `Generator`."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc

from specfleet_api.generation import Chunk, InvalidRequest, ModelInfo, Overloaded, RequestFailed, Unavailable
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import GenerationServicer
from specfleet_gateway.generator import Generator, UnknownModel, find_model
from specfleet_gateway.grpc.convert import read_prompt, read_request, write_logprobs
from specfleet_gateway.telemetry.request_log import REQUEST_ID, TRACEPARENT, read_origin
from specfleet_gateway.util.auth import HOW_TO_AUTHORIZE, ApiKey

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Generation"].full_name
UNTRIED = "untried"
"""In the trailing metadata of UNAVAILABLE: the server was loading or draining, and did nothing with the request."""
FAILED = "failed"
"""In that of INTERNAL: the request raised in the engine. gRPC itself uses the code for broken streams."""

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


async def authorize(context: Context, api_key: ApiKey | None) -> dict[str, str]:
    """Gives the call's metadata."""
    metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
    if api_key and not api_key.admits(metadata.get("authorization", "")):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, HOW_TO_AUTHORIZE)
    return metadata


async def _announced(chunks: AsyncIterator[Chunk], context: Context) -> AsyncIterator[Chunk]:
    """Each message costs the caller a wake-up, so the empty one is spared if the first chunk is at hand."""
    first = asyncio.ensure_future(anext(chunks))
    try:
        await asyncio.sleep(0)
        if not first.done():
            await context.write(pb.GenerateReply())
        yield await first
    finally:
        first.cancel()
    async for chunk in chunks:
        yield chunk


class GenerationService(GenerationServicer):
    def __init__(self, generator: Generator, aliases: Sequence[str] = (), api_key: ApiKey | None = None) -> None:
        self._generator = generator
        self._aliases = aliases
        self._api_key = api_key

    async def Generate(  # type: ignore[override]  # the stub allows no handler that writes its replies
        self, request: pb.GenerateRequest, context: Context
    ) -> None:
        await self._generate(request, await authorize(context, self._api_key), context, announce=False)

    async def Relay(self, requests: AsyncIterator[pb.Relayed], context: Context) -> None:  # type: ignore[override]
        await authorize(context, self._api_key)
        async for each in requests:
            headers = {REQUEST_ID: each.request_id, TRACEPARENT: each.traceparent}
            await self._generate(each.request, headers, context, announce=True)

    async def _generate(
        self, request: pb.GenerateRequest, headers: dict[str, str], context: Context, announce: bool
    ) -> None:
        origin = read_origin(headers, uuid.uuid4().hex)
        # A coroutine is cancelled wherever it waits when the client leaves. An async generator
        # that is parked at a `yield` would keep its request running until it was collected.
        async with (
            self._serving(request.model, context) as model,
            self._generator.generate(read_request(request, origin)) as chunks,
        ):
            async for chunk in _announced(chunks, context) if announce else chunks:
                of_prompt = (
                    await asyncio.to_thread(write_logprobs, chunk.prompt_logprobs) if chunk.prompt_logprobs else []
                )
                reply = pb.GenerateReply(
                    token_ids=chunk.token_ids,
                    text=chunk.text,
                    prompt_tokens=chunk.prompt_tokens,
                    completion_tokens=chunk.completion_tokens,
                    finish_reason=chunk.finish_reason or "",
                    fingerprint=chunk.fingerprint or model.fingerprint,
                    cached_tokens=chunk.cached_tokens,
                    logprobs=write_logprobs(chunk.logprobs),
                    prompt_logprobs=of_prompt,
                )
                await context.write(reply)

    async def Tokenize(self, request: pb.GenerateRequest, context: Context) -> pb.Tokens:
        await authorize(context, self._api_key)
        async with self._serving(request.model, context):
            return pb.Tokens(ids=await self._generator.tokenize(read_prompt(request)))

    async def Detokenize(self, request: pb.Tokens, context: Context) -> pb.Text:
        await authorize(context, self._api_key)
        async with self._serving("", context):
            return pb.Text(text=await self._generator.detokenize(list(request.ids)))

    @asynccontextmanager
    async def _serving(self, name: str, context: Context) -> AsyncIterator[ModelInfo]:
        model = None
        try:
            yield (model := find_model(self._generator, name, self._aliases))
        except UnknownModel as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
        except InvalidRequest as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error), (("param", error.param),))
        except Overloaded as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except RequestFailed as error:
            await context.abort(grpc.StatusCode.INTERNAL, str(error), ((FAILED, "true"),))
        except Unavailable as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error), () if model else ((UNTRIED, "true"),))
