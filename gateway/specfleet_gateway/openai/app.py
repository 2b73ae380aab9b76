"""The OpenAI-compatible HTTP API over a `Generator`."""

import time
from collections.abc import Sequence
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from specfleet_api.generation import ModelInfo, Unavailable
from specfleet_gateway.generator import Generator, find_model
from specfleet_gateway.openai.body_limits import BodyReader
from specfleet_gateway.openai.errors import EXPECTED, Unauthorized, error_response
from specfleet_gateway.openai.requests import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from specfleet_gateway.openai.responses import Completion
from specfleet_gateway.util.auth import HOW_TO_AUTHORIZE, ApiKey
from specfleet_gateway.util.gc_tuning import release_frames

B = TypeVar("B", bound=Body)

_OPEN_PATHS = ("/health", "/livez", "/metrics")
"""For probes and scrapers. Any other route, a future one too, needs the key."""


def create_app(
    generator: Generator, registry: CollectorRegistry, aliases: Sequence[str] = (), api_key: ApiKey | None = None
) -> FastAPI:
    app = FastAPI(title="specfleet", openapi_url=None)
    app.state.retiring, app.state.check_alive = False, lambda: None
    if api_key:
        app.add_middleware(_guarded, api_key)
    created, intake = int(time.time()), BodyReader()

    async def on_error(request: Request, error: Exception) -> Response:
        if isinstance(error, EXPECTED):  # any other is logged afterwards, with its causes
            release_frames(error)
        return error_response(error)

    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, on_error)

    async def read(request: Request, schema: type[B]) -> tuple[ModelInfo, B]:
        body = schema.parse(await intake.read(request))
        return find_model(generator, body.model, aliases), body

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        model, body = await read(request, CompletionBody)
        return Completion(generator, model, body, request.headers)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        model, body = await read(request, ChatBody)
        return Completion(generator, model, body, request.headers)

    @app.get("/v1/models")
    async def models() -> Response:
        model = generator.model()
        length = model.max_model_len or None
        card = {"object": "model", "created": created, "owned_by": "specfleet", "max_model_len": length}
        names = dict.fromkeys([model.name, *model.others, *aliases])
        return JSONResponse({"object": "list", "data": [{"id": name} | card for name in names]})

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        _, body = await read(request, TokenizeBody)
        tokens = await generator.tokenize(body.to_prompt())
        model = generator.model()  # a gateway may only now have heard of it
        return JSONResponse({"count": len(tokens), "max_model_len": model.max_model_len, "tokens": tokens})

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        _, body = await read(request, DetokenizeBody)
        return JSONResponse({"prompt": await generator.detokenize(body.tokens)})

    @app.get("/health")
    async def health() -> Response:
        generator.model()
        if app.state.retiring:
            raise Unavailable("the server is about to shut down; try another replica")
        return Response()

    @app.get("/livez")
    async def livez() -> Response:
        app.state.check_alive()
        return Response()

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"content-type": content_type})

    return app


def _guarded(app: ASGIApp, api_key: ApiKey) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        admitted = (
            scope["type"] == "lifespan"
            or scope["path"] in _OPEN_PATHS
            or api_key.admits(Headers(scope=scope).get("authorization", ""))
        )
        await (app if admitted else error_response(Unauthorized(HOW_TO_AUTHORIZE)))(scope, receive, send)

    return guard
