"""Lets a parser read text that is still arriving as if it were all there."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
"""A step of a parser. It yields whenever it needs more text, so its result does not depend on how the text is cut."""
Sink = Callable[[str], object]

_PIECE_CHARS = 4096
"""Text is handed over in pieces of this size, since each read copies what is left."""
_MAX_MATCH_CHARS = 320


class TextStream:
    """The text that has arrived and has not been read."""

    def __init__(self) -> None:
        self._text = ""
        self._ended = False

    def feed(self, text: str, last: bool, parser: Reading[None]) -> None:
        """Adds text, and runs the parser as far as that allows."""
        for start in range(0, len(text), _PIECE_CHARS):
            self._text += text[start : start + _PIECE_CHARS]
            next(parser, None)
        if last:
            self._ended = True
            next(parser, None)

    def take(self, count: int) -> str:
        """Reads characters that have arrived."""
        taken = self._text[:count]
        self._text = self._text[count:]
        return taken

    def piece(self) -> Reading[str]:
        """Returns the unread text once there is some, without reading it. It is empty only at the end."""
        while not (self._text or self._ended):
            yield
        return self._text

    def space(self) -> Reading[str]:
        """Reads white space."""
        pieces = []
        while text := (yield from self.piece()):
            pieces.append(self.take(len(text) - len(text.lstrip())))
            if self._text:
                break
        return "".join(pieces)

    def is_at(self, *markers: str) -> Reading[bool]:
        """Returns whether one of the markers comes next, without reading it."""
        while not self._text.startswith(markers):
            if self._ended or not any(marker.startswith(self._text) for marker in markers):
                return False
            yield
        return True

    def skip(self, marker: str) -> Reading[bool]:
        """Reads the marker if it comes next, and returns whether it did."""
        found = yield from self.is_at(marker)
        if found:
            self.take(len(marker))
        return found

    def until(self, markers: Sequence[str], sink: Sink | None = None) -> Reading[str]:
        """Reads up to the first marker into `sink`. Returns that marker, which stays unread, or "" at the end."""
        markers = [marker for marker in markers if marker]
        while True:
            starts = [(self._text.find(marker), marker) for marker in markers]
            start, marker = min((each for each in starts if each[0] >= 0), default=(len(self._text), ""))
            undecided = len(self._text) if self._ended else self._partial_start(markers)
            text = self.take(min(start, undecided))
            if sink and text:
                sink(text)
            if start < undecided or self._ended:
                return marker
            yield

    def match(self, pattern: re.Pattern[str]) -> Reading[re.Match[str] | None]:
        """Returns a short match at the next character, without reading it. More text must not change a match."""
        while True:
            found = pattern.match(self._text, 0, _MAX_MATCH_CHARS)
            if found or self._ended or len(self._text) >= _MAX_MATCH_CHARS:
                return found
            yield

    def _partial_start(self, markers: Sequence[str]) -> int:
        """Returns where the longest ending that may still become a marker starts, or the text's length."""
        text = self._text
        longest = max(map(len, markers), default=0)
        for start in range(max(0, len(text) - longest + 1), len(text)):
            ending = text[start:]
            if any(marker != ending and marker.startswith(ending) for marker in markers):
                return start
        return len(text)


class TrimmedText:
    """Collects text, and holds back white space until something follows it."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._spaces: list[str] = []

    def add(self, text: str) -> None:
        visible = text.rstrip()
        if visible:
            self.keep_space()
            self._pieces.append(visible)
        self._spaces.append(text[len(visible) :])

    def keep_space(self) -> None:
        self._pieces += self._spaces
        self.drop_space()

    def drop_space(self) -> None:
        self._spaces = []

    def take(self) -> str:
        text = "".join(self._pieces)
        self._pieces = []
        return text
