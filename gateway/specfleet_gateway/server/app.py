"""The HTTP routes of an engine or a gateway, over a `Generator`."""

import time
from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry
from starlette.types import ASGIApp

from specfleet_api.generation import MAX_LOGPROBS
from specfleet_gateway.generator import Generator, check_model_name
from specfleet_gateway.openai.base_app import Probes, base_app
from specfleet_gateway.openai.body import read_object
from specfleet_gateway.openai.body_limits import BodyReader
from specfleet_gateway.openai.model_cards import model_cards
from specfleet_gateway.server.api import POST_PATHS, TOKENIZER_INFO_PATH, Api
from specfleet_gateway.util.auth import ApiKey
from specfleet_gateway.util.reply_buffers import ReplyBuffers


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
    api = Api(generator, aliases, max_logprobs, buffers or ReplyBuffers())
    created = int(time.time())
    body_reader = BodyReader()

    async def post(request: Request) -> ASGIApp:
        async with body_reader.read(request) as arrived:
            document = await arrived.run(lambda: read_object(arrived.data))
            return await api.prepare(request.scope["path"], arrived, document, request.headers)

    async def tokenizer_info(_: Request) -> ASGIApp:
        return api.tokenizer_info()

    for path in POST_PATHS:
        app.router.add_route(path, post, methods=["POST"])  # type: ignore[arg-type]  # any application is a response
    app.router.add_route(TOKENIZER_INFO_PATH, tokenizer_info, methods=["GET"])  # type: ignore[arg-type]

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(model_cards(generator.model(), aliases, created).values())})

    @app.get("/v1/models/{name:path}")
    async def model_card(name: str) -> Response:
        model = generator.model()
        check_model_name(model, name, aliases)
        return JSONResponse(model_cards(model, aliases, created)[name]) if name else await models()

    return app
