"""`/v1/responses` with the official client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.scripted_model import ANSWER, CITIES, NO_CALLS, THOUGHT, WEATHER_SCHEMA

TOOL = {"type": "function", "name": "weather", "description": "Looks it up.", "parameters": WEATHER_SCHEMA}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Forecast(pydantic.BaseModel):
    sky: Literal["clear"]


def gist(response):
    """Returns the output without its ids."""
    return [
        (item.name, item.arguments) if item.type == "function_call" else (item.type, item.content[0].text)
        for item in response.output
    ]


def respond(front, **request):
    """Returns the response, which must be the same whole and streamed, and valid by the client's own types."""
    request = {"model": front.model, "input": "Weather?"} | request
    whole = front.openai.responses.create(**request)
    Response.model_validate(whole.to_dict())
    events = list(front.openai.responses.create(**request, stream=True))
    deltas = {}
    for number, event in enumerate(events):
        assert EVENT.validate_python(event.to_dict()).sequence_number == number
        if event.type.endswith(".delta"):
            deltas[event.item_id] = deltas.get(event.item_id, "") + event.delta
    last = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    assert deltas == {item.id: text for item, (_, text) in zip(last.output, gist(last), strict=True)}
    assert [event.item for event in events if event.type == "response.output_item.done"] == last.output
    assert (gist(last), last.usage.total_tokens) == (gist(whole), whole.usage.total_tokens)
    return whole


def test_a_response_says_what_the_chat_completion_does(front):
    response = respond(front, instructions="Be brief.", metadata={"a": "b"}, store=False)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather?"}]
    usage = front.openai.chat.completions.create(model=front.model, messages=messages).usage
    assert (response.output_text, response.status, response.model) == (ANSWER, "completed", front.model)
    assert (response.usage.input_tokens, response.usage.output_tokens) == (usage.prompt_tokens, usage.completion_tokens)
    assert (response.instructions, response.metadata) == ("Be brief.", {"a": "b"})


def test_a_reply_at_its_limit_is_incomplete(front):
    response = respond(front, max_output_tokens=1)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output_text, response.output[0].status) == ("Sunny,", "incomplete")


def test_a_call_that_a_stop_string_cuts_short_is_incomplete(front):
    response = respond(front, tools=[TOOL], extra_body={"stop": "Zurich"})
    assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]


def test_a_tool_loop_sends_its_output_back(front):
    history = [{"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}]
    with front.openai.responses.stream(model=front.model, input=history, tools=[TOOL]) as stream:
        first = stream.get_final_response()
    assert gist(first) == gist(respond(front, tools=[TOOL]))
    assert gist(first) == [("reasoning", THOUGHT), *(("weather", json.dumps({"city": city})) for city in CITIES)]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "21"} for call in first.output[1:]]
    assert respond(front, input=[*history, *first.output, *results], tools=[TOOL]).output_text == ANSWER


def test_the_effort_turns_thinking_on_and_off(front):
    thinking = respond(front, reasoning={"effort": "low", "summary": "auto"}, extra_body=NO_CALLS)
    assert gist(thinking) == [("reasoning", THOUGHT), ("message", ANSWER)]
    plain = respond(front, reasoning={"effort": "none"}, tools=[TOOL], parallel_tool_calls=False)
    assert gist(plain) == [("weather", '{"city": "Oslo"}')]


def test_tool_choice_forces_and_forbids_calls(front):
    other = {"type": "function", "name": "time"}
    options = {"tools": [TOOL, other], "reasoning": {"effort": "none"}}
    assert gist(respond(front, tool_choice=other, **options)) == [("time", "{}")]
    assert gist(respond(front, tool_choice="none", **options)) == [("message", ANSWER)]


def test_a_schema_holds_the_text_after_the_thought(front):
    request = {"model": front.model, "input": "Sky?", "text_format": Forecast, "reasoning": {"effort": "high"}}
    response = front.openai.responses.parse(**request)
    assert (gist(response)[0], response.output_parsed) == (("reasoning", THOUGHT), Forecast(sky="clear"))
    with front.openai.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == Forecast(sky="clear")


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}
CONTRADICTION = {"type": "json_schema", "name": "n", "schema": {"type": "integer", "minimum": 2, "maximum": 1}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"background": True}, "background", "not supported"),
        ({"store": True}, "store", "False"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"top_logprobs": 2}, "top_logprobs", "not supported"),
        ({"input": None, "messages": []}, "messages", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "output_text.logprobs"),
        ({"tools": [{"type": "web_search"}]}, "tools", "tools[0]: the type 'web_search' is not supported"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice", "mcp"),
        ({"tool_choice": "required"}, "tool_choice", "not in tools"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input", "input[0].content[0]: the type 'input_image'"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "'item_reference' is not supported"),
        ({"input": []}, "input", "empty"),
        ({"input": "\ud800"}, "input", "surrogate"),
        ({"input": [{"role": "user", "content": [{}] * 5000}]}, "input", "over 4096"),
        ({"tools": [TOOL | {"parameters": {"title": "\ud800"}}]}, "tools", "surrogate"),
        ({"temperature": 3}, "temperature", "from 0 to 2"),
        ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "reasoning.effort"),
        ({"text": {"format": CONTRADICTION}}, "text.format", "text.format"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(engine, fields, param, words):
    reply = engine.http.post("/v1/responses", content=json.dumps({"input": "Hi", "stream": True} | fields))
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert words in error["message"]


def test_a_long_input_has_the_code_for_it(front):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048 tokens") as caught:
        front.openai.responses.create(model=front.model, input="x" * 3000)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
