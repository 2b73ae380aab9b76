"""Defines a target's score: the bits that it needs for each byte of a built-in text.

Counting bytes and not tokens makes models with different tokenizers comparable.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from specfleet_store.check_text import PASSAGES

WORST = 100.0
"""No score is higher. It is `specfleet_api.policy.WORST_BITS_PER_BYTE`."""
_TEXT_BYTES = sum(len(passage.encode()) for passage in PASSAGES)


class Window(NamedTuple):
    """One prompt. Its tokens from `first_scored` on count, and those before are only context."""

    tokens: list[int]
    first_scored: int


class TokenizedText:
    """The built-in text as one tokenizer sees it."""

    def __init__(self, encode: Callable[[str, bool], list[int]], decode: Callable[[list[int]], str]) -> None:
        """`encode` adds the tokenizer's special tokens if its second argument is true. `decode` skips them all."""
        self._passages = [encode(passage, False) for passage in PASSAGES]
        opening = encode(PASSAGES[0], True)[:1]
        self._bos = opening if opening != self._passages[0][:1] else []
        kept_bytes = sum(len(decode(tokens).encode()) for tokens in self._passages)
        self._lost_bytes = max(0, _TEXT_BYTES - kept_bytes)

    def windows(self, max_model_len: int) -> list[Window] | None:
        """Cuts the text into prompts that leave room for one more token. Returns None if none could be scored."""
        size = max_model_len - 1 - len(self._bos)
        return list(self._cut(size)) if size > 1 else None

    def score(self, nats: float) -> float:
        """Turns the loss over all windows into bits per byte.

        A byte that the tokenizer drops costs 8 bits, or one that knew no word would have the best score of all.
        """
        score = (nats / math.log(2) + 8 * self._lost_bytes) / _TEXT_BYTES
        return min(score, WORST) if math.isfinite(score) else WORST

    def _cut(self, size: int) -> Iterator[Window]:
        """A window begins with the last token of the one before, so only a passage's first token is never scored."""
        for tokens in self._passages:
            for start in range(0, len(tokens) - 1, size - 1):
                yield Window([*self._bos, *tokens[start : start + size]], first_scored=len(self._bos) + 1)


def withheld_message(score: float, limit: float) -> str:
    return (
        f"the target scores {score:.2f} bits per byte, above its limit of {limit:.2f}, so this replica does not serve"
    )
