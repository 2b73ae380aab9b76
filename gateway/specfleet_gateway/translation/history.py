"""Builds a chat's `messages` from a flat run of texts, thoughts, calls and results."""

from dataclasses import dataclass, field

from specfleet_gateway.openai.choices import Json


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    answered_call_id: str = ""

    def to_message(self) -> Json:
        return {
            "role": self.role,
            "content": "\n".join(self.texts),
            "reasoning": "\n".join(self.thoughts) or None,
            "tool_calls": self.calls,
            "tool_call_id": self.answered_call_id,
        }


class History:
    """Joins neighbours of one role in one message, since many chat templates insist that the roles take turns."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add_text(self, role: str, text: str) -> None:
        self._turn_of(role).texts.append(text)

    def add_thought(self, text: str) -> None:
        self._turn_of("assistant").thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn_of("assistant").calls.append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", [text], answered_call_id=call_id))

    def to_messages(self) -> list[Json]:
        return [turn.to_message() for turn in self._turns]

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
