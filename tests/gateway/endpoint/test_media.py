"""Media in a body, on the way to vLLM."""

import asyncio
import json

import pytest

from specfleet_gateway.endpoint.payload import _MEDIA
from tests.support.endpoint_process import NOWHERE, key_of, vllm
from tests.support.front_end import until

PHOTO = {"type": "image_url", "image_url": None, "uuid": "photo"}


@pytest.mark.parametrize("spills", [False, True], ids=["local", "spilled"])
async def test_a_media_uuid_names_only_its_own_tenant_s_media(lab, spills):
    engine = await lab.engine()
    targets = [{"url": f"http://{engine.address}"}]
    endpoint = await lab.endpoint(vllm("chat", NOWHERE if spills else engine), spillover=targets)

    async def uuid(by, part=PHOTO, spelling="uuid"):
        content = json.dumps({"messages": [{"role": "user", "content": [part]}]}).replace("uuid", spelling)
        assert (await endpoint.http.post("/v1/chat/completions", content=content, headers=key_of(by))).is_success
        (passed,) = (await engine.requests.pop().json())["messages"][0]["content"]
        assert passed | {"uuid": part["uuid"]} == part
        return passed["uuid"]

    own = await uuid("a")
    assert await uuid("a") == await uuid("a", spelling="\\u0075ui\\u0064") == own
    assert await uuid("a", {"type": "tool_use", "input_audio": None, "uuid": "photo"}) == own
    assert len({own, await uuid("b"), await uuid("b", PHOTO | {"uuid": own}), "photo"}) == 4

    refusal = await endpoint.post("/inference/v1/generate", features={"mm_hashes": {"image": [f"uuid:{own}"]}})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "features")


async def test_a_request_that_is_routed_again_names_the_same_media(lab):
    engine = await lab.engine()
    endpoint = await lab.endpoint(vllm("chat", NOWHERE))
    body = {"model": "chat", "messages": [{"content": [PHOTO]}]}
    held = asyncio.create_task(endpoint.post("/v1/chat/completions", **body))
    await until(lambda: endpoint.state.catalog.members["chat"].admission.held_requests)
    endpoint.configure(vllm("chat", engine, routing="RoundRobin"))  # This takes a new backend.
    await held
    await endpoint.post("/v1/chat/completions", **body)
    rerouted, direct = [await each.json() for each in engine.requests]
    assert rerouted == direct


async def test_a_uuid_stays_where_it_is_text_or_there_are_no_tenants(lab):
    engine = await lab.engine()
    endpoint = await lab.endpoint(vllm("chat", engine))
    parts = [{"type": "tool_use", "input": PHOTO}, {"type": "text", "text": "Hi", "uuid": "line"}]
    body = {"messages": [{"content": parts}], "tools": [{"input_examples": [PHOTO]}]}
    await endpoint.post("/v1/messages", **body)
    assert await engine.requests.pop().json() == body

    endpoint.configure(vllm("chat", engine), tenants=[], allowAnonymous=True)
    await endpoint.post("/v1/chat/completions", messages=[{"content": [PHOTO]}])
    assert await engine.requests.pop().json() == {"messages": [{"content": [PHOTO]}]}


def test_the_search_for_base64_tries_each_run_once():
    """Were it to start again at each letter, runs just too short would hold the GIL for 500 passes over the body."""
    assert _MEDIA.match(b"," + b"a" * 2000, 1)
    assert not _MEDIA.match(b"," + b"a" * 2000, 2)
