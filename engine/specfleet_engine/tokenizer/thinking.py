"""Finds out how a chat template makes its model think."""

from collections.abc import Callable
from typing import NamedTuple

from specfleet_api.generation import Chat, InvalidRequest, Message
from specfleet_api.thought import THOUGHT_END, THOUGHT_START


class Thinking(NamedTuple):
    """What a chat template does about thoughts."""

    opening: str = THOUGHT_START
    """The end of a prompt in which it opens a thought: the tag, and any first words that it writes for the model."""
    always: bool = False
    """Whether it is a thinking model's, and has no way to turn thinking off."""


def probe_thinking(template: str, render: Callable[[Chat], str]) -> Thinking:
    """Renders a conversation with thinking on and off. `template` is the source of what `render` applies."""
    if THOUGHT_START not in template and THOUGHT_END not in template:
        return Thinking()
    question = "The probe."
    try:
        on, off = (render(Chat((Message("user", question),), thinking=thinking)) for thinking in (True, False))
    except InvalidRequest:
        return Thinking()
    _, tag, first_words = on.rpartition(question)[2].rpartition(THOUGHT_START)
    opening = (tag + first_words).rstrip() if tag and THOUGHT_END not in first_words else THOUGHT_START
    return Thinking(opening, always=on == off and not off.rstrip().endswith(THOUGHT_END))
