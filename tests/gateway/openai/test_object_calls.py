"""Tool calls that are JSON objects in a reply's text, however it is cut."""

import pytest

from specfleet_api.generation import FinishReason
from specfleet_api.reply_formats import hermes
from specfleet_gateway.openai.parsing.call_deltas import CallDeltas
from specfleet_gateway.openai.parsing.object_calls import ObjectCallParser

ARGUMENTS = '{"city": "Gh\\"ent}\\\\", "when": {"day": [1]}}'
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
LLAMA = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'
CALL = ("weather", ARGUMENTS)


def read(text, size, parallel=True, **options):
    deltas = CallDeltas(parallel)
    parser = ObjectCallParser(hermes.CALLS, ["weather", "we"], deltas, **options)
    content = ""
    calls = []
    for start in range(0, len(text), size):
        content += parser.feed(text[start : start + size], FinishReason.STOP if start + size >= len(text) else None)
        for delta in deltas.take():
            calls += [[delta["function"]["name"], ""]] if "id" in delta else []
            calls[delta["index"]][1] += delta["function"]["arguments"]
    return content, list(map(tuple, calls))


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (HERMES, "", [CALL]),
        (f"Let me <look.\n{HERMES}\n{HERMES}\n", "Let me <look.", [CALL, CALL]),
        (f"<tool_call>{HERMES} Done.\n", "<tool_call> Done.", [CALL]),
        (f"{LLAMA}; {LLAMA}", "", [CALL, CALL]),
        (f'[{LLAMA}, {{"type": "function", "name": "we", "arguments": {{}}, "id": {{}}}}]', "", [CALL, ("we", "{}")]),
        (f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}</tool_call>{HERMES}', "", [CALL, CALL]),
        ('<tool_call>{"name": "we", "arguments": "{}"}</tool_call> <tool_call>{"name": "we"}', "", [("we", "{}")] * 2),
        (f'<tool_call>{{"name": "we", "arguments": {{"a": "<"</tool_call>{HERMES}', "", [("we", '{"a": "<"'), CALL]),
        ('{"name": "we", "arguments": {"a": "cut', "", [("we", '{"a": "cut')]),
    ],
)
def test_calls(text, content, calls):
    for size in (1, 2, 7, 1000):
        assert read(text, size, allow_list=True) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        " a < b \n",
        f"Write {LLAMA}",
        '{"name": "Ghent"}',
        '{"name": "we"}',
        f"[{LLAMA}]",
        HERMES.replace("weather", "other"),
        "[1]",
        "<tool_call>{",
        " ",
    ],
)
def test_other_text_stays_whole(text):
    for size in (1, 1000):
        assert read(text, size) == (text, [])


def test_only_the_first_call_unless_several_are_allowed():
    assert read(HERMES * 2, 3, parallel=False) == ("", [CALL])


def test_a_strict_call_that_no_schema_has_held_stays_text():
    text = '<tool_call>{"arguments": {}, "name": "we"}</tool_call>'
    assert read(text, 1000, strict=["we"]) == (text, [])
