"""Keys, rates and each tenant's share of the endpoint's limits."""

import asyncio
import contextlib

import pytest

from specfleet_api import metrics
from specfleet_api.endpoint_config import key_digest
from specfleet_api.generation import Overloaded
from specfleet_gateway.endpoint.shares import Share
from specfleet_store.tenants import TENANT_HEADER, TENANT_PRIORITY_HEADER, USAGE_HEADER
from tests.support.endpoint_process import GATEWAY_TOKEN, NOWHERE, answer_with_usage, key_of, tenant, vllm
from tests.support.front_end import until


async def test_only_the_key_says_whose_a_request_is(lab):
    engine = await lab.engine()
    rotating = {"name": "a", "priority": 5, "keyDigests": [key_digest("old"), key_digest("new\n")]}
    endpoint = await lab.endpoint(vllm("chat", engine), tenants=[rotating, tenant("b"), {"name": "keyless"}])
    http = endpoint.http
    body = {"tenant": "b", "tenant_priority": -9}
    for headers in ({"authorization": "bearer old"}, {"x-api-key": "new", USAGE_HEADER: "mine"}):
        assert (await http.post("/v1/messages?tenant=b", json=body, headers=headers)).status_code == 200
        passed = engine.requests.pop().headers
        assert (passed[TENANT_HEADER], passed[TENANT_PRIORITY_HEADER]) == ("a", "5")
        assert passed["authorization"] == f"Bearer {GATEWAY_TOKEN}"
        assert "x-api-key" not in passed
        assert "mine" not in passed.getall(USAGE_HEADER)

    refused = (
        {},
        {"authorization": "Bearer"},
        {"authorization": "Basic old"},
        {"x-api-key": key_digest("old")},
        {"authorization": f"Bearer {GATEWAY_TOKEN}"},
        key_of("b") | {TENANT_HEADER: "a"},
        key_of("b") | {TENANT_PRIORITY_HEADER: "-1"},
    )
    for headers in refused:
        assert (await http.post("/v1/completions", json={}, headers=headers)).status_code == 401
    assert not engine.requests
    assert await endpoint.metric(metrics.ENDPOINT_UNAUTHORIZED) == len(refused)
    assert (await http.get("/health")).status_code == 200
    assert (await http.get("/metrics", headers=key_of("b"))).status_code == 404

    endpoint.configure(vllm("chat", engine), tenants=[])
    assert (await http.post("/v1/completions", json={})).status_code == 401
    assert await endpoint.metric(metrics.ENDPOINT_REQUESTS, tenant="a") == 0
    endpoint.configure(vllm("chat", engine), tenants=[], allowAnonymous=True)
    assert (await http.post("/v1/completions", json={})).status_code == 200
    assert TENANT_HEADER not in engine.requests.pop().headers


async def test_a_rate_gives_429_in_each_format_and_holds_across_two_endpoints(lab):
    deployment = vllm("chat", await lab.engine())
    fields = {"tenants": [tenant("a", tokensPerMinute=6), tenant("b")], "peerToken": "peers"}
    first = await lab.endpoint(deployment, **fields)
    second = await lab.endpoint(deployment, **fields, peers=[first.admin_url.removeprefix("http://")])
    assert (await first.post()).status_code == 200
    await until(lambda: second.state.quotas.accounts()["a"].balance_tokens < -5)

    chat = await second.post("/v1/chat/completions")
    messages = await second.post("/v1/messages")
    assert (chat.status_code, chat.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert (messages.status_code, messages.json()["type"]) == (429, "error")
    assert messages.json()["error"]["type"] == "rate_limit_error"
    assert 50 < int(chat.headers["retry-after"]) <= 97  # It has used 10 tokens, and earns one in 10 s.
    assert (await second.post("/tokenize")).status_code == 200
    assert (await second.post(by="b")).status_code == 200
    assert await second.metric(metrics.ENDPOINT_REQUESTS, tenant="a", outcome="rate_limited") == 2


@pytest.mark.parametrize(
    ("settings", "size_bytes", "admitted"),
    [
        pytest.param({"max_streams": 9}, 0, 6, id="open"),
        pytest.param({"max_held": 9}, 0, 6, id="held"),
        pytest.param({}, 5000, 6, id="bytes"),
    ],
)
@pytest.mark.full
async def test_a_flood_leaves_room_for_another_tenant(lab, settings, size_bytes, admitted):
    endpoint = await lab.endpoint(vllm("chat", NOWHERE), settings=settings)
    shares = endpoint.state.surroundings.shares
    if size_bytes:  # A held request's body is counted twice.
        shares.bytes = Share(19 * size_bytes, "bytes")
    admission = endpoint.state.catalog.members["chat"].admission
    held = []
    for _ in range(admitted):
        held.append(asyncio.create_task(endpoint.post(prompt="x" * size_bytes)))
        await until(lambda: admission.held_requests == len(held))
    refusal = await endpoint.post(prompt="x" * size_bytes)
    assert refusal.status_code == 429
    assert "tenant a has its share" in refusal.text
    held.append(asyncio.create_task(endpoint.post(by="b", prompt="x" * size_bytes)))
    await until(lambda: admission.held_requests == len(held))

    endpoint.configure(vllm("chat", await lab.engine(answer_with_usage)))
    assert {reply.status_code for reply in await asyncio.gather(*held)} == {200}
    await endpoint.idle()
    assert shares.bytes.total == 0


def test_several_floods_leave_room_too_and_a_lone_tenant_has_the_whole_limit():
    def fill(share, stack, name, alone=False):
        with contextlib.suppress(Overloaded):
            while True:
                share.check(name, 1, alone=alone)
                stack.enter_context(share.using(name, 1))

    share = Share(1000, "things")
    with contextlib.ExitStack() as stack:
        for name in "abc":
            fill(share, stack, name)
        share.check("quiet", 30, alone=False)
    with contextlib.ExitStack() as stack:
        fill(share, stack, "a", alone=True)
        assert share.total == 1000
