"""Turns generated tokens into streamed text, and finds stop strings in it."""

from bisect import bisect_left
from os.path import commonprefix

from specfleet_api.reply_formats.registry import ReplyFormat
from specfleet_engine.tokenizer.thought_filter import ThoughtFilter
from specfleet_engine.tokenizer.tokenizer import Tokenizer

_CONTEXT_TOKENS = 4
"""How many prompt tokens are decoded with the first output. A token's text, such as its space, can depend on them."""
_MAX_PENDING_TOKENS = 64
"""So many tokens are emitted even if they complete no character. None takes as many, and each push decodes them all."""
_REPLACEMENT = "\ufffd"
"""What the bytes of an incomplete character decode to."""


class IncrementalDetokenizer:
    """Turns output into text one token at a time, so that the result does not depend on how steps group tokens."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], stops: tuple[str, ...], reply_format: ReplyFormat | None = None
    ) -> None:
        """With a `reply_format`, the text keeps that format's markers, and the thought's tokens are counted."""
        self._tokenizer = tokenizer
        self._hidden_ids = tokenizer.hidden_ids_in(reply_format) if reply_format else tokenizer.hidden_ids
        self._thought = ThoughtFilter(tokenizer, reply_format) if reply_format else None
        """It is dropped once the answer has begun."""
        self.reasoning_tokens = 0
        self._stops = sorted(stops)
        self._window = [token for token in prompt[-_CONTEXT_TOKENS:] if token not in self._hidden_ids]
        """Tokens that are already text and serve as context, and then the pending ones."""
        self._read_offset = len(self._window)
        """Where the pending tokens begin in the window."""
        self._after_whole_token = False
        """Whether nothing is pending, and the last token was whole. The next whole one then needs no decoder."""
        self._unstoppable_text = ""
        """Unsent text from before `min_tokens` was reached, in which stop strings do not count."""
        self._text = ""
        """The unsent text after that."""
        self.stopped = False
        """Whether a stop string has appeared."""
        self.stop_string = ""
        """The one that did."""

    def push(self, token: int, may_stop: bool = True) -> None:
        """Adds an output token. Without `may_stop`, no stop string can begin in the text so far."""
        if self._thought:
            self._count_reasoning(self._thought, token)
        text = self._tokenizer.whole_text(token)
        if text and self._after_whole_token:
            self._window = [token]
            self._read_offset = 1
            self._append(text, may_stop)
        elif token not in self._hidden_ids:
            self._window.append(token)
            self._decode_pending(force=len(self._window) - self._read_offset >= _MAX_PENDING_TOKENS, may_stop=may_stop)
            self._after_whole_token = bool(text) and self._read_offset == len(self._window)

    def take(self, last: bool) -> str:
        """Returns the new text that is safe to send. With `last`, that is all of it.

        Otherwise an incomplete character is held back, and so is anything that may be the start of a stop string.
        """
        if last and not self.stopped:
            self._decode_pending(force=True)
        safe = len(self._text) if last or not self._stops else self._partial_stop_start()
        text = self._unstoppable_text + self._text[:safe]
        self._unstoppable_text = ""
        self._text = self._text[safe:]
        return text

    def _count_reasoning(self, thought: ThoughtFilter, token: int) -> None:
        thought.push(token)
        self.reasoning_tokens = thought.thought_tokens
        if thought.answer_has_begun:
            self._thought = None

    def _decode_pending(self, force: bool, may_stop: bool = True) -> None:
        """Appends the pending tokens' text if it ends in a whole character, or with `force` in any case."""
        before, after = self._decode_window()
        if not force and (after.endswith(_REPLACEMENT) or after == before):
            return
        del self._window[: self._read_offset]
        self._read_offset = len(self._window)
        # `before` is not a prefix of `after` if the prompt ended inside a character.
        self._append(after[len(commonprefix([before, after])) :], may_stop)  # noqa: RUF071

    def _append(self, text: str, may_stop: bool) -> None:
        """Adds to the unsent text, and cuts it at a stop string."""
        searched = len(self._text)
        self._text += text
        if not may_stop:
            self._unstoppable_text += self._text
            self._text = ""
        if self._stops:
            found = (self._text.find(stop, max(0, searched - len(stop) + 1)) for stop in self._stops)
            starts = [start for start in found if start >= 0]
            if starts:
                start = min(starts)
                self.stop_string = next(stop for stop in self._stops if self._text.startswith(stop, start))
                self._text = self._text[:start]
                self.stopped = True

    def _decode_window(self) -> list[str]:
        """Returns the window's text without and with the pending tokens."""
        tokenizer = self._tokenizer
        parts = (self._window[: self._read_offset], self._window)
        texts = [tokenizer.decode(part) for part in parts]
        if not any(_REPLACEMENT in text for text in texts):
            return texts
        # Given one stray byte, the decoder of Llama 2 and Mistral would replace the whole run of byte tokens.
        encoded = (b"".join(map(tokenizer.token_bytes, part)) for part in parts)
        return [data.decode(errors="replace") for data in encoded]

    def _partial_stop_start(self) -> int:
        """Returns where the longest ending of the text that begins a stop string starts, or the text's length.

        The text before that is sent, so each character is ruled out only once, however long the stop strings are.
        """
        for start in range(len(self._text)):
            ending = self._text[start:]
            index = bisect_left(self._stops, ending)  # if any stop string begins with the ending, this one does
            if index < len(self._stops) and self._stops[index].startswith(ending):
                return start
        return len(self._text)
