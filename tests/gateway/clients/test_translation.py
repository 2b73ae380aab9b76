"""Another API's request becomes the very request that the chat completion does, and fails and ends as it does."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace

import anthropic
import openai
import pytest

from specfleet_api.generation import Chunk, FinishReason, ModelInfo, Overloaded, Unavailable
from specfleet_gateway.anthropic.body import MessagesBody
from specfleet_gateway.openai.requests import ChatBody
from specfleet_gateway.responses.body import ResponsesBody
from tests.support.front_end import receive, serving, until


class Recorder:
    """A `Generator` that keeps its requests. It gives one token, and then awaits `then`."""

    def __init__(self, then=lambda: asyncio.sleep(0)):
        self.requests = []
        self.open = 0
        self.refusal = None
        self._then = then

    def model(self):
        return ModelInfo("model", 2048, "fingerprint")

    @asynccontextmanager
    async def generate(self, request):
        if self.refusal:
            raise self.refusal
        self.requests.append(request)
        self.open += 1
        try:
            yield self._chunks(request.id)
        finally:
            self.open -= 1

    async def _chunks(self, request_id):
        yield Chunk(request_id, (1,), "Hello", prompt_tokens=1, completion_tokens=1)
        await self._then()
        yield Chunk(request_id, (2,), ".", prompt_tokens=1, completion_tokens=2, finish_reason=FinishReason.STOP)


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
SHARED = {"model": "model", "temperature": 0.5, "top_k": 3, "seed": 1, "cache_salt": "s", "priority": 2, "store": False}
FUNCTION = {"name": "weather", "description": "Looks it up.", "parameters": SCHEMA, "strict": True}
CALL = {"name": "weather", "arguments": '{"city": "Zürich"}'}
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief.\nBe kind."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": [{"id": "1", "function": CALL}]},
        {"role": "tool", "tool_call_id": "1", "content": "Error: down"},
        {"role": "user", "content": "And?"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "max_tokens": 9,
    "stop": ["x"],
    "reasoning_effort": "low",
    "user": "ada",
}
RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": "Weather?"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1"} | CALL,
        {"type": "function_call_output", "call_id": "1", "output": "Error: down"},
        {"role": "user", "content": "And?"},
    ],
    "tools": [{"type": "function"} | FUNCTION],
    "max_output_tokens": 9,
    "stop": "x",
    "reasoning": {"effort": "low"},
    "user": "ada",
}
MESSAGES = {
    "system": [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}],
    "messages": [
        {"role": "user", "content": "Weather?"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": ""},
                {"type": "text", "text": "Wait."},
                {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Zürich"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "1", "content": "down", "is_error": True},
                {"type": "text", "text": "And?"},
            ],
        },
    ],
    "tools": [{"name": "weather", "description": "Looks it up.", "input_schema": SCHEMA, "strict": True}],
    "max_tokens": 9,
    "stop_sequences": ["x"],
    "output_config": {"effort": "low"},
    "metadata": {"user_id": "ada"},
}
ROUTES = pytest.mark.parametrize(("path", "body"), [("/v1/responses", RESPONSES), ("/v1/messages", MESSAGES)])


@ROUTES
async def test_the_generator_gets_the_same_request(path, body):
    generator = Recorder()
    async with serving(generator) as clients:
        for route, fields in (("/v1/chat/completions", CHAT), (path, body)):
            reply = await clients.http.post(route, json=SHARED | fields, headers={"x-request-id": "mine"})
            assert (reply.status_code, reply.headers["x-request-id"]) == (200, "mine")
    chat, translated = (replace(request, id="", caller="") for request in generator.requests)
    assert translated == chat
    assert translated.end_user and not translated.store


@pytest.mark.parametrize("body", [ResponsesBody, MessagesBody])
def test_each_parameter_of_a_chat_completion_is_taken_or_refused(body):
    parameters = {field.alias or name for name, field in ChatBody.model_fields.items()}
    # These streams always have the usage, which is all that a chat's `stream_options` ask for.
    assert parameters - body.model_fields.keys() - body.neutral_values.keys() == {"stream_options"}


async def test_thinking_sets_both_of_the_switches_that_templates_know():
    generator = Recorder()
    async with serving(generator) as clients:
        await clients.http.post("/v1/messages", json=MESSAGES | {"thinking": {"type": "adaptive"}, "output_config": {}})
    assert json.loads(generator.requests[0].prompt.template_kwargs) == {"enable_thinking": True, "thinking": True}


@ROUTES
async def test_a_client_that_leaves_cancels_its_request(path, body):
    generator = Recorder(then=asyncio.Future)
    data = json.dumps(body | {"stream": True}).encode()
    async with serving(generator) as clients:
        head = f"POST {path} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n"
        client = await clients.connect(head.encode() + data)
        await receive(client, end=b"Hello")
        assert generator.open == 1
        client.close()
        await until(lambda: generator.open == 0)


@ROUTES
async def test_a_full_queue_is_a_status_and_no_stream(path, body):
    generator = Recorder()
    generator.refusal = Overloaded("the queue is full")
    async with serving(generator) as clients:
        reply = await clients.http.post(path, json=body | {"stream": True})
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
    assert reply.json()["error"]["type"] == "rate_limit_error"


async def test_both_clients_raise_when_a_stream_fails():
    async def fail():
        raise Unavailable("the replica died")

    async with serving(Recorder(then=fail)) as clients:
        url = str(clients.http.base_url)
        transport = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", http_client=transport) as client:
            with pytest.raises(openai.APIError, match="the replica died"):
                async with client.responses.stream(model="model", input="Hi") as stream:
                    await stream.until_done()
        transport = anthropic.DefaultAsyncHttpxClient(trust_env=False)
        async with anthropic.AsyncAnthropic(base_url=url, api_key="-", http_client=transport) as client:
            with pytest.raises(anthropic.APIError, match="the replica died"):
                async with client.messages.stream(model="model", **MESSAGES) as stream:
                    await stream.until_done()
