"""Tenants in the API server's process, before a stand-in for vLLM's engine. server_checks.py uses the real one."""

import asyncio
from types import SimpleNamespace

from specfleet_store.tenants import NO_TENANT, Tenant
from specfleet_vllm.cache_scope import tenant_salt
from specfleet_vllm.tenant_requests import TenantRequests


def started():
    async def add_request_async(request):
        pass

    engine = SimpleNamespace(engine_core=SimpleNamespace(add_request_async=add_request_async), check_admission=None)
    tenants = TenantRequests()
    tenants.start(SimpleNamespace(state=SimpleNamespace(engine_client=engine)))
    return tenants, engine.engine_core


def test_no_salt_reaches_another_scope_and_those_without_a_tenant_stay():
    assert [tenant_salt("", salt) for salt in (None, "salt")] == [None, "salt"]
    own = tenant_salt("a", "salt")
    others = [tenant_salt(tenant, salt) for tenant in ("", "b") for salt in ("salt", own, f"prefix-lm:{own}")]
    assert not any(own in each for each in [*others, tenant_salt("a", None)])


async def test_the_scheduler_learns_the_tenant_and_the_trace_context_stays():
    tenants, core = started()
    for tenant in (Tenant("a", -2), NO_TENANT):
        request = SimpleNamespace(cache_salt=None, trace_headers={"traceparent": "00"})
        with tenants.request(tenant):
            await asyncio.create_task(core.add_request_async(request))
        assert Tenant.from_headers(request.trace_headers) == tenant
        assert request.trace_headers["traceparent"] == "00"
        assert bool(request.cache_salt) == bool(tenant.name)


async def test_an_outranked_flood_is_tokenised_two_at_a_time():
    async def serve(tenant):
        with tenants.request(tenant):
            await tenants.wait_for_turn()
            tokenising.append(tenant.name)
            await tokenised.wait()
            await core.add_request_async(SimpleNamespace(cache_salt=None, trace_headers=None))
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
