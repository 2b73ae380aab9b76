"""The flags and the start-up handling that `serve`, `gateway` and `draft` share."""

import inspect
import os
import signal
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, Field, fields
from enum import EnumType
from typing import Annotated, Any, TypeVar, get_args

import typer

from specfleet_api.settings import API_KEY_ENV, HOST_ENV, REPEATED_FLAGS, STUCK_ENV, StartupError, flag
from specfleet_cli.commands import extras

Command = TypeVar("Command", bound=Callable[..., None])

FRONT_END = ("fastapi", "uvicorn", "grpc_health", "grpc_reflection")
"""The modules that the HTTP and gRPC ports need."""
ENGINE_EXTRA = (*FRONT_END, "torch", "transformers", "safetensors", "jinja2", "llguidance")
"""The modules that an engine needs."""


def option(name: str, text: str, **options: Any) -> Any:
    """Declares a flag in the "Server" panel of the help."""
    return typer.Option(name, help=text, rich_help_panel="Server", **options)


def port(name: str, text: str) -> Any:
    """Declares a flag that takes a port."""
    return option(name, f"{text} 0 takes any free port.", min=0, max=65535, metavar="PORT")


Host = Annotated[
    str,
    option("--host", f"The address to bind. 0.0.0.0 or :: is every address, IPv4 and IPv6. {HOST_ENV} overrides it."),
]
Port = Annotated[int, port("--port", "The HTTP port.")]
GrpcPort = Annotated[int, port("--grpc-port", "The gRPC port.")]
Aliases = Annotated[
    list[str] | None, option("--alias", "A further name for the model. May be repeated.", metavar="NAME")
]
Key = Annotated[
    str | None,
    option("--api-key", f"The key that requests must carry. {API_KEY_ENV} keeps it out of ps.", metavar="KEY"),
]
StuckAfter = Annotated[
    int, option("--stuck-after", "Seconds in one step after which /livez fails.", min=1, envvar=STUCK_ENV)
]
RequireKey = Annotated[bool, option("--require-api-key", "Refuse to start without an API key.")]


def host(given: str) -> str:
    """Returns the address to bind. The environment overrides the flag."""
    return os.environ.get(HOST_ENV) or given


def api_key(given: str | None, required: bool) -> str | None:
    """Returns the key from the flag, or else from the environment.

    An empty key is returned as it is, so that it becomes an error and never an open server.
    """
    key = os.environ.get(API_KEY_ENV) if given is None else given
    if key is None and required:
        raise StartupError(f"--require-api-key needs a key; set {API_KEY_ENV} or --api-key")
    return key


def require(extra: str, modules: Collection[str]) -> None:
    """Raises a `StartupError` that names the extra to install, if one of the modules is missing."""
    extras.require("serving", extra, modules, StartupError)


@contextmanager
def starting() -> Iterator[None]:
    """Wraps a server's command: SIGTERM exits cleanly, and a `StartupError` becomes one line and an exit status."""
    # Until the server has its own handlers there is nothing to drain. As a container's first process, it
    # would otherwise ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        yield
    except StartupError as error:
        # One line, and the last: the operator reports it as the cause.
        print("error:", " ".join(line.strip() for line in str(error).splitlines()), file=sys.stderr)
        raise typer.Exit(error.exit_status) from None


def with_settings(settings: Any, panel: str, only: Collection[str] = ()) -> Callable[[Command], Command]:
    """Gives a command a flag for each field of the dataclass `settings`, or for those named in `only`.

    typer reads flags from the signature, so the fields take the place of the command's last parameter, `**flags`.
    """

    def add_flags(command: Command) -> Command:
        added = [_parameter(setting, panel) for setting in fields(settings) if not only or setting.name in only]
        own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        own = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in own]
        command.__signature__ = inspect.Signature([*added, *own])  # type: ignore[attr-defined]
        return command

    return add_flags


def _parameter(setting: "Field[Any]", panel: str) -> inspect.Parameter:
    """Turns a field into a typer parameter: an argument if it has no default, and an option otherwise."""
    kind: Any = setting.type
    default = setting.default
    text = setting.metadata["help"]
    if default is MISSING:
        default = inspect.Parameter.empty
        declaration = typer.Argument(help=text)
    elif setting.name in REPEATED_FLAGS:
        kind = list[str] | None
        default = None
        declaration = typer.Option(flag(setting.name), help=f"{text} May be repeated.", rich_help_panel=panel)
    else:
        name = flag(setting.name)
        if kind is bool:
            name += "/" + flag(f"no_{setting.name}")
        is_choice = any(isinstance(each, EnumType) for each in (kind, *get_args(kind)))
        declaration = typer.Option(name, help=text, case_sensitive=not is_choice, rich_help_panel=panel)
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, declaration]
    )
