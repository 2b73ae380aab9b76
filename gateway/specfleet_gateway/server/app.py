"""The HTTP routes of an engine or a gateway, over a `Generator`."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry

from specfleet_api.generation import MAX_LOGPROBS, ModelInfo
from specfleet_gateway.anthropic.body import CountTokensBody, MessagesBody
from specfleet_gateway.anthropic.writer import MessagesWriter
from specfleet_gateway.generator import Generator, check_model_name, find_model
from specfleet_gateway.openai.base_app import Probes, base_app
from specfleet_gateway.openai.body import Body, read_object
from specfleet_gateway.openai.body_limits import ArrivedBody, BodyReader
from specfleet_gateway.openai.delivery import LargeJsonResponse
from specfleet_gateway.openai.encoding import dump_in_pieces, run_encoder
from specfleet_gateway.openai.errors import MESSAGES_PATH
from specfleet_gateway.openai.model_cards import model_cards
from specfleet_gateway.openai.requests import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from specfleet_gateway.openai.responses import CompletionResponse
from specfleet_gateway.responses.body import ResponsesBody
from specfleet_gateway.responses.writer import ResponsesWriter
from specfleet_gateway.translation.body import TranslatedBody
from specfleet_gateway.translation.reply import TranslatedResponse, Writer
from specfleet_gateway.util.auth import ApiKey
from specfleet_gateway.util.reply_buffers import ReplyBuffers

BodyT = TypeVar("BodyT", bound=Body)
TranslatedT = TypeVar("TranslatedT", bound=TranslatedBody)


def create_app(
    generator: Generator,
    registry: CollectorRegistry,
    aliases: Sequence[str] = (),
    api_key: ApiKey | None = None,
    probes: Probes | None = None,
    max_logprobs: int = MAX_LOGPROBS,
    buffers: ReplyBuffers | None = None,
    gateway_token: ApiKey | None = None,
) -> FastAPI:
    """Builds the ASGI application with all of its routes."""
    app = base_app(lambda: generator.model(), registry, api_key, probes or Probes(), gateway_token=gateway_token)
    buffers = buffers or ReplyBuffers()
    created = int(time.time())
    body_reader = BodyReader()

    async def parse(arrived: ArrivedBody, read: Callable[[bytes], BodyT]) -> tuple[ModelInfo, BodyT]:
        body = await arrived.run(lambda: read(arrived.data))
        return find_model(generator, body.model, aliases), body

    async def complete(request: Request, read: Callable[[bytes], GenerationBody]) -> Response:
        async with body_reader.read(request) as arrived:
            model, body = await parse(arrived, read)
            return await arrived.run(
                lambda: CompletionResponse(
                    generator, model, body, headers=request.headers, max_logprobs=max_logprobs, buffers=buffers
                )
            )

    async def translate(
        request: Request, schema: type[TranslatedT], writer: Callable[[TranslatedT], Writer]
    ) -> Response:
        async with body_reader.read(request) as arrived:
            model, body = await parse(arrived, schema.parse)
            return await arrived.run(
                lambda: TranslatedResponse(
                    generator, model, body, writer(body), headers=request.headers, buffers=buffers
                )
            )

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, CompletionBody.parse)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, ChatBody.parse)

    @app.post("/invocations")
    async def invocations(request: Request) -> Response:
        return await complete(request, _read_invocation)

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        return await translate(request, ResponsesBody, ResponsesWriter)

    @app.post(MESSAGES_PATH)
    async def messages(request: Request) -> Response:
        return await translate(request, MessagesBody, MessagesWriter)

    @app.post(f"{MESSAGES_PATH}/count_tokens")
    async def count_tokens(request: Request) -> Response:
        async with body_reader.read(request) as arrived:
            _, body = await parse(arrived, CountTokensBody.parse)
            with body.own_errors():
                prompt = await arrived.run(lambda: body.to_chat_body().to_prompt())
        with body.own_errors():
            return JSONResponse({"input_tokens": len(await generator.tokenize(prompt))})

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(model_cards(generator.model(), aliases, created).values())})

    @app.get("/v1/models/{name:path}")
    async def model_card(name: str) -> Response:
        model = generator.model()
        check_model_name(model, name, aliases)
        return JSONResponse(model_cards(model, aliases, created)[name]) if name else await models()

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        async with body_reader.read(request) as arrived:
            _, body = await parse(arrived, TokenizeBody.parse)
            prompt = await arrived.run(body.to_prompt)
        tokens = await generator.tokenize(prompt)
        names = await generator.token_names(tokens) if body.return_token_strs else None
        model = generator.model()  # Asked again, since a gateway learns the length from its first replica.
        document = {"count": len(tokens), "max_model_len": model.max_model_len, "tokens": tokens, "token_strs": names}
        return LargeJsonResponse(await run_encoder(lambda: dump_in_pieces(document), len(tokens)), buffers)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        async with body_reader.read(request) as arrived:
            _, body = await parse(arrived, DetokenizeBody.parse)
        return LargeJsonResponse(dump_in_pieces({"prompt": await generator.detokenize(body.tokens)}), buffers)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return LargeJsonResponse((await generator.describe_tokenizer()).encode(), buffers)

    return app


def _read_invocation(raw: bytes) -> GenerationBody:
    """SageMaker has one route, so the body says whether it is a chat."""
    data = read_object(raw)
    return ChatBody.from_object(data) if "messages" in data else CompletionBody.from_object(data)
