"""Which deployment a request goes to, and what a change of the config does to it."""

import asyncio
import hashlib
import json

import aiohttp
import pytest
from aiohttp import web

from specfleet_api import metrics
from specfleet_api.settings import StartupError
from specfleet_store.tenants import TENANT_HEADER
from tests.support.endpoint_process import NOWHERE, USAGE, bundled, config_text, key_of, tenant, vllm
from tests.support.front_end import until
from tests.support.proxy import open_stream, sse

TOKEN_EVENT = sse({"choices": [{"index": 0, "text": "x"}]})


def paused_stream(go_on):
    async def answer(request):
        response = await open_stream(request, TOKEN_EVENT)
        await go_on.wait()
        await response.write(b"data: [DONE]\n\n")
        return response

    return answer


async def test_a_model_is_a_deployment_a_served_name_or_an_adapter(lab):
    one = await lab.engine(model="org/one")
    two = await lab.engine(model="org/two")
    three = await lab.engine(model="chat")  # It cannot take another deployment's name.
    one.adapters = ["sql", "law"]
    two.adapters = ["sql"]
    endpoint = await lab.endpoint(vllm("chat", one), vllm("code", two), vllm("thief", three))

    expected = {
        "chat": (one, "org/one"),
        "org/one": (one, "org/one"),
        "law": (one, "law"),
        "chat:sql": (one, "sql"),
        "code": (two, "org/two"),
        "org/two": (two, "org/two"),
        "code:sql": (two, "sql"),
        "thief": (three, "chat"),
        "thief:chat": (three, "chat"),
    }
    listed = (await endpoint.http.get("/v1/models", headers=key_of("a"))).json()["data"]
    assert {card["id"] for card in listed} == set(expected)
    for name, (engine, asked) in expected.items():
        assert (await endpoint.post(model=name)).status_code == 200
        assert (await engine.requests.pop().json())["model"] == asked
        assert (await endpoint.http.get(f"/v1/models/{name}", headers=key_of("a"))).json()["id"] == name

    for body, status, words in (
        ({"model": "sql"}, 400, "use one of 'chat:sql', 'code:sql'"),
        ({"model": "other"}, 404, "use 'chat', 'code', 'thief'"),
        ({}, 400, "names no model"),
        ({"model": 3}, 400, "must be a string"),
    ):
        refusal = await endpoint.post(**body)
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (status, "model")
        assert words in refusal.json()["error"]["message"]
    assert not (one.requests or two.requests or three.requests)
    assert await endpoint.metric(metrics.ENDPOINT_REQUESTS, deployment="", model="", outcome="invalid") == 4
    assert await endpoint.metric(metrics.ENDPOINT_REQUESTS, deployment="chat", model="org/one", outcome="ok") == 2


@pytest.mark.full
async def test_routes_without_a_json_body_find_their_deployment(lab):
    async def answer(request):
        if request.path == "/v1/realtime":
            socket = web.WebSocketResponse()
            await socket.prepare(request)
            await socket.send_json({"type": "transcription.done", "usage": USAGE})
            await socket.close()
            return socket
        is_foreign = "resp_1" in request.path and request.headers[TENANT_HEADER] != "a"
        return web.json_response({"usage": USAGE}, status=404 if is_foreign else 200)

    async def not_found(request):
        return web.Response(status=404)

    speech = await lab.engine(answer, model="whisper")
    endpoint = await lab.endpoint(vllm("chat", await lab.engine(not_found)), vllm("speech", speech))
    http = endpoint.http
    assert (await http.get("/version?model=speech", headers=key_of("a"))).status_code == 200
    assert (await http.get("/v1/responses/resp_1", headers=key_of("a"))).status_code == 200
    assert (await http.post("/v1/responses/resp_1/cancel", headers=key_of("a"))).status_code == 200
    assert (await http.get("/v1/responses/resp_1", headers=key_of("b"))).status_code == 404
    assert await endpoint.metric(metrics.ENDPOINT_PROMPT_TOKENS) == 0

    form = {"data": {"model": "speech"}, "files": {"file": b"RIFF"}}
    assert (await http.post("/v1/audio/transcriptions", **form, headers=key_of("a"))).status_code == 200
    assert b'name="model"\r\n\r\nwhisper\r\n' in await speech.requests[-1].read()

    async with aiohttp.ClientSession() as session:
        with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
            await session.ws_connect(f"{endpoint.url}/v1/realtime?model=speech")
        async with session.ws_connect(f"{endpoint.url}/v1/realtime?model=speech", headers=key_of("b")) as socket:
            assert [message.json()["usage"] async for message in socket] == [USAGE]
    await endpoint.idle()
    assert speech.requests[-1].headers[TENANT_HEADER] == "b"
    assert await endpoint.metric(metrics.ENDPOINT_PROMPT_TOKENS, tenant="b", model="whisper") == 7


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.full
async def test_a_body_in_another_encoding_is_routed(lab, encoding):
    engine = await lab.engine()
    endpoint = await lab.endpoint(vllm("chat", engine))
    content = '{"model": "chat", "prompt": "é"}\r\n'.encode(encoding)
    assert (await endpoint.http.post("/v1/completions", content=content, headers=key_of("a"))).status_code == 200
    assert json.loads(await engine.requests[0].read()) == {"model": "model", "prompt": "é"}


async def test_a_held_request_shows_by_deployment_and_follows_a_change_of_runtime(lab):
    other = vllm("other", await lab.engine(model="other"))
    endpoint = await lab.endpoint(bundled("chat", NOWHERE), other)
    held = asyncio.create_task(endpoint.post(model="chat", prompt="Once"))
    await until(lambda: endpoint.state.catalog.members["chat"].admission.held_requests)
    for name in (metrics.HELD, metrics.OPEN):
        assert [await endpoint.metric(name, deployment=each) for each in ("chat", "other")] == [1, 0]
    assert (await endpoint.post("/v1/embeddings", model="chat")).status_code == 404

    endpoint.configure(vllm("chat", await lab.engine()), other)
    assert (await held).json()["usage"] == USAGE
    assert await endpoint.metric(metrics.ENDPOINT_DEPLOYMENT, deployment="chat", runtime="vllm") == 1
    assert await endpoint.metric(metrics.ENDPOINT_REQUESTS, deployment="chat") == 2


@pytest.mark.full
async def test_a_new_token_takes_over_with_the_engines_that_have_it(lab):
    old = [await lab.engine(token="old") for _ in range(2)]
    endpoint = await lab.endpoint(vllm("chat", *old, gatewayToken="old"))
    endpoint.configure(vllm("chat", *old, gatewayToken="new"))
    member = endpoint.state.catalog.members["chat"]
    await until(lambda: all(replica.lacks_tenants for replica in member.backends[1].fleet.replicas.values()))
    member.backends[1].fleet.synced.set()
    member.tick()
    assert (await endpoint.post()).status_code == 200
    old[0].token = "new"
    await until(lambda: [each.config.gateway_token for each in member.backends] == ["new"])
    assert (await endpoint.post()).status_code == 200
    assert old[0].requests[-1].headers["authorization"] == "Bearer new"


@pytest.mark.full
async def test_the_file_is_reread_and_a_stream_outlives_its_deployment_its_key_and_a_drain(lab, caplog):
    go_on = asyncio.Event()
    endpoint = await lab.endpoint(vllm("chat", await lab.engine(paused_stream(go_on))))
    async with endpoint.stream(model="chat") as stream:
        endpoint.path.write_text('{"deployments": [{"name": "chat", "gatewayToken": "s3cret", "engine": []}]}')
        await until(lambda: "keeping the last good config" in caplog.text)
        assert "deployments[0].engine" in caplog.text
        assert "s3cret" not in caplog.text
        assert await endpoint.metric(metrics.ENDPOINT_CONFIG_REFUSED) == 1
        assert (await endpoint.http.get("/v1/models/chat", headers=key_of("a"))).status_code == 200

        endpoint.path.write_text(config_text(vllm("new", await lab.engine()), tenants=[tenant("c")]))
        await until(lambda: "new" in endpoint.state.catalog.members)
        digest = hashlib.sha256(endpoint.path.read_bytes()).hexdigest()[:16]
        assert await endpoint.metric(metrics.ENDPOINT_CONFIG, digest=digest) == 1
        assert await endpoint.metric(metrics.ENDPOINT_CONFIG_REFUSED) == 0
        assert (await endpoint.post(model="new")).status_code == 401
        assert (await endpoint.post(model="new", by="c")).status_code == 200
        assert (await endpoint.post(model="chat", by="c")).status_code == 404

        stopping = asyncio.create_task(endpoint.stop())
        await until(lambda: endpoint.state.draining)
        assert (await endpoint.http.get(f"{endpoint.admin_url}/health")).status_code == 503
        async with aiohttp.ClientSession() as session:
            late = await session.post(f"{endpoint.url}/v1/completions", json={}, headers=key_of("c"))
            assert late.status == 503
        go_on.set()
        assert await stream.aread() == TOKEN_EVENT + b"data: [DONE]\n\n"
    await stopping


@pytest.mark.parametrize(
    ("deployment", "fields", "words"),
    [
        ({"name": "chat", "engines": []}, {}, "chat needs engines"),
        ({"name": "chat", "engines": [NOWHERE]}, {}, "chat needs a gatewayToken"),
        (vllm("chat", NOWHERE), {"spillover": [{"url": f"https://{NOWHERE}", "caCertificate": "x"}]}, "in PEM"),
    ],
)
async def test_a_first_config_that_cannot_work_stops_the_start(lab, deployment, fields, words):
    with pytest.raises(StartupError, match=words):
        await lab.endpoint(deployment, **fields)
