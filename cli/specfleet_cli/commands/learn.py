"""`specfleet learn`: tunes a draft on captured replies."""

import json
import logging
import os
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from specfleet_api.learning import RoundReport
from specfleet_api.settings import Device, DraftQuantization, StartupError, describe
from specfleet_api.util.heap import keep_freed_memory
from specfleet_cli.commands import extras, servers
from specfleet_store.store import S3_SCHEME
from specfleet_store.weights.url import url_problem

_MODULES = ("torch", "transformers", "safetensors", "boto3")
_SIGNAL_EXIT = 128


def command(
    store: Annotated[str, typer.Argument(metavar="DIR", help="The folder or s3:// URL that serve --capture fills.")],
    draft: Annotated[
        str, typer.Option(metavar="MODEL", help="The draft to tune: a hub id, a folder, or an s3:// or oci:// URL.")
    ],
    out: Annotated[str, typer.Option(metavar="FOLDER", help="A new folder or s3:// URL for the tuned draft.")],
    draft_revision: Annotated[str | None, typer.Option(help=describe("draft_revision"))] = None,
    draft_quantization: Annotated[
        DraftQuantization,
        typer.Option(help="The format that the draft will be served in, and is scored in.", case_sensitive=False),
    ] = DraftQuantization.AUTO,
    device: Annotated[
        Device, typer.Option(help="Where to train. auto takes a GPU if there is one.", case_sensitive=False)
    ] = Device.AUTO,
    max_tokens: Annotated[
        int, typer.Option(help="The most reply tokens to train on. The newest come first.", min=1000)
    ] = 60_000,
    reuse: Annotated[
        bool, typer.Option("--reuse", help="If --out holds a finished draft, report its figures and succeed.")
    ] = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the figures as JSON.")] = None,
) -> None:
    """Tune a draft on captured replies. After an interruption, the same command resumes."""
    with servers.starting():
        signals = _Signals()
        for flag, value in (("DIR", store), ("--draft", draft), ("--out", out)):
            if not value.strip():
                raise StartupError(f"{flag} is empty")
            if flag != "--draft" and "://" in value and not value.startswith(S3_SCHEME):
                raise StartupError(f"{flag} is {value!r:.200}, but the only kind of URL that works is {S3_SCHEME}")
        problem = url_problem(draft, draft_revision)
        if problem:
            raise StartupError(f"--draft: {problem}")
        if report and not os.access(report if report.exists() else report.parent, os.W_OK):
            raise StartupError(f"cannot write the report to {report}")
        extras.require("learn", "engine", _MODULES, StartupError)
        _prepare_process()
        from specfleet_engine.learning.round import RoundSettings, Stopped, learn

        settings = RoundSettings(
            store=store,
            draft=draft,
            out=out,
            max_tokens=max_tokens,
            draft_revision=draft_revision,
            draft_quantization=draft_quantization,
            device=device,
            reuse=reuse,
        )
        try:
            figures = learn(settings, signals.should_stop).report
        except Stopped as stopped:
            typer.echo(f"error: {stopped}", err=True)
            raise typer.Exit(_SIGNAL_EXIT + signals.received) from None
        typer.echo(_summary(figures, out))
        if report:
            _write_report(figures, report)


class _Signals:
    """SIGTERM and Ctrl-C end the command with a status that is not 0, or a Job would count as complete.

    Once training has begun, the first one waits for the step's end and a checkpoint.
    """

    def __init__(self) -> None:
        self.received = 0
        self._is_training = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._handle)

    def should_stop(self) -> bool:
        self._is_training = True
        return bool(self.received)

    def _handle(self, number: int, _: object) -> None:
        if self.received or not self._is_training:
            sys.exit(_SIGNAL_EXIT + number)
        self.received = number


def _prepare_process() -> None:
    """Sets up logging, and threads that neither exceed the container's cores nor spin against an engine on them."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # OpenMP reads this when PyTorch is imported.
    keep_freed_memory()
    import torch
    from transformers.utils import logging as transformers_logging

    from specfleet_engine.util import host

    torch.set_num_threads(host.cores())
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("specfleet_engine").setLevel(logging.INFO)


def _summary(figures: RoundReport, out: str) -> str:
    verdict = "better" if figures.wins else "not better"
    return (
        f"Acceptance on {figures.held_out_tokens} held-out tokens went from {figures.acceptance_before:.3f} to"
        f" {figures.acceptance_after:.3f}, with a margin of {figures.margin:.3f}. The draft in {out} is {verdict}."
    )


def _write_report(figures: RoundReport, path: Path) -> None:
    try:
        path.write_text(json.dumps(asdict(figures)))  # in place, since a termination log is a mounted file
    except OSError as error:
        raise StartupError(f"cannot write the report to {path}: {error.strerror}") from error
