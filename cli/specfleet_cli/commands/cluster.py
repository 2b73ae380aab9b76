"""`specfleet cluster up` and `down`: start and stop a local cluster."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from specfleet_cli.cluster.paths import ClusterError
from specfleet_cli.cluster.signals import interruptible
from specfleet_cli.commands.extras import lacking
from specfleet_cli.commands.failures import fail, plain_errors

app = typer.Typer(help="A local Kubernetes cluster that needs no Docker and no root.", no_args_is_help=True)

Folder = Annotated[Path, typer.Option("--dir", help="The cluster's folder. For a new cluster, a new or empty one.")]


@contextmanager
def cluster_errors(extra: str) -> Iterator[None]:
    """Shows a cluster's errors without a traceback, and lets every stop signal unwind the stack.

    `extra` is the package extra that the message names if an import fails.
    """
    with plain_errors(ClusterError, OSError):
        try:
            with interruptible():
                yield
        except ModuleNotFoundError as error:
            fail(lacking("this command", error.name, extra))


@app.command()
def up(
    folder: Folder,
    values: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A value for the Helm chart. Repeatable.")
    ] = None,
    operator: Annotated[bool, typer.Option(help="Install the chart, with the CRD and the operator.")] = True,
    gpus: Annotated[
        int | None, typer.Option(min=0, help="The GPUs that the node claims. By default, those of this machine.")
    ] = None,
    monitoring: Annotated[
        bool, typer.Option("--monitoring", help="Also run Prometheus and Alertmanager, with the chart's rules.")
    ] = False,
    vllm_env: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="A virtual environment with vLLM, which runs the pods of vLLM's image."),
    ] = None,
) -> None:
    """Start the cluster in the background, and return when it is ready."""
    if values and not operator:
        raise typer.BadParameter("it configures the chart, which --no-operator leaves out", param_hint="--set")
    if monitoring and not operator:
        raise typer.BadParameter("it needs the chart, which --no-operator leaves out", param_hint="--monitoring")
    with cluster_errors("local"):
        from specfleet_cli.cluster.lifecycle import LocalCluster

        cluster = LocalCluster(folder, typer.echo)
        cluster.up(values or (), operator=operator, gpus=gpus, monitoring=monitoring, vllm_env=vllm_env)
    typer.echo("The cluster is ready.")
    urls = cluster.monitoring.urls()
    if urls:
        typer.echo(f"  Prometheus:    {urls['prometheus']}")
        typer.echo(f"  Alertmanager:  {urls['alertmanager']}")
    typer.echo(f"  Use it:   {shlex.quote(str(cluster.layout.kubectl))} get pods --all-namespaces")
    typer.echo(f"  Stop it:  specfleet cluster down --dir {shlex.quote(str(cluster.layout.root))}")


@app.command()
def down(folder: Folder) -> None:
    """End the cluster's processes and discard its contents. The logs stay."""
    with cluster_errors("local"):
        from specfleet_cli.cluster.lifecycle import LocalCluster

        cluster = LocalCluster(folder, typer.echo)
        if cluster.down():
            typer.echo(f"The cluster is down. Its logs are in {cluster.layout.logs}")
        else:
            typer.echo(f"No cluster is running in {cluster.layout.root}")
