"""How a command ends on a failure that the user can mend: one message and an exit status."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer


def fail(cause: object) -> NoReturn:
    typer.echo(f"error: {cause}", err=True)
    raise typer.Exit(1)


@contextmanager
def plain_errors(*mendable: type[Exception]) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader has had enough, as `head` does, and typer ends quietly
        raise
    except mendable as error:
        fail(error)
    except KeyboardInterrupt:
        typer.echo("Interrupted.", err=True)
        raise typer.Exit(130) from None
