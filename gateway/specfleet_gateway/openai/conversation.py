"""Validates the `messages` of a request body and the chat template's options, and converts them to a `Chat`."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from specfleet_api.generation import Chat, InvalidRequest, Message, ToolCall
from specfleet_api.util.jsontext import shallow
from specfleet_gateway.openai.fields import StrictModel, Text, check_unicode


class _TextPart(StrictModel):
    type: Literal["text"]
    text: Text


class _Function(StrictModel):
    name: Text
    arguments: Text = ""


class _ToolCall(StrictModel):
    id: Text = ""
    function: _Function


class _Message(StrictModel):
    role: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    name: Text = ""
    content: list[_TextPart] = Field(default=[], fail_fast=True)
    tool_calls: list[_ToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: Text = ""
    reasoning: Text = ""
    reasoning_content: Text = ""

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("must be a string or a list of text parts")
        return [{"type": "text", "text": check_unicode(content)}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError(f"a {self.role} message cannot have tool_calls")
        if not self.content and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def to_message(self) -> Message:
        # `developer` is OpenAI's newer name for `system`, which is the one that chat templates know.
        role = "system" if self.role == "developer" else self.role
        calls = tuple(ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls)
        content = "\n".join(part.text for part in self.content)
        reasoning = self.reasoning or self.reasoning_content
        return Message(role, content, calls, self.tool_call_id, reasoning=reasoning, name=self.name)


Messages = Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TemplateOptions(StrictModel):
    """The fields of a body that steer the chat template."""

    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: dict[str, Any] = Field(default={})
    documents: list[dict[str, Any]] = Field(default=[], fail_fast=True)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None

    def to_chat(self, messages: list[_Message], tools: str) -> Chat:
        """`tools` is the JSON text of the tool list, or empty."""
        asks_for_new_message = self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set
        if self.continue_final_message and asks_for_new_message:
            raise InvalidRequest(
                "continue_final_message", "continue_final_message and add_generation_prompt cannot both be true"
            )
        return Chat(
            tuple(message.to_message() for message in messages),
            tools,
            thinking=None if self.reasoning_effort is None else self.reasoning_effort != "none",
            reasoning_effort=self.reasoning_effort or "",
            template_kwargs=_write_json(self.chat_template_kwargs, "chat_template_kwargs"),
            documents=_write_json(self.documents, "documents"),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=bool(self.add_special_tokens),
        )


def _write_json(value: object, param: str) -> str:
    return json.dumps(shallow(value, param)) if value else ""
