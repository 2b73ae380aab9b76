"""The recent outputs that lookup may repeat, indexed by pairs of tokens.

Each token is kept as one character of a string, so that string methods do the searching.
"""

from collections import Counter, defaultdict, deque
from itertools import pairwise

STORE_TOKENS = 1 << 15
MAX_NGRAM = 24
NEXT = chr(0x10FFFF)
"""In an occurrence, stands before the token that came next. No token has this id."""
_PADDING = chr(0x10FFFE)
_BUCKETS = 251
"""Pairs share this many long strings. Objects for each would be scattered, and keep the heap from shrinking."""
_OCCURRENCE_LENGTH = MAX_NGRAM + 2


class OutputStore:
    """The latest outputs, up to `STORE_TOKENS` in all. Each is read only under the key that it was added with."""

    def __init__(self) -> None:
        self.tokens = 0
        self._indexes: dict[str, dict[int, str]] = {}
        """For each key and bucket, the occurrences of the bucket's pairs, oldest first."""
        self._outputs: deque[tuple[str, str]] = deque()
        """Each with its key, oldest first."""

    def occurrences(self, key: str, pair: str) -> str:
        """The places where this pair of tokens came, among those of a few others.

        They lie end to end, and each is the text up to there, `NEXT`, and one token.
        """
        index = self._indexes.get(key)
        return index.get(_buckets(pair)[0], "") if index and len(pair) == 2 else ""

    def add(self, key: str, text: str) -> None:
        text = text[-STORE_TOKENS:]
        if len(text) <= 2:
            return
        padded = _PADDING * MAX_NGRAM + text
        added = defaultdict(list)
        for end, bucket in enumerate(_buckets(text[:-1]), 2):
            added[bucket].append(f"{padded[end : end + MAX_NGRAM]}{NEXT}{text[end]}")
        index = self._indexes.setdefault(key, {})
        for bucket, occurrences in added.items():
            index[bucket] = index.get(bucket, "") + "".join(occurrences)
        self._outputs.append((key, text))
        self.tokens += len(text)
        while self.tokens > STORE_TOKENS:
            self._remove(*self._outputs.popleft())

    def _remove(self, key: str, text: str) -> None:
        index = self._indexes[key]
        for bucket, count in Counter(_buckets(text[:-1])).items():
            index[bucket] = index[bucket][count * _OCCURRENCE_LENGTH :]
            if not index[bucket]:
                del index[bucket]
        if not index:
            del self._indexes[key]
        self.tokens -= len(text)


def _buckets(text: str) -> list[int]:
    """The bucket of each pair of adjacent tokens."""
    return [(31 * first + second) % _BUCKETS for first, second in pairwise(map(ord, text))]
