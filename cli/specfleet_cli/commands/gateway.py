"""`specfleet gateway`: the router in front of several engines."""

import asyncio
from enum import StrEnum
from typing import Annotated

import typer

from specfleet_api.settings import GRPC_PORT, HTTP_PORT, GatewaySettings, StartupError, checked_addresses
from specfleet_cli.commands import servers


class Routing(StrEnum):
    """The values of `--routing`."""

    PREFIX = "prefix"
    ROUND_ROBIN = "round-robin"


class Runtime(StrEnum):
    """The values of `--runtime`."""

    SPECFLEET = "specfleet"
    VLLM = "vllm"


@servers.with_settings(GatewaySettings, "Limits")
def command(
    *,
    engine: Annotated[
        list[str] | None,
        typer.Option(help="An engine's gRPC address, or for vllm its HTTP one. May be repeated.", metavar="HOST:PORT"),
    ] = None,
    deployment: Annotated[
        str | None, typer.Option(help="In place of --engine: the resource whose pods serve.", metavar="NAMESPACE/NAME")
    ] = None,
    kubeconfig: Annotated[
        str | None, typer.Option(help="For --deployment. By default, the pod's own credentials.", envvar="KUBECONFIG")
    ] = None,
    model: Annotated[
        str,
        typer.Option(
            help="The model to hold requests for while no engine serves. With --deployment, the engines' own is used."
        ),
    ] = "",
    routing: Annotated[
        Routing, typer.Option(help="prefix follows the engines' caches and load.", case_sensitive=False)
    ] = Routing.PREFIX,
    runtime: Annotated[
        Runtime, typer.Option(help="vllm passes HTTP through, to engines of either runtime.", case_sensitive=False)
    ] = Runtime.SPECFLEET,
    host: servers.Host = "127.0.0.1",
    port: servers.Port = HTTP_PORT,
    grpc_port: servers.GrpcPort = GRPC_PORT,
    alias: servers.Aliases = None,
    api_key: servers.Key = None,
    require_api_key: servers.RequireKey = False,
    **limits: int,
) -> None:
    """Route requests to engines by their prefixes, and carry streams on when an engine goes."""
    with servers.starting():
        servers.require("gateway", (*servers.FRONT_END, "kubernetes", "opentelemetry"))
        namespace, _, name = (deployment or "").partition("/")
        malformed = deployment and not (namespace and name)
        if bool(engine) == bool(deployment) or malformed:
            raise StartupError("name the engines, either with --engine HOST:PORT or with --deployment NAMESPACE/NAME")
        from specfleet_api.resource import RuntimeName
        from specfleet_gateway.router.load_balancer import HashingBalancer, PrefixAwareBalancer, RoundRobinBalancer
        from specfleet_gateway.router.main import GatewayOptions, serve

        options = GatewayOptions(
            model=model,
            aliases=alias or (),
            host=servers.host(host),
            port=port,
            grpc_port=grpc_port,
            api_key=servers.api_key(api_key, require_api_key),
            engines=checked_addresses(engine or (), "--engine"),
            deployment=(namespace, name) if deployment else None,
            kubeconfig=kubeconfig,
            runtime=RuntimeName[runtime.name],
        )
        by_prefix = HashingBalancer() if runtime == Runtime.VLLM else PrefixAwareBalancer()
        balancer = by_prefix if routing == Routing.PREFIX else RoundRobinBalancer()
        asyncio.run(serve(GatewaySettings(**limits), options, balancer))
