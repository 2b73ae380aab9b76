"""Flag parsing and error handling that `specfleet bench` and `specfleet bench quality` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import typer

from specfleet_api.settings import StartupError
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.commands import extras
from specfleet_cli.commands.failures import plain_errors

_Number = TypeVar("_Number", int, float)


def option(panel: str, name: str, metavar: str | None, text: str, **options: Any) -> Any:
    """Declares a flag, which `--help` lists under the heading `panel`."""
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=panel, **options)


@contextmanager
def bench_errors() -> Iterator[None]:
    """Checks that the `bench` extra is installed, and prints the block's user errors without a traceback."""
    with plain_errors(BenchError, StartupError):
        extras.require("bench", "bench", extras.BENCH, BenchError)
        yield


def read_numbers(text: str | None, kind: type[_Number], flag: str) -> list[_Number]:
    """Parses a flag's comma-separated positive numbers, in order and without repeats."""
    if text is None:
        return []
    try:
        numbers = [kind(part) for part in text.split(",")]
        if not all(0 < number <= 100_000 for number in numbers):
            raise ValueError
    except ValueError as error:
        wanted = f"{'whole ' if kind is int else ''}numbers above 0 and up to 100000, such as 1,8,32"
        raise typer.BadParameter(f"expected {wanted}, not {text!r}", param_hint=flag) from error
    return list(dict.fromkeys(numbers))
