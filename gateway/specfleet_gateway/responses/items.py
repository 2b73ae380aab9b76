"""The items of a request's `input`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from specfleet_gateway.openai.fields import StrictModel, Text
from specfleet_gateway.translation.fields import by_type, check_part_count, or_text
from specfleet_gateway.translation.history import History


class _TextPart(StrictModel):
    text: Text


_PARTS = dict.fromkeys(("input_text", "output_text", "reasoning_text", "summary_text"), _TextPart)
_Content = Annotated[
    list[Annotated[_TextPart, by_type(_PARTS)]],
    Field(fail_fast=True),
    or_text(lambda text: {"type": "input_text", "text": text}),
]


def _join(parts: list[_TextPart]) -> str:
    return "\n".join(part.text for part in parts)


class _Message(StrictModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def add_to(self, history: History) -> None:
        history.add_text("system" if self.role == "developer" else self.role, _join(self.content))


class _Reasoning(StrictModel):
    content: _Content = Field(default=[])
    summary: _Content = Field(default=[])

    def add_to(self, history: History) -> None:
        """An item that has only another server's `encrypted_content` adds nothing."""
        thought = _join(self.content or self.summary)
        if thought:
            history.add_thought(thought)


class _FunctionCall(StrictModel):
    call_id: Text
    name: Text
    arguments: Text

    def add_to(self, history: History) -> None:
        history.add_call(self.call_id, self.name, self.arguments)


class _FunctionCallOutput(StrictModel):
    call_id: Text
    output: _Content

    def add_to(self, history: History) -> None:
        history.add_result(self.call_id, _join(self.output))


_ITEMS: dict[str, type[StrictModel]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "function_call_output": _FunctionCallOutput,
}
Input = Annotated[
    list[Annotated[_Message | _Reasoning | _FunctionCall | _FunctionCallOutput, by_type(_ITEMS, default="message")]],
    Field(fail_fast=True),
    or_text(lambda text: {"role": "user", "content": text}),
    BeforeValidator(check_part_count),
]
