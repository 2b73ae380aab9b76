"""A WebSocket follows its deployment while it is held, and its key and rate hold for as long as it is open."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import WSCloseCode, web

from specfleet_api import metrics
from tests.support.endpoint_process import NOWHERE, USAGE, bundled, key_of, tenant, vllm
from tests.support.front_end import until
from tests.support.waiting import PATIENCE_S

DELTA = {"type": "transcription.delta", "delta": "x"}
DONE = {"type": "transcription.done", "usage": USAGE}


async def echo(request):
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    async for message in socket:
        await socket.send_str(message.data)
    return socket


@asynccontextmanager
async def connected(endpoint):
    async with (
        asyncio.timeout(PATIENCE_S),
        aiohttp.ClientSession() as session,
        session.ws_connect(f"{endpoint.url}/v1/realtime?model=speech", headers=key_of("a")) as socket,
    ):
        yield socket


async def exchange(socket, *messages):
    for message in messages:
        await socket.send_json(message)
        assert await socket.receive_json() == message


async def hold_session(endpoint):
    """Returns, once it waits for a replica of `speech`, the task of a session that makes one transcription."""

    async def transcribe():
        async with connected(endpoint) as socket:
            await exchange(socket, DONE)

    session = asyncio.create_task(transcribe())
    await until(lambda: endpoint.state.catalog.members["speech"].admission.held_requests)
    return session


async def test_a_held_session_moves_to_its_deployments_new_connections_and_counts_once(lab):
    endpoint = await lab.endpoint(vllm("speech", NOWHERE))
    session = await hold_session(endpoint)
    endpoint.configure(vllm("speech", await lab.engine(echo), routing="RoundRobin"))
    await session
    assert await endpoint.used_tokens() == [USAGE["prompt_tokens"], USAGE["completion_tokens"]]
    assert await endpoint.metric(metrics.ENDPOINT_REQUESTS) == 1


@pytest.mark.parametrize("after", [[bundled("speech", NOWHERE)], []], ids=["other runtime", "removed"])
async def test_a_held_session_is_refused_once_its_deployment_cannot_serve_it(lab, after):
    endpoint = await lab.endpoint(vllm("speech", NOWHERE))
    member = endpoint.state.catalog.members["speech"]
    session = await hold_session(endpoint)
    endpoint.configure(*after)
    for backend in member.backends:
        backend.fleet.synced.set()  # Spares the seconds that a new backend gives its engines to answer.
    with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
        await session
    assert refusal.value.status == 404


@pytest.mark.parametrize("tenants", [[tenant("b")], [tenant("a") | {"name": "b"}]], ids=["revoked", "moved"])
async def test_a_session_ends_with_its_key_and_pays_for_a_transcription_that_it_leaves(lab, tenants):
    speech = vllm("speech", await lab.engine(echo))
    endpoint = await lab.endpoint(speech)
    async with connected(endpoint) as socket:
        await exchange(socket, DELTA, DONE, DELTA, DELTA)
        endpoint.configure(speech, tenants=[*tenants, {"name": "a"}])
        await socket.send_json(DELTA)
        assert (await socket.receive()).data == WSCloseCode.POLICY_VIOLATION
    await endpoint.idle()
    assert await endpoint.metric(metrics.ENDPOINT_REPLY_TOKENS, tenant="a") == USAGE["completion_tokens"] + 2


async def test_a_session_over_its_rate_is_heard_only_once_the_debt_is_gone(lab):
    speech = vllm("speech", await lab.engine(echo))
    endpoint = await lab.endpoint(speech, tenants=[tenant("a", tokensPerMinute=1)])
    async with connected(endpoint) as socket:
        await exchange(socket, DONE)
        await socket.send_json(DELTA)
        answer = asyncio.create_task(socket.receive_json())
        await asyncio.wait([answer], timeout=0.3)
        assert not answer.done()
        endpoint.configure(speech)
        assert await answer == DELTA
