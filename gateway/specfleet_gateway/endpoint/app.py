"""The routes of an endpoint's two ports."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from specfleet_api.generation import Unavailable
from specfleet_gateway.endpoint.call import Call
from specfleet_gateway.endpoint.state import EndpointState
from specfleet_gateway.openai.base_app import PROBE_PATHS, Probes, base_app, probed_app
from specfleet_gateway.openai.errors import Unauthorized, error_response
from specfleet_gateway.router.proxy.routes import GET_ROUTES, POST_ROUTES
from specfleet_gateway.util.tenancy import set_tenant

_CLIENT = "specfleet.client"
"""The key of a request's `Client` in its ASGI scope."""


def api_app(state: EndpointState, probes: Probes) -> FastAPI:
    """The port for clients. It has no metrics, since they name the tenants."""
    app = probed_app(state.check_ready, probes)
    app.add_middleware(_authenticate, state=state)
    calls = _Calls(state)
    for method, paths in (("POST", POST_ROUTES), ("GET", GET_ROUTES)):
        for path in paths:
            app.router.add_route(path, calls, methods=[method])  # type: ignore[arg-type]

    @app.get("/v1/models")
    async def models() -> Response:
        state.check_ready()
        return JSONResponse({"object": "list", "data": list(state.catalog.cards().values())})

    @app.get("/v1/models/{name:path}")
    async def model_card(name: str) -> Response:
        if not name:
            return await models()
        route = state.catalog.resolve(name)
        card = route.member.cards().get(route.name)
        if card is None:
            raise Unavailable(f"{name!r} has yet to load; try again shortly")
        return JSONResponse(card | {"id": name})

    return app


def admin_app(state: EndpointState, probes: Probes, registry: CollectorRegistry) -> FastAPI:
    """The port for probes, scrapers and the endpoint's other pods."""
    app = base_app(state.check_ready, registry, None, probes)
    state.peers.add_route(app)
    return app


class _Calls:
    """The ASGI application behind every route that goes to a deployment."""

    def __init__(self, state: EndpointState) -> None:
        self._state = state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Call(self._state, scope[_CLIENT], Request(scope, receive), send).run()


def _authenticate(app: ASGIApp, state: EndpointState) -> ASGIApp:
    """Middleware that answers 401 before any body is read."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        responder = app
        if scope["path"] not in PROBE_PATHS:
            try:
                scope[_CLIENT] = state.identify(Headers(scope=scope))
                set_tenant(scope, scope[_CLIENT].tenant)
            except Unauthorized as error:
                responder = error_response(error, scope["path"])
        await responder(scope, receive, send)

    return guard
