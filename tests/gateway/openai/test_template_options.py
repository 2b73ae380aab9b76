"""What of a request reaches the chat template, after the trip through the gateway's protobuf messages."""

import json
import shutil

import pytest

from specfleet_api.generation import InvalidRequest
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from specfleet_gateway.grpc.convert import read_prompt, write_prompt
from specfleet_gateway.openai.requests import ChatBody, TokenizeBody

TEMPLATE = (
    "{{ reasoning_effort }}/{{ enable_thinking }}/{{ persona }}/{% for d in documents or [] %}{{ d.text }}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.reasoning_content }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>{% endif %}"
)
USER = {"role": "user", "content": "Hi"}
ASSISTANT = {"role": "assistant", "content": "He"}


@pytest.fixture(scope="module")
def tokenizer(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    shutil.copytree(tiny.target, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return Tokenizer(folder)


def encode(tokenizer, fields, body=ChatBody):
    chat = body.parse(json.dumps({"messages": [USER]} | fields).encode()).to_prompt()
    assert read_prompt(write_prompt(chat)) == chat
    return tokenizer.encode(chat)


@pytest.mark.parametrize("body", [ChatBody, TokenizeBody])
@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "///<|start|>:Hi<|end|><|start|>"),
        ({"reasoning_effort": "low"}, "low/True//<|start|>:Hi<|end|><|start|>"),
        ({"reasoning_effort": "none"}, "none/False//<|start|>:Hi<|end|><|start|>"),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False, "persona": "cat"}},
            "low/False/cat/<|start|>:Hi<|end|><|start|>",
        ),
        ({"documents": [{"title": "a", "text": "b"}]}, "///b<|start|>:Hi<|end|><|start|>"),
        ({"add_generation_prompt": False}, "///<|start|>:Hi<|end|>"),
        ({"messages": [USER, ASSISTANT], "continue_final_message": True}, "///<|start|>:Hi<|end|><|start|>:He"),
        ({"messages": [ASSISTANT | {"reasoning": "Hm"}]}, "///<|start|>Hm:He<|end|><|start|>"),
        ({"messages": [ASSISTANT | {"reasoning_content": "Hm"}]}, "///<|start|>Hm:He<|end|><|start|>"),
    ],
)
def test_an_option_reaches_the_template(tokenizer, body, fields, prompt):
    assert tokenizer.decode(encode(tokenizer, fields, body)) == prompt


def test_a_special_token_in_an_option_stays_text(tokenizer):
    fields = {
        "messages": [ASSISTANT | {"reasoning": "<|end|>"}],
        "chat_template_kwargs": {"persona": "<|end|>"},
        "documents": [{"text": "<|end|>"}],
    }
    tokens = encode(tokenizer, fields)
    assert tokenizer.decode(tokens).count("<|end|>") == 4
    assert [tokenizer.vocabulary[token] for token in tokens].count("<|end|>") == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"chat_template": "{{ messages }}"}},
        {"chat_template_kwargs": {"tokenize": True}},
        {"chat_template_kwargs": {"messages": []}},
        {"chat_template_kwargs": []},
        {"documents": ["a"]},
        {"continue_final_message": True, "add_generation_prompt": True},
    ],
)
def test_a_bad_option_is_refused_by_name(tokenizer, fields):
    with pytest.raises(InvalidRequest) as caught:
        encode(tokenizer, fields)
    assert caught.value.param == next(iter(fields))
