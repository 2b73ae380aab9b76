"""`specfleet top` and `kubectl specfleet`."""

import io
import sys
from typing import Annotated

import typer

from specfleet_cli.commands.failures import fail


def command(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Only these resources.")] = None,
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="By default, the context's.")] = None,
    all_namespaces: Annotated[bool, typer.Option("--all-namespaces", "-A", help="Every namespace.")] = False,
    selector: Annotated[str | None, typer.Option("--selector", "-l", help="A label query, such as team=a.")] = None,
    kubeconfig: Annotated[str | None, typer.Option(help="By default, KUBECONFIG or ~/.kube/config.")] = None,
    context: Annotated[str | None, typer.Option(help="By default, the kubeconfig's current one.")] = None,
    once: Annotated[bool, typer.Option("--once", help="Print once and exit, as it does in a pipe.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds between reads.")] = 2,
    decisions: Annotated[int, typer.Option(min=0, help="How many of the last decisions to show.")] = 10,
) -> None:
    """Show K, acceptance, speed-up, KV usage, replicas, learning and the last decisions, live."""
    from rich.console import Console

    from specfleet_cli.top import screen
    from specfleet_cli.top.source import Source, TopError
    from specfleet_cli.top.table import plain

    if not interval > 0:
        raise typer.BadParameter(f"{interval} is not a number of seconds", param_hint="--interval")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    source = Source(
        tuple(names or ()),
        namespace=namespace,
        all_namespaces=all_namespaces,
        selector=selector,
        kubeconfig=kubeconfig,
        context=context,
    )
    console = Console()
    try:
        if once or not sys.stdout.isatty() or console.is_dumb_terminal:
            screen.once(console, source, decisions)
        else:
            screen.live(console, source, decisions, interval)
    except TopError as error:
        fail(plain(str(error)))


def plugin() -> None:
    """What kubectl runs for `kubectl specfleet`. A first word `top` is optional."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command(context_settings={"help_option_names": ["-h", "--help"]})(command)
    app(sys.argv[2:] if sys.argv[1:2] == ["top"] else sys.argv[1:], prog_name="kubectl specfleet")
