"""`thinking_token_budget` on a random model, whose end tag takes eight tokens and which never writes it unforced."""

import pytest

from tests.support.engine import ask, build, fixed, run, solo

END = "</think>"
OPEN = "think/thought/"


@pytest.fixture(scope="module")
def engine(tiny):
    return build(tiny.target, tiny.draft)


@pytest.mark.parametrize("budget", [0, 7])
def test_the_thought_ends_at_its_budget_with_and_without_drafts(engine, budget):
    request = ask("Once", 1, seed=3, reply_format=OPEN, thinking_token_budget=budget)
    (free,) = solo(engine, [ask("Once", 1, seed=3, reply_format=OPEN)])
    (reply,) = solo(engine, [request])
    assert reply.tokens[:budget] == free.tokens[:budget]
    assert engine.tokenizer.decode(reply.tokens[budget : budget + len(END)]) == END
    assert reply.text.count(END) == 1
    assert run(engine, [request], fixed(4))[0].tokens == reply.tokens
    cut = budget + 3
    resumed = ask("Once", 1, seed=3, reply_format=OPEN, thinking_token_budget=budget, generated=reply.tokens[:cut])
    assert solo(engine, [resumed])[0].tokens == reply.tokens[cut:]


def test_a_reply_without_a_thought_is_left_alone(engine):
    free, bounded = solo(engine, [ask("Once"), ask("Once", thinking_token_budget=0)])
    assert bounded.tokens == free.tokens


@pytest.mark.parametrize(("syntax", "schema"), [("json", '{"const": 42}'), ("regex", "42"), ("gbnf", 'root ::= "42"')])
def test_the_answer_after_a_closed_thought_meets_its_schema(engine, syntax, schema):
    options = {"reply_format": OPEN, "thinking_token_budget": 5, "schema": schema, "schema_syntax": syntax}
    requests = [ask("Once", 1, seed=seed, ignore_eos=False, **options) for seed in range(8)]
    for reply in run(engine, requests, fixed(4)):
        assert reply.text.partition(END)[2].strip() == "42"
