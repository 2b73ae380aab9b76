"""A call that a stop string cuts short, or that the model only mentions, must not look like one to make."""

import json

import pytest

from specfleet_gateway.openai.responses import make_choice
from tests.support.reply_formats import CALLS, FAMILIES, TOOLS, Puppet, gather, save_family


def stopped(folder, name, stop):
    """Returns the calls and the finish reason of a model that sets out to write its family's calls."""
    family = FAMILIES[name]
    puppet = Puppet(save_family(folder, family))
    body, sequence = puppet.start(tools=TOOLS, stop=stop)
    sequence.extend(puppet.tokenizer.encode(family.thought.format("Hm") + family.calls))
    choice = make_choice(body, 0, with_logprobs=False)
    choice.add(sequence.take_chunk())
    return gather([choice.take()])[2:]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_stop_string_in_an_argument_leaves_the_call_unfinished(tmp_path, name):
    ((_, arguments),), reason = stopped(tmp_path, name, "nt <")
    assert reason == "stop" and "Ge" in arguments
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


@pytest.mark.parametrize("name", ["qwen3", "qwen3-coder", "glm"])
def test_a_stop_at_the_closing_tag_leaves_it_whole(tmp_path, name):
    ((tool, arguments),), reason = stopped(tmp_path, name, "</tool_call>")
    assert ((tool, json.loads(arguments)), reason) == (CALLS[0], "tool_calls")


@pytest.mark.parametrize(
    ("name", "text"),
    [("qwen3-coder", "Write <function=weather> and then its parameters."), ("glm", "A <tool_call>now needs an end.")],
)
def test_a_header_in_a_sentence_is_no_call_and_swallows_nothing(tmp_path, name, text):
    puppet = Puppet(save_family(tmp_path, FAMILIES[name]))
    assert puppet.reply(f"<think>a</think>{text}<|eos|>", tools=TOOLS) == ("a", text, [], "stop")
