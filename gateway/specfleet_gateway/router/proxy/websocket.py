"""Passes vLLM's realtime WebSocket on. aiohttp serves it, since uvicorn would need one more library."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import NamedTuple

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web
from starlette.exceptions import HTTPException

from specfleet_gateway.generator import MAX_REQUEST_BYTES
from specfleet_gateway.openai.errors import EXPECTED_ERRORS, Unauthorized, error_response
from specfleet_gateway.router.admission import Admission, own_caller
from specfleet_gateway.router.fleet import Fleet
from specfleet_gateway.router.proxy import headers
from specfleet_gateway.router.proxy.attempts import HttpAttempts
from specfleet_gateway.router.proxy.body import Body
from specfleet_gateway.router.proxy.replica import HttpReplica
from specfleet_gateway.router.proxy.routes import WEBSOCKET_ROUTE
from specfleet_gateway.router.retries import ReplicaLost
from specfleet_gateway.telemetry.request_log import RequestRecord, read_origin
from specfleet_gateway.util.auth import HOW_TO_AUTHORIZE, ApiKey
from specfleet_store.tenants import NO_TENANT, Tenant

_HEARTBEAT_S = 60
"""How often a quiet client is pinged, so that one that has vanished does not keep its session."""
_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class Destination(NamedTuple):
    """Where one WebSocket goes."""

    fleet: Fleet[HttpReplica]
    admission: Admission
    tenant: Tenant = NO_TENANT
    admit: Callable[[], Awaitable[None]] | None = None
    """Is awaited before each message of the client's is passed on. If it raises `Unauthorized`, the session ends."""
    on_reply: Callable[[str], None] | None = None
    """Is shown each text message of the replica's."""


Connect = Callable[[Destination], Awaitable[None]]
"""Passes a WebSocket on until it ends. It may be called again if it has raised while the WebSocket was held."""


def websocket_server(fleet: Fleet[HttpReplica], admission: Admission, api_key: ApiKey | None) -> web.Server:
    """Returns the factory of the protocols for connections that ask for an upgrade."""

    async def route(request: web.BaseRequest, connect: Connect) -> None:
        if api_key and not api_key.admits(request.headers.get("authorization", "")):
            raise Unauthorized(HOW_TO_AUTHORIZE)
        await connect(Destination(fleet, admission))

    return routed_websocket_server(route)


def routed_websocket_server(route: Callable[[web.BaseRequest, Connect], Awaitable[None]]) -> web.Server:
    """`route` checks a request's key, and connects it to its destination."""

    async def serve(request: web.BaseRequest) -> web.StreamResponse:
        client = web.WebSocketResponse(max_msg_size=MAX_REQUEST_BYTES, heartbeat=_HEARTBEAT_S, compress=False)
        caller = own_caller()

        async def connect(destination: Destination) -> None:
            if request.path != WEBSOCKET_ROUTE or not client.can_prepare(request):
                raise HTTPException(HTTPStatus.NOT_FOUND, f"the only WebSocket is at {WEBSOCKET_ROUTE}")
            with destination.admission.open("websocket", read_origin(request.headers, caller), caller) as record:
                await _Session(destination, request, caller, record).run(client)

        try:
            await route(request, connect)
        except (Unauthorized, *EXPECTED_ERRORS) as error:
            return _refuse(error)
        return client

    return web.Server(serve, handler_cancellation=True, access_log=None)


class _Session(HttpAttempts):
    """One WebSocket. It can change its replica until one has accepted it."""

    def __init__(self, destination: Destination, request: web.BaseRequest, caller: str, record: RequestRecord) -> None:
        super().__init__(destination.fleet, WEBSOCKET_ROUTE, Body(), caller, record)
        self._destination = destination
        self._request = request

    async def run(self, client: web.WebSocketResponse) -> None:
        try:
            async with await self._route(self._connect) as upstream:
                self._committed = True
                await client.prepare(self._request)
                self._record.outcome = "stop"
                with contextlib.suppress(ReplicaLost):
                    await self._translate_errors(_relay(client, upstream, self._destination))
                if client.closed:
                    return
                code = upstream.close_code
                if code in (None, 0, WSCloseCode.ABNORMAL_CLOSURE):
                    code = WSCloseCode.INTERNAL_ERROR
                    self._record.outcome = "unavailable"
                await client.close(code=code)
        finally:
            self.detach()

    async def _connect(self, replica: HttpReplica) -> aiohttp.ClientWebSocketResponse:
        url = replica.url(WEBSOCKET_ROUTE).with_query(self._request.query)
        own_headers = headers.for_replica((), self._record.origin, self._destination.tenant)
        try:
            return await replica.session.ws_connect(url, headers=own_headers)
        except aiohttp.WSServerHandshakeError as error:
            if not await replica.is_healthy():
                raise ReplicaLost(failed=False) from None
            self._record.attributes["status"] = error.status
            raise HTTPException(error.status, "the replica has refused the WebSocket") from None


async def _relay(client: _Socket, upstream: _Socket, destination: Destination) -> None:
    """Copies messages both ways, until either side closes."""
    copying = [
        asyncio.create_task(_copy(client, upstream, admit=destination.admit)),
        asyncio.create_task(_copy(upstream, client, on_text=destination.on_reply)),
    ]
    try:
        await asyncio.wait(copying, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in copying:
            task.cancel()
        await asyncio.wait(copying)
    if not copying[0].cancelled() and isinstance(copying[0].exception(), Unauthorized):
        await client.close(code=WSCloseCode.POLICY_VIOLATION, message=b"the key has been revoked")


async def _copy(
    source: _Socket,
    target: _Socket,
    *,
    admit: Callable[[], Awaitable[None]] | None = None,
    on_text: Callable[[str], None] | None = None,
) -> None:
    with contextlib.suppress(ConnectionError):
        async for message in source:
            if admit:
                await admit()
            if message.type is WSMsgType.TEXT:
                if on_text:
                    on_text(message.data)
                await target.send_str(message.data)
            elif message.type is WSMsgType.BINARY:
                await target.send_bytes(message.data)


def _refuse(error: Exception) -> web.Response:
    answer = error_response(error)
    response = web.Response(body=bytes(answer.body), status=answer.status_code, headers=dict(answer.headers))
    response.force_close()  # A further request on this connection would not reach the HTTP routes.
    return response
