"""Tokenizers and chat templates as published checkpoints have them."""

import copy
import io
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from specfleet_api.generation import BareText, Chat, InvalidRequest, Message, ToolCall
from specfleet_api.reply_formats.registry import ReplyFormat, Start
from specfleet_engine.sampling.grammar import GrammarCompiler
from specfleet_engine.tokenizer.detokenizer import IncrementalDetokenizer
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from specfleet_gateway.grpc.convert import read_prompt, write_prompt
from specfleet_gateway.openai.requests import CompletionBody, TokenizeBody
from tests.support.chat_templates import TEMPLATE
from tests.support.mutations import seeded

TOOLS = '[{"type": "function", "function": {"name": "f"}}]'
USER = Message("user", "a")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Like Llama 2's and Mistral's: from `tokenizer.model` alone, with a token for each byte of a rare character."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 264, "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["ab ba"]), model_writer=model, **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def byte_level(tiny):
    return Tokenizer(Path(tiny.target))


def streamed(tokenizer, prompt, output):
    stream = IncrementalDetokenizer(tokenizer, prompt, ())
    for token in output:
        stream.push(token)
    return stream.take(last=True)


@seeded(300)
@given(st.booleans(), st.lists(st.integers(0, 257) | st.integers(259, 263), min_size=2, max_size=12))
def test_whole_tokens_need_no_decoder_and_give_its_text(llama, byte_level, is_byte_level, tokens):
    tokenizer = byte_level if is_byte_level else llama
    tokens = [token % tokenizer.size for token in tokens]
    always_decoding = copy.copy(tokenizer)
    always_decoding.whole_text = lambda _: ""
    assert streamed(tokenizer, tokens[:1], tokens[1:]) == streamed(always_decoding, tokens[:1], tokens[1:])
    assert tokenizer.whole_text(tokenizer.encode("a")[-1]).strip() == "a"


@seeded(300)
@given(st.text("ab \né語🙂", max_size=6), st.text("\né語🙂"), st.text("ab \né語🙂"))
def test_runs_of_byte_tokens_come_out_whole(llama, prompt, start, rest):
    before = llama.encode(f"a{prompt}")
    output = f"\n{start}{rest}"
    assert streamed(llama, before, llama.encode(f"a{prompt}{output}")[len(before) :]) == output


def test_a_reply_that_ends_inside_a_character_has_one_replacement_character(llama):
    before = llama.encode("a")
    assert streamed(llama, before, llama.encode("a語語語")[len(before) : -1]) == "語語\ufffd"


@pytest.mark.parametrize("body", [CompletionBody, TokenizeBody])
def test_a_prompt_can_go_without_the_start_token(llama, body):
    def tokens(**fields):
        prompt = body.parse(json.dumps({"prompt": "ab"} | fields).encode()).to_prompt()
        return llama.encode(read_prompt(write_prompt(prompt)))

    assert tokens() == tokens(add_special_tokens=True) == [1, *tokens(add_special_tokens=False)]


@pytest.fixture
def templated(tiny, tmp_path):
    def templated(text, name="chat_template.jinja"):
        shutil.copytree(tiny.target, tmp_path, dirs_exist_ok=True)
        Path(tmp_path, name).parent.mkdir(exist_ok=True)
        Path(tmp_path, name).write_text(text)
        return Tokenizer(tmp_path)

    return templated


def test_a_template_for_tools_in_a_file_of_its_own_may_need_a_description(templated):
    text = "{% for tool in tools %}{{ 'About: ' + tool.function.description }}{% endfor %}" + TEMPLATE
    tokenizer = templated(text, "additional_chat_templates/tool_use.jinja")
    assert tokenizer.decode(tokenizer.encode(Chat((USER,), TOOLS))).startswith("About: <|start|>[")


def test_a_template_that_never_ends_refuses_the_request(templated):
    tokenizer = templated("{% macro loop() %}{{ loop() }}{% endmacro %}{% if messages[1] %}{{ loop() }}{% endif %}a")
    with pytest.raises(InvalidRequest, match="recursion"):
        tokenizer.encode(Chat((USER, USER)))


def test_a_template_for_one_call_at_a_time_gets_each_with_its_answer(templated):
    refusal = "{% for m in messages if m.tool_calls and m.tool_calls[1] %}{{ raise_exception('One.') }}{% endfor %}"
    tokenizer = templated(refusal + TEMPLATE)
    calls = [ToolCall(name, "f", "{}") for name in "xy"]
    answers = [Message("tool", "", tool_call_id=call.id) for call in calls]
    apart = [Message("assistant", "", (call,)) for call in calls]
    together = Chat((USER, Message("assistant", "", tuple(calls)), *answers[::-1], USER))
    assert tokenizer.encode(together) == tokenizer.encode(
        Chat((USER, apart[0], answers[0], apart[1], answers[1], USER))
    )


def test_a_schema_follows_a_thought_in_a_vocabulary_that_marks_spaces(llama):
    grammar = GrammarCompiler(llama, frozenset({2})).start('{"const": "ab ba語"}', ReplyFormat(start=Start.THOUGHT))
    for token in llama.encode(BareText("ab é</think>\n\n\n\n")):
        grammar.push(token)
    answer = []
    while (allowed := grammar.allowed(())) is not None:
        answer.append(int(allowed.argmax()))
        grammar.push(answer[-1])
    assert llama.decode(answer) == '"ab ba語"'
