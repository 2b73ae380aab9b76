"""The tools and the response format of a request body, and the schemas that follow from them."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from specfleet_api.generation import MAX_SCHEMA_CHARS, MAX_TOOLS, TOOL_NAME, InvalidRequest
from specfleet_api.util.jsontext import shallow
from specfleet_gateway.openai.fields import Object, Text

Schema = dict[str, Any]
_Name = Annotated[str, Field(pattern=f"^{TOOL_NAME}$")]
_NO_ARGUMENTS: Schema = {"properties": {}, "additionalProperties": False}
_BY_NAME, _DATA = ("properties", "patternProperties", "$defs", "definitions"), ("const", "enum", "default", "examples")


class _Named(Object):
    name: _Name


class _Function(_Named):
    description: Text | None = None
    parameters: Schema | None = None
    strict: bool = Field(default=False, exclude=True)


class Tool(Object):
    type: Literal["function"]
    function: _Function


class NamedChoice(Object):
    type: Literal["function"]
    function: _Named


Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class _JsonSchema(Object):
    body: Schema = Field(alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("the type json_schema needs json_schema.schema")
        return self

    def to_schema(self) -> Schema | None:
        if self.type == "json_schema" and self.json_schema:
            return dict(shallow(self.json_schema.body, "response_format"))
        return {"type": "object"} if self.type == "json_object" else None


def write_tools(tools: list[Tool]) -> str:
    for tool in tools:
        shallow(tool.function.parameters, "tools")
    return json.dumps([tool.model_dump(exclude_none=True) for tool in tools]) if tools else ""


def write_schema(schema: Schema | None, param: str) -> str:
    if len(text := "" if schema is None else json.dumps(schema, separators=(",", ":"))) > MAX_SCHEMA_CHARS:
        raise InvalidRequest(
            param, f"{param} makes a schema of {len(text)} characters; the limit is {MAX_SCHEMA_CHARS}"
        )
    return text


def argument_schemas(tools: list[Tool]) -> dict[str, Schema]:
    """Those of the strict tools, by name."""
    return {tool.function.name: _arguments(tool) for tool in tools if tool.function.strict}


def _arguments(tool: Tool) -> Schema:
    return {"type": "object"} | dict(shallow(tool.function.parameters, "tools") or _NO_ARGUMENTS)


def calls_schema(tools: list[Tool], several: bool, answer: Schema | None = None) -> Schema:
    """One call or a list of them, or else the `answer`."""
    parts, calls = {}, []
    for place, tool in enumerate(tools):
        parts[f"tool{place}"] = _arguments(tool)
        fields = {"name": {"const": tool.function.name}, "arguments": {"$ref": f"#/$defs/tool{place}"}}
        calls.append({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})
    options: list[Schema] = [{"type": "array", "items": {"anyOf": calls}, "minItems": 1}] if several else calls
    if answer is not None:
        parts["answer"], options = answer, [*options, {"$ref": "#/$defs/answer"}]
    return {"anyOf": options, "$defs": {name: _moved(part, f"#/$defs/{name}") for name, part in parts.items()}}


def _moved(schema: Any, root: str) -> Any:
    """Its references to its own parts, for its new place."""
    if isinstance(schema, list):
        return [_moved(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved: Schema = {}
    for key, value in schema.items():
        if key == "$ref" and isinstance(value, str) and value[:2] in ("#", "#/"):
            moved[key] = root + value[1:]
        elif key in _BY_NAME and isinstance(value, dict):
            moved[key] = {name: _moved(each, root) for name, each in value.items()}
        elif key != "$id":
            moved[key] = value if key in _DATA else _moved(value, root)
    return moved
