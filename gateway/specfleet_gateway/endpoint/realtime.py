"""vLLM's realtime API in an endpoint. A session may last for ever, so its key and its rate hold for each message."""

import asyncio
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from aiohttp import web
from starlette.exceptions import HTTPException

from specfleet_gateway.endpoint import usage_fields
from specfleet_gateway.endpoint.member import Member
from specfleet_gateway.endpoint.state import EndpointState
from specfleet_gateway.endpoint.usage import Labels
from specfleet_gateway.endpoint.usage_fields import Counts
from specfleet_gateway.endpoint.visit import Visit
from specfleet_gateway.openai.errors import Unauthorized
from specfleet_gateway.router.fleet import Fleet
from specfleet_gateway.router.proxy.websocket import Connect, Destination, routed_websocket_server
from specfleet_gateway.telemetry.request_log import Rerouted

_DELTA = '"transcription.delta"'
_RATE_POLL_S = 0.25


def websockets(state: EndpointState) -> web.Server:
    """Returns the factory of the protocols for connections that ask for an upgrade."""
    return routed_websocket_server(lambda request, connect: _Session(state, request.headers).run(request, connect))


class _Session(Visit):
    """One WebSocket. It raises `Unauthorized` without a key."""

    def __init__(self, state: EndpointState, headers: Mapping[str, str]) -> None:
        super().__init__(state.identify(headers))
        self._state = state
        self._headers = headers
        self._member: Member | None = None
        self._reported = Counts(0, 0)
        self._unreported_deltas = 0

    async def run(self, request: web.BaseRequest, connect: Connect) -> None:
        """The query's `model` names the deployment. While the session is held, it follows a change of that."""
        state = self._state
        name = request.query.get("model", "")
        with self.open(state.surroundings.shares, state.metrics):
            state.check_open()
            member = self._resolve(name)
            with state.quotas.reserve(self.client.name, 0) as self.usage.reservation:
                while not await self._connect(member, connect):
                    member = self._resolve(name)
            self.outcome = "ok"

    async def before_hold(self, fleet: Fleet[Any]) -> None:
        assert self._member
        if self._member.has_left(fleet):
            raise Rerouted

    def _resolve(self, name: str) -> Member:
        member, _, model = self._state.catalog.resolve(name)
        self.labels = Labels(self.client.name, member.name, model)
        if not member.backend.speaks_http:
            raise HTTPException(HTTPStatus.NOT_FOUND, f"{member.name} runs on the bundled engine, with no WebSocket")
        return member

    async def _connect(self, member: Member, connect: Connect) -> bool:
        """Returns False if the session must be routed again."""
        self._member = member
        backend = member.backend
        tenant = self.client.tenant
        with backend.serving(tenant.priority):
            try:
                await connect(Destination(backend.fleet, member.admission, tenant, self._admit, self._count))
            except Rerouted:
                return False
        return True

    async def _admit(self) -> None:
        """Waits while the tenant is over its rate. Raises `Unauthorized` once the key is no longer that tenant's."""
        while True:
            if self._state.identify(self._headers).name != self.client.name:
                raise Unauthorized("the key is now another tenant's")
            if not self._state.quotas.is_in_debt(self.client.name):
                return
            await asyncio.sleep(_RATE_POLL_S)

    def _count(self, message: str) -> None:
        """Only a transcription's end tells its usage. Until then, each piece of its text counts as a token."""
        counts = usage_fields.in_document(message.encode()) if '"usage"' in message else None
        if counts:
            self._reported = Counts(*map(sum, zip(self._reported, counts, strict=True)))
            self._unreported_deltas = 0
        elif _DELTA in message:
            self._unreported_deltas += 1
        prompt_tokens, reply_tokens = self._reported
        self.usage.update(prompt_tokens, reply_tokens + self._unreported_deltas, is_exact=not self._unreported_deltas)
