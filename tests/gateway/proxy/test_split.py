"""A canary's share of the requests in the HTTP proxy."""

import json

import pytest
from aiohttp import web
from prometheus_client import generate_latest

from specfleet_gateway.router.proxy.body import read_body
from specfleet_operator.runtimes.pages import parse_gateway
from tests.support.proxy import open_stream, proxy, sse

SYSTEM = "Be brief. " * 50
LATER = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Why?"}]


def percentile(body):
    return read_body(json.dumps(body).encode(), "application/json").percentile


def chat(text, later=(), **fields):
    return {"messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}, *later], **fields}


@pytest.mark.parametrize(
    "body",
    [
        lambda number: chat(f"Question {number}", user="the-whole-application"),
        lambda number: chat([{"type": "image_url", "image_url": {"url": f"data:{number}"}}]),
        lambda number: {"instructions": SYSTEM, "input": f"Question {number}"},
        lambda number: {"system": f"Document {number}", "messages": [{"role": "user", "content": "Sum it up"}]},
        lambda number: {"prompt": f"{SYSTEM}{number}"},
        lambda number: {"prompt": [1, 2, 3, number]},
    ],
)
def test_the_share_holds_whatever_the_conversations_have_in_common(body):
    assert sum(percentile(body(number)) < 10 for number in range(1500)) / 15 == pytest.approx(10, abs=2.5)


def test_a_conversation_keeps_its_place_as_clients_send_it_again():
    marked = [{"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}]
    assert percentile(chat(marked)) == percentile(chat("Hello", LATER, temperature=1))
    again = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]}, *LATER]
    assert percentile({"input": "Hello"}) == percentile({"input": again})
    assert percentile({"prompt": "Once", "user": "ann"}) == percentile({"prompt": "Once upon", "user": "ann"})


async def post(front, text="Hello", **fields):
    return await front.http.post("/v1/chat/completions", json=chat(text, **fields))


def outcomes(front):
    """As the operator reads them."""
    return {count.outcome: count.requests for count in parse_gateway(generate_latest(front.registry).decode()).split}


async def test_the_resources_name_is_split_and_a_models_name_is_not():
    async with proxy() as front:
        idle = await front.add(model="new", canary_weight=0)
        canary = await front.add(model="new", canary_weight=30)
        old = await front.add(model="old")
        for number in range(40):
            await post(front, f"Question {number}", model="alias")
        assert 6 <= len(canary.requests) <= 18
        assert {(await request.json())["model"] for request in canary.requests} == {"new"}
        share = len(canary.requests)
        for engine in (old, canary):
            engine.requests.clear()
            for number in range(10):
                await post(front, f"Question {number}", model=engine.card["id"])
            assert len(engine.requests) == 10
        assert not idle.requests
        assert outcomes(front) == {"canary": share + 10, "stable": 40 - share, "unknown_model": 10}
        assert [card["id"] for card in (await front.http.get("/v1/models")).json()["data"]] == ["old", "new", "alias"]


def status(code):
    async def answer(request):
        return web.json_response({}, status=code)

    return answer


def error_event(code):
    return lambda request: open_stream(request, sse({"error": {"message": "no", "code": code}}))


async def hang_up(request):
    request.transport.close()
    return web.Response()


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [(each, "rejected") for each in (status(400), status(404), status(422), status(501), error_event(400))]
    + [(each, "stable") for each in (status(429), status(500), status(503), hang_up)]
    + [(error_event(code), "stable") for code in (429, 500)],
)
async def test_what_a_canary_fails_goes_to_the_old_side_and_to_no_other_canary(answer, outcome):
    async with proxy() as front:
        canaries = [await front.add(answer, canary_weight=100) for _ in range(2)]
        await front.add()
        assert (await post(front)).json() == {"ok": True}
        assert sum(len(canary.requests) for canary in canaries) == 1
        assert outcomes(front) == {outcome: 1}


async def test_a_request_that_both_sides_call_invalid_does_not_count_against_the_canary():
    async with proxy() as front:
        await front.add(status(400), canary_weight=100)
        await front.add(status(400))
        assert (await post(front)).status_code == 400
        assert outcomes(front) == {}


async def test_a_request_that_only_the_canary_can_take_gets_its_error():
    async with proxy() as front:
        canary = await front.add(status(400), model="new", canary_weight=100)
        old = await front.add(model="old")
        assert (await post(front, model="new")).status_code == 400
        assert (len(canary.requests), old.requests) == (1, [])


async def test_a_full_old_side_sheds_nothing_to_the_canary():
    async with proxy() as front:
        canary = await front.add(canary_weight=0.001)
        await front.add(status(429))
        assert (await post(front)).status_code == 429
        assert not canary.requests
