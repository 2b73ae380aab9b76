"""The parts of a running endpoint, and how a config changes them."""

import asyncio
import secrets
from collections.abc import Mapping

from prometheus_client import CollectorRegistry

from specfleet_api.endpoint_config import ConfigError, EndpointConfig
from specfleet_api.generation import Unavailable
from specfleet_gateway.endpoint.catalog import Catalog
from specfleet_gateway.endpoint.keys import Client, Keys
from specfleet_gateway.endpoint.member import Surroundings
from specfleet_gateway.endpoint.peers import PeerExchange
from specfleet_gateway.endpoint.quota import Quotas
from specfleet_gateway.endpoint.spillover import Spillover
from specfleet_gateway.endpoint.usage import UsageMetrics
from specfleet_gateway.openai.body_limits import BodyReader
from specfleet_gateway.openai.errors import Unauthorized
from specfleet_gateway.router.proxy.body import MAX_BODY_BYTES
from specfleet_gateway.server.http_server import on_kept_connection

_TICK_S = 0.25
_DRAIN_POLL_S = 0.05


class EndpointState:
    """Until its first config, it admits nobody."""

    def __init__(self, name: str, surroundings: Surroundings, registry: CollectorRegistry) -> None:
        """`name` is that of its resource, or empty outside Kubernetes."""
        self.surroundings = surroundings
        self.catalog = Catalog(surroundings)
        self.quotas = Quotas()
        self.peers = PeerExchange(self.quotas, token="")
        self.spillover = Spillover()
        self.metrics = UsageMetrics(registry)
        self.bodies = BodyReader(max_body_bytes=MAX_BODY_BYTES)
        self.draining = False
        self._name = name
        self._own_secret = secrets.token_hex(32)
        self._keys = Keys(EndpointConfig(deployments=()), name, self._own_secret)
        self._has_settled = False
        self._fixed_peers: tuple[str, ...] = ()
        self._peer_pods: list[str] = []
        registry.register(self.catalog)

    def configure(self, config: EndpointConfig) -> None:
        """Raises `ConfigError` before it changes anything. Open requests go on as they were."""
        for deployment in config.deployments:
            if not (deployment.engines or self.surroundings.watch_pods):
                raise ConfigError(f"deployment {deployment.name} needs engines, unless --resource is given")
            if deployment.engines and config.tenants and not deployment.gateway_token:
                raise ConfigError(f"deployment {deployment.name} needs a gatewayToken, to keep tenants apart")
        self.spillover.configure(config.spillover)
        self.catalog.configure(config)
        self._keys = Keys(config, self._name, config.peer_token or self._own_secret)
        self.quotas.configure({tenant.name: tenant.tokens_per_minute for tenant in config.tenants})
        self.metrics.keep_only({tenant.name for tenant in config.tenants}, self.catalog.members)
        self.peers.token = config.peer_token
        self._fixed_peers = config.peers
        self.set_peer_pods(self._peer_pods)

    def set_peer_pods(self, addresses: list[str]) -> None:
        self._peer_pods = addresses
        self.peers.update([*self._fixed_peers, *addresses])

    def identify(self, headers: Mapping[str, str]) -> Client:
        try:
            return self._keys.identify(headers)
        except Unauthorized:
            self.metrics.count_unauthorized()
            raise

    def check_ready(self) -> None:
        """A deployment that is added later does not make the endpoint unready."""
        self._has_settled = self._has_settled or self.catalog.settled
        if not self._has_settled:
            raise Unavailable("the endpoint has yet to reach its deployments; try again shortly")

    def check_open(self) -> None:
        if self.draining and not on_kept_connection.get():
            raise Unavailable("the endpoint is shutting down; try another")

    async def run(self) -> None:
        """Runs until it is cancelled."""
        while True:
            self.catalog.tick()
            await asyncio.sleep(_TICK_S)

    async def drain(self) -> None:
        """Refuses new requests, but for those on kept connections, and waits for the open ones to end."""
        self.draining = True
        while self.surroundings.shares.requests.total:
            await asyncio.sleep(_DRAIN_POLL_S)

    async def close(self) -> None:
        self.catalog.configure(EndpointConfig(deployments=()))
        self.catalog.tick()
        await self.spillover.close()
