"""The gRPC `Generation` service over a `Generator`."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc

from specfleet_api.generation import (
    Chunk,
    InvalidRequest,
    ModelInfo,
    Overloaded,
    PromptTooLong,
    RequestFailed,
    Unavailable,
)
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import GenerationServicer
from specfleet_gateway.generator import Generator, UnknownModel, find_model
from specfleet_gateway.grpc.convert import read_prompt, read_request, write_reply
from specfleet_gateway.grpc.reply_writer import ReplyWriter, Unread, WriteLimits
from specfleet_gateway.telemetry.request_log import REQUEST_ID, TRACEPARENT, read_origin
from specfleet_gateway.util.auth import HOW_TO_AUTHORIZE, ApiKey
from specfleet_gateway.util.reply_buffers import LOGPROB_BYTES, Reply, count_logprobs
from specfleet_gateway.util.tenancy import NEEDS_GATEWAY_TOKEN

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Generation"].full_name
UNTRIED = "untried"
"""A trailer of UNAVAILABLE: the server has not failed. It was loading or draining, or the call was idle or unread."""
FAILED = "failed"
"""A trailer of INTERNAL, which says that the request raised in the engine. gRPC uses the code for broken streams."""

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


async def authorize(context: Context, api_key: ApiKey | None, gateway_token: ApiKey | None = None) -> bool:
    """Aborts the call unless it has the gateway token, or the key if one is set. Returns whether it has the token."""
    authorization = _metadata(context).get("authorization", "")
    if gateway_token and gateway_token.admits(authorization):
        return True
    if api_key and not api_key.admits(authorization):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, HOW_TO_AUTHORIZE)
    return False


def _metadata(context: Context) -> dict[str, str]:
    return {key: str(value) for key, value in context.invocation_metadata() or ()}


async def _check_tenant(request: pb.GenerateRequest, context: Context, *, trusted: bool) -> None:
    if (request.tenant or request.tenant_priority) and not trusted:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, NEEDS_GATEWAY_TOKEN)


class GenerationService(GenerationServicer):
    """Serves a `Generator` over gRPC. Clients call `Generate`, and gateways call `Relay`."""

    def __init__(
        self,
        generator: Generator,
        aliases: Sequence[str] = (),
        api_key: ApiKey | None = None,
        limits: WriteLimits | None = None,
        gateway_token: ApiKey | None = None,
    ) -> None:
        self._generator = generator
        self._aliases = aliases
        self._api_key = api_key
        self._gateway_token = gateway_token
        self._limits = limits or WriteLimits()

    async def Generate(  # type: ignore[override]  # the stub allows no handler that writes its replies
        self, request: pb.GenerateRequest, context: Context
    ) -> None:
        trusted = await authorize(context, self._api_key, self._gateway_token)
        await _check_tenant(request, context, trusted=trusted)
        metadata = _metadata(context)
        await self._generate(request, metadata, context, ReplyWriter(context, self._limits), confirm_admission=False)

    async def Relay(self, requests: AsyncIterator[pb.Relayed], context: Context) -> None:  # type: ignore[override]
        """Serves one request after another on a single call, which spares a gateway a new call for each."""
        trusted = await authorize(context, self._api_key, self._gateway_token)
        writer = ReplyWriter(context, self._limits)
        async for relayed in requests:
            await _check_tenant(relayed.request, context, trusted=trusted)
            if not relayed.request.HasField("store"):  # A gateway that does not know the field may have dropped it.
                relayed.request.store = False
            headers = {REQUEST_ID: relayed.request_id, TRACEPARENT: relayed.traceparent}
            await self._generate(relayed.request, headers, context, writer, confirm_admission=True)

    async def _generate(
        self,
        request: pb.GenerateRequest,
        headers: dict[str, str],
        context: Context,
        writer: ReplyWriter,
        *,
        confirm_admission: bool,
    ) -> None:
        origin = read_origin(headers, uuid.uuid4().hex)
        # Replies are written and not yielded. A coroutine is cancelled wherever it waits when the client leaves,
        # but an async generator that is suspended at a `yield` would keep its request running until it was collected.
        async with (
            self._serving(request.model, context) as model,
            writer.replying() as reply,
            self._generator.generate(read_request(request, origin)) as chunks,
        ):
            async for chunk in _confirming_admission(chunks, writer, reply) if confirm_admission else chunks:
                reply.held_bytes += LOGPROB_BYTES * count_logprobs(chunk.prompt_logprobs)
                await writer.write(reply, await write_reply(chunk, model.fingerprint, for_gateway=confirm_admission))

    async def Tokenize(self, request: pb.GenerateRequest, context: Context) -> pb.Tokens:
        await authorize(context, self._api_key, self._gateway_token)
        async with self._serving(request.model, context):
            return pb.Tokens(ids=await self._generator.tokenize(read_prompt(request)))

    async def Detokenize(self, request: pb.Tokens, context: Context) -> pb.Text:
        await authorize(context, self._api_key, self._gateway_token)
        async with self._serving("", context):
            return pb.Text(text=await self._generator.detokenize(list(request.ids)))

    async def NameTokens(self, request: pb.Tokens, context: Context) -> pb.Texts:
        await authorize(context, self._api_key, self._gateway_token)
        async with self._serving("", context):
            return pb.Texts(texts=await self._generator.token_names(list(request.ids)))

    async def DescribeTokenizer(self, request: pb.Empty, context: Context) -> pb.Text:
        await authorize(context, self._api_key, self._gateway_token)
        async with self._serving("", context):
            return pb.Text(text=await self._generator.describe_tokenizer())

    @asynccontextmanager
    async def _serving(self, name: str, context: Context) -> AsyncIterator[ModelInfo]:
        """Finds the model that the call names, and turns each refusal or failure into its gRPC status."""
        model = None
        try:
            model = find_model(self._generator, name, self._aliases)
            yield model
        except UnknownModel as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
        except PromptTooLong as error:
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, str(error), (("param", error.param), ("code", error.CODE))
            )
        except InvalidRequest as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error), (("param", error.param),))
        except Overloaded as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except RequestFailed as error:
            await context.abort(grpc.StatusCode.INTERNAL, str(error), ((FAILED, "true"),))
        except Unread as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error), ((UNTRIED, "true"),))
        except Unavailable as error:
            trailers = ((UNTRIED, "true"),) if model is None else ()
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error), trailers)


async def _confirming_admission(
    chunks: AsyncIterator[Chunk], writer: ReplyWriter, reply: Reply
) -> AsyncIterator[Chunk]:
    """Passes the chunks on, after an empty reply that tells a gateway that its request is admitted.

    Each message costs the gateway a wake-up, so the empty one is left out if the first chunk is already there.
    """
    first = asyncio.ensure_future(anext(chunks))
    try:
        await asyncio.sleep(0)
        if not first.done():
            await writer.write(reply, pb.GenerateReply())
        yield await first
    finally:
        first.cancel()
    async for chunk in chunks:
        yield chunk
