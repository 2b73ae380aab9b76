"""A request's `system` and `messages`, and their content blocks."""

import json
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from specfleet_gateway.openai.fields import StrictModel, Text
from specfleet_gateway.translation.fields import JsonObject, by_type, check_part_count, or_text
from specfleet_gateway.translation.history import History

_OR_TEXT = or_text(lambda text: {"type": "text", "text": text})


class _TextBlock(StrictModel):
    text: Text

    def add_to(self, history: History, role: str) -> None:
        history.add_text(role, self.text)


TextBlocks = Annotated[
    list[Annotated[_TextBlock, by_type({"text": _TextBlock})]],
    Field(fail_fast=True),
    _OR_TEXT,
    BeforeValidator(check_part_count),
]


class _Thinking(StrictModel):
    """A thought, or with `redacted_thinking` one that only Anthropic can read and that adds nothing."""

    type: str
    thinking: Text = ""

    def add_to(self, history: History, role: str) -> None:
        if self.thinking:
            history.add_thought(self.thinking)


class _ToolUse(StrictModel):
    type: str
    id: Text
    name: Text
    input: JsonObject

    def add_to(self, history: History, role: str) -> None:
        history.add_call(self.id, self.name, json.dumps(self.input, ensure_ascii=False))


class _ToolResult(StrictModel):
    type: str
    tool_use_id: Text
    content: TextBlocks = Field(default=[])
    is_error: bool = False

    def add_to(self, history: History, role: str) -> None:
        text = "\n".join(block.text for block in self.content)
        history.add_result(self.tool_use_id, f"Error: {text}" if self.is_error else text)


_BLOCKS: dict[str, type[StrictModel]] = {
    "text": _TextBlock,
    "thinking": _Thinking,
    "redacted_thinking": _Thinking,
    "tool_use": _ToolUse,
    "tool_result": _ToolResult,
}


class _Message(StrictModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[_TextBlock | _Thinking | _ToolUse | _ToolResult, by_type(_BLOCKS)]],
        Field(fail_fast=True),
        _OR_TEXT,
    ]

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        if not self.content and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        for block in self.content:
            owner = "user" if isinstance(block, _ToolResult) else "assistant"
            if not isinstance(block, _TextBlock) and self.role != owner:
                raise ValueError(f"a {block.type} block belongs in a message of the {owner}")
        return self

    def add_to(self, history: History) -> None:
        for block in self.content or [_TextBlock(text="")]:
            block.add_to(history, self.role)


Messages = Annotated[list[_Message], Field(min_length=1, fail_fast=True), BeforeValidator(check_part_count)]
