"""What the engine makes of a template that opens a thought, or can turn thinking off."""

import shutil

import pytest

from specfleet_api.generation import Chat, InvalidRequest, Message, ModelInfo, Request, Sampling
from specfleet_engine.core.input_processor import InputProcessor
from specfleet_engine.kv.pool import PagePool, PageTable
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from tests.support.tiny_models import TEMPLATE

DROPS_OLD_THOUGHTS = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")


@pytest.fixture
def prepare(tiny, tmp_path):
    shutil.copytree(tiny.target, tmp_path, dirs_exist_ok=True)

    def prepare(template, prompt, **sampling):
        (tmp_path / "chat_template.jinja").write_text(template)
        processor = InputProcessor(ModelInfo("tiny", 2048, "f"), Tokenizer(tmp_path), frozenset({0}), True)
        return processor.prepare(Request("a", prompt, Sampling(**sampling)), PageTable(PagePool(1), 16))

    return prepare


def chat(text="Hi", thinking=None):
    return Chat((Message("user", text),), thinking=thinking)


@pytest.mark.parametrize(
    ("ending", "text", "in_thought"),
    [
        ("<think>\n", "Hi", True),
        ("<think>\nLet me take this one step at a time. ", "Hi", True),
        ("<think>\n\n</think>\n\n", "Hi", False),
        ("", "What is <think>", False),
    ],
)
def test_a_reply_begins_in_a_thought_only_if_the_template_leaves_one_open(prepare, ending, text, in_thought):
    sequence = prepare(TEMPLATE + ending, chat(text))
    sequence.extend([40])
    assert sequence.take_chunk().in_thought == in_thought
    assert prepare(TEMPLATE + ending, tuple(sequence.tokens[:-1])).in_thought == in_thought


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        TEMPLATE + "<think></think>",
        DROPS_OLD_THOUGHTS + "{% if enable_thinking is false %}<think></think>{% endif %}",
        TEMPLATE + "{% if thinking is false %}</think>{% else %}<think>{% endif %}",
        "{{ '/no_think' if enable_thinking is false else 'Use <think>.' }}" + TEMPLATE,
    ],
    ids=["never thinks", "always closes", "enable_thinking", "thinking", "in the system prompt"],
)
def test_thinking_can_be_off(prepare, template):
    assert not prepare(template, chat(thinking=False)).in_thought


@pytest.mark.parametrize(
    "template", [TEMPLATE + "<think>\n", DROPS_OLD_THOUGHTS], ids=["template opens", "model opens"]
)
def test_a_thinking_model_without_a_switch_refuses_to_turn_it_off(prepare, template):
    with pytest.raises(InvalidRequest, match="cannot turn thinking off"):
        prepare(template, chat(thinking=False))
    assert not prepare(template, chat(thinking=False), schema='{"type": "object"}').in_thought
