"""One HTTP request in an endpoint: it is read, routed, charged, and answered here or by another endpoint."""

import contextlib
import math
import time
from functools import partial
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message, Send

from specfleet_api.generation import Overloaded, Unavailable
from specfleet_gateway.endpoint.catalog import Route
from specfleet_gateway.endpoint.keys import Client
from specfleet_gateway.endpoint.local import Answer, prepare_answer
from specfleet_gateway.endpoint.payload import Payload, is_metered, read_payload
from specfleet_gateway.endpoint.remote import spill
from specfleet_gateway.endpoint.spillover import SPILLED_HEADER, can_spill
from specfleet_gateway.endpoint.state import EndpointState
from specfleet_gateway.endpoint.usage import Labels
from specfleet_gateway.endpoint.visit import Visit
from specfleet_gateway.openai.body import read_object
from specfleet_gateway.openai.body_limits import ArrivedBody
from specfleet_gateway.openai.delivery import until_disconnect
from specfleet_gateway.router.fleet import Fleet
from specfleet_gateway.router.proxy.body import MAX_BODY_BYTES
from specfleet_gateway.router.proxy.reply import REFUSALS, outcome_of
from specfleet_gateway.router.proxy.request import find_holder
from specfleet_gateway.telemetry.request_log import Rerouted, Spilled

_SPILL_AGAIN_S = 2
"""A held request is offered to the targets this often."""


class Call(Visit):
    """Until it has `begun`, it keeps its body, so that it can spill over or follow a change of its deployment."""

    def __init__(self, state: EndpointState, client: Client, request: Request, send: Send) -> None:
        super().__init__(client)
        self._state = state
        self._request = request
        self._send = send
        self._path: str = request.scope["path"]
        self._is_metered = is_metered(request.method, self._path)
        self._is_marked = SPILLED_HEADER in request.headers
        self._payload = Payload()
        self._kept_body = contextlib.ExitStack()
        self._route: Route | None = None
        self._status: int | None = None
        self._spill_at = -math.inf
        self._over = False

    async def run(self) -> None:
        state = self._state
        with self.open(state.surroundings.shares, state.metrics), contextlib.ExitStack() as charged, self._kept_body:
            state.check_open()
            try:
                answer = await self._read(charged)
                while not await self._answer(answer):
                    answer = await self._read_again()
            finally:
                self._payload.data = b""  # An error's traceback would keep it.

    async def before_hold(self, fleet: Fleet[Any]) -> None:
        if self._over:
            raise Unavailable("the client has left")
        if self.begun:
            return
        assert self._route
        member = self._route.member
        if member.has_left(fleet):
            raise Rerouted
        if self._is_marked:  # Its own endpoint holds it, and may have another target.
            member.admission.note_wanted()
            raise Unavailable(f"no replica of {member.name} can take a request that has spilled over")
        if self._may_spill():
            member.admission.note_wanted()
            await self._spill()

    async def _read(self, charged: contextlib.ExitStack) -> Answer:
        request = self._request
        if request.method != "POST" or "response_id" in request.path_params:
            self._payload.model = request.query_params.get("model", "")
            return await self._prepare(await self._resolve(), ArrivedBody(b""), {})
        # The body counts from its first byte, so that one tenant's uploads cannot crowd out another's.
        bytes_share = self._state.surroundings.shares.bytes
        declared_bytes = min(int(request.headers.get("content-length", 0)), MAX_BODY_BYTES)
        self._kept_body.enter_context(self.take(bytes_share, declared_bytes))
        async with self._state.bodies.read(request) as arrived:
            if len(arrived.data) > declared_bytes:
                self._kept_body.enter_context(self.take(bytes_share, len(arrived.data) - declared_bytes))
            document = await self._parse(arrived)
            route = await self._resolve()
            if self._is_metered:
                estimate_tokens = self._payload.prompt_estimate_tokens + self._payload.reply_estimate_tokens
                reserving = self._state.quotas.reserve(self.client.name, estimate_tokens)
                self.usage.reservation = charged.enter_context(reserving)
            return await self._prepare(route, arrived, document)

    async def _read_again(self) -> Answer:
        """The payload stays as it is, since its media already have the tenant's keys."""
        arrived = ArrivedBody(self._payload.data)
        is_json = arrived.data and not self._payload.is_form
        document = await arrived.run(partial(read_object, arrived.data)) if is_json else {}
        return await self._prepare(await self._resolve(), arrived, document)

    async def _parse(self, arrived: ArrivedBody) -> dict[str, Any]:
        content_type = self._request.headers.get("content-type", "")
        read = partial(read_payload, arrived.data, self._path, content_type, self.client)
        self._payload, document = await arrived.run(read)
        return document

    async def _resolve(self) -> Route:
        catalog = self._state.catalog
        response_id = self._request.path_params.get("response_id")
        name = await self._find_store(response_id) if response_id else self._payload.model
        route = catalog.resolve(name)
        self.labels = Labels(self.client.name, route.member.name, route.model)
        return route

    async def _find_store(self, response_id: str) -> str:
        """Returns the name of the deployment that stores a response. A replica shows it only to its own tenant."""
        members = [each for each in self._state.catalog.members.values() if each.backend.speaks_http]
        owners = {replica: each.name for each in members for replica in each.backend.fleet.replicas.values()}
        holder = await find_holder(owners, response_id, self.client.tenant)
        if holder is None:
            raise HTTPException(HTTPStatus.NOT_FOUND, f"there is no stored response {response_id!r:.200}")
        return owners[holder]

    async def _prepare(self, route: Route, arrived: ArrivedBody, document: dict[str, Any]) -> Answer:
        self._route = route
        return await prepare_answer(
            self,
            route,
            self._request,
            payload=self._payload,
            arrived=arrived,
            document=document,
            send=self._send_local,
            state=self._state,
        )

    async def _answer(self, answer: Answer) -> bool:
        """Returns False if the request must be routed again."""
        assert self._route
        backend = answer.backend
        priority = self.client.tenant.priority
        has_choice = self._is_metered and (self._is_marked or self._may_spill())
        if has_choice and backend.is_full(self._route.name, priority):
            if self._is_marked:
                raise Overloaded(f"{self._route.member.name} has no room for a request that has spilled over")
            if await self._ends_in_spill():
                return True
        with backend.serving(priority):
            try:
                await answer.send()
            except Spilled:
                pass
            except Rerouted:
                return False
            except Overloaded:
                if not (self._may_spill() and await self._ends_in_spill()):
                    raise
            self._over = True
            if not self.spilled:
                await answer.settle(left_early=self.outcome == "cancelled")
        return True

    async def _ends_in_spill(self) -> bool:
        """Whether a target has answered, or the client has left meanwhile."""
        refused = False

        async def attempt() -> None:
            nonlocal refused
            with contextlib.suppress(Spilled):
                await self._spill()
                refused = True

        await until_disconnect(attempt(), self._request.receive)
        return not refused

    def _may_spill(self) -> bool:
        if not self._state.spillover.targets or self._is_marked or self.begun:
            return False
        return time.monotonic() >= self._spill_at and can_spill(self._request, self._payload)

    async def _spill(self) -> None:
        """Raises `Spilled` once a target has answered the client, and returns if all refuse."""
        await spill(self, self._state, self._request, self._payload, self._send_to_client)
        self._spill_at = time.monotonic() + _SPILL_AGAIN_S

    async def _send_local(self, message: Message) -> None:
        if message.get("status") in REFUSALS and self._may_spill():
            await self._spill()
        await self._send_to_client(message)

    async def _send_to_client(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.begun = True
            self._status = message["status"]
            self._payload.data = b""
            if not self.spilled:  # Otherwise the answer that was prepared for the local fleet still has it.
                self._kept_body.close()
        elif self.usage.broke_off:
            self.outcome = "error"
        elif self.usage.is_complete or not message.get("more_body"):
            assert self._status
            self.outcome = "ok" if self._status < HTTPStatus.BAD_REQUEST else outcome_of(self._status)
        await self._send(message)
