"""Each limit on a request, passed as far as a body can hold, under a cap on the server's memory."""

import asyncio
import json
import resource
import socket
from contextlib import ExitStack, suppress

import grpc
import httpx
import psutil
import pytest
from starlette.requests import Request

from specfleet_api import generation, metrics
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import GenerationStub
from specfleet_gateway.generator import MAX_REQUEST_BYTES
from specfleet_gateway.openai import body_limits
from specfleet_gateway.openai.errors import error_response
from specfleet_gateway.server.port_limits import PortLimits
from specfleet_gateway.util.reply_buffers import MAX_UNREAD_BYTES
from tests.support.front_end import SMALL_WINDOW
from tests.support.gateway import gateway
from tests.support.http2 import unfinished_calls
from tests.support.server import Server
from tests.support.waiting import eventually

SPARE_BYTES = 256 << 20
USER = {"role": "user", "content": "a"}
TOOL = {"type": "function", "function": {"name": "f"}}


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


def cap(server, spare_bytes=SPARE_BYTES):
    server.complete()
    most = psutil.Process(server.process.pid).memory_info().data + spare_bytes
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (most, resource.RLIM_INFINITY))


@pytest.fixture(scope="module")
def capped(tmp_path_factory, tiny):
    with Server(tmp_path_factory.mktemp("capped"), tiny.target) as server:
        cap(server.wait_ready())
        yield server
        assert server.complete().usage.completion_tokens == 16


@pytest.fixture(scope="module", params=["engine", "gateway"])
def either(request, tmp_path_factory, capped):
    if request.param == "engine":
        yield capped
        return
    with gateway(tmp_path_factory.mktemp("capped"), [capped]) as front:
        cap(front)
        yield front
        assert front.complete().usage.completion_tokens == 16


@pytest.mark.parametrize(
    ("param", "limit", "fields"),
    [
        ("body", "4Mi", lambda: {"prompt": "a" * 60_000_000}),
        ("prompt", "2048", lambda: {"prompt": "a" * 4_000_000}),
        ("prompt", "2048", lambda: {"prompt": [7] * 1_000_000}),
        ("prompt", "128", lambda: {"prompt": [[]] * 1_000_000}),
        ("n", "128", lambda: {"n": 10**9}),
        ("stop", "64", lambda: {"stop": ["a"] * 800_000}),
        ("stop", "1024", lambda: {"stop": "a" * 4_000_000}),
        ("stop_token_ids", "1024", lambda: {"stop_token_ids": [7] * 1_000_000}),
        ("logit_bias", "1024", lambda: {"logit_bias": dict.fromkeys(map(str, range(300_000)), 1)}),
        ("logprobs", "20", lambda: {"logprobs": 10**9}),
        ("messages", "4096", lambda: {"messages": [{}] * 1_000_000}),
        ("tools", "128", lambda: {"messages": [USER], "tools": [TOOL] * 70_000}),
        ("response_format", "65536", lambda: held_to({"enum": [{}] * 1_000_000})),
        ("response_format", "64", lambda: held_to(json.loads('{"items": ' * 200 + "{}" + "}" * 200))),
    ],
)
def test_the_refusal_names_the_field_and_the_limit(either, param, limit, fields):
    body = {"prompt": "a"} | fields()
    reply = either.http.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (413 if param == "body" else 400, param)
    assert limit in error["message"] and len(error["message"]) < 400


def test_a_huge_salt_is_not_paid_for_by_each_choice_and_still_keeps_tenants_apart(either):
    def cached(tenant):
        salt = "a" * 2_000_000 + either.url + tenant
        return either.complete(
            "Salted. " * 80, 1, extra_body={"cache_salt": salt}
        ).usage.prompt_tokens_details.cached_tokens

    assert (cached("1"), cached("2")) == (0, 0)
    assert cached("1") > 500
    assert len(either.complete("a", 1, n=128, extra_body={"cache_salt": "a" * 2_000_000}).choices) == 128


def test_a_body_of_nothing_but_nesting(capped):
    reply = capped.http.post("/v1/completions", content=b"[" * 4_000_000)
    assert (reply.status_code, reply.json()["error"]["message"]) == (400, "the body is nested too deeply")


@pytest.mark.parametrize(
    ("limit", "chat"),
    [
        ("4096", lambda: pb.Chat(messages=[pb.Message()] * 1_000_000)),
        ("4096", lambda: pb.Chat(messages=[pb.Message(tool_calls=[pb.ToolCall()] * 1_000_000)])),
        ("length is 2048", lambda: pb.Chat(messages=[pb.Message(role="user")], tools=json.dumps([{}] * 900_000))),
    ],
)
def test_grpc_has_the_same_limits(capped, limit, chat):
    with pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*{limit}"):
        list(capped.generation.Generate(pb.GenerateRequest(chat=chat())))


@pytest.mark.parametrize("relayed", [False, True])
def test_refused_grpc_requests_do_not_pile_up(capped, relayed):
    request = pb.GenerateRequest(text="a" * 4_000_000)
    calls = capped.generation
    for _ in range(2 * SPARE_BYTES // len(request.text)):
        with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*2048"):
            list(calls.Relay(iter([pb.Relayed(request=request)])) if relayed else calls.Generate(request))


@pytest.mark.parametrize("method", ["Generate", "Relay"])
def test_malformed_grpc_requests_do_not_pile_up(capped, method):
    data = b"\xff" * 4_000_000
    call = capped.channel.stream_stream(f"/specfleet.v1.Generation/{method}")
    for _ in range(2 * SPARE_BYTES // len(data)):
        with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*Error parsing"):
            list(call(iter([data])))


def test_a_schema_of_nothing_but_nesting(capped):
    with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*64 levels"):
        list(capped.generation.Generate(pb.GenerateRequest(text="a", sampling=pb.Sampling(schema="[" * 60_000))))


@pytest.fixture
def flooded(either, capped):
    """A server for a test that fills its buffers. malloc keeps that memory, so later tests get a new cap."""
    yield either
    capped.wait_idle()
    for server in {either, capped}:
        cap(server)


def connect(server):
    url = httpx.URL(server.url)
    return socket.create_connection((url.host, url.port), 60)


def test_stalled_uploads_neither_fill_the_memory_nor_shut_out_other_requests(flooded):
    size = MAX_REQUEST_BYTES
    with ExitStack() as stack:
        uploads = [stack.enter_context(connect(flooded)) for _ in range(2 * SPARE_BYTES // size)]
        for upload in uploads:
            with suppress(ConnectionError):
                upload.sendall(b"POST /tokenize HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n" % size)
                upload.sendall(b" " * (size - 1))
        assert uploads[0].recv(12) == b"HTTP/1.1 429"
        for padding in (0, size - 100):
            assert flooded.http.post("/tokenize", content=b'{"prompt": "a"}' + b" " * padding).status_code == 200
    assert "MemoryError" not in flooded.stderr


@pytest.mark.parametrize("stream", [True, False])
def test_the_logprobs_of_all_choices_are_refused_before_any_is_computed(either, capped, stream):
    computed = capped.metric(metrics.PROMPT_TOKENS)
    body = {"prompt": "a" * 500, "n": 128, "echo": True, "logprobs": 20, "stream": stream}
    reply = either.http.post("/v1/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "logprobs") and "1000000" in reply.text
    assert capped.metric(metrics.PROMPT_TOKENS) == computed


@pytest.mark.full
def test_an_unread_stream_fills_a_fixed_buffer_and_is_disconnected(flooded, capped):
    """Whole, the reply would take 1 GB."""
    generated = capped.metric(metrics.GENERATION_TOKENS)
    with flooded.send_unread(stream=True, n=128, logprobs=20) as unread:
        eventually(lambda: capped.metric(metrics.GENERATION_TOKENS) > generated)
        assert flooded.complete().usage.completion_tokens == 16
        eventually(lambda: not is_connected(flooded, unread))
    capped.wait_idle()
    assert capped.metric(metrics.GENERATION_TOKENS) - generated < 128 * 2000 / 4
    assert "MemoryError" not in flooded.stderr + capped.stderr


@pytest.mark.full
def test_many_unread_grpc_streams_stay_within_the_total(capped):
    """Each fits a buffer of its own. Whole, they would take over 1 GB together."""
    cap(capped, MAX_UNREAD_BYTES + SPARE_BYTES // 2)
    generated = capped.metric(metrics.GENERATION_TOKENS)
    sampling = pb.Sampling(max_tokens=2000, ignore_eos=True, logprobs=20, seed=0)
    request = pb.GenerateRequest(text="Once", sampling=sampling)
    with grpc.insecure_channel(capped.grpc_address, [("grpc.enable_http_proxy", 0), *SMALL_WINDOW]) as channel:
        unread = [GenerationStub(channel).Generate(request) for _ in range(128)]
        eventually(lambda: capped.metric(metrics.GENERATION_TOKENS) > generated)
        assert capped.complete().usage.completion_tokens == 16
        capped.wait_idle()
        assert capped.metric(metrics.GENERATION_TOKENS) - generated < 128 * 2000 / 3
        for call in unread:
            call.cancel()
    assert "MemoryError" not in capped.stderr
    cap(capped)


@pytest.mark.full
def test_more_grpc_connections_than_the_limit_with_handshakes_and_messages_that_never_end(flooded):
    limit = PortLimits().grpc_connections
    host, port = flooded.grpc_address.split(":")
    flooded.generation.Tokenize(pb.GenerateRequest(text="a"))
    with ExitStack() as stack:
        stalled = stack.enter_context(socket.create_connection((host, int(port)), 60))
        stalled.sendall(unfinished_calls(500, "/specfleet.v1.Generation/Relay"))
        flood = [stack.enter_context(socket.create_connection((host, int(port)), 60)) for _ in range(limit + 200)]
        assert flooded.generation.Tokenize(pb.GenerateRequest(text="a")).ids
        assert flooded.complete().usage.completion_tokens == 16
        assert psutil.Process(flooded.process.pid).num_fds() < limit + 100
        received = b""
        while b"arriving too slowly" not in received:
            received += stalled.recv(1 << 16) or pytest.fail("the connection has closed")
        for silent in flood:
            with suppress(ConnectionError):
                while silent.recv(1 << 16):  # This times out unless the server closes it.
                    pass
    assert "MemoryError" not in flooded.stderr


def is_connected(server, client):
    connections = psutil.Process(server.process.pid).net_connections()
    return any(each.raddr and each.raddr.port == client.getsockname()[1] for each in connections)


@pytest.mark.full
def test_more_connections_than_the_limit_with_headers_that_never_end(flooded):
    limit = PortLimits().http_connections  # This also raises the test's own limit on descriptors.
    with ExitStack() as stack:
        flood = []
        for _ in range(limit + 500):
            flood.append(stack.enter_context(connect(flooded)))
            flood[-1].sendall(b"GET /livez HTTP/1.1\r\nHost: test\r\nX-Long: " + b"a" * 8000)
        for path in ("/livez", "/health", "/metrics"):
            assert httpx.get(flooded.url + path, timeout=60, trust_env=False).status_code == 200
        assert psutil.Process(flooded.process.pid).num_fds() < limit + 100
        assert flooded.complete().usage.completion_tokens == 16
        assert flood[-1].recv(12) == b"HTTP/1.1 408"
    assert "MemoryError" not in flooded.stderr


@pytest.mark.full
def test_connections_stay_within_a_low_limit_on_descriptors(tmp_path, capped):
    limited = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 256)); import specfleet_cli.__main__"
    with gateway(tmp_path, [capped], python=("-c", limited)) as front, ExitStack() as stack:
        cap(front)
        host, port = front.grpc_address.split(":")
        for _ in range(300):
            stack.enter_context(connect(front))
            stack.enter_context(socket.create_connection((host, int(port)), 60))
        reply = httpx.post(f"{front.url}/v1/completions", json={"prompt": "a"}, timeout=60, trust_env=False)
        assert reply.status_code == 200


def test_headers_without_an_end_are_refused(either):
    with connect(either) as client:
        client.sendall(b"GET /livez HTTP/1.1\r\nHost: test\r\nX-Long: " + b"a" * (16 << 10))
        assert client.recv(12) == b"HTTP/1.1 400"


async def test_a_body_that_stalls_is_given_up():
    request = Request({"type": "http", "headers": []}, asyncio.Event().wait)
    with pytest.raises(generation.InvalidRequest) as caught:
        async with body_limits.BodyReader(timeout_s=0.01).read(request):
            pytest.fail("the body has not arrived")
    assert error_response(caught.value).status_code == 408


def test_a_grammar_that_fails_in_mid_reply_names_its_parameter(either):
    array = {"type": "array", "minItems": 200_000, "items": {"const": 0}}
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}, "b": array}, "required": ["a", "b"]}
    body = {"prompt": "a", "max_tokens": 100, "seed": 1} | held_to(schema)
    whole = either.http.post("/v1/completions", json=body)
    assert whole.status_code == 400 and whole.json()["error"]["param"] == "response_format"
    streamed = either.http.post("/v1/completions", json=body | {"stream": True})
    assert streamed.status_code == 200
    assert json.loads(streamed.text.rpartition("data: ")[2])["error"]["param"] == "response_format"
    request = pb.GenerateRequest(text="a", sampling=pb.Sampling(max_tokens=100, seed=1, schema=json.dumps(schema)))
    with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
        list(either.generation.Generate(request))
