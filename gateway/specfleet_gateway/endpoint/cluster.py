"""Finds pods for an endpoint in Kubernetes: its deployments' engines, and its own other pods."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from specfleet_api.endpoint_config import ADMIN_PORT
from specfleet_api.endpoint_resource import ENDPOINT_KIND
from specfleet_api.kube.credentials import CredentialsError, load_credentials
from specfleet_api.kube.labels import COMPONENT_LABEL, ENDPOINT_COMPONENT, ENDPOINT_LABEL
from specfleet_api.kube.owners import controller_of
from specfleet_api.settings import StartupError
from specfleet_gateway.endpoint.backend import OnPods
from specfleet_gateway.router.discovery import Discovery
from specfleet_gateway.router.fleet import Endpoint


@dataclass(frozen=True)
class Cluster:
    """Where the SpeculativeEndpoint `name` is. Its deployments are in the same namespace."""

    kubeconfig: str | None
    namespace: str
    name: str

    @classmethod
    async def join(cls, kubeconfig: str | None, namespace: str, name: str) -> Self:
        """Raises `StartupError` without credentials."""
        try:
            await load_credentials(kubeconfig)
        except CredentialsError as error:
            raise StartupError(str(error)) from error
        return cls(kubeconfig, namespace, name)

    async def watch_engines(self, deployment: str, port: int, on_change: OnPods) -> None:
        await Discovery(self.kubeconfig, self.namespace, deployment, on_change, port=port).run()

    async def watch_peers(self, on_change: Callable[[list[str]], None]) -> None:
        """Reports the second ports of the pods that serve or drain."""

        def on_pods(pods: Mapping[str, Endpoint], _model: str, _adapters: Collection[str]) -> None:
            on_change([pod.address for pod in pods.values() if pod.ready or pod.terminating])

        await _PeerDiscovery(self, on_pods).run()


class _PeerDiscovery(Discovery):
    """Checks the owner chain up to the SpeculativeEndpoint, since each peer is sent the pods' token."""

    def __init__(self, cluster: Cluster, on_change: OnPods) -> None:
        deployment = f"{cluster.name}-{ENDPOINT_COMPONENT}"
        super().__init__(cluster.kubeconfig, cluster.namespace, deployment, on_change, port=ADMIN_PORT)
        self._resource = cluster.name
        self._selector = f"{ENDPOINT_LABEL}={cluster.name},{COMPONENT_LABEL}={ENDPOINT_COMPONENT}"

    async def _find_deployment(self, suffix: str = "") -> dict[str, Any] | None:
        deployment = await self._find(f"{self._apps_path}/deployments/{self._name}")
        owner = controller_of(deployment) if deployment else {}
        return deployment if owner.get("kind") == ENDPOINT_KIND and owner.get("name") == self._resource else None
