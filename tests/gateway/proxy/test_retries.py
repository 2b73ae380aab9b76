"""What becomes of a request when its vLLM replica dies, drains, is full or freezes."""

import asyncio

import httpx
import openai
import pytest
from aiohttp import web

from specfleet_api import metrics
from specfleet_gateway.router.proxy.events import error_event
from tests.support.front_end import until
from tests.support.proxy import ENGINE, open_stream, proxy, sse

CHAT = "/v1/chat/completions"
TOKEN = sse({"choices": [{"index": 0, "delta": {"content": "a"}}]})
DONE = b"data: [DONE]\n\n"
ERROR = sse({"error": {"message": "the engine has failed", "code": 500}})
COMMENT = b": keep-alive\n\n"


def role(reply_id):
    return sse({"id": reply_id, "choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})


def streams(*events, healthy=True):
    async def answer(request):
        request[ENGINE].healthy = healthy
        return await open_stream(request, *events)

    return answer


def replies(status, healthy=True, text="{}", **headers):
    async def answer(request):
        request[ENGINE].healthy = healthy
        return web.Response(status=status, text=text, headers=headers)

    return answer


def dies_after(*events, when=None):
    async def answer(request):
        response = await open_stream(request, *events) if events else web.Response()
        await (when.wait() if when else asyncio.sleep(0.02))  # Time for the gateway to read the events.
        request.transport.abort()
        return response

    return answer


def freezes_after(*events):
    async def answer(request):
        await open_stream(request, *events)
        request[ENGINE].awake.clear()
        await asyncio.Future()

    return answer


FAULTS = {
    "dies at once": dies_after(),
    "dies after the role": dies_after(role("lost")),
    "dies after the openers": dies_after(sse({"type": "response.created"}), sse({"type": "message_start"})),
    "dies in an event": dies_after(TOKEN[:-5]),
    "engine fails in the stream": streams(role("lost"), ERROR, DONE, healthy=False),
    "engine fails": replies(500, healthy=False),
    "shuts down": replies(200, healthy=False, text='{"choices":[{"finish_reason":"abort"}]}'),
    "drains": replies(503, healthy=False, connection="close"),
    "is full": replies(429),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_before_the_first_token_another_replica_steps_in_unnoticed(fault):
    async with proxy() as front:
        first = await front.add(FAULTS[fault])
        await front.add(streams(role("kept"), TOKEN, DONE))
        reply = await front.http.post(CHAT, json={})
        assert (reply.status_code, reply.content, len(first.requests)) == (200, role("kept") + TOKEN + DONE, 1)


async def test_a_comment_reaches_the_client_at_once_and_leaves_the_retry_open():
    die = asyncio.Event()
    async with proxy() as front:
        await front.add(dies_after(role("lost"), COMMENT, when=die))
        await front.add(streams(role("kept"), TOKEN, DONE))
        async with front.http.stream("POST", CHAT, json={}) as reply:
            die.set()
            assert await reply.aread() == COMMENT + role("kept") + TOKEN + DONE


@pytest.mark.parametrize(
    ("answer", "status", "content"),
    [(replies(500), 500, b"{}"), (streams(ERROR), 200, ERROR), (streams(TOKEN, ERROR), 200, TOKEN + ERROR)],
)
async def test_an_error_from_a_healthy_replica_is_the_requests_own(answer, status, content):
    async with proxy() as front:
        await front.add(answer)
        other = await front.add()
        reply = await front.http.post(CHAT, json={})
        assert (reply.status_code, reply.content, other.requests) == (status, content, [])
        assert front.metric(metrics.ENDED, outcome="error") == 1


@pytest.mark.parametrize(
    ("answer", "status", "text", "tried"),
    [
        (dies_after(), 503, "3 replicas in a row have failed", 3),
        (replies(503, healthy=False), 503, "3 replicas in a row have failed", 3),
        (replies(503, text="the queue is full"), 503, "the queue is full", 3),
        (replies(503, healthy=False, connection="close"), 200, "ok", 4),
    ],
    ids=["poison", "poison with an answer", "full", "draining"],
)
async def test_only_a_drain_sends_a_request_past_three_replicas(answer, status, text, tried):
    async with proxy() as front:
        engines = [await front.add(answer) for _ in range(4)]
        await front.add()
        reply = await front.http.post(CHAT, json={})
        assert (reply.status_code, sum(len(engine.requests) for engine in engines)) == (status, tried)
        assert text in reply.text


@pytest.mark.parametrize("path", [CHAT, "/v1/responses"])
async def test_after_the_first_token_a_death_raises_in_the_official_client(path):
    die = asyncio.Event()
    async with proxy() as front:
        await front.add(dies_after(TOKEN, TOKEN[:20], when=die))
        other = await front.add()
        if path == CHAT:
            stream = await front.openai.chat.completions.create(model="model", messages=[], stream=True)
        else:
            stream = await front.openai.responses.create(model="model", input="Hi", stream=True)
        await anext(stream)
        die.set()
        with pytest.raises(openai.APIError, match="cut short"):
            await anext(stream)
        assert not other.requests


async def test_a_frozen_replica_loses_its_queued_requests_and_later_its_streams():
    async with proxy(silence_s=0.3, abandon_s=0.5) as front:
        frozen = await front.add(freezes_after())
        await front.add()
        assert (await front.http.post(CHAT, json={})).json() == {"ok": True}
        frozen.answer = freezes_after(TOKEN)
        frozen.awake.set()
        await until(lambda: len(front.fleet.serving()) == 2)
        received = b""
        with pytest.raises(httpx.RemoteProtocolError):  # Even a client that reads no events notices.
            async with front.http.stream("POST", CHAT, json={}) as reply:
                async for piece in reply.aiter_raw():
                    received += piece
        assert received == TOKEN + error_event(CHAT, "the reply was cut short, since its replica has failed")


async def test_a_stream_outlasts_its_replicas_drain_and_its_leaving_the_fleet():
    finish = asyncio.Event()

    async def answer(request):
        response = await open_stream(request, TOKEN)
        await finish.wait()
        await response.write(DONE)
        return response

    async with proxy() as front:
        engine = await front.add(answer)
        [replica] = front.fleet.serving()
        async with front.http.stream("POST", CHAT, json={}) as reply:
            engine.healthy = False
            await until(lambda: not replica.serving)
            front.fleet.update({})
            await asyncio.sleep(0.1)  # Past the next poll.
            finish.set()
            assert await reply.aread() == TOKEN + DONE
        await replica.wait_closed()
