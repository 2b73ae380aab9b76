"""An HTTP port, with limits on its connections: how many there are, and how long each may send or read nothing."""

import asyncio
import contextlib
import socket
import ssl
import struct
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, cast

import h11
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from specfleet_gateway.openai.delivery import DISCONNECT
from specfleet_gateway.server.port_limits import CLOSE_GRACE_S, PortLimits

KEEP_ALIVE_S = 3660
"""Longer than load balancers keep an idle connection, so that they close it first and never reuse a dead one.

Google Cloud's keep one for 600 s. AWS's have one timeout for this and for a reply, so it is often set to an hour.
"""
_SPARED_CONNECTIONS = 32
"""So many of the newest waiting connections are never closed for room, so that a probe has time to send its request."""
_BUFFER_BYTES = 16 << 10
"""What a connection may buffer before a write waits, and what a client may send ahead of its response."""
_UNSENT_BYTES = 128 << 10
"""What the kernel may hold for a connection and not yet have sent. By default it takes megabytes."""
_MAX_BACKLOG = 2048
_HEAD_TIMEOUT_RESPONSE = b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
_LINGER_S = 1
"""How long a drain stays after a reply, since its client may send the next request on the same connection."""
_DRAIN_POLL_S = 0.05
_KEPT = "kept"
"""The key of `on_kept_connection`'s value in a request's `scope["state"]`."""

on_kept_connection: ContextVar[bool] = ContextVar("on_kept_connection", default=False)
"""Whether the running request came on an HTTP connection that was open before any drain began."""


class HttpServer:
    """Serves an ASGI application on a listening socket."""

    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        limits: PortLimits,
        websockets: Callable[[], asyncio.Protocol] | None = None,
        *,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """`websockets` makes the protocol that takes over a connection, from its request for an upgrade on."""
        self._app = app
        self._listener = listener
        self._table = _ConnectionTable(limits.http_connections)
        self._kept_requests = 0
        self._linger_until = 0.0
        # Connections inherit these. With the first, Linux closes one whose client has stopped reading.
        options = {"TCP_USER_TIMEOUT": int(1000 * limits.stalled_s), "TCP_NOTSENT_LOWAT": _UNSENT_BYTES}
        for name, value in options.items():
            with contextlib.suppress(AttributeError, OSError):
                listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        # h11 limits the size of headers, and httptools does not.
        protocol: Any = partial(_Connection, self._table, limits.header_s)
        if tls:
            protocol = partial(_TlsHandshake, self._table, tls, limits.header_s, protocol)
        upgraded: Any = (lambda **_: websockets()) if websockets else "none"
        config = uvicorn.Config(
            self._serve,
            interface="asgi3",
            lifespan="off",
            http=protocol,
            ws=upgraded,
            log_level="warning",
            access_log=False,
            # asyncio accepts a whole backlog at once, and several before the first are counted. All need descriptors.
            backlog=min(_MAX_BACKLOG, max(16, limits.http_connections // 8)),
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=CLOSE_GRACE_S,
        )
        self._server = _Uvicorn(config)

    def start(self) -> None:
        self._task = asyncio.create_task(self._server.serve([self._listener]))

    async def drain(self) -> None:
        """Waits for the requests on the open connections. Each reply from now on tells its client to reconnect.

        A Service moves only new connections to other pods, so a client learns of the drain in no other way.
        """
        self._table.draining = True
        while self._kept_requests or time.monotonic() < self._linger_until:
            await asyncio.sleep(_DRAIN_POLL_S)

    async def close(self) -> None:
        self._server.should_exit = True
        await self._task

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_close(message: Message) -> None:
            if self._table.draining and message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            await send(message)

        kept = scope["state"].get(_KEPT, False)
        on_kept_connection.set(kept)
        self._kept_requests += kept
        try:
            await self._app(scope, receive, send_with_close)
        finally:
            self._kept_requests -= kept
            if kept:
                self._linger_until = time.monotonic() + _LINGER_S


class _Uvicorn(uvicorn.Server):
    """A uvicorn server that leaves signals to the process."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # The process drains first, with its ports open; uvicorn's own handlers would close them at once.
        yield


class _Open(Protocol):
    """A connection, during its TLS handshake or after it."""

    def disconnect(self) -> None: ...


class _ConnectionTable:
    """The connections of a port. Past the limit it closes an old one, since to refuse new ones would fail the probes.

    It never closes one that waits for the server. The limits on requests bound those.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.draining = False
        self._open: set[_Open] = set()
        self.waiting: OrderedDict[_Open, None] = OrderedDict()
        """Those that are idle or have sent a part of a request, the stalest first."""
        self.unread: OrderedDict[_Open, None] = OrderedDict()
        """Those whose response waits for the client, the stalest first."""

    def add(self, connection: _Open) -> None:
        self._open.add(connection)
        while len(self._open) > self._limit:
            candidates = self.waiting if len(self.waiting) > _SPARED_CONNECTIONS else self.unread
            if not candidates:
                return
            next(iter(candidates)).disconnect()

    def remove(self, connection: _Open) -> None:
        self._open.discard(connection)
        self.waiting.pop(connection, None)
        self.unread.pop(connection, None)


class _TlsHandshake(asyncio.Protocol):
    """Holds a connection's place in the table during its handshake, and then hands it to the HTTP protocol.

    With uvicorn's own TLS, clients that never finish a handshake would be counted nowhere, and could use up the files.
    """

    def __init__(
        self,
        table: _ConnectionTable,
        context: ssl.SSLContext,
        timeout_s: float,
        make_protocol: Callable[..., asyncio.Protocol],
        **arguments: Any,
    ) -> None:
        self._table = table
        self._context = context
        self._timeout_s = timeout_s
        self._make_protocol = partial(make_protocol, **arguments)
        self._early_data = bytearray()
        """What came with the handshake's last message."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._task = asyncio.create_task(self._shake_hands())
        self._transport.pause_reading()
        self._table.waiting[self] = None
        self._table.add(self)

    def data_received(self, data: bytes) -> None:
        self._early_data += data

    def disconnect(self) -> None:
        self._table.remove(self)
        self._task.cancel()
        self._transport.abort()

    async def _shake_hands(self) -> None:
        try:
            secure = await asyncio.get_running_loop().start_tls(
                self._transport, self, self._context, server_side=True, ssl_handshake_timeout=self._timeout_s
            )
        except OSError:
            return  # It has closed the connection.
        finally:
            self._table.remove(self)
        if secure is None or secure.is_closing() or self._transport.is_closing():
            return
        protocol = self._make_protocol()
        secure.set_protocol(protocol)
        protocol.connection_made(secure)
        if self._early_data:
            protocol.data_received(bytes(self._early_data))


class _Connection(H11Protocol):
    """uvicorn's protocol, which also times a request's headers and keeps its place in a `_ConnectionTable`."""

    def __init__(self, table: _ConnectionTable, header_s: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._table = table
        self._header_s = header_s
        self._upgraded = False
        self._header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(cast(asyncio.Transport, transport))
        self.app_state = {DISCONNECT: self.disconnect, _KEPT: not self._table.draining}
        self.transport.set_write_buffer_limits(_BUFFER_BYTES)
        self._table.waiting[self] = None
        self._time_headers(True)
        self._table.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._table.remove(self)
        self._time_headers(False)
        self._unset_keepalive_if_required()  # After a reset, uvicorn's timer would keep this object for an hour.
        self.app_state = {}
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._update_state()

    def handle_websocket_upgrade(self, event: h11.Request) -> None:
        self._upgraded = True
        self._table.remove(self)
        self._time_headers(False)
        super().handle_websocket_upgrade(event)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update_state()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._table.unread[self] = None

    def resume_writing(self) -> None:
        super().resume_writing()
        self._table.unread.pop(self, None)

    def disconnect(self) -> None:
        """Closes the connection at once, and drops whatever has not been sent."""
        self._table.remove(self)
        if self.transport.get_write_buffer_size():
            with contextlib.suppress(OSError):  # A reset frees the kernel's buffer too.
                no_linger = struct.pack("ii", 1, 0)
                self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        self.transport.abort()

    def _update_state(self) -> None:
        """Reads from h11 what the connection waits for."""
        if self._upgraded or self.transport.is_closing():
            return
        responding = self.conn.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY)
        uploading = self.conn.their_state is h11.SEND_BODY
        unparsed_bytes = len(self.conn.trailing_data[0])
        self._table.waiting.pop(self, None)
        if uploading or not responding:
            self._table.waiting[self] = None
        elif unparsed_bytes > _BUFFER_BYTES:
            self.disconnect()
        # The rest of a body that has been refused gets as long as headers do.
        self._time_headers(not responding and (uploading or unparsed_bytes > 0))

    def _time_headers(self, arriving: bool) -> None:
        if arriving and self._header_timer is None:
            self._header_timer = self.loop.call_later(self._header_s, self._on_header_timeout)
        elif self._header_timer and not arriving:
            self._header_timer.cancel()
            self._header_timer = None

    def _on_header_timeout(self) -> None:
        if self.conn.our_state is h11.IDLE and self.conn.trailing_data[0]:
            self.transport.write(_HEAD_TIMEOUT_RESPONSE)
        self.transport.close()
