"""Validates `tools` and `response_format`, and derives the JSON schemas that constrain the reply."""

import json
import re
from itertools import count
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from specfleet_api.generation import MAX_SCHEMA_CHARS, MAX_TOOLS, TOOL_NAME, InvalidRequest
from specfleet_api.util.jsontext import shallow
from specfleet_gateway.openai.fields import StrictModel, Text

Schema = dict[str, Any]
_Name = Annotated[str, Field(pattern=f"^{TOOL_NAME}$")]
_NO_ARGUMENTS: Schema = {"properties": {}, "additionalProperties": False}
"""The schema of a tool that declares no parameters."""
_CALLS_KEY = "tool_calls"
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
"""Keywords whose value maps names to schemas. Those names are not keywords, whatever they spell."""
_LITERAL_KEYWORDS = ("const", "enum", "default", "examples")
"""Keywords whose value is data, and not a schema."""


class _Named(StrictModel):
    name: _Name


class _Function(_Named):
    description: Text | None = None
    parameters: Schema | None = None
    strict: bool = Field(default=False, exclude=True)


class Tool(StrictModel):
    type: Literal["function"]
    function: _Function


class NamedChoice(StrictModel):
    """A `tool_choice` that names one function."""

    type: Literal["function"]
    function: _Named


Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class _JsonSchema(StrictModel):
    body: Schema = Field(alias="schema")


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _check_has_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("the type json_schema needs json_schema.schema")
        return self

    def to_schema(self) -> Schema | None:
        if self.type == "json_schema" and self.json_schema:
            return dict(shallow(self.json_schema.body, "response_format"))
        return {"type": "object"} if self.type == "json_object" else None


def write_tools(tools: list[Tool]) -> str:
    """Returns the tools as JSON text for the chat template, or "" if there are none."""
    for tool in tools:
        shallow(tool.function.parameters, "tools")  # Raises if they are nested too deeply.
    return json.dumps([tool.model_dump(exclude_none=True) for tool in tools]) if tools else ""


def write_schema(schema: Schema | None, param: str) -> str:
    """Returns the schema as JSON text, or "" for None. `param` is named in the error if it is too long."""
    if schema is None:
        return ""
    text = json.dumps(schema, separators=(",", ":"))
    if len(text) > MAX_SCHEMA_CHARS:
        raise InvalidRequest(
            param, f"{param} makes a schema of {len(text)} characters; the limit is {MAX_SCHEMA_CHARS}"
        )
    return text


def strict_argument_schemas(tools: list[Tool]) -> dict[str, Schema]:
    """Returns the schema of each strict tool's arguments, by the tool's name.

    In some formats nothing marks the end of a name. So a tool whose name begins with a strict one's is listed too, with
    a schema for any object, or the grammar would cut its name short.
    """
    strict = {tool.function.name: _argument_schema(tool) for tool in tools if tool.function.strict}
    longer = (tool.function.name for tool in tools if tool.function.name.startswith(tuple(strict)))
    return {name: strict.get(name, {"type": "object"}) for name in longer}


def _argument_schema(tool: Tool) -> Schema:
    return {"type": "object"} | dict(shallow(tool.function.parameters, "tools") or _NO_ARGUMENTS)


def calls_key(answer: Schema) -> str:
    """Returns the key under which calls go in a reply that may also be this answer, so that the two cannot be confused.

    It is "" if no answer can look like a call. The calls then keep their bare form, which models know better.
    """
    names = answer.get("properties")
    is_closed = answer.get("additionalProperties") is False and "patternProperties" not in answer
    if answer.get("type") == "object" and is_closed and isinstance(names, dict):
        has_call_fields = "name" in names and ("arguments" in names or "parameters" in names)
        if not has_call_fields:
            return ""
    text = json.dumps(answer)
    taken = set(re.findall(rf'"({_CALLS_KEY}\d*)"', text))
    return next(key for number in count() if (key := f"{_CALLS_KEY}{number or ''}") not in taken)


def calls_schema(tools: list[Tool], parallel: bool, answer: Schema | None = None) -> Schema:
    """Returns a schema that admits one call, or a list of calls if `parallel`, and also an `answer` if one is given.

    If the answer has a `calls_key`, the calls are `{KEY: [CALL, ...]}`.
    """
    definitions: dict[str, Schema] = {}
    calls: list[Schema] = []
    for index, tool in enumerate(tools):
        definitions[f"tool{index}"] = _argument_schema(tool)
        fields = {"name": {"const": tool.function.name}, "arguments": {"$ref": f"#/$defs/tool{index}"}}
        calls.append({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})
    call_list: Schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
    options = [call_list] if parallel else calls
    if answer is not None:
        key = calls_key(answer)
        if key:
            listed = call_list if parallel else call_list | {"maxItems": 1}
            options = [
                {"type": "object", "properties": {key: listed}, "required": [key], "additionalProperties": False}
            ]
            answer = _without_property(answer, key)
        definitions["answer"] = answer
        options.append({"$ref": "#/$defs/answer"})
    rebased = {name: _rebase_refs(schema, f"#/$defs/{name}") for name, schema in definitions.items()}
    return {"anyOf": options, "$defs": rebased}


def _without_property(schema: Schema, name: str) -> Schema:
    """Forbids a property in an object that would take any, or a call could pass as an answer and escape its schema."""
    names = schema.get("properties", {})
    if schema.get("type") != "object" or not isinstance(names, dict):
        return schema
    return schema | {"properties": names | {name: False}}


def _rebase_refs(schema: Any, root: str) -> Any:
    """Copies a schema for embedding at `root`. Local `$ref`s gain that prefix. `$id`, which would reset it, goes."""
    if isinstance(schema, list):
        return [_rebase_refs(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rebased: Schema = {}
    for key, value in schema.items():
        if key == "$ref" and isinstance(value, str) and (value == "#" or value.startswith("#/")):
            rebased[key] = root + value.removeprefix("#")
        elif key in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            rebased[key] = {name: _rebase_refs(item, root) for name, item in value.items()}
        elif key in _LITERAL_KEYWORDS:
            rebased[key] = value
        elif key != "$id":
            rebased[key] = _rebase_refs(value, root)
    return rebased
