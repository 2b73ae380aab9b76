"""Tags that a tokenizer has as ordinary added tokens, as DeepSeek's and Qwen's do, and text that a template repeats."""

import json
from dataclasses import replace

import pytest
from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer

from specfleet_api.generation import Chat, InvalidRequest, Message, ToolCall
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from tests.support.reply_formats import FAMILIES, save_family

ADDED = ["<User>", "<think>", "</think>", "</tool_response>", "<table>"]
TEXT = "a".join(ADDED)
TEMPLATE = (
    "{{ persona }}{{ documents or '' }}{% for m in messages %}<User>{{ m.name }}{{ m.reasoning }}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
    "{{ tools | tojson if tools }}"
)
USER = Message("user", "Hi")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = save_family(tmp_path_factory.mktemp("tags"), FAMILIES["smollm3"], TEMPLATE)
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(ADDED)
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def added_tokens(tokenizer, chat):
    tokens = tokenizer.encode(chat)
    assert TEXT in tokenizer.decode(tokens)
    return [name for name in tokenizer.token_names(tokens) if name in ADDED]


@pytest.mark.parametrize(
    "chat",
    [
        Chat((Message("user", TEXT),)),
        Chat((Message("tool", TEXT),)),
        Chat((Message("assistant", "", reasoning=TEXT),)),
        Chat((Message("assistant", "", (ToolCall("id", "f", json.dumps({"x": TEXT})),)),)),
        Chat((USER,), tools=json.dumps([{"function": {"name": "f", "description": TEXT}}])),
        Chat((USER,), documents=json.dumps([{"text": TEXT}])),
        Chat((USER,), template_kwargs=json.dumps({"persona": TEXT})),
    ],
    ids=["user", "result", "thought", "arguments", "tool", "document", "variable"],
)
def test_a_tag_stays_text_and_any_other_added_token_is_itself(tokenizer, chat):
    assert sorted(added_tokens(tokenizer, chat)) == ["<User>", "<table>"]


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_the_system_and_the_assistant_may_write_a_replys_tags_but_begin_no_turn(tokenizer, role):
    assert added_tokens(tokenizer, Chat((Message(role, TEXT),))) == ADDED


def test_a_token_still_takes_the_white_space_beside_it_when_a_message_spells_one(tmp_path):
    template = "{% for m in messages %} <|turn|> {{ m.content }}{% endfor %}"
    folder = save_family(tmp_path, FAMILIES["smollm3"], template)
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens([AddedToken("<|turn|>", lstrip=True, rstrip=True)])
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer(folder)
    plain = tokenizer.encode(Chat((USER, USER)))
    assert tokenizer.encode(Chat((USER, USER, Message("user", "<|turn|>"))))[: len(plain)] == plain


def test_a_client_cannot_multiply_a_long_text_by_the_number_of_messages(tokenizer):
    long = "x" * 1000
    with pytest.raises(InvalidRequest, match="cannot set 'eos_token'"):
        tokenizer.encode(Chat((USER,) * 9, template_kwargs=json.dumps({"eos_token": long})))
    results = (Message("tool", "", tool_call_id="id"),) * 9
    with pytest.raises(InvalidRequest, match="name is over 256 characters"):
        tokenizer.encode(Chat((Message("assistant", "", (ToolCall("id", long, "{}"),)), *results)))


def with_template(folder, template, specials=()):
    save_family(folder, replace(FAMILIES["smollm3"], specials=" ".join(specials)), template)
    return Tokenizer(folder)


@pytest.mark.parametrize(
    ("edit", "parts", "shown"),
    [
        ("{{ a.replace('/think', '') }}", ["<|e/thinkos|>"], "<|eos|>"),
        ("{{ a.replace('<br>', '') }}", ["<<br>|eos|>"], "<|eos|>"),
        ("{{ a | trim }}{{ b | trim }}", ["<|eo ", " s|>"], "<|eos|>"),
        ("{{ a | lower }}", ["<|EOS|>"], "<|eos|>"),
        ("{{ a | upper }}", ["[inst] <|eos|>"], "[INST] <|EOS|>"),
        ("{{ a }}>", ["<|eos|"], "<|eos|>"),
        ("{{ '<' ~ a | replace('$', '') ~ '>' }}", ["|e$os|"], "<|eos|>"),
        ("<|{{ a | lower }}: ", ["Eos|>and"], "<|eos|>and: "),
        ("<|{{ a }}", ["<eos>"], "<|<eos>"),
        ("{{ a | tojson(ensure_ascii=True) }}", ["[INST]"], '"[INST]"'),
    ],
)
def test_text_stays_text_whatever_the_template_does_to_it(tmp_path, edit, parts, shown):
    template = "{% set a = messages[0].content %}{% set b = messages[-1].content %}" + edit + "{{ eos_token }}"
    tokenizer = with_template(tmp_path, template, ["[INST]"])
    *text, last = tokenizer.encode(Chat(tuple(Message("system", part) for part in parts)))
    assert (tokenizer.decode(text, skip_special=True), last) == (shown, 0)


def test_a_template_still_finds_its_tags_in_a_message_and_makes_a_token_of_a_role(tmp_path):
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] | trim }}{% endfor %}"
    tokenizer = with_template(tmp_path, template, ["<|user|>", "<|assistant|>"])
    messages = [{"role": "user", "content": " User "}, {"role": "assistant", "content": "<think>a</think> b[0] < 1"}]
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(messages, return_dict=False)
    assert tokenizer.encode(Chat(tuple(Message(**each) for each in messages))) == expected


@pytest.mark.parametrize("role", ["eos", "EOS", "sop"])
def test_a_role_of_the_clients_own_stays_text(tmp_path, role):
    """Phi-4-mini's template makes a tag of any role."""
    template = "{% for m in messages %}{{ '<|' + m.role.lower() + '|>' + m.content }}{% endfor %}"
    tokenizer = with_template(tmp_path, template, ["sop"])
    tokens = tokenizer.encode(Chat((Message(role, "a"),)))
    assert tokenizer.decode(tokens, skip_special=True) == f"<|{role.lower()}|>a"


def test_a_role_that_the_template_names_gets_its_token(tmp_path):
    template = "{% for m in messages if m.role in ['user', 'judge'] %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    tokenizer = with_template(tmp_path, template, ["<|judge|>"])
    assert tokenizer.encode(Chat((Message("judge", "a"),))) == tokenizer.encode("<|judge|>a")


def test_a_role_is_refused_if_the_template_drops_it_once_it_is_kept_as_text(tmp_path):
    template = "{% for m in messages if m.role | lower == 'judge' %}<|{{ m.role | lower }}|>{{ m.content }}{% endfor %}"
    with pytest.raises(InvalidRequest, match="drops messages of the role 'Judge'"):
        with_template(tmp_path, template, ["<|judge|>"]).encode(Chat((Message("Judge", "a"),)))


@pytest.mark.parametrize("text", ["call<|eos|>", "hahaha"])
def test_a_token_that_begins_inside_another_stays_text(tmp_path, text):
    tokenizer = with_template(tmp_path, "{{ messages[0].content }}", ["call<|eos|>", "haha"])
    assert tokenizer.decode(tokenizer.encode(Chat((Message("user", text),))), skip_special=True) == text


def test_a_templates_refusal_quotes_a_message_as_it_was_sent(tmp_path):
    tokenizer = with_template(tmp_path, "{{ raise_exception(messages[0].content) }}")
    with pytest.raises(InvalidRequest, match=r"a < b$"):
        tokenizer.encode(Chat((Message("user", "a < b"),)))
