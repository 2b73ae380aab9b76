"""The demo's output. A terminal gets one status line that updates in place; a pipe gets it now and then."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

_PIPED_EVERY_S = 8
"""How often a pipe gets the status line."""
_MARGIN_COLUMNS = 7
"""The left margin, which holds the clock."""
_MIN_COLUMNS = 20
_MAX_COLUMNS = 120


class Screen:
    """Prints the demo's headings, commands, decisions and status line."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._started_at = time.monotonic()
        self._status_printed_at = time.monotonic()
        self._live: Live | None = None

    def restart_clock(self) -> None:
        self._started_at = time.monotonic()

    def clock(self) -> str:
        """The time since the clock's start, as M:SS."""
        minutes, seconds = divmod(int(time.monotonic() - self._started_at), 60)
        return f"{minutes}:{seconds:02}"

    def heading(self, title: str) -> None:
        self._console.print()
        self._console.print(Text(title, "bold cyan"))

    def say(self, text: str) -> None:
        self._print_wrapped("", Text(text))

    def command(self, command: str, output: str) -> None:
        self._print_wrapped("", Text(f"$ {command}", "bold"))
        for line in output.splitlines():
            self._console.print(Text(" " * _MARGIN_COLUMNS + line), soft_wrap=True)

    def decision(self, action: str, reason: str) -> None:
        self._print_wrapped(self.clock(), Text.assemble((action, "bold green"), "  ", reason))

    def answer(self, pieces: Iterator[str]) -> None:
        """Shows a streamed reply word by word, and wraps it between words."""
        indent = "\n" + " " * _MARGIN_COLUMNS
        column = 0
        self._console.out(indent, end="")
        for word in _words(pieces):
            if word == "\n" or column + len(word) > self._width:
                word = word.lstrip()
                column = 0
                self._console.out(indent, end="")
            self._console.out(word, end="", highlight=False)
            column += len(word)
        self._console.print()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """On a terminal, shows the status line in place for the length of the block."""
        self._status_printed_at = time.monotonic()
        if self._console.is_interactive:
            self._live = Live(console=self._console, transient=True, auto_refresh=False)
            self._live.start()
        try:
            yield
        finally:
            if self._live:
                self._live.stop()

    def status_line(self, text: str, keep: bool = False) -> None:
        """Updates the status line. With `keep`, it is printed as a line that stays."""
        is_due_for_pipe = not self._live and time.monotonic() - self._status_printed_at >= _PIPED_EVERY_S
        if keep or is_due_for_pipe:
            self._status_printed_at = time.monotonic()
            self._print_wrapped(self.clock(), Text(text, "dim"))
        elif self._live:
            line = Text(f"{self.clock():>5}  {text}", "yellow", no_wrap=True, overflow="ellipsis")
            self._live.update(line, refresh=True)

    @property
    def _width(self) -> int:
        """The columns that text may fill, right of the margin."""
        if not self._console.is_terminal:
            return _MAX_COLUMNS
        return max(_MIN_COLUMNS, min(self._console.width, _MAX_COLUMNS) - _MARGIN_COLUMNS)

    def _print_wrapped(self, label: str, text: Text) -> None:
        """Prints `text` right of the margin, with `label` in the margin of its first line."""
        for index, line in enumerate(text.wrap(self._console, self._width)):
            line.rstrip()
            self._console.print(Text.assemble((f"{'' if index else label:>5}  ", "dim"), line), soft_wrap=True)


def _words(pieces: Iterator[str]) -> Iterator[str]:
    """Regroups streamed text into line breaks, and whole words with the spaces before them."""
    rest = ""
    for piece in pieces:
        *words, rest = re.findall(r"\n|[^\S\n]*\S+|[^\S\n]+", rest + piece) or [""]
        yield from words
    yield rest
