"""Tenants on an engine's ports. The shared server has no API key, runs four requests and queues two."""

from contextlib import ExitStack

import openai
import pytest

from specfleet_api import metrics
from specfleet_gateway.router.grpc_replica import GrpcReplica
from specfleet_gateway.router.proxy.replica import HttpReplica
from specfleet_store.tenants import TENANT_PRIORITY_HEADER, Tenant, gateway_token
from tests.support.front_end import until
from tests.support.server import TOKEN, greedy
from tests.support.waiting import eventually

GATEWAY = f"Bearer {gateway_token(TOKEN)}"


def as_tenant(name):
    """All are of one priority, since a better one would keep the shared server's steps short."""
    return {"Authorization": GATEWAY} | Tenant(name).headers()


def test_http_and_grpc_name_the_same_tenant_and_no_other(server):
    prompt = "What one tenant sends. " * 4
    hits = [server.complete(prompt, 1, extra_headers=as_tenant(name)).usage for name in "ab"]
    assert [usage.prompt_tokens_details.cached_tokens for usage in hits] == [0, 0]
    for name, is_cached in (("a", True), ("c", False), ("", False)):
        *_, reply = server.generation.Generate(greedy(prompt, 1, tenant=name), metadata=(("authorization", GATEWAY),))
        assert bool(reply.cached_tokens) == is_cached


def test_a_claim_is_refused_where_no_key_is_needed_and_a_bad_one_is_explained(server):
    with pytest.raises(openai.AuthenticationError, match="only an endpoint"):
        server.complete(extra_headers=Tenant("a").headers())
    with pytest.raises(openai.BadRequestError, match="32-bit"):
        server.complete(extra_headers=as_tenant("a") | {TENANT_PRIORITY_HEADER: str(2**31)})


def test_a_tenant_that_fills_its_queue_keeps_no_other_out(server):
    server.wait_idle()
    with server.gate("slow"), ExitStack() as flood:
        for number in range(6):
            flood.enter_context(server.complete(f"{number}", 2000, stream=True, extra_headers=as_tenant("batch")))
        eventually(lambda: server.metric(metrics.WAITING) == 2)
        with pytest.raises(openai.RateLimitError):
            server.complete(extra_headers=as_tenant("batch"))
        assert server.complete(max_tokens=1, extra_headers=as_tenant("chat")).usage.completion_tokens == 1
    server.wait_idle()


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize("authorization", [GATEWAY, "Bearer a token that the engine ignores, as an old one does"])
async def test_an_endpoint_uses_only_an_engine_that_says_that_it_believes_its_tenants(server, protocol, authorization):
    options = {"on_serving": lambda _: None, "needs_tenants": True}
    if protocol == "grpc":
        replica = GrpcReplica("", server.grpc_address, credentials=(("authorization", authorization),), **options)
    else:
        replica = HttpReplica("", server.url.removeprefix("http://"), authorization=authorization, **options)
    await until(lambda: replica.serving or replica.lacks_tenants)
    assert replica.serving == (authorization == GATEWAY) != replica.lacks_tenants
    replica.close()
    if protocol == "http":
        await replica.wait_closed()
