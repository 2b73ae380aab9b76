"""Shows the view once, or keeps it fresh on the whole terminal."""

import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from rich.console import Console
from rich.live import Live
from rich.text import Text

from specfleet_api.resource import KIND
from specfleet_cli.top import view
from specfleet_cli.top.source import Source, TopError
from specfleet_cli.top.table import plain


def once(console: Console, source: Source, decisions: int) -> None:
    """Prints the view, as for a pipe."""
    resources = source.read()
    if resources:
        for line in view.lines(resources, datetime.now(UTC), source.all_namespaces, decisions):
            console.print(line, soft_wrap=True)
    else:
        Console(stderr=True).print(_none_found(source), soft_wrap=True)


def live(console: Console, source: Source, decisions: int, interval_s: float) -> None:
    """Redraws the view until the user quits.

    Only the first read may fail. After it, the last figures stay up under the error.
    """
    resources = source.read()
    read_at = datetime.now()
    problem = ""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is restored
    with suppress(KeyboardInterrupt), _keys() as quits, Live(console=console, screen=True, auto_refresh=False) as shown:
        while True:
            head = [Text(f"specfleet top: read at {read_at:%H:%M:%S}, every {interval_s:g} s; q quits", "dim")]
            head.append(plain(f"Out of date: {problem}" if problem else "", "bold red"))
            height = console.height - len(head)
            body = view.lines(resources, datetime.now(UTC), source.all_namespaces, decisions, height=height)
            page = Text("\n", no_wrap=True, overflow="ellipsis")
            shown.update(page.join([*head, *(body if resources else [_none_found(source)])]), refresh=True)
            if quits(interval_s):
                return
            try:
                resources = source.read()
                read_at = datetime.now()
                problem = ""
            except TopError as error:
                problem = str(error)


def _none_found(source: Source) -> Text:
    if source.all_namespaces:
        return Text(f"No {KIND} found.")
    where = f"the namespace {source.namespace}" if source.namespace else "the context's namespace"
    return plain(f"No {KIND} found in {where}; -A looks in all.")


@contextmanager
def _keys() -> Iterator[Callable[[float], bool]]:
    """Gives a function that waits up to so many seconds, and says whether the user asked to quit."""

    def sleep(wait_s: float) -> bool:
        time.sleep(wait_s)
        return False

    def listen(wait_s: float) -> bool:
        if not select.select([0], [], [], wait_s)[0]:
            return False
        keys = os.read(0, 1024)
        return not keys or b"q" in keys.lower()

    if sys.platform == "win32" or not os.isatty(0):
        yield sleep
        return
    import termios
    import tty

    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield listen
    finally:
        with suppress(termios.error):  # the terminal has gone
            termios.tcsetattr(0, termios.TCSAFLUSH, before)
