"""What the gateway for vLLM passes on, and what it keeps out."""

import asyncio
import contextlib
import signal

import aiohttp
import grpc
import httpx
import pytest
from aiohttp import web

from specfleet_api import metrics
from specfleet_api.generation import Chunk, FinishReason, ModelInfo
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto import specfleet_pb2_grpc as stubs
from specfleet_gateway.router.proxy.body import MAX_BODY_BYTES
from specfleet_gateway.router.proxy.routes import GET_ROUTES, POST_ROUTES, WEBSOCKET_ROUTE
from specfleet_store.tenants import Tenant
from specfleet_vllm.access import Need, need
from tests.support.front_end import serving, until
from tests.support.gateway import Beside, logged
from tests.support.proxy import ScriptedVllm, open_stream, proxy, sse

KEY = {"authorization": "Bearer key"}


async def echo(request):
    return web.Response(body=await request.read(), status=418, headers={"x-own": request.raw_path})


def test_every_route_that_is_passed_on_is_one_that_the_plugin_opens_to_clients():
    routes = [*(("POST", path) for path in POST_ROUTES), *(("GET", path) for path in GET_ROUTES)]
    assert {need(*route) for route in [*routes, ("WEBSOCKET", WEBSOCKET_ROUTE)]} == {Need.API_KEY}


async def test_bodies_queries_headers_and_errors_cross_unchanged():
    large = b'{"input":  "' + b"x" * (5 << 20) + b'", "n": 1.50}'
    form = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n\xff\x00\r\n--b--\r\n'
    async with proxy() as front:
        engine = await front.add(echo)
        for path, kind, data in [
            ("/v1/embeddings?a=%2F&b", "application/json", large),
            ("/v1/chat/completions", "application/json", b"{not json"),
            ("/v1/messages", "application/json", b'{"messages": [{}, 3], "model": [], "user": {}}'),
            ("/v1/completions", "application/json", b"[" * 100_000),
            ("/v1/audio/transcriptions", "multipart/form-data; boundary=b", form),
            ("/tokenize", "application/json", b""),
        ]:
            reply = await front.http.post(path, content=data, headers={"content-type": kind, "x-request-id": "mine"})
            assert (reply.status_code, reply.headers["x-own"], reply.content == data) == (418, path, True)
            sent = engine.requests[-1].headers
            assert (sent["content-type"], sent["x-request-id"]) == (kind, "mine")
        assert front.metric(metrics.ENDED, outcome="invalid") == 6


async def test_routes_that_change_a_server_and_a_clients_credentials_never_reach_it():
    async with proxy() as front:
        engine = await front.add()
        for path in ("/specfleet/policy", "/sleep", "/v1/load_lora_adapter", "/inference/v1/abort_requests"):
            for method in ("POST", "PUT"):
                assert (await front.http.request(method, path)).status_code == 404
        assert (await front.http.post("/v1/responses/..%2F..%2Fsleep%3F/cancel")).status_code == 404
        assert not engine.requests
        await front.http.post("/v1/completions", headers={"authorization": "Bearer control-token", "x-api-key": "k"})
        assert "authorization" not in engine.requests[0].headers
        assert "x-api-key" not in engine.requests[0].headers


async def test_a_clients_claim_of_a_tenant_never_reaches_a_replica():
    async with proxy(api_key="key") as front:
        engine = await front.add()
        for name, value in Tenant("a", -1).headers().items():
            assert (await front.http.post("/v1/completions", headers=KEY | {name: value})).status_code == 401
        assert not engine.requests


async def test_the_api_key_guards_the_routes_and_is_sent_on():
    async with proxy(api_key="key") as front:
        engine = await front.add()
        assert (await front.http.post("/v1/embeddings")).status_code == 401
        assert (await front.http.get("/health")).status_code == 200
        assert (await front.http.post("/v1/embeddings", headers=KEY)).status_code == 200
        assert [request.headers["authorization"] for request in engine.requests] == ["Bearer key"]


async def test_a_body_over_the_limit_is_refused_unread():
    async with proxy() as front:
        reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(front.ports.url).port)
        writer.write(b"POST /v1/embeddings HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (MAX_BODY_BYTES + 1))
        assert b" 413 " in await reader.readline()
        writer.close()


async def test_an_alias_that_the_replica_lacks_becomes_its_model():
    async with proxy() as front:
        await front.add(echo)
        reply = await front.http.post("/v1/completions", json={"model": "alias", "prompt": "}"})
        assert reply.json() == {"model": "model", "prompt": "}"}
        reply = await front.http.post("/v1/audio/transcriptions", data={"model": "alias"}, files={"file": b"alias"})
        assert b'name="model"\r\n\r\nmodel\r\n' in reply.content and b"\r\n\r\nalias\r\n" in reply.content
        assert [card["id"] for card in (await front.http.get("/v1/models")).json()["data"]] == ["model", "alias"]
        assert (await front.http.get("/v1/models/alias")).json()["id"] == "alias"
        assert (await front.http.get("/v1/models/org/typo")).json()["error"]["code"] == "model_not_found"


async def test_at_zero_replicas_requests_are_held_within_limits_and_only_for_a_known_model():
    async with proxy(max_held=1) as front:
        assert (await front.http.post("/v1/completions", json={"model": "typo"})).status_code == 404
        assert (await front.http.get("/v1/models")).json()["data"][0]["id"] == "model"
        held = asyncio.create_task(front.http.post("/v1/embeddings", json={"model": "model"}))
        await until(lambda: front.metric(metrics.HELD) == 1)
        assert (await front.http.post("/v1/embeddings", json={})).status_code == 429
        await front.add()
        assert (await held).json() == {"ok": True}
        assert (front.metric(metrics.OPEN), front.metric(metrics.ENDED, outcome="stop")) == (0, 1)


@pytest.mark.parametrize("events", [None, [], [sse({"choices": [{"text": "a"}]})]], ids=["whole", "queued", "begun"])
async def test_a_client_that_leaves_aborts_its_request(events):
    aborted = asyncio.Event()

    async def never_end(request):
        try:
            if events is not None:
                await open_stream(request, *events)
            await asyncio.Future()
        finally:
            aborted.set()

    async with proxy() as front:
        engine = await front.add(never_end)
        client = asyncio.create_task(front.http.post("/v1/completions", json={}))
        await until(lambda: engine.requests)
        client.cancel()
        await until(aborted.is_set)
        await until(lambda: front.metric(metrics.ENDED, outcome="cancelled") == 1)


class OneWord:
    """A `Generator` for the bundled engine's front end."""

    def model(self):
        return ModelInfo("model", 100, "f")

    @contextlib.asynccontextmanager
    async def generate(self, request):
        async def chunks():
            yield Chunk(request.id, (1,), "word", prompt_tokens=1, completion_tokens=1, finish_reason=FinishReason.STOP)

        yield chunks()


async def test_a_bundled_engine_serves_beside_vllm_and_gets_only_the_routes_that_it_has():
    async with serving(OneWord()) as bundled, proxy() as front:
        await front.connect(f"127.0.0.1:{bundled.port}")
        await front.add()
        messages = [{"role": "user", "content": "Hi"}]
        stream = await front.openai.chat.completions.create(model="alias", messages=messages, stream=True)
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == "word"
        assert (await front.http.post("/v1/messages", json={})).json() == {"ok": True}


async def test_a_websocket_is_relayed_and_its_replicas_death_is_an_error():
    async def shout(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            if message.data == "die":
                request.transport.abort()
            elif message.data == "end":
                await socket.close(code=4000)
            else:
                await socket.send_str(message.data.upper())
        return socket

    async with proxy(api_key="key") as front, aiohttp.ClientSession(front.ports.url) as session:
        await front.add(shout)
        for path, headers, status in [(WEBSOCKET_ROUTE, {}, 401), ("/sleep", KEY, 404)]:
            with pytest.raises(aiohttp.WSServerHandshakeError, match=str(status)):
                await session.ws_connect(path, headers=headers)
        for last, code in [("end", 4000), ("die", 1011), (None, 1000)]:
            async with session.ws_connect(WEBSOCKET_ROUTE, headers=KEY) as socket:
                await socket.send_str("hi")
                assert await socket.receive_str() == "HI"
                if last:
                    await socket.send_str(last)
                    assert (await socket.receive()).data == code
        await until(lambda: front.metric(metrics.OPEN) == 0)


async def test_a_grpc_client_is_told_to_use_http():
    async with proxy() as front:
        channel = grpc.aio.insecure_channel(front.ports.grpc_address, [("grpc.enable_http_proxy", 0)])
        async with channel:
            with pytest.raises(grpc.aio.AioRpcError, match=r"(?s)UNIMPLEMENTED.*use HTTP"):
                await stubs.GenerationStub(channel).Generate(pb.GenerateRequest(text="Once")).read()


async def test_a_gateway_that_is_told_to_stop_finishes_its_streams_and_fails_no_kept_connection(tmp_path):
    first = sse({"choices": [{"text": "a"}]})
    finish = asyncio.Event()

    async def answer(request):
        response = await open_stream(request, first)
        if (await request.json()).get("long"):
            await finish.wait()
        await response.write(b"data: [DONE]\n\n")
        return response

    engine = ScriptedVllm(answer)
    async with engine.server, contextlib.AsyncExitStack() as stack:
        process = Beside(tmp_path, "model", "gateway", "--runtime=vllm", f"--engine={engine.address}")
        front = await asyncio.to_thread(stack.enter_context, process)
        kept, streaming, late = [
            await stack.enter_async_context(
                httpx.AsyncClient(base_url=front.url, timeout=None, verify=False, trust_env=False)
            )
            for _ in range(3)
        ]
        await until(lambda: "serves at" in front.stderr)
        assert "connection" not in (await kept.post("/v1/completions", json={})).headers
        async with streaming.stream("POST", "/v1/completions", json={"long": True}) as stream:
            front.process.send_signal(signal.SIGTERM)
            # A poll that came before the signal must leave no connection open.
            while (await late.get("/health", headers={"connection": "close"})).status_code == 200:
                await asyncio.sleep(0.01)
            assert (await late.post("/v1/completions", json={})).status_code == 503
            reply = await kept.post("/v1/completions", json={})
            assert (reply.status_code, reply.headers["connection"]) == (200, "close")
            finish.set()
            assert await stream.aread() == first + b"data: [DONE]\n\n"
        assert await asyncio.to_thread(front.process.wait) == 0
        assert [line["outcome"] for line in logged(front)] == ["stop", "unavailable", "stop", "stop"]
        assert logged(front)[0]["path"] == "/v1/completions" and "Traceback" not in front.stderr
