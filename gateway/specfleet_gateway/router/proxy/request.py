"""Passes one request to a replica, and its reply to the client. Until the first token, another replica can step in."""

import asyncio
import contextlib
import io
from collections.abc import Callable, Collection, Iterable, Mapping
from http import HTTPStatus
from urllib.parse import quote

import aiohttp
from starlette.requests import Request

from specfleet_api.generation import Overloaded, Unavailable
from specfleet_gateway.openai.body_limits import SMALL_BODY_BYTES
from specfleet_gateway.openai.delivery import Delivery
from specfleet_gateway.router.fleet import Fleet
from specfleet_gateway.router.proxy import headers
from specfleet_gateway.router.proxy.attempts import HttpAttempts
from specfleet_gateway.router.proxy.body import Body
from specfleet_gateway.router.proxy.replica import HttpReplica
from specfleet_gateway.router.proxy.reply import REFUSALS, Head, ProxiedReply
from specfleet_gateway.router.retries import ReplicaLost
from specfleet_gateway.telemetry.request_log import RequestRecord
from specfleet_gateway.util.tenancy import tenant_of
from specfleet_store.tenants import Tenant

OnAttempt = Callable[[HttpReplica], Mapping[str, str]]
"""Is told each replica that a request is sent to, and returns further headers for it."""


class ProxiedRequest(HttpAttempts):
    """One HTTP request in the proxy."""

    def __init__(
        self,
        fleet: Fleet[HttpReplica],
        request: Request,
        body: Body,
        *,
        aliases: Collection[str],
        delivery: Delivery,
        caller: str,
        record: RequestRecord,
        on_attempt: OnAttempt | None = None,
    ) -> None:
        super().__init__(fleet, request.scope["path"], body, caller, record)
        self._request = request
        self._aliases = aliases
        self._on_attempt = on_attempt
        self._response: aiohttp.ClientResponse | None = None
        self._refusal: Head | None = None
        self.reply = ProxiedReply(self._path, delivery, record)

    async def run(self, kept_body: contextlib.ExitStack) -> None:
        """Answers the client. `kept_body` is closed once no retry can need the body."""
        try:
            head = await self._find_reply()
            self._committed = True
            self._body.data = b""
            kept_body.close()
            await self._translate_errors(self.reply.pass_on(head))
        except ReplicaLost:
            await self.reply.end_in_error("the reply was cut short, since its replica has failed")
        except (Overloaded, Unavailable) as error:
            if not self.reply.started:
                raise
            await self.reply.end_in_error(str(error))
        finally:
            self.detach()

    def detach(self) -> None:
        super().detach()
        if self._response:
            self._response.close()  # Unless the reply was read to its end, this disconnects, and the engine aborts.
            self._response = None

    async def _find_reply(self) -> Head:
        response_id = self._request.path_params.get("response_id") or self._body.response_id
        if response_id:
            self._holder = await find_holder(self._fleet.replicas.values(), response_id, tenant_of(self._request.scope))
        try:
            return await self._route(self._send)
        except Overloaded:
            if self._refusal is None:
                raise
            return self._refusal

    async def _send(self, replica: HttpReplica) -> Head:
        """Returns the start of a reply that the client should get. Raises if another replica may do better."""
        data = self._body.data
        if self._body.model in self._aliases and self._body.model not in replica.models:
            data = self._body.naming(replica.report.model)
        query = self._request.scope["query_string"].decode("latin-1")
        passed = headers.for_replica(self._request.headers.items(), self._record.origin, tenant_of(self._request.scope))
        if self._on_attempt:
            passed += self._on_attempt(replica).items()
        response = await replica.session.request(
            self._request.method,
            replica.url(quote(self._path) + (f"?{query}" if query else "")),
            headers=passed,
            data=io.BytesIO(data) if len(data) > SMALL_BODY_BYTES else data or None,  # A file is sent in slices.
            allow_redirects=False,
        )
        self._response = response
        head = await self.reply.read_head(response)
        await self._check(replica, head)
        return head

    async def _check(self, replica: HttpReplica, head: Head) -> None:
        status = head.response.status
        if not head.is_error:
            self._side.count_answer(self._fleet.serving(), self._body.model)
            return
        if head.is_rejection:
            self._side.note_rejection()
        if self._side.fall_back():
            raise ReplicaLost(failed=False)  # Even a request that a canary calls invalid may suit the old revision.
        if status == HTTPStatus.SERVICE_UNAVAILABLE and head.response.headers.get("connection") == "close":
            raise ReplicaLost(failed=False)  # It drains, and has not looked at the request.
        if (status >= HTTPStatus.INTERNAL_SERVER_ERROR or head.broke_off) and not await replica.is_healthy():
            raise ReplicaLost(failed=True)
        if status in REFUSALS and head.response.content.at_eof():
            self._refusal = head
            raise Overloaded(f"the replicas are full, and answer {status}")
        if status == HTTPStatus.NOT_FOUND and self._body.model in replica.adapters and head.response.content.at_eof():
            self._refusal = head
            raise Overloaded("the replica has dropped the adapter since it was last polled")
        if status == HTTPStatus.BAD_REQUEST:
            self._retry_if_context_differs(replica)

    def _retry_if_context_differs(self, replica: HttpReplica) -> None:
        """In a rollout, a prompt that is too long for one replica may fit another."""
        context_tokens = replica.report.max_model_len
        if context_tokens and any(each.report.max_model_len > context_tokens for each in self._eligible_replicas()):
            self._too_short_tokens = context_tokens
            raise ReplicaLost(failed=False)


async def find_holder(replicas: Iterable[HttpReplica], response_id: str, tenant: Tenant) -> HttpReplica | None:
    """Finds the replica that stores a response. It asks all, since that may have come through another gateway."""

    async def ask(replica: HttpReplica) -> HttpReplica | None:
        return replica if await replica.stores(response_id, tenant) else None

    asking = [asyncio.create_task(ask(each)) for each in replicas if each.report.serving]
    try:
        for answer in asyncio.as_completed(asking):
            holder = await answer
            if holder:
                return holder
        return None
    finally:
        for task in asking:
            task.cancel()
