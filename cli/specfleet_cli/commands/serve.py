"""`specfleet serve`: one engine. Most of its flags come from the fields of `EngineSettings` and `CaptureSettings`."""

import os
from dataclasses import fields, replace
from typing import Annotated, Any, NoReturn

import typer

from specfleet_api.adapters import ADAPTERS_ENV, DEFAULT_SLOTS, AdapterChoice, from_json, required_names
from specfleet_api.policy import POLICY_ENV, Policy
from specfleet_api.settings import (
    CONTROL_TOKEN_ENV,
    GRPC_PORT,
    HTTP_PORT,
    LOG_REQUESTS_ENV,
    RANK_PORT,
    STUCK_S,
    CaptureSettings,
    EngineSettings,
    StartupError,
    checked_addresses,
)
from specfleet_cli.commands import servers
from specfleet_cli.commands.servers import option
from specfleet_gateway.util.auth import ApiKey


@servers.with_settings(EngineSettings, "Engine")
@servers.with_settings(CaptureSettings, "Capture")
def command(
    *,
    host: servers.Host = "127.0.0.1",
    port: servers.Port = HTTP_PORT,
    grpc_port: servers.GrpcPort = GRPC_PORT,
    control_port: Annotated[
        int | None, servers.port("--control-port", f"The Control port, off by default. It needs {CONTROL_TOKEN_ENV}.")
    ] = None,
    alias: servers.Aliases = None,
    api_key: servers.Key = None,
    require_api_key: servers.RequireKey = False,
    leader: Annotated[
        str | None,
        option("--leader", "With --nodes: the leader's address. This node then only works for it.", metavar="HOST"),
    ] = None,
    rank_port: Annotated[
        int,
        servers.port("--rank-port", f"With --nodes: the leader's port for its workers. It needs {CONTROL_TOKEN_ENV}."),
    ] = RANK_PORT,
    draft_worker: Annotated[
        list[str] | None,
        option("--draft-worker", "In place of --draft: a `specfleet draft`. May be repeated.", metavar="HOST:PORT"),
    ] = None,
    log_requests: Annotated[
        bool, option("--log-requests", "Print a line of JSON for each request.", envvar=LOG_REQUESTS_ENV)
    ] = False,
    stuck_after: servers.StuckAfter = STUCK_S,
    **flags: Any,
) -> None:
    """Serve one model over the OpenAI API and gRPC."""
    with servers.starting():
        capture = CaptureSettings(**{setting.name: flags.pop(setting.name) for setting in fields(CaptureSettings)})
        adapters = _listed_adapters()
        if adapters is not None:
            required = required_names(os.environ[ADAPTERS_ENV])
            flags["adapters"] = [choice for choice in adapters if choice.name in required]
        if adapters is not None or flags["adapters"]:  # Nodes compare their room for adapters, and not their lists.
            flags["adapter_slots"] = flags["adapter_slots"] or DEFAULT_SLOTS
        settings, policy = resolve(flags)
        secret = servers.api_key(api_key, require_api_key)
        key = None if secret is None else ApiKey(secret)
        draft_workers = checked_addresses(draft_worker or (), "--draft-worker")
        if draft_workers and settings.draft:
            raise StartupError("--draft and --draft-worker exclude each other")
        servers.require("engine", servers.ENGINE_EXTRA)
        if leader is not None:
            _run_worker_node(leader, rank_port, settings)
        from specfleet_engine.server.main import ServerOptions, serve

        options = ServerOptions(
            host=servers.host(host),
            port=port,
            grpc_port=grpc_port,
            control_port=control_port,
            aliases=tuple(alias or ()),
            api_key=key,
            rank_port=rank_port,
            draft_workers=draft_workers,
            log_requests=log_requests,
            stuck_s=stuck_after,
            capture=capture,
            adapters=adapters,
        )
        raise typer.Exit(serve(settings, policy, options))


def resolve(flags: dict[str, Any]) -> tuple[EngineSettings, Policy]:
    """Returns the settings and the initial policy. A policy in the environment overrides the flags."""
    policy_json = os.environ.get(POLICY_ENV, "").strip()
    if not policy_json:
        settings = EngineSettings(**flags)
        return settings, settings.policy
    try:
        given = Policy.from_json(policy_json)
    except ValueError as error:
        raise StartupError(f"{POLICY_ENV}: {error}") from error
    # In a rollout that raises --max-k, an old pod can restart under the new pods' policy. It must still start.
    k = min(given.k, max(flags["max_k"], 0))
    flags = flags | {"mode": given.mode, "k": k, "lookup": given.lookup}
    return EngineSettings(**flags), replace(given, k=k)


def _listed_adapters() -> tuple[AdapterChoice, ...] | None:
    """Returns the adapters that the environment lists in place of `--adapter`, or None if it has no list."""
    text = os.environ.get(ADAPTERS_ENV, "").strip()
    try:
        return from_json(text) if text else None
    except ValueError as error:
        raise StartupError(f"{ADAPTERS_ENV}: {error}") from error


def _run_worker_node(leader: str, port: int, settings: EngineSettings) -> NoReturn:
    """Runs this node's ranks for the leader of a replica that spans several nodes."""
    from specfleet_engine.distributed.channel import Rendezvous
    from specfleet_engine.executor.worker import serve_node
    from specfleet_engine.server.control_service import rank_key

    if settings.nodes == 1:
        raise StartupError("--leader needs the leader's own --nodes and --tensor-parallel")
    if not leader or leader.count(":") == 1 or "/" in leader or not port:
        raise StartupError(f"--leader takes a bare address or name, not {leader!r}, and --rank-port the leader's port")
    serve_node(settings, Rendezvous(leader, port, rank_key()))
