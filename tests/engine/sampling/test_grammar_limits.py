"""A grammar that runs into a limit of its lexer or of its time harms nothing else."""

import json
import os
import threading
import time
from pathlib import Path

import pytest

from specfleet_api.generation import InvalidRequest, Overloaded
from specfleet_engine.sampling import grammar as grammars
from specfleet_engine.sampling.cpu_limit import CpuLimiter
from specfleet_engine.sampling.grammar import GrammarCompiler
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from tests.support.engine import ask, build, fixed, run, solo
from tests.support.waiting import eventually

SCHEMA = json.dumps({"type": "string", "pattern": "^a{0,500}$"})
"""Each letter takes a state of the lexer."""


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(Path(tiny.target))


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, frozenset([0]), max_lexer_states=100)


def write(grammar, tokenizer, letters):
    return [grammar.push(token) for token in tokenizer.encode('"' + "a" * letters + '"')][-1]


@pytest.mark.parametrize(("first", "second"), [("", ""), ("ann", "bob")])
def test_another_request_with_the_same_schema_goes_on(compiler, tokenizer, first, second):
    running = compiler.start(SCHEMA, caller=second)
    with pytest.raises(InvalidRequest, match="too complex"):
        write(compiler.start(SCHEMA, caller=first), tokenizer, 400)
    assert write(running, tokenizer, 5) == write(compiler.start(SCHEMA), tokenizer, 5) == "stop"


def test_a_reply_goes_on_after_its_draft_has_run_into_the_limit(compiler, tokenizer):
    grammar = compiler.start(SCHEMA)
    assert grammar.allowed(tuple(tokenizer.encode('"aa'))) is not None
    assert grammar.allowed(tuple(tokenizer.encode('"' + "a" * 400))) is None
    assert write(grammar, tokenizer, 5) == "stop"


def test_the_choices_of_a_request_share_one_limit_which_ends_with_them(compiler, tokenizer):
    def fail_both():
        for grammar, letters in [(compiler.start(SCHEMA, caller="ann"), letters) for letters in (400, 5)]:
            with pytest.raises(InvalidRequest, match="too complex"):
                write(grammar, tokenizer, letters)

    fail_both()
    assert write(compiler.start(SCHEMA, caller="ann"), tokenizer, 5) == "stop"


def test_an_ambiguous_grammar_is_given_up_with_its_other_choices_and_no_other_request(tokenizer, monkeypatch):
    """After two letters, 600 rules match the same text. One mask then takes some 10^9 comparisons."""
    monkeypatch.setattr(grammars, "GBNF_MASK_CPU_S", 0.03)
    names = [f"rule{index}" for index in range(600)]
    rules = ["root ::= [ab] [ab] many", "many ::= " + " | ".join(names)]
    rules += (f'{name} ::= many many | "a"' for name in names)
    compiler = GrammarCompiler(tokenizer, frozenset([0]))
    first, second = (compiler.start("\n".join(rules), syntax="gbnf", caller="ann") for _ in range(2))
    other = compiler.start("\n".join(rules), syntax="gbnf", caller="bob")
    (letter,) = tokenizer.encode("a")
    for grammar in (first, second):
        with pytest.raises(InvalidRequest, match=r"takes over 0\.03 s"):
            for _ in range(5):
                grammar.push(letter)
    assert other.push(letter) is None


def test_work_that_is_given_up_gets_one_core_and_refuses_its_grammar_before_any_other(tokenizer, monkeypatch):
    limiter = CpuLimiter()
    monkeypatch.setattr(grammars, "CpuLimiter", lambda: limiter)
    compiler = GrammarCompiler(tokenizer, frozenset([0]))
    recursive = 'root ::= "a" | "(" root ")"'
    released = threading.Event()
    thread_ids = []

    def endless():
        thread_ids.append(threading.get_native_id())
        enough_s = time.thread_time() + 0.002
        while time.thread_time() < enough_s:
            pass
        released.wait()
        return b"done"

    def give_up(owners):
        assert not any(limiter.run(endless, 0.001, owner).result for owner in owners)

    try:
        give_up([("ann", recursive)] * 4)
        with pytest.raises(Overloaded, match="this grammar"):
            compiler.start(recursive, syntax="gbnf", scope_key="ann")
        assert compiler.start(recursive, syntax="gbnf").push(*tokenizer.encode("a")) == "stop"
        give_up(range(3))
        with pytest.raises(Overloaded, match="GBNF grammars"):
            compiler.start(recursive, syntax="gbnf")
        assert write(compiler.start(r'root ::= "\"" "a"* "\""', syntax="gbnf"), tokenizer, 5) == "stop"
        assert len(set().union(*map(os.sched_getaffinity, thread_ids))) == 1
    finally:
        released.set()
    eventually(lambda: not limiter.lingering_owners)
    assert compiler.start(recursive, syntax="gbnf").push(*tokenizer.encode("a")) == "stop"


@pytest.mark.full
def test_drafts_change_no_reply_to_a_grammar_that_a_thought_may_precede(tiny):
    engine = build(tiny.target, tiny.draft)
    options = {"schema": 'root ::= "<t" [a-c] root? ">"', "schema_syntax": "gbnf", "reply_format": "think/either/"}
    requests = [ask("Once", 2, seed=seed, thinking_token_budget=9, ignore_eos=False, **options) for seed in range(12)]
    replies = solo(engine, requests)
    assert {"<think>" in reply.text for reply in replies} == {False, True}
    assert [reply.tokens for reply in run(engine, requests, fixed(4))] == [reply.tokens for reply in replies]
