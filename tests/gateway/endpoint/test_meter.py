"""The tokens of a whole reply that is too large to parse."""

import json

from specfleet_gateway.endpoint.meter import Meter
from specfleet_gateway.endpoint.payload import Payload
from specfleet_gateway.endpoint.usage import Usage


async def metered(*, whole):
    """A response repeats its request's tools, whose schemas are the client's, between its output and its usage."""

    async def send(message):
        pass

    tool = {"parameters": {"usage": {"input_tokens": 0, "output_tokens": 0}}, "description": "x" * 100_000}
    reply = {"output": "word " * 60_000, "tools": [tool], "usage": {"input_tokens": 70, "output_tokens": 600}}
    data = json.dumps(reply).encode()
    usage = Usage()
    meter = Meter("/v1/responses", Payload(prompt_estimate_tokens=90, reply_estimate_tokens=1000), usage, send)
    await meter.send({"type": "http.response.start", "status": 200, "headers": []})
    for start in range(0, len(data), 32_000):
        await meter.send({"type": "http.response.body", "body": data[start : start + 32_000], "more_body": True})
        if not whole and start > 350_000:
            return meter, usage
    await meter.send({"type": "http.response.body", "body": b"", "more_body": False})
    return meter, usage


async def test_only_the_last_usage_counts():
    meter, usage = await metered(whole=True)
    assert (meter.is_final, usage.prompt_tokens, usage.reply_tokens) == (True, 70, 600)


async def test_a_client_that_leaves_before_it_pays_for_what_it_has_read():
    meter, usage = await metered(whole=False)
    assert not meter.is_final
    meter.estimate()
    assert (usage.is_exact, usage.prompt_tokens, usage.reply_tokens) == (False, 90, 1000)
