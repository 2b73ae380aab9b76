"""Admission, slow clients and clients that leave. The shared server runs four requests and queues two."""

from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing

import grpc
import openai
import pytest

from specfleet_api import metrics
from tests.support.server import Server, greedy
from tests.support.waiting import eventually


def open_request(server, kind):
    """Starts a long request, and returns the function that abandons it."""
    if kind == "grpc":
        return server.generation.Generate(greedy("Once", 2000)).cancel
    return server.send_unread(stream=kind == "streamed").close


def burst(server, stack, count, prompt="Once", max_tokens=2000):
    """Opens streams all at once. Returns those that were admitted and the errors of the others.

    Each prompt begins differently, so a late one finds no pages to share.
    """

    def attempt(number):
        try:
            return stack.enter_context(server.complete(f"{number}{prompt}", max_tokens, stream=True))
        except openai.RateLimitError as error:
            return error

    with ThreadPoolExecutor(count) as pool:
        results = list(pool.map(attempt, range(count)))
    errors = [result for result in results if isinstance(result, Exception)]
    return [result for result in results if result not in errors], errors


@pytest.mark.parametrize("kind", ["streamed", "whole", "grpc"])
def test_a_running_request_stops_within_a_step_of_its_client_leaving(server, kind):
    with server.gate("slow"):
        leave = open_request(server, kind)
        eventually(lambda: server.metric(metrics.KV_USAGE) > 0)
        with server.gate("step"):
            server.wait_held()
            before = server.metric(metrics.GENERATION_TOKENS)
            server.abandon(leave)
        server.wait_idle()
    assert server.metric(metrics.GENERATION_TOKENS) - before <= server.metric(metrics.K) + 1


@pytest.mark.parametrize("kind", ["streamed", "whole", "grpc"])
def test_a_waiting_request_leaves_the_queue_with_its_client(server, kind):
    finished = server.metric(metrics.REQUEST_SUCCESS)
    with server.gate("slow"), ExitStack() as stack:
        burst(server, stack, 4)
        leave = open_request(server, kind)
        eventually(lambda: server.metric(metrics.WAITING) == 1)
        leave()
        eventually(lambda: server.metric(metrics.WAITING) == 0)
        assert server.metric(metrics.RUNNING) == 4
    server.wait_idle()
    assert server.metric(metrics.REQUEST_SUCCESS) == finished


def test_a_burst_fills_the_batch_and_the_queue_exactly(server):
    with server.gate("slow"), ExitStack() as stack:
        streams, errors = burst(server, stack, 16)
        assert (len(streams), server.metric(metrics.RUNNING), server.metric(metrics.WAITING)) == (6, 4, 2)
        assert {(error.code, error.response.headers["retry-after"]) for error in errors} == {("overloaded", "1")}
        assert server.generation.Generate(greedy("a", 1)).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    server.wait_idle()
    assert server.complete().usage.completion_tokens == 16


def test_the_tokenizer_has_a_bounded_queue(server):
    with ThreadPoolExecutor(7) as pool:
        with server.gate("encode"):
            calls = [pool.submit(server.http.post, "/tokenize", json={"prompt": "Once"}) for _ in range(7)]
            assert next(as_completed(calls, timeout=30)).result().status_code == 429
        assert sorted(call.result().status_code for call in calls) == [200] * 6 + [429]
    assert server.complete().usage.completion_tokens == 16


def test_with_no_queue_an_idle_engine_serves_and_a_full_pool_refuses(tmp_path, tiny):
    with Server(tmp_path, tiny.target, "--max-queue=0", "--kv-size=1Mi", "--max-model-len=1500") as server:
        server.wait_ready()
        assert [server.complete().usage.completion_tokens for _ in range(5)] == [16] * 5
        # The batch has room for all, but the pool for only one of these prompts.
        prompt = "a" * int(server.metric(metrics.KV_CAPACITY) * 0.55)
        with server.gate("linger"), ExitStack() as stack:
            streams, errors = burst(server, stack, 6, prompt)
            assert (len(streams), len(errors), server.metric(metrics.WAITING)) == (1, 5, 0)
            assert server.complete(max_tokens=2).usage.completion_tokens == 2


def test_a_client_that_reads_nothing_holds_up_nobody(server):
    finished = server.metric(metrics.REQUEST_SUCCESS)
    with closing(server.send_unread(stream=True)) as connection:
        assert server.complete().usage.completion_tokens == 16
        eventually(lambda: server.metric(metrics.REQUEST_SUCCESS) == finished + 2)
        server.wait_idle()
        connection.settimeout(60)
        with connection.makefile("rb") as lines:
            assert b"data: [DONE]\n" in lines
