"""The demo's output. A terminal gets one line of figures that updates in place; a pipe gets it now and then."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

_PIPED_EVERY_S = 8
_MARGIN = 7


class Screen:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._began = self._figures_at = time.monotonic()
        self._live: Live | None = None

    def restart_clock(self) -> None:
        self._began = time.monotonic()

    def clock(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        return f"{minutes}:{seconds:02}"

    def heading(self, title: str) -> None:
        self._console.print()
        self._console.print(Text(title, "bold cyan"))

    def say(self, text: str) -> None:
        self._line("", Text(text))

    def command(self, command: str, output: str) -> None:
        self._line("", Text(f"$ {command}", "bold"))
        for line in output.splitlines():
            self._console.print(Text(" " * _MARGIN + line), soft_wrap=True)

    def decision(self, action: str, reason: str) -> None:
        self._line(self.clock(), Text.assemble((action, "bold green"), "  ", reason))

    def answer(self, pieces: Iterator[str]) -> None:
        """Shows each word as it arrives."""
        indent, column = "\n" + " " * _MARGIN, 0
        self._console.out(indent, end="")
        for word in _words(pieces):
            if word == "\n" or column + len(word) > self._width:
                word, column = word.lstrip(), 0
                self._console.out(indent, end="")
            self._console.out(word, end="", highlight=False)
            column += len(word)
        self._console.print()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._figures_at = time.monotonic()
        if self._console.is_interactive:
            self._live = Live(console=self._console, transient=True, auto_refresh=False)
            self._live.start()
        try:
            yield
        finally:
            if self._live:
                self._live.stop()

    def figures(self, text: str, keep: bool = False) -> None:
        if keep or (not self._live and time.monotonic() - self._figures_at >= _PIPED_EVERY_S):
            self._figures_at = time.monotonic()
            self._line(self.clock(), Text(text, "dim"))
        elif self._live:
            line = Text(f"{self.clock():>5}  {text}", "yellow", no_wrap=True, overflow="ellipsis")
            self._live.update(line, refresh=True)

    @property
    def _width(self) -> int:
        return max(20, min(self._console.width, 120) - _MARGIN) if self._console.is_terminal else 120

    def _line(self, label: str, text: Text) -> None:
        for index, line in enumerate(text.wrap(self._console, self._width)):
            line.rstrip()
            self._console.print(Text.assemble((f"{'' if index else label:>5}  ", "dim"), line), soft_wrap=True)


def _words(pieces: Iterator[str]) -> Iterator[str]:
    """Line breaks, and words with the spaces before them."""
    rest = ""
    for piece in pieces:
        *words, rest = re.findall(r"\n|[^\S\n]*\S+|[^\S\n]+", rest + piece) or [""]
        yield from words
    yield rest
