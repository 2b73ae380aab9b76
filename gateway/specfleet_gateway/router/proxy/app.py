"""The proxy's ports and routes."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any

import grpc
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry
from starlette.types import Receive, Scope, Send

from specfleet_gateway.generator import check_model_name
from specfleet_gateway.grpc.service import SERVICE_NAME
from specfleet_gateway.openai.base_app import Probes, base_app
from specfleet_gateway.openai.body_limits import BodyReader
from specfleet_gateway.openai.delivery import DISCONNECT, delivering, until_disconnect
from specfleet_gateway.router.admission import Admission, own_caller
from specfleet_gateway.router.fleet import Fleet
from specfleet_gateway.router.proxy.body import MAX_BODY_BYTES, Body, read_body
from specfleet_gateway.router.proxy.replica import HttpReplica
from specfleet_gateway.router.proxy.request import OnAttempt, ProxiedRequest
from specfleet_gateway.router.proxy.routes import GET_ROUTES, POST_ROUTES
from specfleet_gateway.router.proxy.websocket import websocket_server
from specfleet_gateway.server.listeners import Ports
from specfleet_gateway.server.port_limits import PortLimits
from specfleet_gateway.telemetry.request_log import read_origin
from specfleet_gateway.util.auth import ApiKey
from specfleet_gateway.util.reply_buffers import ReplyBuffers
from specfleet_gateway.util.tenancy import tenant_of

_LOGGED_PATH_CHARS = 128


def proxy_ports(
    fleet: Fleet[HttpReplica],
    admission: Admission,
    registry: CollectorRegistry,
    *,
    aliases: Sequence[str],
    host: str,
    port: int,
    grpc_port: int,
    api_key: ApiKey | None,
    limits: PortLimits,
) -> Ports:
    """Binds the proxy's ports. The gRPC one serves only health, and tells other callers to use HTTP."""
    probes = Probes()
    app = base_app(admission.model, registry, api_key, probes)
    _add_routes(app, Proxy(fleet, admission, aliases, ReplyBuffers()))
    websockets = websocket_server(fleet, admission, api_key)
    ports = Ports(app, probes, host=host, port=port, grpc_port=grpc_port, limits=limits, websockets=websockets)
    handler: Any = grpc.stream_stream_rpc_method_handler(_refuse_grpc, request_deserializer=bytes)
    methods = dict.fromkeys(("Generate", "Tokenize", "Detokenize", "NameTokens", "DescribeTokenizer"), handler)
    ports.rpc_server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, methods)])
    return ports


async def _refuse_grpc(_: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNIMPLEMENTED, "this gateway fronts vLLM, which has no gRPC API; use HTTP")


class Proxy:
    """The ASGI application behind every route that is passed on."""

    def __init__(
        self, fleet: Fleet[HttpReplica], admission: Admission, aliases: Sequence[str], buffers: ReplyBuffers
    ) -> None:
        self._fleet = fleet
        self._admission = admission
        self._aliases = aliases
        self._bodies = BodyReader(max_body_bytes=MAX_BODY_BYTES)
        self._buffers = buffers
        self._created = int(time.time())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        content_type = request.headers.get("content-type", "")
        async with self._bodies.read(request) as arrived:
            adapters = self.adapters()
            tenant = tenant_of(scope).name
            body = await arrived.run(lambda: read_body(arrived.data, content_type, adapters, tenant))
        await self.pass_on(request, body, send)

    def adapters(self) -> set[str]:
        return {name for replica in self._fleet.replicas.values() for name in replica.adapters}

    async def pass_on(self, request: Request, body: Body, send: Send, on_attempt: OnAttempt | None = None) -> None:
        """Answers a request whose body has been read."""
        try:
            await until_disconnect(self._respond(request, body, send, on_attempt), request.receive)
        finally:
            body.data = b""  # An error's traceback would keep it.

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": list(self.model_cards().values())})

    async def model_card(self, name: str) -> Response:
        cards = self.model_cards()
        check_model_name(self._admission.model(), name, cards)
        return JSONResponse(cards[name]) if name in cards else await self.models()

    def model_cards(self) -> dict[str, dict[str, Any]]:
        """Lists what the replicas list or, if none serves, what they will. It wakes no replica."""
        model = self._admission.model()
        cards = {name: card for replica in self._fleet.serving() for name, card in replica.models.items()}
        blank = {"object": "model", "created": self._created, "owned_by": "vllm"}
        target = cards.get(model.name) or blank | {"max_model_len": model.max_model_len or None}
        cards = {name: blank | {"id": name, "parent": model.name} for name in model.adapters} | cards
        names = dict.fromkeys([model.name, *model.others, *cards, *self._aliases])
        return {name: cards.get(name) or target | {"id": name} for name in names}

    async def _respond(self, request: Request, body: Body, send: Send, on_attempt: OnAttempt | None) -> None:
        if not self._fleet.serving():  # A mistyped name must not start a replica. One that serves judges for itself.
            known = [name for replica in self._fleet.replicas.values() for name in replica.models]
            check_model_name(self._admission.model(), body.model, [*self._aliases, *known])
        caller = own_caller()
        with contextlib.ExitStack() as kept_body:
            kept_body.enter_context(self._admission.keeping(len(body.data)))
            with (
                self._admission.open("request", read_origin(request.headers, caller), caller) as record,
                delivering(self._buffers, request.scope, send) as delivery,
            ):
                record.attributes["path"] = request.scope["path"][:_LOGGED_PATH_CHARS]
                proxied = ProxiedRequest(
                    self._fleet,
                    request,
                    body,
                    aliases=self._aliases,
                    delivery=delivery,
                    caller=caller,
                    record=record,
                    on_attempt=on_attempt,
                )
                await proxied.run(kept_body)
        if proxied.reply.cut:
            request.scope["state"][DISCONNECT]()
            await asyncio.Future()  # The disconnect cancels this. uvicorn would log a return before it as an error.


def _add_routes(app: FastAPI, proxy: Proxy) -> None:
    app.add_api_route("/v1/models", proxy.models)
    app.add_api_route("/v1/models/{name:path}", proxy.model_card)
    for method, paths in (("POST", POST_ROUTES), ("GET", GET_ROUTES)):
        for path in paths:
            app.router.add_route(path, proxy, methods=[method, "OPTIONS"])  # type: ignore[arg-type]
