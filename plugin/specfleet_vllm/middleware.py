"""The ASGI middleware before vLLM's routes: credentials, tenants, probes, control, scopes, capture and the drain."""

import asyncio
import json
import signal
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from types import FrameType
from typing import Any, ClassVar

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specfleet_store.tenants import KNOWS_TENANTS_HEADER, USAGE_HEADER, USAGE_PATH, Tenant, names_tenant
from specfleet_vllm.access import CONTROL_TOKEN_ENV, Need, Secrets, need
from specfleet_vllm.adapters import Adapters, read_choices
from specfleet_vllm.cache_scope import call_scoped, takes_salt
from specfleet_vllm.capture import Capture
from specfleet_vllm.drain import Drain
from specfleet_vllm.failed_requests import FailedRequests
from specfleet_vllm.group import RETIRE_PATH
from specfleet_vllm.policy import Policy
from specfleet_vllm.target_check import TargetCheck
from specfleet_vllm.tenant_requests import TenantRequests
from specfleet_vllm.usage import UsageLedger

POLICY_PATH = "/specfleet/policy"
ADAPTERS_PATH = "/specfleet/adapters"
_POLICY_LIMIT_BYTES = 4096
_ADAPTERS_LIMIT_BYTES = 1 << 20


class PolicyIsFixed(Exception):
    """This server cannot change its policy. The message says why."""


@dataclass
class ServerState:
    """What the middleware knows and acts on."""

    api_keys: Secrets
    control_token: Secrets
    drain: Drain
    set_policy: Callable[[Policy], None]
    """May raise `PolicyIsFixed`."""
    watch: Callable[[ASGIApp], Coroutine[Any, Any, None]] | None = None
    """Runs for as long as the server does, and is given vLLM's app."""
    capture: Capture | None = None
    adapters: Adapters | None = None
    check: TargetCheck | None = None
    failed: FailedRequests = field(default_factory=FailedRequests)
    gateway_token: Secrets = field(default_factory=lambda: Secrets("the gateway token"))
    """It opens the inference routes, and only with it may a request name a tenant."""
    tenants: TenantRequests = field(default_factory=TenantRequests)
    usage: UsageLedger | None = None
    has_served: bool = False
    was_stopped: bool = False
    """Whether vLLM was told to stop, by the drain or by Ctrl-C."""


class Middleware:
    """Answers the plugin's own routes, and decides which requests reach vLLM's."""

    default_state: ClassVar[ServerState]
    """vLLM builds a `--middleware` from its name and passes only the app, so the launcher leaves the rest here."""

    def __init__(self, app: ASGIApp, state: ServerState | None = None) -> None:
        self._app = app
        self._state = state or self.default_state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            self._on_start(scope["app"])
            await self._app(scope, receive, send)
            return
        path = _route_path(scope)
        if self._state.usage and path.startswith(f"{USAGE_PATH}/") and self._is_from_endpoint(scope):
            await self._state.usage.answer(scope, receive, send)
            return
        needed = need(scope.get("method", "WEBSOCKET"), path)
        responder = self._refusal(needed, Headers(scope=scope), scope) or self._route(needed, path, scope)
        if isinstance(responder, Response) and scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})  # Before the handshake, this is a 403.
        else:
            await responder(scope, receive, send)

    def _is_from_endpoint(self, scope: Scope) -> bool:
        return scope["type"] == "http" and self._state.gateway_token.admit(
            Headers(scope=scope).get("authorization", "")
        )

    def _on_start(self, vllm_app: ASGIApp) -> None:
        if self._state.gateway_token:
            self._state.tenants.start(vllm_app)
        if self._state.usage:
            self._state.usage.start(vllm_app)
        if self._state.capture:
            self._state.capture.start(vllm_app)
        if self._state.adapters:
            self._state.adapters.start(vllm_app)
        if self._state.check:
            self._checking = asyncio.create_task(self._state.check.run(vllm_app))
        if self._state.watch:
            self._watchdog = asyncio.create_task(self._state.watch(vllm_app))
        # This replaces the handler that vLLM has just set. SIGINT stays vLLM's, and is how the drain stops it.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._state.drain.on_signal)
        stop_vllm = signal.getsignal(signal.SIGINT)

        def on_interrupt(number: int, frame: FrameType | None) -> None:
            self._state.was_stopped = True
            if callable(stop_vllm):
                stop_vllm(number, frame)

        signal.signal(signal.SIGINT, on_interrupt)
        self._state.has_served = True

    def _refusal(self, needed: Need, headers: Headers, scope: Scope) -> Response | None:
        is_preflight = "origin" in headers and "access-control-request-method" in headers
        if scope.get("method") == "OPTIONS" and is_preflight:
            return None  # A browser sends no credentials with it, and vLLM's CORS middleware answers before any route.
        authorization = headers.get("authorization", "")
        state = self._state
        if needed is Need.NOTHING:
            return None
        if needed is Need.API_KEY and state.gateway_token.admit(authorization):
            return _bad_tenant(headers)
        if names_tenant(headers):  # Were it ignored, an endpoint with a wrong token would mix its tenants' caches.
            message = "only an endpoint, which has the engine's gateway token, may name a tenant or its priority"
            return _error(HTTPStatus.UNAUTHORIZED, message, "invalid_api_key", {"WWW-Authenticate": "Bearer"})
        if needed is Need.CONTROL_TOKEN and state.control_token.admit(authorization):
            return None
        if state.api_keys and not state.api_keys.admit(authorization):
            wanted = "control token" if needed is Need.CONTROL_TOKEN else "API key"
            message = f"send the {wanted} in the header 'Authorization: Bearer ...'"
            return _error(HTTPStatus.UNAUTHORIZED, message, "invalid_api_key", {"WWW-Authenticate": "Bearer"})
        if needed is Need.API_KEY:
            return None
        remedy = "needs the control token" if state.control_token else f"is closed until {CONTROL_TOKEN_ENV} is set"
        return _error(HTTPStatus.FORBIDDEN, f"this is no inference route, so it {remedy}", "forbidden")

    def _route(self, needed: Need, path: str, scope: Scope) -> ASGIApp:
        drain = self._state.drain
        obstacle = self._state.check.obstacle if self._state.check else None
        route = (scope.get("method"), path)
        if route == ("PUT", POLICY_PATH):
            return self._put_policy
        if route == ("PUT", ADAPTERS_PATH):
            return self._put_adapters
        if route == ("POST", RETIRE_PATH):
            drain.retire()
            return Response(status_code=HTTPStatus.ACCEPTED)
        if needed is Need.NOTHING and path == "/livez":
            return Response() if drain.stopped else self._ask_engine
        if needed is Need.NOTHING and path == "/health":
            if obstacle:
                return _not_yet(obstacle)
            if self._state.adapters and not self._state.adapters.ready:
                return _not_yet("the adapters are loading")
            return self._ask_engine if drain.healthy else _shutting_down()
        if needed is Need.NOTHING:
            return self._app
        if drain.refusing:
            return _shutting_down()
        return _not_yet(obstacle) if obstacle else self._state.failed.counting(self._serve)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = _route_path(scope)
        capture = self._state.capture
        is_preflight = scope.get("method") == "OPTIONS"  # Its headers have not been checked.
        tenant = Tenant.from_headers({} if is_preflight else Headers(scope=scope))
        usage_id = Headers(scope=scope).get(USAGE_HEADER, "") if self._is_from_endpoint(scope) else ""
        counting = self._state.usage.request(usage_id) if self._state.usage else nullcontext()
        is_control = need(scope.get("method", "WEBSOCKET"), path) is Need.CONTROL_TOKEN
        with self._state.drain.request(), self._state.tenants.request(tenant, is_control=is_control), counting:
            reads_body = takes_salt(scope.get("method"), path)
            try:
                body = await Request(scope, receive).body() if reads_body else b""
            except ClientDisconnect:
                return
            pending = _pending_adapter(self._state.adapters, body)
            if pending:
                await _not_yet(f"adapter {pending!r} has yet to load")(scope, receive, send)
                return
            # Every request is judged, since on a kept connection it may inherit the context of the one before it.
            with capture.request(path, body) if capture else nullcontext():
                if reads_body:
                    await self._state.tenants.wait_for_turn()
                    await call_scoped(self._app, body, scope, receive, send)
                else:
                    await self._app(scope, receive, send)

    async def _ask_engine(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answers with vLLM's own `/health`, which fails once the engine has died."""
        from_endpoint = self._is_from_endpoint(scope)

        async def send_on(message: Message) -> None:
            if from_endpoint and message["type"] == "http.response.start":
                MutableHeaders(scope=message)[KNOWS_TENANTS_HEADER] = "true"
            await send(message)

        await self._app({**scope, "method": "GET", "path": "/health", "raw_path": b"/health"}, receive, send_on)

    async def _put_policy(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = Response(status_code=HTTPStatus.NO_CONTENT)
        try:
            text = await _read_text(Request(scope, receive), "a policy", _POLICY_LIMIT_BYTES)
            self._state.set_policy(Policy.from_json(text))
        except (ValueError, ClientDisconnect) as error:
            response = _error(HTTPStatus.BAD_REQUEST, str(error))
        except PolicyIsFixed as error:
            response = _error(HTTPStatus.CONFLICT, f"this server's K is fixed: {error}", "policy_is_fixed")
        await response(scope, receive, send)

    async def _put_adapters(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = Response(status_code=HTTPStatus.NO_CONTENT)
        try:
            choices = read_choices(await _read_text(Request(scope, receive), "a list", _ADAPTERS_LIMIT_BYTES))
        except (ValueError, ClientDisconnect) as error:
            response = _error(HTTPStatus.BAD_REQUEST, str(error))
        else:
            if self._state.adapters:
                self._state.adapters.set(choices)
            else:
                response = _error(HTTPStatus.CONFLICT, "adapters need --enable-lora, and a server of one node")
        await response(scope, receive, send)


def _bad_tenant(headers: Headers) -> Response | None:
    try:
        Tenant.from_headers(headers)
    except ValueError as error:
        return _error(HTTPStatus.BAD_REQUEST, str(error))
    return None


def _pending_adapter(adapters: Adapters | None, body: bytes) -> str | None:
    """Returns the model that the body names, if that is an adapter on its way. vLLM would answer 404."""
    pending = adapters.pending if adapters else []
    if not pending:
        return None
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        name = json.loads(body)["model"]
        if name in pending:
            return str(name)
    return None


async def _read_text(request: Request, what: str, limit_bytes: int) -> str:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit_bytes:
            raise ValueError(f"{what} has at most {limit_bytes} bytes")
    return body.decode()


def _route_path(scope: Scope) -> str:
    """Returns the path that the router goes by, which is without `--root-path`, less a final slash."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return (path.removeprefix(root) if path.startswith(f"{root}/") else path).removesuffix("/")


def _shutting_down() -> Response:
    message = "the server is shutting down; try another replica"
    return _error(HTTPStatus.SERVICE_UNAVAILABLE, message, "unavailable", {"Connection": "close", "Retry-After": "1"})


def _not_yet(cause: str) -> Response:
    return _error(HTTPStatus.SERVICE_UNAVAILABLE, f"{cause}; try again shortly", "unavailable", {"Retry-After": "1"})


def _error(status: int, message: str, code: str | None = None, headers: dict[str, str] | None = None) -> Response:
    kind = "server_error" if status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": code}}, status, headers)
