"""Closes a thought that has used up its tokens."""

from specfleet_api.generation import BareText
from specfleet_api.reply_formats.registry import ReplyFormat
from specfleet_engine.tokenizer.thought_filter import ThoughtFilter
from specfleet_engine.tokenizer.tokenizer import Tokenizer


class ThoughtBudget:
    """The state of one reply under `Sampling.thinking_token_budget`. A path is a run of draft tokens beyond it."""

    def __init__(self, tokenizer: Tokenizer, reply_format: ReplyFormat, budget_tokens: int) -> None:
        self.vocab_size = tokenizer.size
        self._thought = ThoughtFilter(tokenizer, reply_format)
        self._end_tag = tuple(tokenizer.encode(BareText(reply_format.thought.end)))
        self._tokens_left = budget_tokens
        self._latest: tuple[int, ...] = ()
        """As many of the last output tokens as the end tag has."""

    def push(self, token: int) -> None:
        self._thought.push(token)
        self._tokens_left -= 1
        self._latest = (*self._latest, token)[-len(self._end_tag) :]

    def forced_token(self, path: tuple[int, ...]) -> int | None:
        """Returns the next token of the end tag if the thought is open and over its budget after the path."""
        if len(path) < self._tokens_left or self._thought.visible(path) is not None:
            return None
        latest = self._latest + path
        tag = self._end_tag
        written = max((count for count in range(1, len(tag)) if latest[-count:] == tag[:count]), default=0)
        return tag[written]
