"""Tenants in the API server's process, before a stand-in for vLLM's engine. server_checks.py uses the real one."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest
from starlette.responses import Response

from specfleet_store.tenants import NO_TENANT, Tenant
from specfleet_vllm.access import Secrets
from specfleet_vllm.cache_scope import tenant_salt
from specfleet_vllm.drain import Drain
from specfleet_vllm.middleware import Middleware, ServerState
from specfleet_vllm.tenant_requests import TenantRequests


class Engine:
    check_admission = None

    def __init__(self):
        self.engine_core = self
        self.running = {}

    async def add_request_async(self, request):
        self.running[request.request_id] = request.external_req_id

    async def abort(self, request_id, internal=False):
        named = [request_id] if isinstance(request_id, str) else request_id
        self.running = {own: given for own, given in self.running.items() if (own if internal else given) not in named}


def engine_request(internal_id="1", external_id="id", trace_headers=None):
    return SimpleNamespace(
        request_id=internal_id, external_req_id=external_id, cache_salt=None, trace_headers=trace_headers
    )


def started():
    engine = Engine()
    tenants = TenantRequests()
    tenants.start(SimpleNamespace(state=SimpleNamespace(engine_client=engine)))
    return tenants, engine


def test_no_salt_reaches_another_scope_and_those_without_a_tenant_stay():
    assert [tenant_salt("", salt) for salt in (None, "salt")] == [None, "salt"]
    own = tenant_salt("a", "salt")
    others = [tenant_salt(tenant, salt) for tenant in ("", "b") for salt in ("salt", own, f"prefix-lm:{own}")]
    assert not any(own in each for each in [*others, tenant_salt("a", None)])


async def test_the_scheduler_learns_the_tenant_and_the_trace_context_stays():
    tenants, core = started()
    for tenant in (Tenant("a", -2), NO_TENANT):
        request = engine_request(trace_headers={"traceparent": "00"})
        with tenants.request(tenant):
            await asyncio.create_task(core.add_request_async(request))
        assert Tenant.from_headers(request.trace_headers) == tenant
        assert request.trace_headers["traceparent"] == "00"
        assert bool(request.cache_salt) == bool(tenant.name)


@pytest.mark.parametrize("named", ["shared", ["shared"]])
@pytest.mark.parametrize("tenant", [Tenant("a"), Tenant("b"), NO_TENANT])
async def test_an_abort_by_a_clients_id_ends_only_that_clients_request(tenant, named):
    tenants, engine = started()
    with tenants.request(Tenant("a")):
        await engine.add_request_async(engine_request("first", "shared"))
    with tenants.request(tenant):
        await engine.abort(named)
        assert list(engine.running) == ["first"]
        for ids in [("second", "shared"), ("third", "other"), ("fourth", "other")]:
            await engine.add_request_async(engine_request(*ids))
        await engine.abort("third", internal=True)
        after_the_client_has_left = asyncio.create_task(engine.abort(named))
    await after_the_client_has_left
    assert list(engine.running) == ["first", "fourth"]


async def test_only_a_control_route_aborts_the_requests_of_others():
    async def vllm(scope, receive, send):
        await engine.abort("id")
        await Response()(scope, receive, send)

    tenants, engine = started()
    with tenants.request(Tenant("a")):
        await engine.add_request_async(engine_request())
    state = ServerState(Secrets("key"), Secrets("token", ["token"]), Drain(stop=None), set_policy=None, tenants=tenants)
    transport = httpx.ASGITransport(Middleware(vllm, state))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        assert (await client.post("/v1/audio/transcriptions")).is_success and engine.running
        assert (await client.post("/abort_requests", headers={"Authorization": "Bearer token"})).is_success
        assert not engine.running


async def test_an_outranked_flood_is_tokenised_two_at_a_time():
    async def serve(tenant):
        with tenants.request(tenant):
            await tenants.wait_for_turn()
            tokenising.append(tenant.name)
            await tokenised.wait()
            await core.add_request_async(engine_request())
            await replying.wait()

    tenants, core = started()
    tokenising = []
    tokenised = asyncio.Event()
    replying = asyncio.Barrier(8)
    arrivals = [Tenant("chat"), *[Tenant("batch", 1)] * 5, Tenant("chat"), Tenant("chat")]
    requests = asyncio.gather(*map(serve, arrivals))
    await asyncio.sleep(0)
    assert tokenising == ["chat", "batch", "batch", "chat", "chat"]
    tokenised.set()
    await requests
