"""Tokens to streamed text."""

from __future__ import annotations

from os.path import commonprefix
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from specfleet_engine.tokenizer.tokenizer import Tokenizer

_CONTEXT_TOKENS = 4
"""A token's text can depend on those before it, as a word's leading space does."""
_PENDING_TOKENS = 64
"""No character takes this many, and each push decodes them all."""


class IncrementalDetokenizer:
    """Turns output into text one token at a time, so that the result does not depend on how steps group tokens."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: tuple[str, ...]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._window = prompt[-_CONTEXT_TOKENS:]  # tokens already turned into text, then those still waiting
        self._done = len(self._window)
        self._held = self._early = ""
        self.stopped = False

    def push(self, token: int, may_stop: bool = True) -> None:
        if token not in self._tokenizer.special_ids:
            self._window.append(token)
            self._advance(last=len(self._window) - self._done >= _PENDING_TOKENS, may_stop=may_stop)

    def take(self, last: bool) -> str:
        """The text that is safe to send: it ends inside no character, and with no start of a stop string."""
        if last and not self.stopped:
            self._advance(last=True)
        safe = len(self._held) if last else min((self._stop_start(s) for s in self._stops), default=len(self._held))
        text, self._early, self._held = self._early + self._held[:safe], "", self._held[safe:]
        return text

    def _advance(self, last: bool, may_stop: bool = True) -> None:
        before, after = self._texts()
        if not last and (after.endswith("\ufffd") or after == before):
            return
        # `before` is no prefix of `after` if the prompt ended inside a character.
        self._held += after[len(commonprefix([before, after])) :]  # noqa: RUF071
        del self._window[: self._done]
        self._done = len(self._window)
        if not may_stop:
            self._early, self._held = self._early + self._held, ""
        if starts := [start for stop in self._stops if (start := self._held.find(stop)) >= 0]:
            self._held, self.stopped = self._held[: min(starts)], True

    def _texts(self) -> list[str]:
        """Of the window, without and with the tokens that wait."""
        tokenizer, parts = self._tokenizer, (self._window[: self._done], self._window)
        texts = [tokenizer.decode(part, skip_special=True) for part in parts]
        if not any("\ufffd" in text for text in texts):
            return texts
        # For one stray byte, the decoder of Llama 2 and Mistral would spoil the whole run of byte tokens.
        data = (
            b"".join(tokenizer.token_bytes(each) for each in part if each not in tokenizer.special_ids)
            for part in parts
        )
        return [each.decode(errors="replace") for each in data]

    def _stop_start(self, stop: str) -> int:
        start = self._held.find(stop[0], max(0, len(self._held) - len(stop) + 1))
        while start >= 0 and not stop.startswith(self._held[start:]):
            start = self._held.find(stop[0], start + 1)
        return start if start >= 0 else len(self._held)
