"""`specfleet operator`."""

import asyncio
import logging
import os
from importlib.metadata import version
from typing import Annotated

import typer

from specfleet_api.settings import HOST_ENV


def command(
    kubeconfig: Annotated[
        str | None,
        typer.Option(envvar="KUBECONFIG", help="The cluster to manage. By default, the one that this pod runs in."),
    ] = None,
    interval: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds between passes over a resource.")] = 5,
    engine_image: Annotated[
        str | None, typer.Option(help="For resources that name no image. By default, specfleet-engine:VERSION.")
    ] = None,
    allow_image: Annotated[
        list[str] | None, typer.Option(help="An image that spec.image may name; * matches anything. Repeatable.")
    ] = None,
    host: Annotated[
        str, typer.Option(help=f"The address of /livez and /health. {HOST_ENV} overrides it.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Their port.")] = 8080,
) -> None:
    """Run the Kubernetes operator."""
    try:
        from specfleet_operator.images import Images
        from specfleet_operator.kube import CredentialsError
        from specfleet_operator.main import run
    except ModuleNotFoundError as error:
        typer.echo(f"error: {error}; run pip install 'specfleet[operator]'", err=True)
        raise typer.Exit(1) from error

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("specfleet_operator").setLevel(logging.INFO)
    images = Images(engine_image or f"specfleet-engine:{version('specfleet')}", tuple(allow_image or ()))
    try:
        asyncio.run(run(kubeconfig, images, interval, os.environ.get(HOST_ENV) or host, port))
    except (CredentialsError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from error
