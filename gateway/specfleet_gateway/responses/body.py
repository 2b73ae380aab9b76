"""Validates the body of `/v1/responses`, and translates it."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from specfleet_api.generation import MAX_TOOLS, InvalidRequest
from specfleet_gateway.openai.choices import Json
from specfleet_gateway.openai.fields import StrictModel, Text, TokenLimit
from specfleet_gateway.openai.unsupported import NEUTRAL_VALUES, NeutralValues
from specfleet_gateway.responses.items import Input
from specfleet_gateway.translation.body import TranslatedBody, function_tool
from specfleet_gateway.translation.fields import JsonObject, by_type
from specfleet_gateway.translation.history import History

_MAX_METADATA_KEYS = 16


class _FunctionTool(StrictModel):
    type: Literal["function"]
    name: Text
    description: Text | None = None
    parameters: JsonObject | None = None
    strict: bool = False
    defer_loading: Literal[False] = Field(default=False, exclude=True)


class _NamedChoice(StrictModel):
    type: Literal["function"]
    name: Text


class _PlainFormat(StrictModel):
    type: Literal["text", "json_object"]

    def to_response_format(self) -> Json:
        return {"type": self.type}


class _SchemaFormat(StrictModel):
    type: Literal["json_schema"]
    name: Text = "schema"
    body: JsonObject = Field(alias="schema")

    def to_response_format(self) -> Json:
        return {"type": self.type, "json_schema": {"name": self.name, "schema": self.body}}


class _TextOptions(StrictModel):
    format: Annotated[
        _PlainFormat | _SchemaFormat,
        by_type({"text": _PlainFormat, "json_object": _PlainFormat, "json_schema": _SchemaFormat}),
    ] = _PlainFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class _ReasoningOptions(StrictModel):
    effort: Text | None = None
    summary: Literal["auto"] | None = None
    """`auto` leaves the summary to the server, which gives the whole thought in its place."""
    generate_summary: Literal["auto"] | None = None
    context: Literal["auto"] = "auto"
    mode: Literal["standard"] = "standard"


class ResponsesBody(TranslatedBody):
    """The body of `/v1/responses`."""

    own_names: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }
    neutral_values: ClassVar[NeutralValues] = NEUTRAL_VALUES | {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "context_management": ([],),
        "truncation": ("disabled",),
        "max_tool_calls": (),
        "moderation": (),
        # vLLM's additions
        "previous_input_messages": (),
        "enable_response_messages": (False,),
        # Those of a chat completion, which are easily sent by mistake
        "messages": (),
        "max_tokens": (),
        "max_completion_tokens": (),
        "reasoning_effort": (),
        "n": (1,),
    }

    input: Input = Field(default=[])
    instructions: Text | None = None
    max_output_tokens: TokenLimit | None = None
    tools: list[Annotated[_FunctionTool, by_type({"function": _FunctionTool})]] = Field(
        default=[], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: str | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: list[Literal["reasoning.encrypted_content"]] = Field(default=[], fail_fast=True)
    """A stateless client asks for this so that it can send a thought back, which it can do with the plain one."""
    metadata: dict[Text, Text] = Field(default={}, max_length=_MAX_METADATA_KEYS)
    stop: Text | list[Text] | None = None
    user: Text | None = None
    safety_identifier: Text | None = None
    prompt_cache_key: Text | None = None

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _parse_tool_choice(cls, choice: Any) -> str | _NamedChoice:
        if isinstance(choice, dict) and choice.get("type") == "function":
            return _NamedChoice.model_validate(choice)
        if choice not in ("auto", "none", "required"):
            raise ValueError(f"{choice!r:.80} is not supported; use auto, none, required or a function")
        return str(choice)

    def _chat_fields(self) -> dict[str, Any]:
        history = History()
        if self.instructions:
            history.add_text("system", self.instructions)
        for item in self.input:
            item.add_to(history)
        messages = history.to_messages()
        if not messages:
            raise InvalidRequest("input", "input is missing or empty")
        choice = self.tool_choice
        return {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "tools": [function_tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in self.tools],
            "tool_choice": choice
            if isinstance(choice, str)
            else {"type": "function", "function": {"name": choice.name}},
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.format.to_response_format(),
            "reasoning_effort": self.reasoning.effort,
            "stop": self.stop,
            "user": self.user,
            "safety_identifier": self.safety_identifier,
            "prompt_cache_key": self.prompt_cache_key,
        }

    def settings(self) -> Json:
        """Returns the fields that a response repeats from its request."""
        same = ("instructions", "max_output_tokens", "parallel_tool_calls", "metadata", "temperature", "top_p", "user")
        choice = self.tool_choice
        return {name: getattr(self, name) for name in same} | {
            "tools": [tool.model_dump() for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
            "text": {"format": self.text.format.model_dump(by_alias=True)},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "previous_response_id": None,
            "background": False,
            "store": False,
            "truncation": "disabled",
        }
