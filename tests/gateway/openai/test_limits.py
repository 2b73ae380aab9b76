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

from specfleet_api import generation
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_gateway.generator import MAX_REQUEST_BYTES
from specfleet_gateway.openai import body_limits
from specfleet_gateway.openai.errors import error_response
from tests.support.gateway import gateway
from tests.support.server import Server
from tests.support.waiting import eventually

SPARE_BYTES = 256 << 20
USER = {"role": "user", "content": "a"}
TOOL = {"type": "function", "function": {"name": "f"}}


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


def cap(server):
    server.complete()
    most = psutil.Process(server.process.pid).memory_info().data + SPARE_BYTES
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (most, most))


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
        ("at most 2048", lambda: pb.Chat(messages=[pb.Message(role="user")], tools=json.dumps([{}] * 900_000))),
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


def test_stalled_uploads_neither_fill_the_memory_nor_shut_out_small_requests(either):
    def post(padding):
        return either.http.post("/tokenize", content=b'{"prompt": "a"}' + b" " * padding)

    url = httpx.URL(either.url)
    size = MAX_REQUEST_BYTES
    with ExitStack() as stack:
        for _ in range(2 * SPARE_BYTES // size):
            upload = stack.enter_context(socket.create_connection((url.host, url.port), 60))
            with suppress(ConnectionError):
                upload.sendall(b"POST /tokenize HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n" % size)
                upload.sendall(b" " * (size - 1))
        eventually(lambda: post(size - 100).status_code == 429)
        assert post(60_000).status_code == 200
    eventually(lambda: post(size - 100).status_code == 200)
    assert "MemoryError" not in either.stderr


def test_headers_without_an_end_are_refused(either):
    url = httpx.URL(either.url)
    with socket.create_connection((url.host, url.port), 60) as client:
        client.sendall(b"GET /livez HTTP/1.1\r\nHost: test\r\nX-Long: " + b"a" * (16 << 10))
        assert client.recv(12) == b"HTTP/1.1 400"


async def test_a_body_that_stalls_is_given_up():
    request = Request({"type": "http", "headers": []}, asyncio.Event().wait)
    with pytest.raises(generation.InvalidRequest) as caught:
        await body_limits.BodyReader(timeout_s=0.01).read(request)
    assert error_response(caught.value).status_code == 408
