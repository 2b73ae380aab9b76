"""`specfleet demo`: a guided run on a local cluster."""

from typing import Annotated

import typer

from specfleet_cli.commands.cluster import cluster_errors
from specfleet_cli.commands.gateway import Runtime

_RUNTIME_HELP = "What serves the model. vllm installs a third party's CPU build, in an environment of its own."


def command(runtime: Annotated[Runtime, typer.Option(help=_RUNTIME_HELP)] = Runtime.SPECFLEET) -> None:
    """Start a local cluster, serve a small model, and watch the operator's decisions."""
    with cluster_errors("all"):
        from rich.console import Console

        from specfleet_cli.demo import screen, stages

        example = stages.VLLM_EXAMPLE if runtime == Runtime.VLLM else stages.EXAMPLE
        stages.run(screen.Screen(Console()), example)
