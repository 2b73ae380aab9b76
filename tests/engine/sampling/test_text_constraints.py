"""Regular expressions, choices and GBNF, with and without a thought before them."""

import pytest

from specfleet_api.generation import InvalidRequest
from specfleet_engine.sampling import grammar_check
from tests.support.reply_formats import FAMILIES, THOUGHT, Puppet, save_family

NESTED = 'root ::= "<" [a-z] ">" root? "."'


@pytest.fixture(scope="module")
def puppets(tmp_path_factory):
    """qwen3 may open a thought, smollm3 spells its tags, qwen3-coder's prompt opens one, and llama has none."""
    names = ("qwen3", "smollm3", "qwen3-coder", "gpt-oss", "llama")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grammar_check, "is_safe_to_compile", lambda _: True)  # It would start a process for each schema.
        yield {name: Puppet(save_family(tmp_path_factory.mktemp("family"), FAMILIES[name])) for name in names}


def answer(puppet, text, **constraint):
    """Returns the reasoning and the content. A reply that its constraint does not end gets an end token."""
    _, sequence = puppet.start(structured_outputs=constraint)
    sequence.extend(puppet.tokenizer.encode(text))
    return puppet.reply(text if sequence.finish_reason else text + "<|eos|>", structured_outputs=constraint)[:2]


@pytest.mark.parametrize("name", ["qwen3", "smollm3", "qwen3-coder", "gpt-oss"])
@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"grammar": NESTED}, "<t><h>.."),
        ({"choice": [" yes", "no"]}, " yes"),
        ({"regex": r"\n? +a"}, "\n  a"),
        ({"regex": "<[a-z]+>"}, "<thin>"),
    ],
    ids=["tag", "space", "newline", "most of the tag"],
)
def test_an_answer_may_begin_with_anything_and_comes_back_whole(puppets, name, constraint, text):
    family = FAMILIES[name]
    written = family.answer.format(text)
    assert answer(puppets[name], family.thought.format(THOUGHT) + written, **constraint) == (THOUGHT, text)
    if name != "qwen3-coder":
        assert answer(puppets[name], written, **constraint) == ("", text)


def test_the_gap_is_optional_unless_the_answer_could_be_taken_for_it(puppets):
    for gap in ("", "\n"):
        assert answer(puppets["qwen3"], f"<think>a</think>{gap} yes", choice=[" yes"]) == ("a", " yes")
    with pytest.raises(InvalidRequest, match="does not meet the schema"):
        answer(puppets["qwen3"], "<think>a</think>\nyes", choice=["\nyes"])


def test_a_reply_cannot_end_in_a_thought_that_its_constraint_would_take_for_an_answer(puppets):
    with pytest.raises(InvalidRequest, match="does not meet the schema"):
        answer(puppets["smollm3"], "<think>a", regex=".*")
    assert answer(puppets["llama"], "<think>a", regex=".*") == ("", "<think>a")


@pytest.mark.parametrize("name", ["qwen3", "llama"])
def test_an_answer_may_have_to_be_empty(puppets, name):
    assert answer(puppets[name], "", choice=[""]) == ("", "")
    with pytest.raises(InvalidRequest, match="does not meet the schema"):
        answer(puppets[name], "a", choice=[""])


def test_a_rule_gives_up_its_last_letter_to_the_next_and_an_escape_is_its_character(puppets):
    grammar = 'root ::= word "s\\u00e9ab\\u0022" [\\u0391-\\u03a9]\nword ::= [a-z]+'
    assert answer(puppets["llama"], 'oakséab"Δ', grammar=grammar) == ("", 'oakséab"Δ')


def test_a_rule_may_have_any_name_but_must_exist(puppets):
    grammar = 'root ::= start Root a A\nstart ::= "1"\nRoot ::= "2"\na ::= "3"\nA ::= "4"'
    assert answer(puppets["llama"], "1234", grammar=grammar) == ("", "1234")
    with pytest.raises(InvalidRequest, match="no rule 'rule1'"):
        puppets["llama"].start(structured_outputs={"grammar": 'root ::= a rule1\na ::= "a"'})


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "a\\"},
        {"regex": "\\\\\\"},
        {"json": {"type": "string", "pattern": "a\\"}},
        {"json": {"patternProperties": {"a\\": {}}}},
        {"json": {"propertyNames": {"pattern": "a\\"}}},
    ],
)
def test_a_lone_backslash_at_a_patterns_end_is_refused(puppets, constraint):
    with pytest.raises(InvalidRequest, match="lone backslash"):
        puppets["llama"].start(structured_outputs=constraint)


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json": {"type": "nope"}}, "failed to compile JSON schema: Invalid type: nope"),
        ({"regex": r"[^\s\S]"}, "no text can meet it"),
    ],
)
def test_a_refusal_has_its_cause_and_nothing_of_the_grammar_around_it(puppets, constraint, cause):
    with pytest.raises(InvalidRequest, match=f"^the schema cannot be used: {cause}$"):
        puppets["qwen3"].start(structured_outputs=constraint)


def test_an_escaped_backslash_may_end_a_pattern(puppets):
    assert answer(puppets["llama"], "a\\", regex="a\\\\") == ("", "a\\")
