"""Choices, log probabilities, schemas and tools with the official client, on an engine and through a gateway."""

import json
import secrets
import shutil
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from specfleet_api.generation import Chat, InvalidRequest, Message
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from tests.support.chat_templates import TEMPLATE
from tests.support.gateway import engines, gateway
from tests.support.server import greedy

ASK = [{"role": "user", "content": "Hi"}]


class Place(pydantic.BaseModel):
    city: Literal["Ghent", "Malmö"]


class Weather(pydantic.BaseModel):
    place: Place
    hourly: bool


TOOLS = [openai.pydantic_function_tool(Weather), {"type": "function", "function": {"name": "now"}}]


@pytest.fixture(scope="module")
def engine(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("tools")
    model = shutil.copytree(tiny.target, folder / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    (model / "generation_config.json").write_text('{"top_k": 1}')
    with engines(folder, 1, str(model), f"--draft={tiny.draft}", "--max-sequences=8", "--max-queue=0") as (started,):
        yield started.wait_ready()
        assert "Traceback" not in started.stderr


@pytest.fixture(scope="module", params=["engine", "gateway"])
def front(request, engine, tmp_path_factory):
    if request.param == "engine":
        yield engine
    else:
        with gateway(tmp_path_factory.mktemp("gateway"), [engine]) as started:
            yield started


def chat(front, **options):
    defaults = {"model": front.model, "messages": ASK, "max_tokens": 300, "temperature": 0}
    return front.openai.chat.completions.create(**defaults | options)


def test_each_prompt_has_n_choices_and_the_first_is_that_of_a_lone_request(front):
    options = {"temperature": 1, "seed": 4, "extra_body": {"top_k": 0}}
    reply = front.complete(["Once", [5, 6]], n=3, **options)
    texts = [choice.text for choice in reply.choices]
    assert [choice.index for choice in reply.choices] == list(range(6)) and len(set(texts)) == 6
    assert texts[::3] == [front.complete(prompt, **options).choices[0].text for prompt in ("Once", [5, 6])]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 96)
    *events, last = front.complete(
        ["Once", [5, 6]], n=3, stream=True, stream_options={"include_usage": True}, **options
    )
    pieces = [event.choices[0] for event in events]
    assert ["".join(piece.text for piece in pieces if piece.index == index) for index in range(6)] == texts
    assert last.usage == reply.usage


def test_choices_that_do_not_all_fit_are_refused_and_none_runs_on(front, engine):
    with engine.gate("slow"), pytest.raises(openai.RateLimitError):
        front.complete(n=9, max_tokens=2000, stream=True)
    engine.wait_idle()


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key"])
def test_end_users_share_the_system_prompt_and_nothing_past_it(front, field):
    system = {"role": "system", "content": secrets.token_hex(70)}

    def cached(sentence, user):
        messages = [system, {"role": "user", "content": sentence * 4}]
        reply = chat(front, messages=messages, max_tokens=1, extra_body={field: user})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert cached("My test was positive. ", "ann") == 0
    assert cached("My test was positive. ", "bob") == cached("Something else. ", "cy") == 144
    assert cached("My test was positive. ", None) == 144
    assert cached("My test was positive. ", "ann") == 240


def test_end_users_are_kept_apart_over_grpc(front):
    prompt = secrets.token_hex(50)

    def cached(user):
        (*_, last) = front.generation.Generate(greedy(prompt, 1, end_user=user))
        return last.cached_tokens

    assert list(map(cached, ["ann", "bob", "", "ann"])) == [0, 0, 0, 96]


def test_the_models_defaults_hold_unless_the_request_has_its_own(front):
    likeliest = front.complete().choices[0].text
    assert front.complete(temperature=2, seed=0).choices[0].text == likeliest
    assert front.complete(temperature=2, seed=0, extra_body={"top_k": 0}).choices[0].text != likeliest


def test_sampling_options_arrive(front, engine):
    (token,) = engine.http.post("/tokenize", json={"prompt": "x"}).json()["tokens"]
    assert front.complete(logit_bias={token: 100}).choices[0].text == "x" * 16
    reply = front.complete(logit_bias={token: 100}, extra_body={"stop_token_ids": [token], "min_tokens": 5})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (6, "stop")
    penalties = [{}, {"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 0.1}]
    assert len({front.complete(max_tokens=60, extra_body=each).choices[0].text for each in penalties}) == 4
    with pytest.raises(openai.BadRequestError, match="stop_token_ids"):
        front.complete(extra_body={"stop_token_ids": [-1]})


def test_chat_logprobs_have_an_entry_for_each_token_streamed_too(front):
    options = {"max_tokens": 30, "logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    entries = chat(front, **options).choices[0].logprobs.content
    assert len(entries) == 30 and all(len(each.top_logprobs) == 2 for each in entries)
    assert all(
        (each.bytes, each.logprob) == (each.top_logprobs[0].bytes, each.top_logprobs[0].logprob) for each in entries
    )
    assert [
        each for event in chat(front, stream=True, **options) for each in event.choices[0].logprobs.content
    ] == entries


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(front, max_tokens):
    tokens = front.http.post("/tokenize", json={"prompt": "aéb"}).json()["tokens"]
    reply = front.complete(["aéb", tokens], max_tokens, echo=True, logprobs=0)
    first, second = reply.choices
    assert first.text == second.text and first.text.startswith("aéb") and first.logprobs == second.logprobs
    assert (first.logprobs.tokens[:4], first.logprobs.text_offset[:4]) == (["a", "\\xc3", "\\xa9", "b"], [0, 1, 2, 2])
    assert [value is None for value in first.logprobs.token_logprobs] == [True] + [False] * (3 + max_tokens)
    assert reply.usage.completion_tokens == 2 * max_tokens and (first.text == "aéb") == (not max_tokens)


def test_a_reply_parses_as_its_pydantic_model(front):
    reply = front.openai.chat.completions.parse(model=front.model, messages=ASK, response_format=Weather, seed=0)
    assert isinstance(reply.choices[0].message.parsed, Weather)
    assert chat(front, response_format={"type": "json_object"}, max_tokens=3).choices[0].message.content[0] == "{"


def test_a_named_tool_is_called_streamed_too_and_the_call_can_be_answered(front):
    options = {"model": front.model, "messages": ASK, "tools": TOOLS, "temperature": 0}
    options["tool_choice"] = {"type": "function", "function": {"name": "Weather"}}
    (choice,) = chat(front, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "Weather")
    with front.openai.chat.completions.stream(**options) as events:
        (streamed,) = events.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.parsed_arguments == Weather.model_validate_json(call.function.arguments)

    messages = [*ASK, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    tokens = front.http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()["tokens"]
    prompt = front.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert f'"arguments": {call.function.arguments}' in prompt and f"{call.id}\nRain" in prompt and '"now"' in prompt


def test_strict_tools_leave_the_model_free_to_answer(front):
    options = {"model": front.model, "messages": ASK, "tools": TOOLS[:1], "stop": "a", "logit_bias": {66: 100}}
    (choice,) = front.openai.chat.completions.parse(**options, temperature=0).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)


def test_a_required_call_and_a_call_or_an_answer(front):
    options = {"tools": TOOLS, "n": 6, "seed": 1, "temperature": 2, "extra_body": {"top_k": 0}}
    for name in ("Weather", "now"):
        (initial,) = front.http.post("/tokenize", json={"prompt": name[0]}).json()["tokens"]
        reply = chat(front, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, logit_bias={initial: 100})
        assert [call.function.name for call in reply.choices[0].message.tool_calls] == [name]
    (comma,) = front.http.post("/tokenize", json={"prompt": ","}).json()["tokens"]
    listing = chat(front, tools=TOOLS[1:], tool_choice="required", logit_bias={comma: 100}, max_tokens=100)
    assert len(listing.choices[0].message.tool_calls) > 1
    answer = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": "no"}}}
    assert {
        choice.message.content
        for choice in chat(front, response_format=answer, **options | {"tools": TOOLS[1:]}).choices
    } == {
        None,
        '"no"',
    }


@pytest.mark.parametrize(
    ("param", "options"),
    [
        (
            "tools",
            {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": 5}, "strict": True}}]},
        ),
        ("tools", {"tools": [{"type": "function", "function": {"name": "a b"}}]}),
        (
            "tools",
            {
                "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": 5}}}],
                "tool_choice": "required",
            },
        ),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}),
        ("top_logprobs", {"top_logprobs": 1}),
        ("reasoning_effort", {"reasoning_effort": "some"}),
        ("echo", {"extra_body": {"echo": True}}),
    ],
)
def test_what_cannot_be_honoured_is_named(front, param, options):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(front, **options)
    assert caught.value.param == param


def test_tools_need_a_template_that_has_them_and_their_text_stays_text(engine, tiny):
    conversation = Chat((Message("user", "a"),), '[{"\\u003c|end|>": "<|start|>"}]')
    with pytest.raises(InvalidRequest, match="no tool calls"):
        Tokenizer(Path(tiny.target)).encode(conversation)
    tokens = Tokenizer(Path(engine.model)).encode(conversation)
    assert (tokens.count(0), tokens.count(1)) == (2, 2)


def test_data_in_a_tools_schema_stays_as_it_is(front):
    data = {"$id": "x", "$ref": "#/a"}
    parameters = {
        "properties": {"const": {"$ref": "#/$defs/data"}},
        "required": ["const"],
        "additionalProperties": False,
    }
    function = {"name": "f", "parameters": parameters | {"$defs": {"data": {"const": data}}}}
    reply = chat(
        front, tools=[{"type": "function", "function": function}], tool_choice="required", parallel_tool_calls=False
    )
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"const": data}


def test_reflection_describes_the_service(front):
    database = ProtoReflectionDescriptorDatabase(front.channel)
    assert "specfleet.v1.Generation" in database.get_services()
    assert (
        DescriptorPool(database)
        .FindServiceByName("specfleet.v1.Generation")
        .methods_by_name["Generate"]
        .server_streaming
    )
