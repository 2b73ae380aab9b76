"""The OpenAI-compatible HTTP API over a `Generator`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from specfleet_api.generation import MAX_LOGPROBS, ModelInfo, Unavailable
from specfleet_gateway.generator import Generator, find_model
from specfleet_gateway.openai.body_limits import BodyReader
from specfleet_gateway.openai.errors import EXPECTED_ERRORS, Unauthorized, error_response
from specfleet_gateway.openai.requests import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from specfleet_gateway.openai.responses import CompletionResponse
from specfleet_gateway.util.auth import HOW_TO_AUTHORIZE, ApiKey
from specfleet_gateway.util.gc_tuning import release_frames

BodyT = TypeVar("BodyT", bound=Body)

_OPEN_PATHS = ("/health", "/livez", "/metrics")
"""The routes for probes and scrapers. Every other route needs the API key, whenever it was added."""


@dataclass
class Probes:
    """What the process tells its readiness and liveness probes, beyond the generator's own state."""

    retiring: bool = False
    """Fails `/health`, while requests are still taken."""
    check_alive: Callable[[], None] = lambda: None
    """Raises `Unavailable` to fail `/livez`."""


def create_app(
    generator: Generator,
    registry: CollectorRegistry,
    aliases: Sequence[str] = (),
    api_key: ApiKey | None = None,
    probes: Probes | None = None,
    max_logprobs: int = MAX_LOGPROBS,
) -> FastAPI:
    """Builds the ASGI application with all of its routes."""
    app = FastAPI(title="specfleet", openapi_url=None)
    if api_key:
        app.add_middleware(_require_api_key, api_key)
    probes = probes or Probes()
    created = int(time.time())
    body_reader = BodyReader()

    async def on_error(request: Request, error: Exception) -> Response:
        if isinstance(error, EXPECTED_ERRORS):  # Any other error is logged afterwards, and needs its traceback.
            release_frames(error)
        return error_response(error)

    for kind in (*EXPECTED_ERRORS, Exception):
        app.add_exception_handler(kind, on_error)

    async def read(request: Request, schema: type[BodyT]) -> tuple[ModelInfo, BodyT]:
        body = schema.parse(await body_reader.read(request))
        return find_model(generator, body.model, aliases), body

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        model, body = await read(request, CompletionBody)
        return CompletionResponse(generator, model, body, headers=request.headers, max_logprobs=max_logprobs)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        model, body = await read(request, ChatBody)
        return CompletionResponse(generator, model, body, headers=request.headers, max_logprobs=max_logprobs)

    @app.get("/v1/models")
    async def models() -> Response:
        model = generator.model()
        max_model_len = model.max_model_len or None
        card = {"object": "model", "created": created, "owned_by": "specfleet", "max_model_len": max_model_len}
        names = dict.fromkeys([model.name, *model.others, *aliases])
        return JSONResponse({"object": "list", "data": [{"id": name} | card for name in names]})

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        _, body = await read(request, TokenizeBody)
        tokens = await generator.tokenize(body.to_prompt())
        model = generator.model()  # Asked again, since a gateway learns the length from its first replica.
        return JSONResponse({"count": len(tokens), "max_model_len": model.max_model_len, "tokens": tokens})

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        _, body = await read(request, DetokenizeBody)
        return JSONResponse({"prompt": await generator.detokenize(body.tokens)})

    @app.get("/health")
    async def health() -> Response:
        generator.model()  # Raises unless new requests can be served.
        if probes.retiring:
            raise Unavailable("the server is about to shut down; try another replica")
        return Response()

    @app.get("/livez")
    async def livez() -> Response:
        probes.check_alive()
        return Response()

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"content-type": content_type})

    return app


def _require_api_key(app: ASGIApp, api_key: ApiKey) -> ASGIApp:
    """Middleware that answers 401 before any body is read."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        admitted = (
            scope["type"] == "lifespan"
            or scope["path"] in _OPEN_PATHS
            or api_key.admits(Headers(scope=scope).get("authorization", ""))
        )
        responder = app if admitted else error_response(Unauthorized(HOW_TO_AUTHORIZE))
        await responder(scope, receive, send)

    return guard
