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
from specfleet_api.policy import K_LIMIT
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.resource import REPLICA_LIMIT
from specfleet_api.settings import STUCK_S, EngineSettings, GatewaySettings
from specfleet_gateway.generator import MAX_REQUEST_BYTES
from specfleet_gateway.openai import body_limits, requests
from specfleet_gateway.openai.errors import error_response
from specfleet_gateway.router.main import STALLED_S
from specfleet_gateway.router.router import MAX_OPEN_BYTES
from specfleet_operator.alerts.receiver import BODY_LIMIT_BYTES, OPEN_LIMIT_BYTES
from specfleet_operator.alerts.store import KEPT_ALERTS
from tests.support.gateway import gateway
from tests.support.paths import ROOT
from tests.support.server import Server, eventually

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
    request, calls = pb.GenerateRequest(text="a" * 4_000_000), capped.generation
    for _ in range(2 * SPARE_BYTES // len(request.text)):
        with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*2048"):
            list(calls.Relay(iter([pb.Relayed(request=request)])) if relayed else calls.Generate(request))


@pytest.mark.parametrize("method", ["Generate", "Relay"])
def test_malformed_grpc_requests_do_not_pile_up(capped, method):
    data, call = b"\xff" * 4_000_000, capped.channel.stream_stream(f"/specfleet.v1.Generation/{method}")
    for _ in range(2 * SPARE_BYTES // len(data)):
        with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*Error parsing"):
            list(call(iter([data])))


def test_a_schema_of_nothing_but_nesting(capped):
    with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*64 levels"):
        list(capped.generation.Generate(pb.GenerateRequest(text="a", sampling=pb.Sampling(schema="[" * 60_000))))


def test_stalled_uploads_neither_fill_the_memory_nor_shut_out_small_requests(either):
    def post(padding):
        return either.http.post("/tokenize", content=b'{"prompt": "a"}' + b" " * padding)

    url, size = httpx.URL(either.url), MAX_REQUEST_BYTES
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


async def test_a_body_that_stalls_is_given_up(monkeypatch):
    monkeypatch.setattr(body_limits, "BODY_S", 0.01)
    request = Request({"type": "http", "headers": []}, asyncio.Event().wait)
    with pytest.raises(generation.InvalidRequest) as caught:
        await body_limits.BodyReader().read(request)
    assert error_response(caught.value).status_code == 408


@pytest.mark.parametrize(
    ("row", "limits"),
    [
        ("Body or gRPC", [MAX_REQUEST_BYTES >> 20]),
        ("Requests that run", [EngineSettings.max_sequences]),
        ("Requests that wait |", [EngineSettings.max_queue]),
        ("Open requests", [GatewaySettings.max_streams, MAX_OPEN_BYTES >> 20]),
        ("Requests that wait for", [GatewaySettings.max_held]),
        ("Time for which they wait", [GatewaySettings.hold_timeout]),
        ("Time for which an HTTP", [STALLED_S]),
        ("An alert body", [BODY_LIMIT_BYTES >> 20]),
        ("Messages", [requests.MAX_MESSAGE_PARTS]),
        ("Time for the body", [body_limits.BODY_S]),
        ("Bodies that are still", [body_limits.MAX_ARRIVING_BYTES >> 20, body_limits.SMALL_BODY_BYTES >> 10]),
        ("Open alert bodies", [OPEN_LIMIT_BYTES >> 20]),
        ("Tools", [generation.MAX_TOOLS]),
        ("Choices", [requests.MAX_CHOICES]),
        ("Stop strings", [generation.MAX_STOPS, generation.MAX_STOP_CHARS]),
        ("Tokens in", [generation.MAX_LISTED_TOKENS]),
        ("Alternatives", [generation.MAX_TOP_LOGPROBS]),
        ("Log probabilities", [generation.MAX_LOGPROBS]),
        ("A JSON schema", [generation.MAX_SCHEMA_CHARS, generation.MAX_JSON_DEPTH]),
        ("Time in one step", [STUCK_S]),
        ("Depth of a draft", [K_LIMIT]),
        ("Alerts kept", [KEPT_ALERTS]),
        ("Replicas |", [REPLICA_LIMIT]),
    ],
)
def test_the_page_has_the_limits_in_force(row, limits):
    page = (ROOT / "docs/limits.md").read_text().partition("\n## ")[0]
    [line] = [line for line in page.splitlines() if f"| {row}" in line]
    assert {str(limit) for limit in limits} <= set(line.replace(",", "").split())
