"""`specfleet demo`: a guided run on a local cluster."""

from specfleet_cli.commands.cluster import cluster_errors


def command() -> None:
    """Start a local cluster, serve a small model, and watch the operator's decisions."""
    with cluster_errors("all"):
        from rich.console import Console

        from specfleet_cli.demo import screen, stages

        stages.run(screen.Screen(Console()))
