"""An endpoint in front of real vLLM with our plugin. vLLM's own replies and counters are the oracle."""

import asyncio
import re

import pytest

from specfleet_api import metrics
from tests.plugin.server_checks import FLAGS, GATEWAY, KEY, serving
from tests.support import vllm as real_vllm
from tests.support.endpoint_process import NOWHERE, key_of, tenant, vllm
from tests.support.tiny_models import save_model
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.vllm]

CHAT = {"model": "chat", "messages": [{"role": "user", "content": "Once"}], "max_tokens": 6, "temperature": 0}
TEXT = {"model": "chat", "prompt": "Once", "max_tokens": 6, "temperature": 0}
RESPONSE = {"model": "chat", "input": "Once", "max_output_tokens": 6, "temperature": 0}
CHOICES = {"n": 3, "temperature": 1, "seed": 1, "ignore_eos": True}
ENDLESS = {"max_tokens": 400, "max_output_tokens": 400, "ignore_eos": True}
_VARYING = re.compile(r'"(\w*id|created\w*|cached_tokens)": ?("[^"]*"|\d+)')


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    model = save_model(folder / "model", head_dim=32)
    command = [real_vllm.python(), "-m", "specfleet_vllm", model, "--served-model-name=chat", *FLAGS]
    with serving(command, real_vllm.variables(VLLM_ENABLE_RESPONSES_API_STORE="1"), folder / "log") as (client, _):
        yield client


def deployment(engine):
    token = GATEWAY["Authorization"].removeprefix("Bearer ")
    return vllm("chat", engine.base_url.netloc.decode(), gatewayToken=token)


def engine_metric(engine, name):
    return sum(map(float, re.findall(rf"(?m)^{name}\S* (\S+)", engine.get("/metrics").text)))


def generated(engine):
    eventually(lambda: not engine_metric(engine, metrics.RUNNING))
    return engine_metric(engine, metrics.GENERATION_TOKENS)


def prompt_tokens(reply):
    return sum(
        count for name, count in reply.json()["usage"].items() if name.endswith(("input_tokens", "prompt_tokens"))
    )


@pytest.mark.parametrize("spilled", [False, True])
async def test_replies_are_metered_exactly_and_reach_the_client_unchanged(lab, engine, spilled):
    endpoint = await lab.endpoint(deployment(engine), tenants=[tenant("a"), tenant("near")])
    if spilled:
        endpoint = await lab.endpoint(vllm("chat", NOWHERE), spillover=[{"url": endpoint.url, "apiKey": "near-key"}])
    totals = {"stream_options": {"include_usage": True}}
    each = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    streams = [{"stream": True}, {"stream": "yes"}, {"stream": True} | totals, {"stream": True} | each]
    for path, body, variants in (
        ("/v1/chat/completions", CHAT, [{}, *streams]),
        ("/v1/completions", TEXT, [{}, *streams]),
        ("/v1/chat/completions", CHAT | CHOICES, streams[:1]),
        ("/v1/completions", TEXT | CHOICES | {"prompt": ["Once", "Twice upon"]}, streams[:1]),
        ("/v1/messages", CHAT, [{}, {"stream": True}]),
        ("/v1/responses", RESPONSE, [{}, {"stream": True}]),
    ):
        prompt = prompt_tokens(engine.post(path, json=body, headers=KEY))
        for more in variants:
            before = await endpoint.used_tokens()
            generated_before = generated(engine)
            reply = await endpoint.post(path, **body | more)
            assert reply.status_code == 200, reply.text
            after = await endpoint.used_tokens()
            assert after == [before[0] + prompt, before[1] + generated(engine) - generated_before]
            if "completions" in path and "n" not in body:
                assert text_of(reply) == text_of(engine.post(path, json=body | more, headers=KEY))
            elif "n" in body:
                direct = engine.post(path, json=body | more, headers=KEY)
                assert "usage" not in reply.text
                assert reply.text.count("system_fingerprint") == direct.text.count("system_fingerprint")
    assert await endpoint.metric(metrics.ENDPOINT_ESTIMATED_TOKENS) == 0


def text_of(reply):
    """vLLM merges the tokens that wait for its server, so events are compared by their shape, and their text apart."""
    text = _VARYING.sub("", reply.text)
    pieces = r'"(?:text|content)":"((?:[^"\\]|\\.)*)"'
    shapes = re.sub(
        r'(completion|total)_tokens":\d+(?=.*\n\n.*\n\n.*DONE|.*\n\ndata: \{)', "", re.sub(pieces, "", text)
    )
    events = shapes.split("\n\n")
    return "".join(re.findall(pieces, text)), [event for event in events if '"finish_reason":null' not in event]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", TEXT | CHOICES),
        ("/v1/chat/completions", CHAT | {"stream": True}),
        ("/v1/responses", RESPONSE | {"stream": True}),
    ],
)
async def test_a_client_that_leaves_pays_for_what_vllm_has_made(lab, engine, path, body):
    endpoint = await lab.endpoint(deployment(engine))
    prompt = prompt_tokens(engine.post(path, json=body | {"stream": False}, headers=KEY))
    before = generated(engine)
    request = asyncio.create_task(endpoint.post(path, **body | ENDLESS))
    await asyncio.to_thread(eventually, lambda: engine_metric(engine, metrics.GENERATION_TOKENS) > before + 5)
    request.cancel()
    counted = await endpoint.used_tokens()
    assert counted == [prompt, generated(engine) - before]
    assert await endpoint.metric(metrics.ENDPOINT_REQUESTS, outcome="cancelled") == 1
    assert await endpoint.metric(metrics.ENDPOINT_ESTIMATED_TOKENS) == 0


async def test_a_stored_response_is_charged_once_and_only_its_tenant_reaches_it(lab, engine):
    endpoint = await lab.endpoint(deployment(engine))
    response_id = (await endpoint.post("/v1/responses", **RESPONSE, background=True)).json()["id"]
    counted = await endpoint.used_tokens()
    path = f"/v1/responses/{response_id}"
    usage = (await endpoint.http.get(path, headers=key_of("a"))).json()["usage"]
    assert counted == [usage["input_tokens"], usage["output_tokens"]] == await endpoint.used_tokens()

    assert (await endpoint.http.get(path, headers=key_of("b"))).status_code == 404
    assert (await endpoint.http.post(f"{path}/cancel", headers=key_of("b"))).status_code == 404
    follow_up = RESPONSE | {"previous_response_id": response_id}
    assert (await endpoint.post("/v1/responses", by="b", **follow_up)).status_code == 404
    assert (await endpoint.post("/v1/responses", **follow_up)).status_code == 200
