"""Lists the formats, and names the ones that a reply uses."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from specfleet_api.generation import InvalidRequest
from specfleet_api.reply_formats import deepseek, gemma, glm, harmony, hermes, llama, mistral, qwen_coder
from specfleet_api.reply_formats.base import CallFormat, ThoughtFormat

THOUGHT_FORMATS = (harmony.THOUGHT, gemma.THOUGHT, mistral.THOUGHT, hermes.THOUGHT)
CALL_FORMATS = (
    hermes.CALLS,
    llama.CALLS,
    qwen_coder.CALLS,
    glm.CALLS,
    mistral.CALLS,
    mistral.LISTED_CALLS,
    deepseek.V3_CALLS,
    deepseek.V31_CALLS,
    deepseek.V32_CALLS,
    deepseek.V4_CALLS,
    gemma.CALLS,
    gemma.FUNCTION_CALLS,
    harmony.CALLS,
)
"""A template gets the first of each kind that fits it."""

_THOUGHTS = {each.name: each for each in THOUGHT_FORMATS}
_CALLS: dict[str, CallFormat | None] = {"": None, **{each.name: each for each in CALL_FORMATS}}


class Start(StrEnum):
    """Where the prompt leaves the model."""

    THOUGHT = "thought"
    """The prompt has opened a thought."""
    EITHER = "either"
    """The model may open one."""
    ANSWER = "answer"
    """No thought is expected, and a schema allows none."""


@dataclass(frozen=True)
class ReplyFormat:
    """All that it takes to read one reply. As a string, it is `Sampling.reply_format`."""

    thought: ThoughtFormat = hermes.THOUGHT
    start: Start = Start.ANSWER
    calls: CallFormat | None = None
    """None if the model has been shown no tools."""

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            thought, start, calls = text.split("/")
            return cls(_THOUGHTS[thought], Start(start), _CALLS[calls])
        except (KeyError, ValueError):
            raise InvalidRequest("reply_format", f"reply_format {text!r:.80} is unknown to this release") from None

    def __str__(self) -> str:
        return f"{self.thought.name}/{self.start}/{self.calls.name if self.calls else ''}"

    @property
    def markers(self) -> tuple[str, ...]:
        return self.thought.markers + (self.calls.markers if self.calls else ())

    @property
    def end_tokens(self) -> tuple[str, ...]:
        return self.thought.end_tokens + (self.calls.end_tokens if self.calls else ())
