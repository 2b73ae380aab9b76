"""Validates the bodies of `/v1/messages` and `/v1/messages/count_tokens`, and translates them."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from specfleet_api.cache_scope import END_USER_FIELDS
from specfleet_api.generation import MAX_TOOLS, InvalidRequest
from specfleet_gateway.anthropic.blocks import Messages, TextBlocks
from specfleet_gateway.openai.choices import Json
from specfleet_gateway.openai.fields import StrictModel, Text, TokenLimit
from specfleet_gateway.openai.unsupported import NEUTRAL_VALUES, NeutralValues
from specfleet_gateway.translation.body import TranslatedBody, function_tool
from specfleet_gateway.translation.fields import JsonObject, by_type
from specfleet_gateway.translation.history import History


class _Tool(StrictModel):
    name: Text
    description: Text | None = None
    input_schema: JsonObject
    strict: bool = False
    defer_loading: Literal[False] = False
    input_examples: list[Any] = Field(default=[], max_length=0)


class _ToolChoice(StrictModel):
    type: Literal["auto", "any", "tool", "none"]
    name: Text = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_has_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("the type tool needs a name")
        return self

    def to_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _Thinking(StrictModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenLimit | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class _Format(StrictModel):
    type: Literal["json_schema"]
    body: JsonObject = Field(alias="schema")


class _OutputConfig(StrictModel):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None


class _Metadata(StrictModel):
    user_id: Text | None = None


class CountTokensBody(TranslatedBody):
    """The body of `/v1/messages/count_tokens`."""

    own_names: ClassVar = {
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "thinking",
    }
    neutral_values: ClassVar[NeutralValues] = NEUTRAL_VALUES | {
        "container": (),
        "mcp_servers": ([],),
        "context_management": ({"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
        "compaction": (),
        "thread": (),
        "resumption": (),
        "fallbacks": ([],),
        # Those of a chat completion, which are easily sent by mistake
        "stop": (),
        "reasoning_effort": (),
        "n": (1,),
        "max_completion_tokens": (),
        "parallel_tool_calls": (True,),
        **dict.fromkeys(END_USER_FIELDS, ()),
    }

    system: TextBlocks = Field(default=[])
    messages: Messages
    max_tokens: TokenLimit | None = None
    stop_sequences: list[Text] = Field(default=[], fail_fast=True)
    tools: list[Annotated[_Tool, by_type({"custom": _Tool}, default="custom")]] = Field(
        default=[], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    """The older place of `output_config.format`."""
    metadata: _Metadata = _Metadata()

    @property
    def shows_thoughts(self) -> bool:
        return not (self.thinking and self.thinking.display == "omitted")

    def _chat_fields(self) -> dict[str, Any]:
        output = self.output_config.format or self.output_format
        return {
            **self._conversation(),
            **self._thinking_fields(),
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [
                function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools
            ],
            "tool_choice": self.tool_choice.to_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": output and {"type": "json_schema", "json_schema": {"schema": output.body}},
            "user": self.metadata.user_id,
        }

    def _conversation(self) -> Json:
        """A last message of the assistant is the start of the reply."""
        history = History()
        for block in self.system:
            if block.text:
                block.add_to(history, "system")
        for message in self.messages:
            message.add_to(history)
        messages = history.to_messages()
        last = messages[-1]
        if last["role"] != "assistant":
            return {"messages": messages}
        if last["tool_calls"]:
            raise InvalidRequest("messages", "messages ends with a tool_use block; add its tool_result")
        if not last["content"]:
            return {"messages": messages[:-1]}
        return {"messages": messages, "continue_final_message": True}

    def _thinking_fields(self) -> Json:
        if not self.thinking:
            return {"reasoning_effort": self.output_config.effort}
        if self.thinking.type == "disabled":
            return {"reasoning_effort": "none"}
        switches = {"enable_thinking": True, "thinking": True} | (self.chat_template_kwargs or {})
        budget = self.thinking.budget_tokens or self.thinking_token_budget
        return {
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": switches,
            "thinking_token_budget": budget,
        }


class MessagesBody(CountTokensBody):
    """The body of `/v1/messages`."""

    max_tokens: TokenLimit
