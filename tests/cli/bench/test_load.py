import asyncio
from itertools import pairwise

import pytest
from aiohttp import web
from scipy import stats

from specfleet_api.generation import Message
from specfleet_cli.bench.client import Client, proxy_for, root_url
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.load import arrival_times, closed_loop, poisson
from specfleet_cli.bench.prompts import Prompt
from specfleet_cli.bench.request import RequestOptions, RequestResult
from tests.support.bench_server import END, TOKEN, USAGE, WHOLE, fake_server, never, stream

PROMPTS = [Prompt(f"Prompt {'x' * n}", group=str(n)) for n in range(6)]


async def run(url, prompts=PROMPTS[:1], concurrency=1, api_key=None, **options):
    async with Client(url, api_key) as client:
        return await closed_loop(client, prompts, RequestOptions(await client.first_model(), **options), concurrency)


def most_in_flight(results):
    return max(sum(other.sent_at <= r.sent_at < other.ended_at for other in results) for r in results)


async def test_results_match_the_servers_own_replies(server):
    done = await run(server.url, PROMPTS, 2, max_tokens=12, ignore_eos=True, chat=False, temperature=0.8, seed=5)
    assert [result.prompt for result in done.results] == PROMPTS
    assert most_in_flight(done.results) == 2
    for index, result in enumerate(done.results):
        whole = server.complete(result.prompt.content, 12, temperature=0.8, seed=5 + index)
        assert result.text == whole.choices[0].text
        assert (result.prompt_tokens, result.output_tokens) == (whole.usage.prompt_tokens, 12)
        assert result.sent_at < result.first_token_at <= result.last_token_at <= result.ended_at
    assert done.tokens_per_s == 72 / done.duration_s


async def test_text_and_messages_make_the_same_chat(server):
    prompts = [Prompt("Hi"), Prompt((Message("user", "Hi"),))]
    text, chat = (await run(f"{server.url}/v1/", prompts, max_tokens=8)).succeeded
    assert (text.text, text.prompt_tokens) == (chat.text, chat.prompt_tokens)
    assert text.prompt_tokens > len("Hi")


@pytest.mark.parametrize("load", [closed_loop, poisson])
async def test_nothing_holds_requests_back_from_a_server_that_stalls(load):
    everyone = asyncio.Barrier(130)  # aiohttp's default cap is 100

    async def reply(_):
        await everyone.wait()
        return stream(*WHOLE)

    async with fake_server(reply) as slow, Client(slow.url) as client:
        done = await load(client, PROMPTS[:1] * 130, RequestOptions("fake", timeout_s=60), 1000)
    assert len(done.succeeded) == 130


def test_arrivals_are_poisson_and_follow_the_seed():
    times = arrival_times(2000, 4, seed=1)
    assert stats.kstest([b - a for a, b in pairwise(times)], "expon", args=(0, 1 / 4)).pvalue > 0.01
    assert times == arrival_times(2000, 4, seed=1) != arrival_times(2000, 4, seed=2)


async def test_each_request_has_its_own_salt_and_the_extra_fields():
    async with fake_server(lambda _: stream(*WHOLE)) as spy:
        await run(spy.url, PROMPTS, api_key="key", extra={"top_k": 3, "temperature": None})
        await run(spy.url, cache_salt=False)
    *salted, (_, unsalted) = spy.seen
    assert len({body["cache_salt"] for _, body in salted}) == len(PROMPTS)
    headers, body = salted[0]
    assert (headers["Authorization"], body["top_k"], "temperature" in body) == ("Bearer key", 3, False)
    assert [set(message) for message in body["messages"]] == [{"role", "content"}]
    assert not {"cache_salt", "ignore_eos", "seed"} & set(unsalted)


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (lambda _: web.json_response({"error": {"message": "full\x1b"}}, status=429), "HTTP 429: full"),
        (lambda _: web.Response(status=502), "HTTP 502: Bad Gateway"),
        (lambda _: web.json_response({}), "the reply is not a stream of events (its type is application/json)"),
        (lambda _: stream(TOKEN, USAGE), "the stream ended before the reply did"),
        (lambda _: stream(TOKEN, {"error": {"message": "oops"}}, "[DONE]"), "error in the stream: oops"),
        (lambda _: stream("{broken"), "not a completion event: {broken"),
        (lambda _: stream([1]), "not a completion event: [1]"),
    ],
)
async def test_a_failure_is_named_and_counts_no_tokens(reply, error):
    async with fake_server(reply) as broken:
        [result] = (await run(broken.url)).results
    assert (result.error, result.output_tokens, result.ttft_s, result.tpot_s) == (error, 0, None, None)


async def test_a_request_times_out():
    async with fake_server(lambda _: never()) as silent:
        assert (await run(silent.url, timeout_s=0.05)).results[0].error == "not finished after 0.05 s"


async def test_a_server_without_usage_stops_the_run():
    async with fake_server(lambda number: never() if number else stream(TOKEN, END, "[DONE]")) as mute:
        with pytest.raises(BenchError, match="no `usage`"):
            await run(mute.url, PROMPTS, 3)


async def test_an_opener_is_no_token_and_done_is_optional():
    opener = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
    only = {"choices": [{"delta": {"content": "x" * 300_000}, "finish_reason": "length"}]}
    async with fake_server(lambda _: stream(opener, only, USAGE)) as other:
        [result] = (await run(other.url)).succeeded
    assert (result.output_tokens, result.first_token_at, result.tpot_s) == (7, result.last_token_at, None)


def test_latencies_follow_their_definitions():
    result = RequestResult(PROMPTS[0], sent_at=10, first_token_at=12, last_token_at=15, output_tokens=7)
    assert (result.ttft_s, result.tpot_s) == (2, 0.5)


async def test_loopback_never_goes_through_a_proxy(monkeypatch):
    async with (
        fake_server(lambda _: stream(*WHOLE)) as target,
        fake_server(lambda _: web.Response(status=502)) as proxy,
    ):
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url)
        assert (await run(target.url)).succeeded
    assert not any(proxy_for(f"http://{host}:1") for host in ("localhost", "127.9.9.9", "[::1]", "0.0.0.0"))
    assert proxy_for("http://llm.invalid") == proxy.url


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_a_url_may_end_in_v1(tail):
    assert root_url(f"localhost:8000{tail}") == "http://localhost:8000"
    assert root_url(f"https://localhost/llm{tail}") == "https://localhost/llm"


@pytest.mark.parametrize("url", ["", "ftp://localhost", "localhost:port", "http://me:secret@localhost", "localhost?a"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(BenchError, match="the URL"):
        root_url(url)
