"""A thinking model with the official client, on an engine and through a gateway."""

from pathlib import Path

import openai
import pytest
from tokenizers import Tokenizer

from specfleet_api import metrics
from tests.support.chat_templates import THINKING_TEMPLATE
from tests.support.gateway import busy, engines, gateway
from tests.support.reply_formats import gather
from tests.support.tiny_models import VOCAB, save_model
from tests.support.waiting import eventually

REHEARSAL = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'
CALL = '<tool_call>{"name": "f", "arguments": {"x": 2}}</tool_call>'
WORDS = ["<think>", "</think>", REHEARSAL, CALL]
"""Each is one token, so that biases can dictate a reply."""
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = Path(save_model(tmp_path_factory.mktemp("thinker"), vocab_size=VOCAB + len(WORDS)))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(WORDS[:2])  # as some models have them, although replies leave special tokens out
    tokenizer.add_tokens(WORDS[2:])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    return str(folder)


@pytest.fixture(scope="module")
def engine(tmp_path_factory, model):
    with engines(tmp_path_factory.mktemp("engine"), 1, model) as (started,):
        yield started.wait_ready()


@pytest.fixture(scope="module", params=["engine", "gateway"])
def front(request, engine, tmp_path_factory):
    if request.param == "engine":
        yield engine
    else:
        with gateway(tmp_path_factory.mktemp("gateway"), [engine]) as started:
            yield started


def dictate(front, *words, ask="Hi", **options):
    """Returns a request whose reply is these words. Each has a lower bias than the last, and loses it once used."""
    return {
        "model": front.model,
        "messages": [{"role": "user", "content": ask}],
        "tools": [TOOL],
        "temperature": 0,
        "max_tokens": len(words),
        "logit_bias": {VOCAB + WORDS.index(word): 100 - 20 * index for index, word in enumerate(words)},
        "extra_body": {"repetition_penalty": 100},
    } | options


def reply(front, request):
    """Returns the reasoning, the content and the calls' arguments, which must be the same streamed and whole."""
    whole = read([front.openai.chat.completions.create(**request)])
    assert read(front.openai.chat.completions.create(**request, stream=True)) == whole
    return whole


def read(events):
    reasoning, content, calls, _ = gather([event.choices[0].model_dump() for event in events])
    return reasoning, content, [arguments for _, arguments in calls]


def test_a_call_that_is_rehearsed_in_the_templates_thought_is_not_made(front):
    assert reply(front, dictate(front, REHEARSAL, "</think>")) == (REHEARSAL, "", [])
    assert reply(front, dictate(front, REHEARSAL, "</think>", CALL)) == (REHEARSAL, "", ['{"x": 2}'])


def test_nor_is_one_in_a_thought_that_the_model_opens(front):
    request = dictate(front, "<think>", REHEARSAL, "</think>", CALL, ask="/open")
    assert reply(front, request) == (REHEARSAL, "", ['{"x": 2}'])


def test_a_required_call_follows_the_thought(front):
    request = dictate(front, REHEARSAL, "</think>", max_tokens=60, tool_choice="required", parallel_tool_calls=False)
    assert reply(front, request) == (REHEARSAL, "", ["{}"])


def test_no_reasoning_effort_turns_thinking_off(front):
    assert reply(front, dictate(front, CALL, reasoning_effort="none")) == ("", "", ['{"x": 2}'])

    def prompt(**fields):
        body = {"messages": [{"role": "user", "content": "Hi"}]} | fields
        tokens = front.http.post("/tokenize", json=body).json()["tokens"]
        return front.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]

    assert prompt().endswith("assistant\n<think>\n")
    assert prompt(reasoning_effort="none").endswith("assistant\n<think></think>")


def test_no_reasoning_effort_is_refused_where_the_model_would_think_anyway(front):
    with pytest.raises(openai.BadRequestError, match="cannot turn thinking off") as caught:
        front.openai.chat.completions.create(**dictate(front, CALL, ask="/always", reasoning_effort="none"))
    assert caught.value.param == "reasoning_effort"


@pytest.mark.full
def test_a_thought_goes_on_after_a_resume(tmp_path, model):
    with (
        engines(tmp_path, 2, model, "--mode=Disabled") as pair,
        gateway(tmp_path, [each.wait_ready() for each in pair]) as front,
    ):
        request = dictate(front, REHEARSAL, max_tokens=40, extra_body={})  # With no penalty, the word repeats.
        with pair[0].gate("slow"), pair[1].gate("slow"):
            events = front.openai.chat.completions.create(**request, stream=True)
            first = next(events)
            busy(pair).process.kill()
        assert read([first, *events]) == (REHEARSAL * 40, "", [])
        eventually(lambda: front.metric(metrics.RESUMED) == 1)
