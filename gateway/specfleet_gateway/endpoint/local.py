"""Answers a request from the endpoint's own deployments, through the gateway's router or its proxy."""

import contextlib
import secrets
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any, Protocol

import aiohttp
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Send

from specfleet_api.generation import MAX_LOGPROBS
from specfleet_api.util.quantity import format_bytes
from specfleet_gateway.endpoint import usage_fields
from specfleet_gateway.endpoint.backend import Backend
from specfleet_gateway.endpoint.catalog import Route
from specfleet_gateway.endpoint.meter import Meter
from specfleet_gateway.endpoint.metered_router import MeteredRouter
from specfleet_gateway.endpoint.payload import Payload, is_metered
from specfleet_gateway.endpoint.state import EndpointState
from specfleet_gateway.endpoint.visit import Visit
from specfleet_gateway.generator import MAX_REQUEST_BYTES
from specfleet_gateway.openai.body_limits import ArrivedBody
from specfleet_gateway.openai.errors import BodyTooLarge
from specfleet_gateway.router.proxy.app import Proxy
from specfleet_gateway.router.proxy.body import Body, read_body, read_document, with_fields
from specfleet_gateway.router.proxy.replica import HttpReplica
from specfleet_gateway.server.api import POST_PATHS, TOKENIZER_INFO_PATH, Api
from specfleet_store.tenants import USAGE_HEADER, USAGE_PATH

_USAGE_TIMEOUT = aiohttp.ClientTimeout(total=10)


class Answer(Protocol):
    """A request that is ready to go to a fleet."""

    backend: Backend

    async def send(self) -> None:
        """Returns once the client has its reply, or has left."""

    async def settle(self, *, left_early: bool) -> None:
        """Counts the tokens that the reply itself has not told."""


async def prepare_answer(
    visit: Visit,
    route: Route,
    request: Request,
    *,
    payload: Payload,
    arrived: ArrivedBody,
    document: dict[str, Any],
    send: Send,
    state: EndpointState,
) -> Answer:
    """Does all the work that needs the parsed body. Raises `InvalidRequest`."""
    member = route.member
    backend = member.backend
    front = member.front
    path = request.scope["path"]
    is_renamed = bool(payload.data) and route.name != payload.model
    if is_renamed:
        document["model"] = route.name
    if isinstance(front, Proxy):
        meter = Meter(path, payload, visit.usage, send)
        fields = meter.fields() | ({"model": route.name} if is_renamed else {})
        adapters = front.adapters()

        def read() -> Body:
            if payload.is_form:
                form = read_body(payload.data, request.headers["content-type"])
                return replace(form, data=form.naming(route.name), model=route.name) if is_renamed else form
            return read_document(with_fields(payload.data, fields), document, adapters, visit.client.tenant.name)

        body = await arrived.run(read)
        if not is_metered(request.method, path):
            return _Proxied(backend, front, request, body, send=send, meter=None, visit=visit, state=state)
        return _Proxied(backend, front, request, body, send=meter.send, meter=meter, visit=visit, state=state)

    if path not in (*POST_PATHS, TOKENIZER_INFO_PATH):
        message = f"{member.name} runs on the bundled engine, and only vLLM has the route {path!r:.200}"
        raise HTTPException(HTTPStatus.NOT_FOUND, message)
    if len(arrived.data) > MAX_REQUEST_BYTES:
        raise BodyTooLarge("body", f"the body is over the limit of {format_bytes(MAX_REQUEST_BYTES)}")
    router = MeteredRouter(front, visit)
    api = Api(router, [member.name], MAX_LOGPROBS, state.surroundings.buffers)
    if path == TOKENIZER_INFO_PATH:
        app = api.tokenizer_info()
    else:
        app = await api.prepare(path, arrived, document, request.headers)
    return _Routed(backend, router, app, request, send, payload.prompt_estimate_tokens)


@dataclass
class _Routed:
    """An answer from bundled engines."""

    backend: Backend
    router: MeteredRouter
    app: ASGIApp
    request: Request
    send_to_client: Send
    prompt_estimate_tokens: int

    async def send(self) -> None:
        await self.app(self.request.scope, self.request.receive, self.send_to_client)

    async def settle(self, *, left_early: bool) -> None:
        if left_early:
            await self.router.settle(self.prompt_estimate_tokens)


class _Proxied:
    """An answer that is passed through."""

    def __init__(
        self,
        backend: Backend,
        proxy: Proxy,
        request: Request,
        body: Body,
        *,
        send: Send,
        meter: Meter | None,
        visit: Visit,
        state: EndpointState,
    ) -> None:
        self.backend = backend
        self._proxy = proxy
        self._request = request
        self._body = body
        self._send = send
        self._meter = meter
        self._visit = visit
        self._state = state
        self._replica: HttpReplica | None = None
        self._usage_id = ""

    async def send(self) -> None:
        await self._proxy.pass_on(self._request, self._body, self._send, self._on_attempt if self._meter else None)

    async def settle(self, *, left_early: bool) -> None:
        meter = self._meter
        if not (meter and self._replica) or meter.is_final or meter.refused:
            return
        if await self._ask_replica(self._replica):
            return
        if self._visit.begun or self._replica.serving:  # Otherwise the client has left while it was held.
            meter.estimate()

    def _on_attempt(self, replica: HttpReplica) -> dict[str, str]:
        self._replica = replica
        self._usage_id = secrets.token_hex(16)
        return {USAGE_HEADER: self._usage_id}

    async def _ask_replica(self, replica: HttpReplica) -> bool:
        """Takes the totals from our plugin, which answers 202 for as long as the request runs in the background."""
        url = replica.url(f"{USAGE_PATH}/{self._usage_id}")
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            while not replica.session.closed:
                async with replica.session.get(url, timeout=_USAGE_TIMEOUT, raise_for_status=True) as response:
                    counts = usage_fields.in_document(await response.read())
                if counts is None:
                    break
                is_final = response.status == HTTPStatus.OK
                self._visit.usage.update(*counts, is_exact=is_final)
                if is_final or self._state.draining:
                    return True
        return False
