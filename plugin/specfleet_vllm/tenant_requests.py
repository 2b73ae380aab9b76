"""Keeps tenants apart in the API server's process: their prefixes, stored responses, request ids and queues.

The middleware knows a request's tenant, and a context variable takes it to where vLLM sends requests to its engine.
Every route passes there, whether or not its body can hold a salt. `compatibility.py` lists the private names in use.
"""

import asyncio
import time
from collections import Counter, UserDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from specfleet_store.tenants import NO_TENANT, Tenant
from specfleet_vllm.cache_scope import tenant_salt
from specfleet_vllm.step_limit import ExpectedPriorities

_RESPONSE_STORES = ("response_store", "msg_store", "event_store", "background_tasks")
_TURNS = 2
"""How many requests of an outranked tenant vLLM may be reading and tokenising at once."""


@dataclass
class _OpenRequest:
    tenant: Tenant
    is_control: bool
    engine_requests: int = 0
    """One for each of its prompts and choices so far."""
    external_ids: dict[str, str] = field(default_factory=dict)
    """By the internal id of each of those, which is random: the id that vLLM has made of the client's."""
    is_open: bool = True
    turn: asyncio.Semaphore | None = None

    def end_turn(self) -> None:
        if self.turn:
            self.turn.release()
            self.turn = None


_current: ContextVar[_OpenRequest | None] = ContextVar("request", default=None)


class TenantRequests:
    """Marks the requests that vLLM makes of each HTTP request with that one's tenant."""

    def __init__(self) -> None:
        self._open = Counter[str]()
        """By tenant: the engine's requests whose HTTP requests are open."""
        self._expected = ExpectedPriorities(time.monotonic)
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_TURNS))

    def start(self, vllm_app: Any) -> None:
        engine = vllm_app.state.engine_client
        stock_add = engine.engine_core.add_request_async
        stock_check = engine.check_admission
        stock_abort = engine.abort

        async def add_request_async(request: Any) -> None:
            self._mark(request)
            await stock_add(request)

        def check_admission(*positional: Any, **keywords: Any) -> None:
            """vLLM's limits on its queue refuse only the tenant that has most in it."""
            if self._open[_tenant().name] >= max(self._open.values(), default=0):
                stock_check(*positional, **keywords)

        async def abort(request_id: str | Iterable[str], internal: bool = False) -> None:
            """A client chooses its external id, and vLLM would abort all that share it. This aborts only its own."""
            request = _current.get()
            if internal or not request or request.is_control:
                await stock_abort(request_id, internal=internal)
                return
            named = {request_id} if isinstance(request_id, str) else set(request_id)
            own = [internal_id for internal_id, external_id in request.external_ids.items() if external_id in named]
            await stock_abort(own, internal=True)

        engine.abort = abort
        engine.engine_core.add_request_async = add_request_async
        engine.check_admission = check_admission
        responses = getattr(vllm_app.state, "openai_serving_responses", None)
        for name in _RESPONSE_STORES if responses else ():
            setattr(responses, name, _OfTenant())

    @contextmanager
    def request(self, tenant: Tenant, *, is_control: bool = False) -> Iterator[None]:
        """All that vLLM does within it, and in the tasks that it starts there, is the tenant's.

        Only a request to a control route may abort others.
        """
        request = _OpenRequest(tenant, is_control)
        token = _current.set(request)
        try:
            yield
        finally:
            _current.reset(token)
            request.is_open = False
            request.end_turn()
            self._open -= Counter({tenant.name: request.engine_requests})  # This drops a count of 0.

    async def wait_for_turn(self) -> None:
        """vLLM tokenises in order of arrival. So a tenant's flood waits here while a better priority is expected."""
        request = _current.get()
        assert request
        self._expected.on_arrival(request.tenant)
        if request.tenant.priority > self._expected.best():
            turn = self._turns[request.tenant.name]
            await turn.acquire()
            request.turn = turn

    def _mark(self, engine_request: Any) -> None:
        tenant = _tenant()
        engine_request.cache_salt = tenant_salt(tenant.name, engine_request.cache_salt)
        if tenant.name:  # vLLM hands this field to the scheduler, and fills it only with a client's trace context.
            engine_request.trace_headers = {**(engine_request.trace_headers or {}), **tenant.headers()}
        request = _current.get()
        if request:
            request.external_ids[engine_request.request_id] = engine_request.external_req_id
        if request and request.is_open:
            request.end_turn()
            request.engine_requests += 1
            self._open[tenant.name] += 1


class _OfTenant(UserDict[str, Any]):
    """A dictionary of which each tenant has its own. A client may choose a response's id, so ids are no secret."""

    def __init__(self) -> None:
        self._by_tenant: defaultdict[str, dict[str, Any]] = defaultdict(dict)

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return self._by_tenant[_tenant().name]


def _tenant() -> Tenant:
    request = _current.get()
    return request.tenant if request else NO_TENANT
