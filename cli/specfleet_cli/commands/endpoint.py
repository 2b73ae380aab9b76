"""`specfleet endpoint`: one address in front of several deployments."""

import asyncio
import re
from pathlib import Path
from typing import Annotated

import typer

from specfleet_api.endpoint_config import ADMIN_PORT
from specfleet_api.settings import HTTP_PORT, GatewaySettings, StartupError
from specfleet_cli.commands import servers

_NAME = re.compile(r"[-.a-z0-9]{1,253}")


@servers.with_settings(GatewaySettings, "Limits")
def command(
    *,
    config: Annotated[
        Path, typer.Option(help="The deployments, tenants and spillover targets. It is reread.", metavar="FILE")
    ],
    resource: Annotated[
        str | None,
        typer.Option(help="In Kubernetes: its SpeculativeEndpoint, so that it finds pods.", metavar="NAMESPACE/NAME"),
    ] = None,
    kubeconfig: Annotated[
        str | None, typer.Option(help="For --resource. By default, the pod's own credentials.", envvar="KUBECONFIG")
    ] = None,
    host: servers.Host = "127.0.0.1",
    port: servers.Port = HTTP_PORT,
    admin_port: Annotated[
        int, servers.port("--admin-port", "The port for /metrics and the endpoint's other processes.")
    ] = ADMIN_PORT,
    tls_cert: Annotated[
        Path | None, servers.option("--tls-cert", "Serves TLS with this certificate. It is reread.", metavar="FILE")
    ] = None,
    tls_key: Annotated[Path | None, servers.option("--tls-key", "The certificate's key.", metavar="FILE")] = None,
    **limits: int,
) -> None:
    """Serve several deployments at one address, with tenants, token rates and spillover."""
    with servers.starting():
        servers.require("gateway", (*servers.FRONT_END, "aiohttp", "kubernetes", "opentelemetry"))
        namespace, _, name = (resource or "").partition("/")
        if resource is not None and not (_NAME.fullmatch(namespace) and _NAME.fullmatch(name)):
            raise StartupError(f"--resource takes NAMESPACE/NAME, not {resource!r:.80}")
        if (tls_cert is None) != (tls_key is None):
            raise StartupError("give both --tls-cert and --tls-key, or neither")
        from specfleet_gateway.endpoint.main import EndpointOptions, serve

        options = EndpointOptions(
            config,
            host=servers.host(host),
            port=port,
            admin_port=admin_port,
            resource=(namespace, name) if resource else None,
            kubeconfig=kubeconfig,
            tls=(tls_cert, tls_key) if tls_cert and tls_key else None,
        )
        asyncio.run(serve(GatewaySettings(**limits), options))
