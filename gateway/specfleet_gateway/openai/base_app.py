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

from specfleet_api.generation import InvalidRequest, Unavailable
from specfleet_gateway.openai.errors import EXPECTED_ERRORS, Unauthorized, error_response
from specfleet_gateway.util.auth import HOW_TO_AUTHORIZE, ApiKey
from specfleet_gateway.util.gc_tuning import release_frames
from specfleet_gateway.util.tenancy import NEEDS_GATEWAY_TOKEN, set_tenant
from specfleet_store.tenants import KNOWS_TENANTS_HEADER, Tenant, names_tenant

PROBE_PATHS = ("/health", "/livez")
_OPEN_PATHS = (*PROBE_PATHS, "/metrics")
"""The routes for probes and scrapers. Every other route needs the API key, whenever it was added."""


@dataclass
class Probes:
    """What the process tells its readiness and liveness probes, beyond the generator's own state."""

    retiring: bool = False
    """Fails `/health`, while requests are still taken."""
    check_alive: Callable[[], None] = lambda: None
    """Raises `Unavailable` to fail `/livez`."""


def base_app(
    check_ready: Callable[[], object],
    registry: CollectorRegistry,
    api_key: ApiKey | None,
    probes: Probes,
    *,
    gateway_token: ApiKey | None = None,
) -> FastAPI:
    """Builds the application, for the caller to add routes to. `check_ready` raises unless requests can be served."""
    app = probed_app(check_ready, probes, gateway_token)
    app.add_middleware(_authenticate, api_key=api_key, gateway_token=gateway_token)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"content-type": content_type})

    return app


def probed_app(check_ready: Callable[[], object], probes: Probes, gateway_token: ApiKey | None = None) -> FastAPI:
    """The part of `base_app` without the key and the metrics."""
    app = FastAPI(title="specfleet", openapi_url=None)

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
    async def health(request: Request) -> Response:
        check_ready()
        if probes.retiring:
            raise Unavailable("the server is about to shut down; try another replica")
        from_endpoint = _has_gateway_token(request.headers, gateway_token)
        return Response(headers={KNOWS_TENANTS_HEADER: "true"} if from_endpoint else None)

    @app.get("/livez")
    async def livez() -> Response:
        probes.check_alive()
        return Response()

    return app


def _route_names(app: FastAPI) -> Iterator[str]:
    for route in app.routes:
        if isinstance(route, Route):
            for method in sorted({"GET", "POST"}.intersection(route.methods or ())):
                yield f"{method} {route.path_format}"


def _authenticate(app: ASGIApp, api_key: ApiKey | None, gateway_token: ApiKey | None) -> ASGIApp:
    """Middleware that answers 401 before any body is read, and notes the tenant that an endpoint names."""

    def check(scope: Scope) -> None:
        headers = Headers(scope=scope)
        if _has_gateway_token(headers, gateway_token):
            set_tenant(scope, _read_tenant(headers))
        elif api_key and not _has_key(headers, api_key):
            raise Unauthorized(HOW_TO_AUTHORIZE)
        elif names_tenant(headers):  # Were it ignored, an endpoint with a wrong token would mix its tenants' caches.
            raise Unauthorized(NEEDS_GATEWAY_TOKEN)

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        responder = app
        try:
            if scope["type"] != "lifespan" and scope["path"] not in _OPEN_PATHS:
                check(scope)
        except (Unauthorized, InvalidRequest) as error:
            responder = error_response(error, scope["path"])
        await responder(scope, receive, send)

    return guard


def _read_tenant(headers: Headers) -> Tenant:
    try:
        return Tenant.from_headers(headers)
    except ValueError as error:
        raise InvalidRequest("tenant", str(error)) from None


def _has_key(headers: Headers, api_key: ApiKey) -> bool:
    """Anthropic's clients send the key in a header of their own."""
    given = (headers.get("authorization", ""), f"Bearer {headers.get('x-api-key', '')}")
    return any(map(api_key.admits, given))


def _has_gateway_token(headers: Headers, gateway_token: ApiKey | None) -> bool:
    return gateway_token is not None and gateway_token.admits(headers.get("authorization", ""))
