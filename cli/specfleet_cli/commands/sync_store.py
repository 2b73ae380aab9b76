"""`specfleet sync-store`: what the trainer Job runs between rounds."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from specfleet_api.settings import CaptureSettings, StartupError
from specfleet_cli.commands.failures import plain_errors


def command(
    store: Annotated[str, typer.Argument(help="The resource's folder or s3:// URL.")],
    target: Annotated[str, typer.Option(help="The digest of the target.")],
    lineage: Annotated[str, typer.Option(help="The digest of the base draft.")],
    discard: Annotated[int, typer.Option(help="If it differs from the last one, all is deleted.", min=0)],
    retention: Annotated[str, typer.Option(help="How long a sample is kept.")],
    max_size: Annotated[str, typer.Option(help="The most that samples may take up.")],
    report: Annotated[Path, typer.Option(help="The file to write the store's contents to, as JSON.")],
    promoted: Annotated[int | None, typer.Option(help="The version to name as promoted.", min=0)] = None,
    keep: Annotated[list[int] | None, typer.Option(help="A version to keep. May be repeated.")] = None,
) -> None:
    """Bring a resource's learning store in step with its status. The operator runs this."""
    from specfleet_engine.learning.housekeeping import Wanted, sync_store

    with plain_errors(OSError, StartupError):
        limits = CaptureSettings(store, capture_retention=retention, capture_max_size=max_size)
        wanted = Wanted(
            target=target,
            lineage=lineage,
            discard=discard,
            retention_s=limits.retention_s,
            max_bytes=limits.max_bytes,
            promoted=promoted,
            keep=keep or (),
        )
        found = json.dumps(asdict(sync_store(store, wanted, time.time())))
        report.write_text(found, encoding="utf-8")
    typer.echo(found)
