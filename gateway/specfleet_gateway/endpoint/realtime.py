"""vLLM's realtime API in an endpoint. A session may last for ever, so its key and its rate hold for each message."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from http import HTTPStatus

from aiohttp import web
from starlette.exceptions import HTTPException

from specfleet_gateway.endpoint import usage_fields
from specfleet_gateway.endpoint.state import EndpointState
from specfleet_gateway.endpoint.usage import Labels
from specfleet_gateway.endpoint.usage_fields import Counts
from specfleet_gateway.endpoint.visit import Visit
from specfleet_gateway.openai.errors import Unauthorized
from specfleet_gateway.router.proxy.websocket import Destination, routed_websocket_server

_DELTA = '"transcription.delta"'
_RATE_POLL_S = 0.25


def websockets(state: EndpointState) -> web.Server:
    """Returns the factory of the protocols for connections that ask for an upgrade."""
    return routed_websocket_server(lambda request: _Session(state, request.headers).route(request))


class _Session(Visit):
    """One WebSocket. It raises `Unauthorized` without a key."""

    def __init__(self, state: EndpointState, headers: Mapping[str, str]) -> None:
        super().__init__(state.identify(headers))
        self._state = state
        self._headers = headers
        self._reported = Counts(0, 0)
        self._unreported_deltas = 0

    @contextlib.contextmanager
    def route(self, request: web.BaseRequest) -> Iterator[Destination]:
        """The query's `model` names the deployment."""
        state = self._state
        tenant = self.client.tenant
        with self.open(state.surroundings.shares, state.metrics):
            state.check_open()
            member, _, model = state.catalog.resolve(request.query.get("model", ""))
            self.labels = Labels(self.client.name, member.name, model)
            backend = member.backend
            if not backend.speaks_http:
                message = f"{member.name} runs on the bundled engine, with no WebSocket"
                raise HTTPException(HTTPStatus.NOT_FOUND, message)
            with state.quotas.reserve(self.client.name, 0) as self.usage.reservation, backend.serving(tenant.priority):
                yield Destination(backend.fleet, member.admission, tenant, self._admit, self._count)
            self.outcome = "ok"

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
