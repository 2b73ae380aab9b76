"""What every HTTP API of an engine or a gateway has: the probes, the metrics, the API key and the errors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from specfleet_api.generation import Unavailable
from specfleet_gateway.openai.errors import EXPECTED_ERRORS, Unauthorized, error_response
from specfleet_gateway.util.auth import HOW_TO_AUTHORIZE, ApiKey
from specfleet_gateway.util.gc_tuning import release_frames

_OPEN_PATHS = ("/health", "/livez", "/metrics")
"""The routes for probes and scrapers. Every other route needs the API key, whenever it was added."""


@dataclass
class Probes:
    """What the process tells its readiness and liveness probes, beyond the generator's own state."""

    retiring: bool = False
    """Fails `/health`, while requests are still taken."""
    check_alive: Callable[[], None] = lambda: None
    """Raises `Unavailable` to fail `/livez`."""


def base_app(
    check_ready: Callable[[], object], registry: CollectorRegistry, api_key: ApiKey | None, probes: Probes
) -> FastAPI:
    """Builds the application, for the caller to add routes to. `check_ready` raises unless requests can be served."""
    app = FastAPI(title="specfleet", openapi_url=None)
    if api_key:
        app.add_middleware(_require_api_key, api_key=api_key)

    async def on_error(request: Request, error: Exception) -> Response:
        if isinstance(error, EXPECTED_ERRORS):  # Any other error is logged afterwards, and needs its traceback.
            release_frames(error)
        return error_response(error, request.scope.get("path", ""))

    async def on_unknown_route(request: Request, _: Exception) -> Response:
        routes = ", ".join(_route_names(app))
        message = f"there is no route {request.method} {request.scope['path']!r:.200}; the routes are {routes}"
        return error_response(HTTPException(404, message), request.scope["path"])

    async def on_wrong_method(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException) and error.headers
        message = f"this route takes {error.headers['Allow']}, not {request.method}"
        return error_response(HTTPException(405, message, error.headers), request.scope["path"])

    for kind in (*EXPECTED_ERRORS, Exception):
        app.add_exception_handler(kind, on_error)
    app.add_exception_handler(404, on_unknown_route)
    app.add_exception_handler(405, on_wrong_method)

    @app.get("/health")
    async def health() -> Response:
        check_ready()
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


def _route_names(app: FastAPI) -> Iterator[str]:
    for route in app.routes:
        if isinstance(route, Route):
            for method in sorted({"GET", "POST"}.intersection(route.methods or ())):
                yield f"{method} {route.path_format}"


def _require_api_key(app: ASGIApp, api_key: ApiKey) -> ASGIApp:
    """Middleware that answers 401 before any body is read."""

    def has_key(headers: Headers) -> bool:
        """Anthropic's clients send the key in a header of their own."""
        given = (headers.get("authorization", ""), f"Bearer {headers.get('x-api-key', '')}")
        return any(map(api_key.admits, given))

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        admitted = scope["type"] == "lifespan" or scope["path"] in _OPEN_PATHS or has_key(Headers(scope=scope))
        responder = app if admitted else error_response(Unauthorized(HOW_TO_AUTHORIZE), scope["path"])
        await responder(scope, receive, send)

    return guard
