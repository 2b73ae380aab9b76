"""Ends a command on a failure that the user can fix, with one message and an exit status."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer


def fail(cause: object) -> NoReturn:
    """Prints the cause to stderr and exits with status 1."""
    typer.echo(f"error: {cause}", err=True)
    raise typer.Exit(1)


@contextmanager
def plain_errors(*user_errors: type[Exception]) -> Iterator[None]:
    """Turns these errors into one line and status 1, and Ctrl-C into status 130, without a traceback."""
    try:
        yield
    except BrokenPipeError:  # a reader such as `head` has closed stdout, and typer exits quietly
        raise
    except user_errors as error:
        fail(error)
    except KeyboardInterrupt:
        typer.echo("Interrupted.", err=True)
        raise typer.Exit(130) from None
