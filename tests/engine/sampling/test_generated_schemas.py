"""Schemas as pydantic and zod write them. Each is sampled from, and judged by a validator of its own."""

import enum
import json
import pathlib
import uuid
from typing import Annotated

import jsonschema
import numpy as np
import pydantic
import pytest

from specfleet_api.generation import InvalidRequest
from specfleet_engine.sampling.grammar import GrammarCompiler
from specfleet_engine.tokenizer.tokenizer import Tokenizer

SAMPLES = 20


class Colour(enum.Enum):
    RED = "red"
    DARK = "dark (blue)"


@pytest.fixture(scope="module")
def sample(tiny):
    tokenizer = Tokenizer(pathlib.Path(tiny.target))
    compiler = GrammarCompiler(tokenizer, frozenset([0]))
    weights = np.array([30.0 if tokenizer.token_bytes(token) in b'",]}' else 1.0 for token in range(tokenizer.size)])

    def walk(schema, random):
        grammar = compiler.start(json.dumps(schema))
        tokens = []
        while True:
            odds = weights * grammar.allowed(())
            tokens.append(int(random.choice(len(odds), p=odds / odds.sum())))
            if grammar.push(tokens[-1]):
                return tokenizer.decode(tokens, skip_special=True)

    return lambda schema: {walk(schema, np.random.default_rng(seed)) for seed in range(SAMPLES)}


@pytest.mark.parametrize(
    "annotation",
    [
        pydantic.UUID4,
        pydantic.Base64Bytes,
        pydantic.IPvAnyAddress,
        pydantic.SecretStr,
        pathlib.Path,
        dict[Colour, bool],
        dict[uuid.UUID, bool],
        dict[Annotated[str, pydantic.Field(min_length=2, max_length=3)], bool],
        set[Colour],
    ],
    ids=lambda annotation: str(annotation)[:50],
)
def test_pydantic_accepts_what_its_schema_gives(sample, annotation):
    adapter = pydantic.TypeAdapter(annotation)
    schema = adapter.json_schema()
    texts = sample(schema)
    assert len(texts) > 2
    for text in texts:
        adapter.validate_json(text)
        jsonschema.validate(json.loads(text), schema)


def record(names, **more):
    return {
        "type": "object",
        "propertyNames": {"type": "string"} | names,
        "additionalProperties": {"type": "boolean"},
    } | more


@pytest.mark.parametrize(
    "schema",
    [
        record({}),
        record({"enum": ["a", "b"]}, required=["a", "b"]),
        record({"pattern": "^[a-c]+$"}),
        record({"minLength": 1}, properties={"": {"type": "null"}}),
        {"type": "string", "format": "starts_with", "pattern": "^a.*"},
        {
            "type": "object",
            "properties": {"never": {"not": {}}, "format": {"enum": [1, 2]}},
            "additionalProperties": False,
        },
        {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a.]*a@a\.[a-z]{2}$"},
        {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a.]{4,6}$"},
        {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?[01]?\.?[01]?$"},
        {"type": "string", "pattern": r"^(?=.{2,4}$)(?=.*([)(]|\)))[a()]+$"},
        {"type": "array", "uniqueItems": False, "items": {"type": "boolean"}},
    ],
)
def test_zods_schemas_are_met(sample, schema):
    texts = sample(schema)
    assert len(texts) > 2
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, "uniqueItems"),
        (record({"pattern": "^a", "maxLength": 2}), "propertyNames"),
        (record({"$ref": "#/nowhere"}), "propertyNames"),
        ({"type": "string", "pattern": "^(?!a)[ab]$"}, "regex"),
        ({"not": {"type": "string"}}, "not"),
        (
            {"$defs": {"names": {"enum": ["x" * 9000]}}, "anyOf": [{"propertyNames": {"$ref": "#/$defs/names"}}] * 99},
            "too large",
        ),
    ],
)
def test_a_constraint_that_cannot_be_held_is_refused_and_not_dropped(sample, schema, words):
    with pytest.raises(InvalidRequest, match=words):
        sample(schema)
