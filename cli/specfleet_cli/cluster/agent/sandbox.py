"""What the containers of one pod share: an address, a folder, a ServiceAccount token and a deadline."""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from specfleet_api.settings import HOST_ENV
from specfleet_cli.cluster.agent.api import Api, ApiError, Json
from specfleet_cli.cluster.agent.unsupported import TOKEN_MOUNT
from specfleet_cli.cluster.credentials import LOOPBACK, kubeconfig
from specfleet_cli.cluster.paths import ClusterPaths, write_private
from specfleet_cli.cluster.processes import Processes

T = TypeVar("T")
_TOKEN_LIFETIME_S = 3600
_TOKEN_RENEWAL_S = 600
"""The age at which a pod's token is replaced."""
_TOKEN_CHECKS_PER_RENEWAL = 60
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Host:
    """What the agent provides to every pod. `env` holds the variables that pods inherit."""

    api: Api
    layout: ClusterPaths
    processes: Processes
    env: Mapping[str, str]


class Sandbox:
    """The state that a pod's containers share. It isolates nothing: each container is a process of the user's."""

    def __init__(self, host: Host, pod: Json, address: str) -> None:
        self.host = host
        self.address = address
        self.uid: str = pod["metadata"]["uid"]
        self.name: str = pod["metadata"]["name"]
        self.namespace: str = pod["metadata"]["namespace"]
        self.home = host.layout.state / "pods" / self.uid
        self.fixed_environment = {HOST_ENV: address}
        """No spec overrides this. Pods share the host's network, so only the address keeps their ports apart."""
        self.ip_status = {"podIP": address, "hostIP": LOOPBACK}
        self.pod: Json = pod | {"status": self.ip_status}
        self.status_changed = asyncio.Event()
        """Set when the pod's status should be reported again."""
        self.metadata_changed = asyncio.Event()
        """Set when its labels or annotations change, which makes a kubelet look at its volumes again."""
        self.deleted = asyncio.Event()
        self.kill_at = math.inf
        """When whatever still runs is killed, on the monotonic clock."""
        self._token_written_at: float | None = None

    def delete(self, grace_s: float) -> None:
        """Starts the pod's termination. A later call can shorten the grace period, but not lengthen it."""
        self.kill_at = min(self.kill_at, time.monotonic() + grace_s)
        self.deleted.set()

    async def unless_deleted(self, work: Coroutine[Any, Any, T]) -> T | None:
        """Returns the work's result, or cancels it and returns None as soon as the pod is deleted."""
        task = asyncio.create_task(work)
        deleted = asyncio.create_task(self.deleted.wait())
        try:
            await asyncio.wait([task, deleted], return_when=asyncio.FIRST_COMPLETED)
            return None if self.deleted.is_set() else task.result()
        finally:
            task.cancel()
            deleted.cancel()

    async def prepare_environment(self, container: Json) -> dict[str, str]:
        """Makes the pod's HOME and credentials, and returns the variables that a container inherits."""
        self.home.mkdir(parents=True, exist_ok=True)
        env = {**self.host.env, "HOME": str(self.home), "HOSTNAME": self.name}
        # Admission adds this mount to every container that is to have a token.
        if any(mount["mountPath"] == TOKEN_MOUNT for mount in container.get("volumeMounts", [])):
            await self._write_token()
            user = {"tokenFile": str(self.home / "token")}
            config = kubeconfig(self.host.layout, self.host.api.server, user, self.namespace)
            write_private(self.home / "kubeconfig", config)
            env["KUBECONFIG"] = str(self.home / "kubeconfig")
        return env

    async def keep_token_fresh(self, renewal_s: float = _TOKEN_RENEWAL_S) -> None:
        while True:
            await asyncio.sleep(renewal_s / _TOKEN_CHECKS_PER_RENEWAL)
            # The age is by the wall clock, like the expiry, since the monotonic clock stops while a laptop sleeps.
            if self._token_written_at and time.time() - self._token_written_at > renewal_s:
                try:
                    await self._write_token()
                except ApiError as error:
                    log.warning("%s/%s: cannot renew the token: %s", self.namespace, self.name, error)

    async def _write_token(self) -> None:
        account = self.pod["spec"]["serviceAccountName"]
        bound_to = {"apiVersion": "v1", "kind": "Pod", "name": self.name, "uid": self.uid}
        reply = await self.host.api.call(
            "POST",
            f"/api/v1/namespaces/{self.namespace}/serviceaccounts/{account}/token",
            {"spec": {"expirationSeconds": _TOKEN_LIFETIME_S, "boundObjectRef": bound_to}},
        )
        write_private(self.home / "token", reply["status"]["token"])
        self._token_written_at = time.time()
