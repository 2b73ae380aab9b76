"""Finds out how a chat template makes its model think."""

from collections.abc import Callable
from typing import Any, NamedTuple

from specfleet_api.generation import Chat, InvalidRequest, Message
from specfleet_api.reply_formats import hermes
from specfleet_api.reply_formats.base import ThoughtFormat
from specfleet_api.reply_formats.registry import THOUGHT_FORMATS, Start
from specfleet_engine.tokenizer.chat_template import TemplateInput, template_input

Render = Callable[[TemplateInput], str]
_QUESTION = Message("user", "The probe.")


class Thinking(NamedTuple):
    """What a chat template does about thoughts."""

    format: ThoughtFormat = hermes.THOUGHT
    known: bool = False
    """Whether it has the tags at all."""
    opening: str = hermes.THOUGHT.start
    """The end of a prompt in which it opens a thought: the tag, and any first words that it writes for the model."""
    always: bool = False
    """Whether it is a thinking model's, and has no way to turn thinking off."""
    as_content_part: bool = False
    """Whether it takes a past thought only as a part of the message's content, as Mistral's does."""

    def start_after(self, prompt_tail: str) -> Start:
        """Says where a prompt with this ending leaves the model."""
        tail = prompt_tail.rstrip()
        if tail.endswith((self.format.start, self.opening)):
            return Start.THOUGHT
        is_closed = tail.endswith(self.format.end) and not self.format.answer_header
        return Start.EITHER if self.known and not is_closed else Start.ANSWER

    def start_inside(self, content: str) -> Start:
        """Says where the model is if it goes on with a message of this content."""
        is_open = content.lstrip().startswith(self.format.start) and self.format.end not in content
        return Start.THOUGHT if is_open else Start.ANSWER


def probe_thinking(template: str, render: Render) -> Thinking:
    """Renders a conversation with thinking on and off. `template` is the source of what `render` applies."""
    tags = next((each for each in THOUGHT_FORMATS if _mentions(template, each)), None)
    if tags is None:
        return Thinking()
    try:
        on = render(template_input(Chat((_QUESTION,), thinking=True, reasoning_effort="high")))
        off = render(template_input(Chat((_QUESTION,), thinking=False, reasoning_effort="none")))
    except InvalidRequest:
        return Thinking(tags, known=True, opening=tags.start)
    _, tag, first_words = on.rpartition(_QUESTION.content)[2].rpartition(tags.start)
    has_no_switch = on == off and not off.rstrip().endswith(tags.end)
    return Thinking(
        tags,
        known=True,
        opening=(tag + first_words).rstrip() if tag and tags.end not in first_words else tags.start,
        always=has_no_switch or bool(tags.answer_header),  # Harmony has levels of effort, but none without thought.
        as_content_part=_takes_only_parts(render, tags),
    )


def with_thought_part(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a template's message with its thought, if it has one, as the first part of its content."""
    if not message.get("reasoning"):
        return message
    parts = [{"type": "thinking", "thinking": message["reasoning"]}, {"type": "text", "text": message["content"]}]
    return message | {"content": parts}


def _mentions(template: str, tags: ThoughtFormat) -> bool:
    # Many templates have harmony's `<|end|>` for other purposes.
    return tags.start in template or (tags.end in template and not tags.answer_header)


def _takes_only_parts(render: Render, tags: ThoughtFormat) -> bool:
    thought = "The thought."
    chat = Chat((_QUESTION, Message("assistant", "The answer.", reasoning=thought)), add_generation_prompt=False)
    plain = template_input(chat)
    in_parts = plain | {"conversation": list(map(with_thought_part, plain["conversation"]))}
    try:
        return thought not in render(plain) and tags.start + thought in render(in_parts)
    except InvalidRequest:
        return False
