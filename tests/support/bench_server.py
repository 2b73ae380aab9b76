"""A stand-in for an OpenAI-compatible server, on loopback, which replies or misbehaves as a test tells it to."""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer

TOKEN = {"choices": [{"delta": {"content": "a"}}]}
END = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 7}}
WHOLE = (TOKEN, END, USAGE, "[DONE]")


def stream(*events):
    """A response of server-sent events. A string is sent as it is, and anything else as JSON."""
    text = "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)
    return web.Response(text=text, content_type="text/event-stream")


async def never():
    """A response that never comes."""
    await asyncio.Event().wait()


@asynccontextmanager
async def fake_server(reply, model="fake"):
    """`reply(number)` gives the response to each completion, from 0. The server's `seen` has (headers, body)."""

    async def complete(request):
        body = await request.json()
        server.seen.append((request.headers, body))
        response = reply(len(server.seen) - 1)
        return response if isinstance(response, web.Response) else await response

    async def models(_):
        return web.json_response({"data": [{"id": model}]})

    app = web.Application()
    app.add_routes([web.post("/v1/{route:.*completions}", complete), web.get("/v1/models", models)])
    server = TestServer(app, host="127.0.0.1")
    server.seen = []
    async with server:
        server.url = f"http://127.0.0.1:{server.port}"
        yield server
