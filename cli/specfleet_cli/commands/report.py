"""`specfleet report`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from specfleet_cli.bench.errors import BenchError
from specfleet_cli.commands import extras
from specfleet_cli.commands.failures import fail, plain_errors


def command(
    name: Annotated[str, typer.Argument(help="A SpeculativeDeployment.", show_default=False)],
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write one self-contained page, with plots.")
    ] = None,
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="By default, the context's.")] = None,
    kubeconfig: Annotated[str | None, typer.Option(help="By default, KUBECONFIG or ~/.kube/config.")] = None,
    context: Annotated[str | None, typer.Option(help="By default, the kubeconfig's current one.")] = None,
) -> None:
    """Show what a resource has used, and estimate what speculation, scaling and learning have saved."""
    from specfleet_cli.bench import outputs
    from specfleet_cli.report import text
    from specfleet_cli.report.content import describe
    from specfleet_cli.top.source import Source, TopError
    from specfleet_cli.top.table import plain

    if not name.strip():
        raise typer.BadParameter("name one resource", param_hint="NAME")
    with plain_errors(BenchError):
        if html:
            extras.require("--html", "bench", ("jinja2", "matplotlib", "numpy"), BenchError)
            outputs.check_writable([html], Path(kubeconfig) if kubeconfig else None)
        try:
            (resource,) = Source((name,), namespace=namespace, kubeconfig=kubeconfig, context=context).read()
        except TopError as error:
            fail(plain(str(error)))
        content = describe(resource, datetime.now(UTC))
        if html:
            from specfleet_cli.report import page

            outputs.write({html: page.render(content, resource.status.savings)})
        typer.echo(text.render(content))
