"""What the containers of one pod share: an address, a folder, a ServiceAccount token and an end."""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from specfleet_api.settings import HOST_ENV
from specfleet_cli.cluster.agent.api import Api, ApiError, Json
from specfleet_cli.cluster.agent.support import TOKEN_MOUNT
from specfleet_cli.cluster.credentials import LOOPBACK, kubeconfig
from specfleet_cli.cluster.layout import Layout, write_private
from specfleet_cli.cluster.processes import Processes

T = TypeVar("T")
_TOKEN_LIFE_S = 3600
_TOKEN_RENEWAL_S = 600
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Host:
    api: Api
    layout: Layout
    processes: Processes
    env: Mapping[str, str]


class Sandbox:
    def __init__(self, host: Host, pod: Json, address: str) -> None:
        self.host, self.address = host, address
        self.uid: str = pod["metadata"]["uid"]
        self.name: str = pod["metadata"]["name"]
        self.namespace: str = pod["metadata"]["namespace"]
        self.home = host.layout.state / "pods" / self.uid
        self.fixed_environment = {HOST_ENV: address}
        """No spec overrides this: without a network of its own, the address is all that keeps pods apart."""
        self.addresses = {"podIP": address, "hostIP": LOOPBACK}
        self.pod: Json = pod | {"status": self.addresses}
        self.changed = asyncio.Event()
        self.deleted = asyncio.Event()
        self.deadline = math.inf
        """When whatever still runs is killed, on the monotonic clock."""
        self._token_written_at: float | None = None

    def delete(self, grace_s: float) -> None:
        self.deadline = min(self.deadline, time.monotonic() + grace_s)
        self.deleted.set()

    async def unless_deleted(self, work: Coroutine[Any, Any, T]) -> T | None:
        """The work's result, or None as soon as the pod is deleted."""
        task, deleted = asyncio.create_task(work), asyncio.create_task(self.deleted.wait())
        try:
            await asyncio.wait([task, deleted], return_when=asyncio.FIRST_COMPLETED)
            return None if self.deleted.is_set() else task.result()
        finally:
            task.cancel()
            deleted.cancel()

    async def environment(self, container: Json) -> dict[str, str]:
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

    async def keep_token_fresh(self) -> None:
        while True:
            await asyncio.sleep(_TOKEN_RENEWAL_S / 60)
            # By the wall clock, like the token's expiry: the monotonic one stands still while a laptop sleeps.
            if self._token_written_at and time.time() - self._token_written_at > _TOKEN_RENEWAL_S:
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
            {"spec": {"expirationSeconds": _TOKEN_LIFE_S, "boundObjectRef": bound_to}},
        )
        write_private(self.home / "token", reply["status"]["token"])
        self._token_written_at = time.time()
