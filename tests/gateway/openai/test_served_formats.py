"""A format whose markers are special tokens, on real engines and through a gateway, and a model that uses its own."""

import json
import os
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from specfleet_api import metrics
from tests.support.gateway import busy, engines, gateway
from tests.support.reply_formats import FAMILIES, gather, save_family
from tests.support.tiny_models import VOCAB, save_model
from tests.support.waiting import eventually

FAMILY = FAMILIES["mistral-new"]
THOUGHT = [f"Hm{number:02}." for number in range(40)]
CALL = "f[ARGS]{} "
BIASES = {"[THINK]": 100, **dict.fromkeys(THOUGHT, 80), "[/THINK]": 60, "[TOOL_CALLS]": 40, CALL: 20}
"""Each is one token, and loses its bias once it is used. So these dictate a reply, but for the thought's order."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_family(save_model(tmp_path_factory.mktemp("mistral"), vocab_size=VOCAB + 46), FAMILY)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([*THOUGHT, CALL])
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def dictate(front, **options):
    tokenizer = Tokenizer.from_file(str(Path(front.model, "tokenizer.json")))
    return front.openai.chat.completions.create(
        model="",
        messages=[{"role": "user", "content": "Hi"}],
        tools=[{"type": "function", "function": {"name": "f"}}],
        temperature=0,
        max_tokens=len(BIASES),
        logit_bias={tokenizer.token_to_id(word): bias for word, bias in BIASES.items()},
        extra_body={"repetition_penalty": 100},
        **options,
    )


def read(events):
    return gather([event.choices[0].model_dump() for event in events])


def check(events):
    reasoning, *rest = read(events)
    assert sorted(reasoning.split(".")) == sorted("".join(THOUGHT).split("."))
    assert rest == ["", [("f", "{}")], "length"]


def test_an_engine_and_a_gateway_read_the_same_reply(tmp_path, model):
    with engines(tmp_path, 1, model) as (engine,), gateway(tmp_path, [engine.wait_ready()]) as fleet:
        for front in (engine, fleet):
            whole = dictate(front)
            check([whole])
            check(dictate(front, stream=True))
            assert whole.usage.completion_tokens_details.reasoning_tokens == len(THOUGHT) + 2


@pytest.mark.full
def test_a_reply_keeps_its_format_on_a_replica_with_another_template(tmp_path, model):
    """That replica is sent the prompt's tokens, from which it could not tell the format."""
    other = shutil.copytree(model, tmp_path / "other")
    (other / "chat_template.jinja").write_text("New. " + FAMILY.template)
    with (
        engines(tmp_path, 1, model, "--mode=Disabled") as (first,),
        engines(tmp_path, 1, str(other), "--mode=Disabled") as (second,),
        gateway(tmp_path, [first.wait_ready(), second.wait_ready()]) as front,
    ):
        with first.gate("slow"), second.gate("slow"):
            events = dictate(front, stream=True)
            begun = next(events)
            busy([first, second]).process.kill()
        check([begun, *events])
        eventually(lambda: front.metric(metrics.RESUMED) == 1)


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.large
def test_smollm3_thinks_calls_a_tool_and_answers(tmp_path):
    name = "HuggingFaceTB/SmolLM3-3B"
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_temperature", "description": "Gives a city's temperature now.", "parameters": parameters}
    messages = [
        {"role": "system", "content": "Think briefly before you act. /think"},
        {"role": "user", "content": "How warm is it in Ghent now?"},
    ]
    flags = ("--dtype=bfloat16", "--threads=2", "--kv-size=256Mi", "--max-model-len=2048")
    with engines(tmp_path, 1, name, *flags, env={"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0")}) as (engine,):
        engine.wait_ready()

        def chat(**options):
            tools = [{"type": "function", "function": function}]
            return engine.openai.chat.completions.create(
                model=name, messages=messages, tools=tools, temperature=0, max_tokens=600, timeout=900, **options
            )

        asked = chat()
        message = asked.choices[0].message
        (call,) = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_temperature", {"city": "Ghent"})
        assert "Ghent" in message.reasoning and "think>" not in message.reasoning + (message.content or "")
        assert 0 < asked.usage.completion_tokens_details.reasoning_tokens < asked.usage.completion_tokens

        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23}'}]
        _, answer, calls, reason = read(chat(stream=True))
        assert "23" in answer and (calls, reason) == ([], "stop")
