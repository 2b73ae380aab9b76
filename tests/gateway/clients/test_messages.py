"""`/v1/messages` with Anthropic's client."""

import json
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.support.scripted_model import ANSWER, CITIES, NO_CALLS, THOUGHT, WEATHER_SCHEMA

TOOL = {"name": "weather", "description": "Looks it up.", "input_schema": WEATHER_SCHEMA}
ASK = [{"role": "user", "content": "Weather?"}]
NO_THINKING = {"type": "disabled"}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


class Forecast(pydantic.BaseModel):
    sky: Literal["clear"]


def gist(message):
    """Returns the content without its ids."""
    return [
        (block.name, block.input) if block.type == "tool_use" else (block.type, getattr(block, block.type))
        for block in message.content
    ]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def send(front, **request):
    """Returns the message, which must be the same whole and streamed, and valid by the client's own types."""
    request = {"model": front.model, "messages": ASK, "max_tokens": 64} | request
    whole = front.anthropic.messages.create(**request)
    Message.model_validate(whole.to_dict())
    events = [EVENT.validate_python(e.to_dict()) for e in front.anthropic.messages.create(**request, stream=True)]
    assert [event.type for event in (events[0], *events[-2:])] == ["message_start", "message_delta", "message_stop"]
    assert prompt_tokens(events[0].message) == prompt_tokens(whole)
    assert [event.index for event in events if event.type == "content_block_stop"] == list(range(len(whole.content)))
    with front.anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    assert (gist(streamed), streamed.usage.output_tokens) == (gist(whole), whole.usage.output_tokens)
    assert (streamed.stop_reason, streamed.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    return whole


def test_a_message_says_what_the_chat_completion_does(front):
    message = send(front, system=[{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}])
    messages = [{"role": "system", "content": "Be brief."}, *ASK]
    usage = front.openai.chat.completions.create(model=front.model, messages=messages).usage
    assert (gist(message), message.stop_reason, message.model) == ([("text", ANSWER)], "end_turn", front.model)
    assert (prompt_tokens(message), message.usage.output_tokens) == (usage.prompt_tokens, usage.completion_tokens)


def test_each_way_to_end_has_its_reason(front):
    stopped = send(front, stop_sequences=["never", "21"])
    assert (gist(stopped), stopped.stop_reason, stopped.stop_sequence) == ([("text", "Sunny, ")], "stop_sequence", "21")
    assert send(front, max_tokens=1).stop_reason == "max_tokens"
    spare_tokens = 2048 - front.anthropic.messages.count_tokens(model=front.model, messages=ASK).input_tokens
    filling = [{"role": "user", "content": "Weather?" + "x" * (spare_tokens - 2)}]
    assert send(front, messages=filling).stop_reason == "model_context_window_exceeded"


def test_a_tool_loop_sends_its_content_back(front):
    first = send(front, tools=[TOOL])
    assert gist(first) == [("thinking", THOUGHT), *(("weather", {"city": city}) for city in CITIES)]
    assert first.stop_reason == "tool_use"
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "21"} for call in first.content[1:]]
    history = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = send(front, messages=history, tools=[TOOL])
    assert gist(second) == [("text", ANSWER)]
    count = front.anthropic.messages.count_tokens(model=front.model, messages=history, tools=[TOOL])
    assert count.input_tokens == prompt_tokens(second)


def test_thinking_is_turned_on_and_off_and_left_out(front):
    thinking = send(front, thinking={"type": "adaptive"}, extra_body=NO_CALLS)
    assert gist(thinking) == [("thinking", THOUGHT), ("text", ANSWER)]
    omitted = send(front, thinking={"type": "adaptive", "display": "omitted"}, extra_body=NO_CALLS)
    assert (gist(omitted), omitted.usage.output_tokens) == ([("text", ANSWER)], thinking.usage.output_tokens)
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert gist(send(front, thinking=NO_THINKING, tools=[TOOL], tool_choice=single)) == [("weather", {"city": "Oslo"})]


def test_tool_choice_forces_and_forbids_calls(front):
    other = {"name": "time", "input_schema": {"type": "object", "additionalProperties": False}}
    named = {"type": "tool", "name": "time"}
    options = {"thinking": NO_THINKING}
    assert gist(send(front, tools=[TOOL, other], tool_choice=named, **options)) == [("time", {})]
    any_one = {"type": "any", "disable_parallel_tool_use": True}
    assert gist(send(front, tools=[other], tool_choice=any_one, **options)) == [("time", {})]
    assert gist(send(front, tools=[TOOL], tool_choice={"type": "none"}, **options)) == [("text", ANSWER)]


def test_a_call_with_broken_arguments_is_text(front):
    garbled = send(front, messages=[{"role": "user", "content": "/garble"}], tools=[TOOL])
    assert ([block.type for block in garbled.content], garbled.stop_reason) == (["text"], "end_turn")
    cut = send(front, tools=[TOOL], thinking=NO_THINKING, max_tokens=1)
    assert ([block.type for block in cut.content], cut.stop_reason) == (["text"], "max_tokens")
    stopped = send(front, tools=[TOOL], thinking=NO_THINKING, stop_sequences=["Zurich"])
    assert ([block.type for block in stopped.content], stopped.stop_reason) == (["tool_use", "text"], "stop_sequence")


def test_a_last_message_of_the_assistant_is_continued(front):
    message = send(front, messages=[*ASK, {"role": "assistant", "content": "Sunny,"}])
    assert gist(message) == [("text", ANSWER.removeprefix("Sunny,"))]


def test_a_schema_holds_the_text(front):
    message = front.anthropic.messages.parse(model=front.model, messages=ASK, max_tokens=64, output_format=Forecast)
    assert message.parsed_output == Forecast(sky="clear")


def test_errors_have_anthropics_shape(front):
    request = {"model": front.model, "messages": ASK, "max_tokens": 8}
    long = [{"role": "user", "content": "x" * 3000}]
    for client, fields, kind, error_type, words in [
        (front.anthropic.with_options(api_key="no"), {}, anthropic.AuthenticationError, "authentication_error", "key"),
        (front.anthropic, {"model": "claude"}, anthropic.NotFoundError, "not_found_error", "'claude' is not served"),
        (front.anthropic, {"messages": long}, anthropic.BadRequestError, "invalid_request_error", "prompt is too long"),
    ]:
        with pytest.raises(kind, match=words) as caught:
            client.messages.create(**request | fields)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", error_type)


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
CALL = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": user(IMAGE)}, "messages[0].content[0]: the type 'image' is not supported"),
        ({"messages": user({"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]})}, "the type 'image'"),
        ({"messages": user(CALL)}, "a tool_use block belongs in a message of the assistant"),
        ({"messages": [*ASK, {"role": "assistant", "content": [CALL]}]}, "add its tool_result"),
        ({"messages": user()}, "needs content"),
        ({"system": [{}] * 5000}, "system: has over 4096"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305' is not supported"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "time"}}, "not in tools"),
        ({"tools": [TOOL | {"name": "a b"}]}, "tools[0].name: String should match"),
        ({"user": "ada"}, "user is not supported"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is not supported"),
        ({"container": "container_1"}, "container is not supported"),
        ({"stop_sequences": [""]}, "stop_sequences must be"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(engine, fields, words):
    body = {"messages": ASK, "max_tokens": 8, "stream": True} | fields
    reply = engine.http.post("/v1/messages", content=json.dumps(body))
    assert (reply.status_code, reply.json()["type"]) == (400, "error")
    assert words in reply.json()["error"]["message"]


def test_a_thought_ends_at_its_budget(front):
    message = send(front, thinking={"type": "enabled", "budget_tokens": 2}, extra_body=NO_CALLS)
    assert gist(message) == [("thinking", "Let me"), ("text", ANSWER)]
