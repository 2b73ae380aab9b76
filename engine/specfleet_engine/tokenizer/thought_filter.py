"""Follows a reply's tokens into and out of the thought that it may begin with."""

from typing import NamedTuple

from specfleet_api.reply_formats.registry import ReplyFormat, Start
from specfleet_engine.tokenizer.tokenizer import Tokenizer


class _State(NamedTuple):
    inside: bool
    tail: bytes | None
    """The latest bytes, which may hold the beginning of a tag. It is None once the answer has begun."""


class ThoughtFilter:
    """Hides a thought from a grammar, which then neither bends a rehearsed tool call nor holds up the thought's end.

    The token that ends the thought is not hidden, since it may also hold the beginning of the answer.
    """

    def __init__(self, tokenizer: Tokenizer, reply_format: ReplyFormat) -> None:
        self._tokenizer = tokenizer
        self._hidden_ids = tokenizer.hidden_ids_in(reply_format)
        self._start = reply_format.thought.start.encode()
        self._end = reply_format.thought.end.encode()
        self._state = _State(inside=reply_format.start == Start.THOUGHT, tail=b"")
        self._pushed_tokens = 0
        self.thought_tokens = 0
        """How many tokens the thought has so far, with its tags."""

    @property
    def answer_has_begun(self) -> bool:
        return self._state.tail is None

    def push(self, token: int) -> bool:
        """Advances by an output token, and returns whether it is hidden."""
        was_inside = self._state.inside
        self._state = self._after(self._state, token)
        self._pushed_tokens += 1
        if was_inside or self._state.inside:
            self.thought_tokens = self._pushed_tokens
        return self._state.inside

    def visible(self, path: tuple[int, ...]) -> tuple[int, ...] | None:
        """Returns a run of draft tokens without the hidden ones, or None if it ends inside the thought."""
        state = self._state
        tokens = []
        for token in path:
            state = self._after(state, token)
            if not state.inside:
                tokens.append(token)
        return None if state.inside else tuple(tokens)

    def _after(self, state: _State, token: int) -> _State:
        if state.tail is None or token in self._hidden_ids:
            return state
        text = state.tail + self._tokenizer.token_bytes(token)
        if not state.inside:
            text = text.lstrip()
            if not text.startswith(self._start):
                return _State(inside=False, tail=text if self._start.startswith(text) else None)
        if self._end in text:
            return _State(inside=False, tail=None)
        return _State(inside=True, tail=text[-len(self._end) :])
