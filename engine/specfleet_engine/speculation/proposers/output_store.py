"""The recent outputs that lookup may repeat, indexed by pairs of tokens.

Each token is kept as one character of a string, so that string methods do the searching.
"""

from collections import deque

STORE_TOKENS = 1 << 15
MAX_NGRAM = 24
NEXT = chr(0x10FFFF)
"""In an occurrence, stands before the token that came next. No token has this id."""
_PADDING = chr(0x10FFFE)
_MAX_OCCURRENCES = 128
"""How many of a pair's latest occurrences are searched."""


class OutputStore:
    """The latest outputs, up to `STORE_TOKENS` in all. Each is read only under the key that it was added with."""

    def __init__(self) -> None:
        self.tokens = 0
        self._indexes: dict[str, dict[str, list[str]]] = {}
        """For each key and pair of tokens, the pair's occurrences, oldest first."""
        self._outputs: deque[tuple[str, str]] = deque()
        """Each with its key, oldest first."""

    def occurrences(self, key: str, pair: str) -> str:
        """The places where a pair of tokens came, end to end: each is the text up to there, `NEXT`, and one token."""
        index = self._indexes.get(key)
        return "".join(index[pair][-_MAX_OCCURRENCES:]) if index and pair in index else ""

    def add(self, key: str, text: str) -> None:
        text = text[-STORE_TOKENS:]
        if len(text) <= 2:
            return
        index = self._indexes.setdefault(key, {})
        padded = _PADDING * MAX_NGRAM + text
        for end in range(2, len(text)):
            index.setdefault(text[end - 2 : end], []).append(f"{padded[end : end + MAX_NGRAM]}{NEXT}{text[end]}")
        self._outputs.append((key, text))
        self.tokens += len(text)
        while self.tokens > STORE_TOKENS:
            self._remove(*self._outputs.popleft())

    def _remove(self, key: str, text: str) -> None:
        index = self._indexes[key]
        for end in range(2, len(text)):
            pair = text[end - 2 : end]
            del index[pair][0]
            if not index[pair]:
                del index[pair]
        if not index:
            del self._indexes[key]
        self.tokens -= len(text)
