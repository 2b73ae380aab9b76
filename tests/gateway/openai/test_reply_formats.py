"""Each family's thoughts and calls, from the chat template through the grammar and the detokenizer to the client."""

import copy
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specfleet_api.generation import Chunk, FinishReason, InvalidRequest, Request, Sampling
from specfleet_engine.sampling import grammar_check
from specfleet_gateway.openai.responses import make_choice
from tests.support.mutations import seeded
from tests.support.reply_formats import (
    ANSWER,
    CALLS,
    FAMILIES,
    JSON,
    THOUGHT,
    TOOLS,
    Puppet,
    gather,
    save_family,
)

each_family = pytest.mark.parametrize("name", FAMILIES)
each_thinker = pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.thought])
STRICT_TOOLS = copy.deepcopy(TOOLS)
STRICT_TOOLS[0]["function"]["strict"] = True
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": {"type": "string"}}}}


@pytest.fixture(scope="module")
def puppets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grammar_check, "is_safe_to_compile", lambda _: True)  # It would start a process for each schema.
        yield {name: Puppet(save_family(tmp_path_factory.mktemp("family"), each)) for name, each in FAMILIES.items()}


def parsed(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def thought_of(family, text=THOUGHT):
    """Returns what the model writes, and the reasoning that a client should get."""
    return (family.thought.format(text), text) if family.thought else ("", "")


@each_family
def test_a_thought_a_call_and_an_answer(puppets, name):
    family = FAMILIES[name]
    written, thought = thought_of(family)
    reasoning, content, calls, reason = puppets[name].reply(written + family.calls + family.end, tools=TOOLS)
    assert (reasoning, content, reason) == (thought, "", "tool_calls")
    assert parsed(calls) == CALLS[: 1 if family.one_call else 2]
    answer = written + family.answer.format(ANSWER) + "<|eos|>"
    assert puppets[name].reply(answer, tools=TOOLS) == puppets[name].reply(answer) == (thought, ANSWER, [], "stop")


@each_family
def test_the_prompt_has_the_tools_and_every_past_call_and_result(puppets, name):
    family = FAMILIES[name]
    calls = [
        {"id": f"call_{index}", "function": {"name": "weather", "arguments": f'{{"days": {days}}}'}}
        for index, days in enumerate((71, 72))
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "One moment.", "reasoning": THOUGHT, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_0", "content": "Wet<|eos|>"},
        {"role": "tool", "tool_call_id": "call_1", "content": "Dry"},
        {"role": "user", "content": "So?"},
    ]
    puppet = puppets[name]
    prompt = puppet.prompt(messages=messages, tools=TOOLS)
    for text in ("Be brief.", "Tells the weather.", "One moment.", "71", "72", "Wet<|eos|>", "Dry", "So?"):
        assert prompt.count(text) == 1, text
    assert (THOUGHT in prompt) == (bool(family.thought) and name not in ("smollm3", "deepseek-r1"))
    tokens = puppet.start(messages=messages, tools=TOOLS)[1].tokens
    assert tokens.count(0) == prompt.count("<|eos|>") - 1


@each_thinker
def test_a_call_in_the_thought_is_not_made_or_held_to_its_schema(puppets, name):
    family = FAMILIES[name]
    written, thought = thought_of(family, family.head + "maybe")
    reply = puppets[name].reply(written + family.answer.format(ANSWER) + "<|eos|>", tools=STRICT_TOOLS)
    assert reply == (thought, ANSWER, [], "stop")


@each_thinker
def test_a_schema_begins_after_the_thought(puppets, name):
    family = FAMILIES[name]
    puppet = puppets[name]
    written, thought = thought_of(family)
    answer = '["a", "<|end|></think>"]'
    assert puppet.reply(written + family.answer.format(answer), response_format=SCHEMA) == (thought, answer, [], "stop")
    for wrong in (written + family.answer.format("[1]"), written + "<|eos|>", written[:-25] + "<|eos|>"):
        with pytest.raises(InvalidRequest, match="does not meet the schema"):
            puppet.reply(wrong, response_format=SCHEMA)


@each_family
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call_begins_after_the_thought(puppets, name, choice):
    family = FAMILIES[name]
    written, thought = thought_of(family)
    call = f'{{"name": "weather", "arguments": {JSON}}}'
    reply = written + family.answer.format(f"[{call}]" if choice == "required" else call)
    assert puppets[name].reply(reply, tools=TOOLS, tool_choice=choice) == (
        thought,
        "",
        [("weather", JSON)],
        "tool_calls",
    )


@each_family
def test_a_strict_tools_arguments_are_held_to_its_schema(puppets, name):
    family = FAMILIES[name]
    begun = thought_of(family)[0] + family.head
    _, _, calls, _ = puppets[name].reply(begun + JSON + family.end, tools=STRICT_TOOLS)
    assert calls == [("weather", JSON)]
    for wrong in ('{"city": 1}', "{}", family.end):
        with pytest.raises(InvalidRequest, match="does not meet the schema"):
            puppets[name].reply(begun + wrong, tools=STRICT_TOOLS)


@pytest.mark.parametrize("name", ["glm", "gemma4", "qwen3"])
def test_a_tool_whose_name_begins_with_a_strict_ones_can_be_called(puppets, name):
    family = FAMILIES[name]
    tools = [*STRICT_TOOLS, {"type": "function", "function": {"name": "weather_map"}}]
    text = family.head.replace("weather", "weather_map") + '{"any": 1}' + family.end
    assert puppets[name].reply(text, tools=tools)[2] == [("weather_map", '{"any": 1}')]


@pytest.mark.parametrize("fields", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_with_thinking_off_a_schema_allows_no_thought(puppets, fields):
    assert puppets["qwen3"].reply("[]", response_format=SCHEMA) == ("", "[]", [], "stop")
    with pytest.raises(InvalidRequest, match="does not meet the schema"):
        puppets["qwen3"].reply("<think>", response_format=SCHEMA, **fields)


def test_the_templates_own_switch_overrides_no_reasoning_effort(puppets):
    fields = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}
    assert puppets["qwen3"].reply("<think>a</think>[]", response_format=SCHEMA, **fields) == ("a", "[]", [], "stop")


def test_harmony_cannot_go_without_a_thought(puppets):
    with pytest.raises(InvalidRequest, match="cannot turn thinking off"):
        puppets["gpt-oss"].start(reasoning_effort="none")


@each_thinker
def test_the_thoughts_tokens_are_counted(puppets, name):
    family = FAMILIES[name]
    puppet = puppets[name]
    written = thought_of(family)[0]
    _, sequence = puppet.start()
    sequence.extend(puppet.tokenizer.encode(written + family.answer.format(ANSWER)))
    with_tags = written.removesuffix("<|start|>assistant").rstrip()
    assert sequence.take_chunk().reasoning_tokens == len(puppet.tokenizer.encode(with_tags))


@each_family
def test_a_reply_resumes_from_its_tokens_and_its_format(puppets, name):
    family = FAMILIES[name]
    puppet = puppets[name]
    tokens = puppet.tokenizer.encode(thought_of(family)[0] + family.calls + family.end)
    _, first = puppet.start(tools=TOOLS)
    first.extend(tokens[:5])
    resolved = first.take_chunk().resolved
    second = puppet.prepare(Request("b", resolved.prompt, resolved.sampling, generated=tuple(tokens[:5])))
    first.extend(tokens[5:])
    second.extend(tokens[5:])
    assert replace(second.take_chunk(), request_id=first.id) == first.take_chunk()


def test_a_plain_prompts_reply_has_no_markers_and_an_unknown_format_is_refused(puppets):
    puppet = puppets["mistral-new"]
    sequence = puppet.prepare(Request("a", "Hi"))
    sequence.extend(puppet.tokenizer.encode("[TOOL_CALLS]a"))
    assert sequence.take_chunk().text == "a"
    with pytest.raises(InvalidRequest, match="reply_format"):
        puppet.prepare(Request("a", "Hi", Sampling(reply_format="think/either/morse")))


@pytest.mark.parametrize(("begun", "reasoning", "content"), [("<think>So", "on", "No"), ("So", "", " on</think>No")])
def test_a_continued_message_goes_on_in_its_thought_or_its_answer(puppets, begun, reasoning, content):
    messages = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": begun}]
    reply = puppets["smollm3"].reply(" on</think>No<|eos|>", messages=messages, continue_final_message=True)
    assert reply == (reasoning, content, [], "stop")


def test_the_thought_can_be_left_out(puppets):
    assert puppets["qwen3"].reply("<think>a</think>b<|eos|>", include_reasoning=False) == ("", "b", [], "stop")


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("qwen3-coder", "</think>See.\n<function=now>\n</function> Done.", "See. Done.", [("now", "{}")]),
        ("qwen3-coder", "</think><tool_call>\n<function=no>\n", "<tool_call>\n<function=no>\n", []),
        ("qwen3-coder", "</think><function=weather><parameter=days>\nfew\n", "", [("weather", '{"days": "few\\n"}')]),
        ("glm", "<tool_call>now<tool_call>now\n", "", [("now", "{}")] * 2),
        (
            "glm",
            "<tool_call>weather<arg_key>zip</arg_key><arg_value>None</arg_value>",
            "",
            [("weather", '{"zip": null}')],
        ),
        ("glm", "<tool_call>now<arg_key>a</arg_key><arg_value>NaN</arg_value>", "", [("now", '{"a": "NaN"}')]),
        ("gemma4", '<|tool_call>call:now{a:None,b c:<|"|>{d:1}<|"|>}', "", [("now", '{"a":null,"b c":"{d:1}"}')]),
        ("mistral-old", '[TOOL_CALLS][{"arguments": {}, "name": "now"}]', "", [("now", "{}")]),
        ("mistral-new", "See [1]. [TOOL_CALLS]now[ARGS]{}", "See [1].", [("now", "{}")]),
        ("gpt-oss", " to=functions.now<|channel|>commentary json<|message|>{}", "", [("now", "{}")]),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>See.<|end|><|start|>assistant"
            "<|channel|>analysis to=functions.now<|message|>{}",
            "See.",
            [("now", "{}")],
        ),
        ("gpt-oss", "No header.", "No header.", []),
    ],
)
def test_what_models_write_off_the_form(puppets, name, text, content, calls):
    assert puppets[name].reply(text + "<|eos|>", tools=TOOLS)[:3] == ("", content, calls)


def test_a_call_that_is_cut_short_does_not_look_whole(puppets):
    text = "</think><tool_call>\n<function=weather>\n<parameter=city>\nGe"
    max_tokens = len(puppets["qwen3-coder"].tokenizer.encode(text))
    reply = puppets["qwen3-coder"].reply(text, tools=TOOLS, max_tokens=max_tokens)
    assert reply == ("", "", [("weather", '{"city": "Ge')], "length")


def test_a_string_parameter_streams_before_it_ends(puppets):
    body, sequence = puppets["glm"].start(tools=TOOLS, stream=True)
    sequence.extend(puppets["glm"].tokenizer.encode("<tool_call>weather<arg_key>city</arg_key><arg_value>Ge"))
    choice = make_choice(body, 0, with_logprobs=False)
    choice.add(sequence.take_chunk())
    assert gather([choice.take()])[2] == [("weather", '{"city": "Ge')]


@seeded(300)
@given(st.sampled_from(list(FAMILIES)), st.sampled_from(FinishReason), st.data())
def test_a_stream_equals_the_whole_reply_however_it_is_cut(puppets, name, finish_reason, data):
    """The text is made of slices of a sound reply and of its markers, so most of it is slightly broken."""
    family = FAMILIES[name]
    sound = thought_of(family)[0] + family.calls + family.answer.format(ANSWER)
    slices = st.tuples(*[st.integers(0, len(sound))] * 2).map(lambda ends: sound[min(ends) : max(ends)])
    pieces = st.sampled_from([sound, family.head, family.calls, " ", "\n", *family.specials.split()]) | slices
    text = "".join(data.draw(st.lists(pieces, max_size=5)))
    cuts = data.draw(st.just(range(len(text))) | st.lists(st.integers(0, len(text))).map(sorted))
    body, sequence = puppets[name].start(tools=data.draw(st.sampled_from([TOOLS, STRICT_TOOLS])), stream=True)

    def read(cuts):
        choice = make_choice(body, 0, with_logprobs=False)
        choices = []
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            reason = finish_reason if end is None else None
            choice.add(Chunk("id", (), text[start:end], 1, 1, reason, reply_format=sequence.sampling.reply_format))
            choices += filter(None, [choice.take()])
        return gather(choices)

    assert read(cuts) == read([])
