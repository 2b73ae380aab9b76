"""Validates vLLM's `structured_outputs`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from specfleet_api.generation import MAX_SCHEMA_CHARS
from specfleet_api.util.jsontext import read_json
from specfleet_gateway.openai.fields import StrictModel, Text
from specfleet_gateway.openai.tools import ResponseFormat, Schema

_CONSTRAINTS = ("json_schema", "json_object", "regex", "choice", "grammar")
_REGEX_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$]")


class StructuredOutputs(StrictModel):
    """At most one constraint on the whole answer."""

    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Annotated[Text, Field(min_length=1)] | None = None
    choice: list[Text] | None = Field(default=None, min_length=1, max_length=MAX_SCHEMA_CHARS, fail_fast=True)
    grammar: Annotated[Text, Field(min_length=1)] | None = None
    disable_any_whitespace: bool = False
    """JSON always has the one style that this asks for."""
    disable_additional_properties: Literal[False] = False
    whitespace_pattern: None = None
    structural_tag: None = None

    @field_validator("json_schema", mode="before")
    @classmethod
    def _parse_text(cls, schema: Any) -> Any:
        return read_json(schema, "json") if isinstance(schema, str) else schema

    @field_validator("whitespace_pattern", "structural_tag", mode="before")
    @classmethod
    def _refuse(cls, _: Any) -> None:
        raise ValueError("is not supported; leave it out")

    @model_validator(mode="after")
    def _check_constraint(self) -> Self:
        if self._count_constraints() > 1:
            raise ValueError("takes only one of json, json_object, regex, choice and grammar")
        _, text = self.text_constraint() or ("", "")
        if len(text) > MAX_SCHEMA_CHARS:
            raise ValueError(f"has {len(text)} characters; the limit is {MAX_SCHEMA_CHARS}")
        return self

    @property
    def is_set(self) -> bool:
        return self._count_constraints() > 0

    def to_response_format(self) -> ResponseFormat:
        """Returns the same constraint if it is on JSON, and otherwise none."""
        if self.json_schema is not None:
            return ResponseFormat.model_validate({"type": "json_schema", "json_schema": {"schema": self.json_schema}})
        return ResponseFormat(type="json_object" if self.json_object else "text")

    def text_constraint(self) -> tuple[str, str] | None:
        """Returns `Sampling.schema_syntax` and `Sampling.schema`, if the constraint is not on JSON."""
        if self.choice:
            return "regex", "(" + "|".join(_REGEX_SYNTAX.sub(r"\\\g<0>", each) for each in self.choice) + ")"
        if self.regex:
            return "regex", self.regex
        return ("gbnf", self.grammar) if self.grammar else None

    def _count_constraints(self) -> int:
        return sum(getattr(self, name) not in (None, False) for name in _CONSTRAINTS)
