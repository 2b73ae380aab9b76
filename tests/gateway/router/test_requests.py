"""Through a gateway, a client meets what it would meet at an engine."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from specfleet_api import metrics
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto import specfleet_pb2_grpc as stubs
from specfleet_api.settings import EXIT_CANNOT_START, TRACES_ENV
from tests.support.gateway import busy, engines, gateway, logged, tuned_gateway
from tests.support.metric_names import GATEWAYS
from tests.support.server import ENV, greedy
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(tmp_path_factory, tiny):
    flags = [f"--draft={tiny.draft}", "--max-sequences=2", "--max-queue=0"]
    with engines(tmp_path_factory.mktemp("engines"), 2, tiny.target, *flags) as started:
        yield [engine.wait_ready() for engine in started]


@pytest.fixture(scope="module")
def front(tmp_path_factory, pair):
    with gateway(tmp_path_factory.mktemp("gateway"), pair, "--alias=chat") as started:
        yield started


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    return reply.status_code, {key: value for key, value in reply.json().items() if key not in ("id", "created")}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Once", "seed": -3, "top_k": 9, "top_p": 0.9, "max_tokens": 40, "stop": "zz"}),
        ("/v1/completions", {"prompt": [5, 6, 7], "temperature": 0}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "é"}], "seed": 0, "max_tokens": 9}),
        ("/tokenize", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/detokenize", {"tokens": [40, 41]}),
        ("/detokenize", {"tokens": [4000]}),
        ("/v1/completions", {"prompt": ""}),
        ("/v1/completions", {"prompt": []}),
        ("/v1/completions", {"prompt": "x" * 3000}),
        ("/v1/completions", {"prompt": "a", "model": "other"}),
    ],
)
def test_replies_and_refusals_are_the_engines(front, pair, path, body):
    assert post(front, path, **body, cache_salt="own") == post(pair[0], path, **body)


@pytest.mark.parametrize("token", [-1, 2**40, 10**30])
def test_a_token_that_no_message_can_carry_is_named(front, token):
    for path, field in (("/v1/completions", "prompt"), ("/detokenize", "tokens")):
        status, reply = post(front, path, **{field: [token]})
        assert (status, reply["error"]["param"]) == (400, field) and str(token) in reply["error"]["message"]


def test_grpc_streams_and_resumes(front, pair):
    whole = list(front.generation.Generate(greedy("Once", 30)))
    tokens = [token for reply in whole for token in reply.token_ids]
    assert "".join(reply.text for reply in whole) == pair[0].complete(max_tokens=30).choices[0].text
    rest = front.generation.Generate(greedy("Once", 30, generated=tokens[:9], fingerprint=whole[0].fingerprint))
    assert [token for reply in rest for token in reply.token_ids] == tokens[9:]
    with pytest.raises(grpc.RpcError) as refusal:
        list(front.generation.Generate(greedy("Once", 30, fingerprint="other")))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_any_gateway_finds_the_engine_that_holds_a_prefix(tmp_path, front, pair):
    prompts = [f"Story {number}. " * 60 for number in range(6)]
    for number, prompt in enumerate(prompts):
        pair[number % 2].complete(prompt, 1)

    def cached(server, prompt, **body):
        return server.complete(f"{prompt}and then", 1, extra_body=body).usage.prompt_tokens_details.cached_tokens

    with gateway(tmp_path, pair) as newcomer:
        assert all(cached(server, prompt) > 500 for server in (newcomer, front) for prompt in prompts)
    assert cached(front, prompts[0], cache_salt="other") == 0


def test_an_engine_says_when_a_prefix_has_left_its_cache(pair):
    reports = stubs.ReplicaStub(pair[0].channel).Watch(pb.Empty(), timeout=120)
    pair[0].complete("The first. " * 60, 1)
    held = set(eventually(lambda: next(reports).gained))
    for number in range(20):  # the pool holds 32,768 tokens
        pair[0].complete(f"{number:5}" * 400, 1)
    eventually(lambda: held.difference_update(next(reports).lost) or not held)
    reports.cancel()


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_the_engine(front, pair, stream):
    with pair[0].gate("slow"), pair[1].gate("slow"):
        with front.send_unread(stream=stream):
            engine = busy(pair)
            finished = engine.metric(metrics.REQUEST_SUCCESS)
        engine.wait_idle()
    assert engine.metric(metrics.REQUEST_SUCCESS) == finished
    eventually(lambda: front.metric(metrics.OPEN) == 0)


def test_a_request_that_raises_is_not_tried_again(front, pair):
    with pair[0].gate("poison"), pair[1].gate("poison"):
        reply = front.http.post("/v1/completions", json={"prompt": "a", "top_k": 13})
        assert (reply.status_code, reply.json()["error"]["code"]) == (500, "request_failed")
        assert front.metric(metrics.RESUMED) == 0 and front.complete().usage.completion_tokens == 16


def test_a_full_fleet_answers_429(front, pair):
    with pair[0].gate("slow"), pair[1].gate("slow"):
        streams = [front.complete(max_tokens=2000, stream=True) for _ in range(4)]
        with pytest.raises(openai.RateLimitError) as refusal:
            front.complete()
        for stream in streams:
            stream.close()
    assert refusal.value.response.headers["retry-after"] == "1"
    eventually(lambda: not any(engine.metric(metrics.RUNNING) for engine in pair))


def test_a_client_that_reads_nothing_holds_up_nobody(front):
    with front.send_unread(stream=True, max_tokens=2000):
        eventually(lambda: front.metric(metrics.OPEN) == 1)
        assert front.complete(max_tokens=50).usage.completion_tokens == 50
        assert front.metric(metrics.OPEN) == 1
    eventually(lambda: front.metric(metrics.OPEN) == 0)


@pytest.mark.parametrize("given", [b"r" * 129, b"two\twords", b"\x9b2J"])
def test_a_request_id_that_is_long_or_not_printable_is_replaced(front, given):
    reply = front.http.post("/v1/completions", json={"prompt": "a"}, headers={"x-request-id": given})
    assert reply.headers["x-request-id"] == reply.json()["id"]
    eventually(lambda: reply.json()["id"] in [line["request_id"] for line in logged(front)])


def test_a_reply_with_too_many_logprobs_has_to_be_streamed(tmp_path, pair):
    with tuned_gateway(tmp_path, pair, max_logprobs=30) as front:
        assert len(front.complete(max_tokens=10, logprobs=2).choices[0].logprobs.tokens) == 10
        with pytest.raises(openai.BadRequestError, match="over 30 logprobs; stream it"):
            front.complete(max_tokens=11, logprobs=2)
        events = front.complete(max_tokens=11, logprobs=2, stream=True)
        assert sum(len(event.choices[0].logprobs.tokens) for event in events) == 11


def test_a_client_that_stays_and_reads_nothing_is_disconnected(tmp_path, pair):
    with tuned_gateway(tmp_path, pair, stalled_s=1) as front, front.send_unread(stream=True) as unread:
        port = unread.getsockname()[1]
        process = psutil.Process(front.process.pid)

        def connected():
            return any(each.raddr and each.raddr.port == port for each in process.net_connections())

        eventually(lambda: logged(front) or front.metric(metrics.OPEN))
        eventually(lambda: not connected())
        eventually(lambda: front.metric(metrics.OPEN) == 0)


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.batches = []

    def Export(self, request, context):
        self.batches.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()

    @property
    def spans(self):
        scopes = (scope for batch in self.batches for each in batch.resource_spans for scope in each.scope_spans)
        return {span.name: span for scope in scopes for span in scope.spans}


def test_a_key_a_trace_and_a_request_id_reach_the_engine_and_the_prompt_is_not_recorded(tmp_path, tiny):
    collector = Collector()
    server = grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    env = {TRACES_ENV: f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    env |= {"SPECFLEET_API_KEY": "key\n", "no_grpc_proxy": "127.0.0.1"}
    server.start()
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = {"x-request-id": "order-17", "traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
    with (
        engines(tmp_path, 1, tiny.target, f"--draft={tiny.draft}", "--log-requests", env=env) as (engine,),
        gateway(tmp_path, [engine], env=env) as front,
    ):
        assert front.http.post("/v1/completions", json={"prompt": "a"}).status_code == 401
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(stubs.ReplicaStub(engine.channel).Watch(pb.Empty()))
        body = {"prompt": "secret words", "max_tokens": 30, "temperature": 0, "ignore_eos": True}
        reply = front.http.post("/v1/completions", json=body, headers=headers | {"authorization": "Bearer key"})
        assert reply.headers["x-request-id"] == "order-17"
        eventually(lambda: collector.spans.keys() == {"request", "route", "generate", "queue", "prefill", "decode"})
        lines = eventually(lambda: len(both := logged(front) + logged(engine)) == 2 and both)
    server.stop(0)
    spans = collector.spans
    assert {span.trace_id.hex() for span in spans.values()} == {trace}
    for child, parent in (("generate", "request"), ("queue", "generate"), ("decode", "generate")):
        assert spans[child].parent_span_id == spans[parent].span_id
    decode = {each.key: each.value.int_value for each in spans["decode"].attributes}
    assert decode["specfleet.draft_tokens"] >= decode["specfleet.accepted_tokens"] > 0
    for line in lines:
        assert (line["request_id"], line["trace_id"], line["outcome"]) == ("order-17", trace, "length")
    assert "secret" not in f"{collector.batches}{lines}{front.stderr}{engine.stderr}"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "name the engines"),
        (["--engine=http://127.0.0.1:1"], "--engine takes HOST:PORT"),
        (["--deployment=chat"], "NAMESPACE/NAME"),
        (["--deployment=team/chat", "--kubeconfig=/absent"], "/absent does not exist"),
        (["--engine=127.0.0.1:1", "--max-streams=0"], "--max-streams must be from 1"),
    ],
)
def test_flags_that_cannot_work_are_named(flags, message):
    command = [sys.executable, "-m", "specfleet_cli", "gateway", *flags]
    done = subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=120)
    assert done.returncode == EXIT_CANNOT_START and message in done.stderr.splitlines()[-1]


def test_every_metric_of_the_gateway_is_exported(front):
    exported = {sample.name for sample in front.samples() if sample.name.startswith("specfleet_")}
    assert exported == GATEWAYS - {metrics.SPLIT}, "that one has series only during a canary"
