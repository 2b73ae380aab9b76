"""An endpoint in front of real bundled engines. The engine's own replies and counters are the oracle."""

import asyncio
import json
import re
import signal

import pytest

from specfleet_api import metrics
from tests.support.endpoint_process import NOWHERE, bundled, tenant, vllm
from tests.support.front_end import until
from tests.support.gateway import busy, engines

pytestmark = pytest.mark.slow

CHAT = {"messages": [{"role": "user", "content": "Once"}], "max_tokens": 6, "temperature": 0}
TEXTS = {"prompt": ["Once", "Twice upon"], "n": 3, "max_tokens": 5, "seed": 1, "ignore_eos": True}
REQUESTS = [
    ("/v1/chat/completions", CHAT),
    ("/v1/completions", TEXTS),
    ("/v1/messages", CHAT),
    ("/v1/responses", {"input": "Once", "max_output_tokens": 6, "temperature": 0}),
]
_VARYING = re.compile(r'"(\w*id|created\w*|completed_at|cached_tokens|\w*input_tokens)": ?("[^"]*"|\d+)')


@pytest.fixture(params=["grpc", *(pytest.param(way, marks=pytest.mark.full) for way in ("http", "spilled"))])
async def endpoint(request, lab, server):
    if request.param == "http":  # As while its runtime changes.
        return await lab.endpoint(vllm("chat", server.url.removeprefix("http://")))
    if request.param == "grpc":
        return await lab.endpoint(bundled("chat", server))
    far = await lab.endpoint(bundled("chat", server), tenants=[tenant("near")])
    return await lab.endpoint(bundled("chat", NOWHERE), spillover=[{"url": far.url, "apiKey": "near-key"}])


def counts_of(usage):
    prompt = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
    return [sum(usage.get(name, 0) for name in names) for names in (prompt, ("completion_tokens", "output_tokens"))]


def stream_text(reply):
    """Returns the text of each choice, and whether any event has usage."""
    events = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
    texts = {}
    for choice in (choice for event in events for choice in event.get("choices", ())):
        texts[choice["index"]] = texts.get(choice["index"], "") + (choice.get("text") or "")
    return texts, {(bool(event.get("usage")), bool(event.get("choices")), tuple(event)) for event in events}


async def test_every_api_is_metered_as_the_engine_counts_and_answers_as_the_engine_does(endpoint, server):
    expected = [0, 0]
    for path, body in REQUESTS:
        direct = server.http.post(path, json=body)
        whole = await endpoint.post(path, model="chat", **body)
        assert _VARYING.sub("", whole.text) == _VARYING.sub("", direct.text)
        options = [{}, {"stream_options": {"include_usage": True}}] if "completions" in path else [{}]
        for more in options:
            streamed = await endpoint.post(path, model="chat", stream=True, **body | more)
            assert stream_text(streamed) == stream_text(server.http.post(path, json=body | more | {"stream": True}))
        counts = counts_of(direct.json()["usage"])
        expected = [total + (1 + len(options)) * count for total, count in zip(expected, counts, strict=True)]
        assert await endpoint.used_tokens() == expected
    for path, body in (
        ("/tokenize", {"prompt": "Once"}),
        ("/v1/messages/count_tokens", {"messages": CHAT["messages"]}),
    ):
        assert (await endpoint.post(path, model="chat", **body)).json() == server.http.post(path, json=body).json()
    assert (await endpoint.post(model="chat", prompt="Once", temperature=9)).status_code == 400
    assert await endpoint.used_tokens() == expected
    assert await endpoint.metric(metrics.ENDPOINT_ESTIMATED_TOKENS) == 0
    assert await endpoint.metric(f"{metrics.ENDPOINT_FIRST_TOKEN}_count") >= 6


async def test_no_tenant_has_another_s_cache_hits(endpoint, request):
    prompt = f"{request.node.callspec.id} is how this prompt travels. " * 4

    async def cached_tokens(name):
        reply = await endpoint.post(by=name, model="chat", prompt=prompt, max_tokens=1)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [bool(await cached_tokens(name)) for name in "aabb"] == [False, True, False, True]


@pytest.mark.full
async def test_a_client_that_leaves_pays_for_what_was_made(endpoint, server):
    prompt_tokens = len(server.http.post("/tokenize", json={"prompt": "Once"}).json()["tokens"])
    before = server.metric(metrics.GENERATION_TOKENS)
    with server.gate("slow"):
        async with endpoint.stream(model="chat", prompt="Once", n=2, max_tokens=900, ignore_eos=True) as stream:
            lines = stream.aiter_lines()
            for _ in range(2 * 6):
                await anext(lines)
        counted = await endpoint.used_tokens()
    await asyncio.to_thread(server.wait_idle)
    assert counted[0] == prompt_tokens
    assert 6 <= counted[1] <= server.metric(metrics.GENERATION_TOKENS) - before
    assert await endpoint.metric(metrics.ENDPOINT_REQUESTS, outcome="cancelled") == 1


@pytest.mark.full
async def test_a_client_that_leaves_before_its_first_token_pays_for_its_prompt(lab, server):
    endpoint = await lab.endpoint(bundled("chat", server), tenants=[tenant("a", priority=1), tenant("b")])
    prompt = "A prompt that waits."
    prompt_tokens = len(server.http.post("/tokenize", json={"prompt": prompt}).json()["tokens"])
    with server.gate("slow"):
        # These take all of the engine's places, so the next request is admitted and waits.
        async with endpoint.stream(by="b", prompt="Once", n=4, max_tokens=900, ignore_eos=True):
            async with endpoint.stream(prompt=prompt):
                pass
            await until(lambda: endpoint.state.surroundings.shares.requests.total == 1)
            assert await endpoint.metric(metrics.ENDPOINT_PROMPT_TOKENS) == prompt_tokens
            assert await endpoint.metric(metrics.ENDPOINT_REPLY_TOKENS) == 0
    await asyncio.to_thread(server.wait_idle)


@pytest.mark.full
async def test_prefixes_route_by_tenant_and_a_stream_outlives_its_engine(lab, tmp_path, tiny):
    with engines(tmp_path, 2, tiny.target) as pair:
        for each in pair:
            each.wait_ready()
        endpoint = await lab.endpoint(bundled("chat", *pair))
        replicas = endpoint.state.catalog.members["chat"].backend.fleet.replicas.values()
        for number in range(8):
            body = {"prompt": f"Prompt number {number}. " * 20, "max_tokens": 1}
            known = sum(len(replica.prefixes) for replica in replicas)
            await endpoint.post(**body)
            await until(lambda known=known: sum(len(replica.prefixes) for replica in replicas) > known)
            assert (await endpoint.post(**body)).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        body = {"prompt": "Once", "max_tokens": 200, "seed": 5, "ignore_eos": True}
        expected = (await endpoint.post(**body)).json()["choices"][0]["text"]
        with pair[0].gate("slow"), pair[1].gate("slow"):
            async with endpoint.stream(by="b", **body) as stream:
                lines = stream.aiter_lines()
                events = [await anext(lines)]
                (await asyncio.to_thread(busy, pair)).process.send_signal(signal.SIGKILL)
                events += [line async for line in lines]
        assert "".join(json.loads(line[6:])["choices"][0]["text"] for line in events if "{" in line) == expected
        await endpoint.idle()
        assert await endpoint.metric(metrics.RESUMED, deployment="chat") == 1
        assert await endpoint.metric(metrics.ENDPOINT_REPLY_TOKENS, tenant="b") == 200
