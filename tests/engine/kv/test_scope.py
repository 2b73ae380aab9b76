"""End users share the system prompt and the tools, and nothing else, in every cache."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from tokenizers import Tokenizer as RawTokenizer
from tokenizers import models

from specfleet_api.cache_scope import CacheScope
from specfleet_api.generation import BareText, Chat, Message, ModelInfo, Request
from specfleet_engine.core.input_processor import InputProcessor
from specfleet_engine.kv.pool import PagePool, PageTable
from specfleet_engine.llm import LLM
from specfleet_engine.server.prefix_index import PrefixIndex
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from specfleet_gateway.util.prefix_hash import hash_request
from tests.support import chat_templates, tiny_models
from tests.support.engine import ask, build, join, solo, stream, submit, watch_draft
from tests.support.kv import push_out, watch_target

SYSTEM = Message("system", "Be brief and kind. " * 16)
SECRET = "The test came back positive. " * 12
CHAT = Chat((SYSTEM, Message("user", SECRET)))
SYSTEM_TOKENS = 304
"""The full pages in the system message's 313 tokens and the 6 that open the user's turn."""
CHAT_TOKENS = 672
FUNCTION = {"name": "f", "description": "Looks it up.", "parameters": {"type": "object", "properties": {}}}
TOOLS = json.dumps([{"type": "function", "function": FUNCTION}])


def cached(engine, prompt, **fields):
    return stream(engine, [ask(prompt, **{"max_tokens": 3} | fields)])[0][-1].cached_tokens


def test_the_target_and_the_draft_compute_all_but_the_system_prompt_for_each_user(tiny):
    engine = build(tiny.target, tiny.draft, mode="fixed")
    computed = watch_target(engine)
    drafted = watch_draft(engine)
    replies = set()
    for user, hits in (("ann", 0), ("bob", SYSTEM_TOKENS), ("", SYSTEM_TOKENS), ("ann", CHAT_TOKENS)):
        computed.clear()
        drafted.clear()
        (chunks,) = stream(engine, [ask(CHAT, max_tokens=4, user=user)])
        missing = chunks[-1].prompt_tokens - hits
        assert chunks[-1].cached_tokens == min(computed) == hits
        assert missing <= sum(drafted) < missing + 16
        replies.add(join(chunks))
    assert len(replies) == 1
    assert cached(engine, CHAT, user="ann", salt="other") == 0


def test_no_other_kind_of_prompt_reaches_a_users_pages(tiny):
    engine = build(tiny.target)
    (reply,) = solo(engine, [ask(CHAT, user="ann")])
    tokens = (*engine.tokenizer.encode(CHAT), *reply.tokens)
    assert cached(engine, tokens) == SYSTEM_TOKENS
    assert cached(engine, tokens, user="bob") == 0
    assert cached(engine, engine.tokenizer.decode(tokens[:600]), user="cy") == 0


def test_a_system_message_after_the_first_turn_is_private(tiny):
    engine = build(tiny.target)
    chat = Chat((SYSTEM, Message("user", ""), Message("system", SECRET), Message("user", "a")))
    assert [cached(engine, chat, user=user) for user in ("ann", "bob")] == [0, SYSTEM_TOKENS]


def test_a_resumed_reply_stays_its_users(tiny):
    engine = build(tiny.target)
    generated = tuple(range(10, 74))
    cached(engine, CHAT, user="ann", generated=generated, max_tokens=66)
    computed = watch_target(engine)
    for user, first in (("bob", SYSTEM_TOKENS), ("ann", CHAT_TOKENS + 64)):
        computed.clear()
        cached(engine, CHAT, user=user, generated=generated, max_tokens=66)
        assert min(computed) == first


def test_the_host_tier_keeps_the_scope(tiny):
    engine = build(tiny.target, kv_size="2Mi", host_offload="8Mi")
    hits = []
    for user in ("ann", "bob", "ann"):
        hits.append(cached(engine, CHAT, user=user))
        push_out(engine)
    assert hits == [0, SYSTEM_TOKENS, CHAT_TOKENS]


def test_no_salt_stands_for_another_salt_and_a_user():
    scope = CacheScope("a", "b")
    spelled = ["ab", "a\0b", scope.private_key("kv"), scope.shared_key("kv") + "b", f"\xff{scope.shared_key('kv')}b"]
    others = [*map(CacheScope, spelled), CacheScope("", "ab"), CacheScope("b", "a"), CacheScope("a")]
    keys = [each.private_key("kv") for each in (scope, *others)]
    assert len(set(keys)) == len(keys)
    assert scope.shared_key("kv") == CacheScope("a").private_key("kv")


def tokenizer_with(tiny, folder, template):
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copy(Path(tiny.target, name), folder)
    (folder / "chat_template.jinja").write_text(template)
    return Tokenizer(folder)


def shared_text(tokenizer, chat):
    tokens = tokenizer.encode(chat)
    return tokenizer.decode(tokens[: tokenizer.count_shared_tokens(chat, tokens)])


@pytest.mark.parametrize(
    ("template", "system", "tools", "shared"),
    [
        pytest.param(
            tiny_models.TEMPLATE,
            ["a", "b"],
            "",
            "<|start|>system\na<|end|><|start|>system\nb<|end|><|start|>user",
            id="two system messages",
        ),
        pytest.param(
            tiny_models.TEMPLATE,
            ["<|end|>"],
            "",
            "<|start|>system\n<|end|><|end|><|start|>user",
            id="a special token as text",
        ),
        pytest.param(
            "You are Tiny." + tiny_models.TEMPLATE, [], "", "You are Tiny.<|start|>user", id="a default system prompt"
        ),
        pytest.param(
            "[{{ messages[0].content }}: {{ messages[1].content }}]", ["a"], "", "[a:", id="system in the user's turn"
        ),
        pytest.param(
            "{% if messages[-1].role == 'system' %}{{ raise_exception('No user.') }}{% endif %}" + tiny_models.TEMPLATE,
            ["a"],
            "",
            "<|start|>system\na<|end|><|start|>user",
            id="system alone is refused",
        ),
        pytest.param(
            chat_templates.TEMPLATE.replace("{% if tools %}<|start|>", "{% if tools %}<|start|>user ").replace(
                "<|end|>{% endif %}", ". {{ messages[0].content }}{% endif %}"
            ),
            [],
            TOOLS,
            f"<|start|>user {TOOLS}.",
            id="tools in the user's turn",
        ),
        pytest.param("Q: {{ messages[1].content }} {{ messages[0].content }}", ["a"], "", "Q:", id="system last"),
        pytest.param(
            "a{{ messages[1].content | length }} {{ messages[1].content }}", ["a"], "", "a", id="a length first"
        ),
        pytest.param("a {{ messages[1].content | reverse }}", ["a"], "", "", id="the user's text is changed"),
        pytest.param(
            "{% if 'test' not in messages[1].content %}{{ raise_exception('No.') }}{% endif %}abc",
            ["a"],
            "",
            "",
            id="the stand-in is refused",
        ),
    ],
)
def test_the_shared_part_ends_before_the_users_text(tiny, tmp_path, template, system, tools, shared):
    chat = Chat((*(Message("system", text) for text in system), Message("user", SECRET)), tools)
    assert shared_text(tokenizer_with(tiny, tmp_path, template), chat) == shared


def test_the_boundary_does_not_show_whether_a_token_merged_over_it(tiny, tmp_path):
    tokenizer_with(tiny, tmp_path, "")
    raw = RawTokenizer.from_file(str(tmp_path / "tokenizer.json"))
    vocabulary = raw.get_vocab()
    raw.model = models.BPE(vocabulary | {"xy": len(vocabulary)}, [("x", "y")])
    raw.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ messages[1].content }}")
    tokenizer = Tokenizer(tmp_path)
    chats = [Chat((Message("system", "abx"), Message("user", text))) for text in "yz"]
    assert [len(tokenizer.encode(chat)) for chat in chats] == [3, 4]
    assert [shared_text(tokenizer, chat) for chat in chats] == ["ab", "ab"]


def test_an_engine_reports_the_system_prompt_to_all_users_and_the_rest_to_its_own(tiny):
    engine = build(tiny.target)
    index = PrefixIndex(engine.pool.__contains__)
    request = ask(CHAT, max_tokens=1, user="ann")
    sequence = submit(engine, request, "first")
    while engine.busy:
        engine.step()
    index.add(hash_request(request), sequence)

    def known(request):
        with index.subscribe() as subscription:
            held = subscription.take()
        return [length for length, digest in hash_request(request).digests.items() if digest in held]

    assert known(request) == [128, 256, 384, 512, 640]
    assert known(ask(CHAT, user="bob")) == known(ask(CHAT)) == [128, 256]
    assert known(ask(CHAT, user="ann", salt="other")) == []
    for key in sequence.kv.keys[SYSTEM_TOKENS // 16 :]:
        engine.pool.discard(key)
    index.prune(100)
    assert known(request) == [128, 256]


@pytest.mark.parametrize("prompt", [SECRET, tuple(range(100))], ids=["text", "tokens"])
def test_a_users_plain_prompt_is_routed_by_its_own_hashes(prompt):
    ann, bob, nobody = (set(hash_request(ask(prompt, user=user)).digests.values()) for user in ("ann", "bob", ""))
    assert ann and not ann & (bob | nobody)


class CountingTokenizer(Tokenizer):
    encoded = 0

    def encode(self, prompt):
        self.encoded += 1
        return super().encode(prompt)


def test_a_prompt_is_encoded_once_for_its_callers_choices_and_for_nobody_else(tiny):
    tokenizer = CountingTokenizer(Path(tiny.target))
    processor = InputProcessor(ModelInfo("tiny", 2048, "f"), tokenizer, frozenset(), prefix_caching=True)

    def encodings(request):
        before = tokenizer.encoded
        sequence = processor.prepare(request, PageTable(PagePool(1), 16))
        assert sequence.tokens == Tokenizer.encode(tokenizer, request.prompt)
        sequence.extend([5])
        return tokenizer.encoded - before

    request = Request("a", CHAT, caller="one", end_user="ann")
    assert [encodings(replace(request, prompt=replace(CHAT))) for _ in range(128)] == [1] + [0] * 127
    changes = [{"caller": "two"}, {"caller": ""}, {"caller": ""}, {"end_user": "bob"}, {"cache_salt": "other"}]
    changes += [{"prompt": "a"}, {"prompt": BareText("a")}]
    assert [encodings(replace(request, **change)) for change in changes] == [1] * len(changes)


def test_the_python_api_takes_a_scope(tiny):
    llm = LLM(tiny.target, device="cpu", threads=1, kv_size="8Mi")
    scopes = [{"end_user": "ann"}, {"end_user": "bob"}, {"end_user": "ann", "cache_salt": "a"}, {"end_user": "ann"}]
    hits = [llm.generate([CHAT], max_tokens=1, **scope)[0].cached_tokens for scope in scopes]
    assert hits == [0, SYSTEM_TOKENS, 0, CHAT_TOKENS]
