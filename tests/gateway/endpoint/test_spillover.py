"""Requests that go to another endpoint while the local fleet is full or down."""

import asyncio
import json

import httpx
import pytest
from aiohttp import web

from specfleet_api import metrics
from specfleet_api.endpoint_config import DeploymentConfig
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.settings import GatewaySettings
from specfleet_gateway.endpoint.backend import Backend
from specfleet_gateway.endpoint.shares import Share
from specfleet_gateway.endpoint.spillover import SPILLED_HEADER
from specfleet_gateway.router.replica import ReplicaTimeouts
from specfleet_store.tenants import TENANT_HEADER
from tests.support.certificates import Authority
from tests.support.endpoint_process import NOWHERE, USAGE, bundled, closed_address, tenant, vllm
from tests.support.front_end import until
from tests.support.proxy import open_stream, sse


def target(server, **fields):
    return {"url": getattr(server, "url", None) or f"http://{server.address}", "apiKey": "near-key"} | fields


def answering(status, **options):
    async def answer(request):
        return web.json_response({"error": {"message": "no"}}, status=status, **options)

    return answer


@pytest.mark.parametrize("kind", [bundled, vllm])
async def test_a_fleet_that_is_down_spills_at_once_is_woken_and_keeps_tenants_apart(lab, kind):
    engine = await lab.engine()
    far = await lab.endpoint(vllm("chat", engine), tenants=[tenant("near")])
    tenants = [tenant("a"), tenant("b"), tenant("slow", tokensPerMinute=1)]
    near = await lab.endpoint(kind("chat", NOWHERE), spillover=[target(far)], tenants=tenants)

    async def salt(by, **body):
        assert (await near.post(by=by, prompt="Once", priority=-5, **body)).json()["usage"] == USAGE
        passed = engine.requests.pop()
        assert passed.headers[TENANT_HEADER] == "near"
        assert (await passed.json())["priority"] == 0
        return (await passed.json())["cache_salt"]

    own = await salt("a")
    assert await salt("a") == own
    assert len({own, await salt("b"), await salt("b", cache_salt=own), await salt("a", cache_salt="x")}) == 4
    await salt("slow")
    assert (await near.post(by="slow", prompt="Once")).status_code == 429
    assert await near.metric(metrics.HELD, deployment="chat") == 1
    assert await near.metric(metrics.ENDPOINT_SPILLED) == 6
    assert await near.metric(metrics.ENDPOINT_REPLY_TOKENS, tenant="b") == 6


async def test_targets_are_tried_in_order_with_no_redirect_proxy_or_credential(lab, monkeypatch):
    trap = await lab.engine()
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, f"http://{trap.address}")
    monkeypatch.setenv("no_proxy", "")

    async def with_cookie(request):
        return web.json_response({"usage": USAGE}, headers={"set-cookie": "session=1"})

    refusing = [
        await lab.engine(answering(307, headers={"location": f"http://{trap.address}/v1/completions"})),
        *[await lab.engine(answering(status)) for status in (401, 404, 429, 500)],
    ]
    last = await lab.engine(with_cookie)
    targets = [{"url": f"http://{NOWHERE}"}, *map(target, refusing), target(last)]
    near = await lab.endpoint(vllm("chat", NOWHERE), spillover=targets)
    secrets = {"x-api-key": "a-key", "cookie": "a-key", "api-key": "a-key", "x-vllm-priority": "-1"}
    reply = await near.post("/v1/responses?key=a-key", headers=secrets, input="Hi")
    assert reply.json() == {"usage": USAGE}
    assert "set-cookie" not in reply.headers
    assert [len(each.requests) for each in (trap, *refusing, last)] == [0, 1, 1, 1, 1, 1, 1]
    (passed,) = last.requests
    assert "a-key" not in str([passed.url, *passed.headers.items()])
    assert "x-vllm-priority" not in passed.headers
    assert (passed.headers["authorization"], passed.headers[SPILLED_HEADER]) == ("Bearer near-key", "true")
    assert (await passed.json()).items() >= {"model": "chat", "store": False}.items()


async def test_a_stream_that_a_target_calls_invalid_is_answered_so_and_costs_nothing(lab):
    def error(code):
        return sse({"error": {"message": "no", "code": code}})

    engines = [await lab.engine(lambda request, code=code: open_stream(request, error(code))) for code in (429, 400)]
    near = await lab.endpoint(vllm("chat", NOWHERE), spillover=[*map(target, engines)], settings={"hold_timeout": 0})
    reply = await near.post(prompt="Once", stream=True)
    assert (reply.status_code, reply.content) == (200, error(400))
    assert await near.used_tokens() == [0, 0]


@pytest.mark.full
async def test_tls_is_verified(lab, tmp_path, caplog):
    authority = Authority()
    pair = authority.issue()
    files = (tmp_path / "tls.crt", tmp_path / "tls.key")
    files[0].write_text(pair.certificate)
    files[1].write_text(pair.key)
    far = await lab.endpoint(vllm("chat", await lab.engine()), tenants=[tenant("near")], tls=files)
    down = vllm("chat", NOWHERE)
    near = await lab.endpoint(down, spillover=[target(far)], settings={"hold_timeout": 0})
    assert (await near.post()).status_code == 503
    assert "CERTIFICATE_VERIFY_FAILED" in caplog.text
    near.configure(down, spillover=[target(far, caCertificate=authority.certificate)])
    assert (await near.post()).status_code == 200


async def test_two_regions_that_are_down_make_no_circle_and_the_request_is_held_at_home(lab):
    down = vllm("chat", NOWHERE)
    tenants = [tenant("a"), tenant("near")]
    one = await lab.endpoint(down, tenants=tenants)
    two = await lab.endpoint(down, tenants=tenants, spillover=[target(one)])
    one.configure(down, tenants=tenants, spillover=[target(two)])
    held = asyncio.create_task(one.post())
    await until(lambda: one.state.catalog.members["chat"].backend.fleet.held_requests)
    assert await two.metric(metrics.ENDPOINT_REQUESTS, tenant="near", outcome="unavailable") >= 1
    assert await two.metric(metrics.HELD) == 1
    assert await one.metric(metrics.ENDPOINT_REQUESTS, tenant="near") == 0
    assert (await one.post(headers={SPILLED_HEADER: "true"})).status_code == 503

    one.configure(vllm("chat", await lab.engine()), tenants=tenants, spillover=[target(two)])
    assert (await held).status_code == 200
    assert await one.metric(metrics.ENDPOINT_SPILLED) == 0


@pytest.mark.full
async def test_a_long_queue_or_a_refusal_spills_and_stored_responses_stay(lab):
    local = await lab.engine()
    far = await lab.engine()
    near = await lab.endpoint(vllm("chat", local), spillover=[target(far)])
    (replica,) = near.state.catalog.members["chat"].backend.fleet.replicas.values()
    local.waiting = 50
    await until(lambda: replica.report.waiting)
    assert (await near.post()).status_code == 200
    assert (await near.post(headers={SPILLED_HEADER: "true"})).status_code == 429
    assert (len(local.requests), len(far.requests)) == (0, 1)
    for body in ({"store": True}, {"background": True}, {"previous_response_id": "resp_1"}):
        assert (await near.post("/v1/responses", **body)).status_code == 200
    assert len(far.requests) == 1

    far.answer = answering(503)
    assert (await near.post()).json()["usage"] == USAGE  # It waits in the local queue after all.

    far.answer = local.answer
    local.answer = answering(429)
    local.waiting = 0
    await until(lambda: not replica.report.waiting)
    assert (await near.post()).json()["usage"] == USAGE
    far.answer = answering(500)
    assert (await near.post()).status_code == 429
    assert await near.metric(metrics.ENDPOINT_PROMPT_TOKENS) == 6 * USAGE["prompt_tokens"]


@pytest.mark.full
async def test_a_spilled_stream_passes_as_it_comes_and_a_cut_one_ends_in_an_error(lab):
    go_on = asyncio.Event()

    async def answer(request):
        event = {"choices": [{"index": 0, "text": "x"}], "usage": USAGE}
        response = await open_stream(request, sse(event))
        await go_on.wait()
        request.transport.abort()
        return response

    near = await lab.endpoint(bundled("chat", NOWHERE), spillover=[target(await lab.engine(answer))])
    async with near.stream(prompt="Once") as stream:
        lines = stream.aiter_lines()
        assert json.loads((await anext(lines))[6:]) == {"choices": [{"index": 0, "text": "x"}], "usage": None}
        go_on.set()
        assert await anext(lines) == ""
        assert "cut short" in await anext(lines)
        with pytest.raises(httpx.TransportError):
            [line async for line in lines]
    await near.idle()
    assert await near.metric(metrics.ENDPOINT_REQUESTS, outcome="error") == 1
    assert await near.metric(metrics.ENDPOINT_REPLY_TOKENS) == 3


async def test_a_fleet_is_full_once_every_replica_has_a_lasting_or_a_long_queue():
    now = 0
    config = DeploymentConfig(name="chat", engines=(NOWHERE, closed_address()))
    backend = Backend(
        config,
        GatewaySettings(),
        needs_tenants=False,
        held=Share(1, ""),
        watch_pods=None,
        timeouts=ReplicaTimeouts(),
        clock=lambda: now,
    )

    def is_full(*waiting, running=4, priority=0):
        for replica, count in zip(backend.fleet.replicas.values(), waiting, strict=True):
            replica.report = pb.Report(serving=True, running=running, waiting=count)
        backend.tick()
        return backend.is_full("", priority)

    assert not is_full(3, 3)
    now = 5
    assert is_full(1, 1)
    assert not is_full(0, 50)
    assert not is_full(1, 50)
    assert is_full(8, 50)
    assert not is_full(8, 50, running=64)
    backend.open_by_priority.update({0: 2, 10: 60})
    assert is_full(8, 50, priority=10)
    assert not is_full(8, 50, priority=0)
    backend.open_by_priority.update({0: 30})
    assert is_full(8, 50, priority=0)
    backend.close()
    await asyncio.sleep(0)


async def test_two_endpoints_with_one_key_to_a_target_share_no_salt(lab):
    far = await lab.engine()
    for _ in range(2):
        near = await lab.endpoint(vllm("chat", NOWHERE), spillover=[target(far)])
        await near.post(prompt="Once")
    assert len({(await each.json())["cache_salt"] for each in far.requests}) == 2
