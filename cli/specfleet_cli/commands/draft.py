"""`specfleet draft`: a worker that drafts for several engines."""

import asyncio
from functools import partial
from typing import Annotated, Any

import typer

from specfleet_api.settings import (
    GRPC_PORT,
    HTTP_PORT,
    STUCK_S,
    DraftQuantization,
    EngineSettings,
    StartupError,
    describe,
)
from specfleet_cli.commands import servers

_WORKER_SETTINGS = ("dtype", "max_model_len", "device", "backend", "threads", "kv_size", "memory_fraction", "kv_dtype")
"""The engine settings that apply to a draft worker, each of which becomes a flag."""


@servers.with_settings(EngineSettings, "Engine", only=_WORKER_SETTINGS)
def command(
    model: Annotated[str, typer.Argument(help="A model with the target's tokenizer: a hub id, folder or URL.")],
    revision: Annotated[str | None, typer.Option(help=describe("draft_revision"))] = None,
    quantization: Annotated[
        DraftQuantization, typer.Option(help=describe("draft_quantization"), case_sensitive=False)
    ] = DraftQuantization.AUTO,
    target: Annotated[
        str | None, typer.Option(help="Refuse to start unless this model has the same tokenizer.")
    ] = None,
    target_revision: Annotated[str | None, typer.Option(help=describe("revision"))] = None,
    host: servers.Host = "127.0.0.1",
    port: servers.Port = HTTP_PORT,
    grpc_port: servers.GrpcPort = GRPC_PORT,
    stuck_after: servers.StuckAfter = STUCK_S,
    **engine: Any,
) -> None:
    """Draft for engines that name this worker. Both need the same SPECFLEET_CONTROL_TOKEN."""
    with servers.starting():
        if target_revision and not target:
            raise StartupError("--target-revision needs --target")
        settings = EngineSettings(model, revision, **engine)
        servers.require("engine", servers.ENGINE_EXTRA)
        from specfleet_engine.server.draft_worker.main import load, serve

        loader = partial(load, settings, quantization, target, target_revision)
        asyncio.run(serve(loader, servers.host(host), port, grpc_port, stuck_after))
