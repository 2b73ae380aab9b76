"""Runs one pod from its binding to its removal, and reports its status."""

import asyncio
import logging
import shutil
from contextlib import suppress

from specfleet_cli.cluster.agent.api import ApiError, Json, timestamp
from specfleet_cli.cluster.agent.container import Container
from specfleet_cli.cluster.agent.sandbox import Sandbox
from specfleet_cli.cluster.agent.unsupported import unsupported_features
from specfleet_cli.cluster.agent.volumes import keep_secrets_fresh

PID_ANNOTATION = "specfleet.dev/pid"
"""Holds the pid of the pod's first container, while that runs."""
_MIN_GRACE_S = 2
"""The kubelet gives this much even to a forced deletion."""
log = logging.getLogger(__name__)


class PodWorker:
    """Runs the containers of one pod, and keeps the pod's status on the API server current."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.containers = [Container(sandbox, spec) for spec in sandbox.pod["spec"]["containers"]]
        self._path = f"/api/v1/namespaces/{sandbox.namespace}/pods/{sandbox.name}"
        self._start_time = timestamp()
        self._conditions: dict[str, Json] = {}
        self._reported: Json = {}
        self._gates = [gate["conditionType"] for gate in sandbox.pod["spec"].get("readinessGates", [])]
        self._gates_open = not self._gates

    def update(self, pod: Json) -> None:
        """Takes in the pod as the API server has it."""
        if any(
            self.sandbox.pod["metadata"].get(part) != pod["metadata"].get(part) for part in ("labels", "annotations")
        ):
            self.sandbox.metadata_changed.set()
        self.sandbox.pod["metadata"] = pod["metadata"]
        if "deletionTimestamp" in pod["metadata"]:
            self.sandbox.delete(max(_MIN_GRACE_S, pod["metadata"].get("deletionGracePeriodSeconds", 0)))
        seen = {condition["type"]: condition["status"] for condition in pod["status"].get("conditions", [])}
        if self._gates_open != all(seen.get(gate) == "True" for gate in self._gates):
            self._gates_open = not self._gates_open
            self.sandbox.status_changed.set()
        # The controller manager clears Ready on the pods of a node that fell silent, so it is reported again.
        if "Ready" in self._conditions and seen.get("Ready") != self._conditions["Ready"]["status"]:
            self._reported = {}
            self.sandbox.status_changed.set()

    def force_delete(self) -> None:
        """Stops a pod that the API server has already removed."""
        self.sandbox.delete(_MIN_GRACE_S)

    async def run(self) -> None:
        """Returns when the pod has been deleted, its processes have ended, and the API server has removed it."""
        sandbox = self.sandbox
        async with asyncio.TaskGroup() as group:
            reporting = group.create_task(self._keep_reporting())
            token_renewal = group.create_task(sandbox.keep_token_fresh())
            secret_renewal = group.create_task(keep_secrets_fresh(sandbox))
            features = unsupported_features(sandbox.pod["spec"])
            if features:
                message = f"the local cluster does not support {'; '.join(features)}"
                for container in self.containers:
                    container.set_waiting("CreateContainerConfigError", message)
            else:
                await asyncio.wait([group.create_task(container.run()) for container in self.containers])
            await sandbox.deleted.wait()
            reporting.cancel()
            token_renewal.cancel()
            secret_renewal.cancel()
        shutil.rmtree(sandbox.home, ignore_errors=True)
        for container in self.containers:
            container.mark_terminated()
        await self._report()
        with suppress(ApiError):  # It is gone already.
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": sandbox.uid}}
            await sandbox.host.api.call("DELETE", self._path, options)

    async def _keep_reporting(self) -> None:
        while True:
            await self.sandbox.status_changed.wait()
            self.sandbox.status_changed.clear()
            await self._report()

    async def _report(self) -> None:
        pid = self.containers[0].pid
        # With the uid, the patch cannot land on a newer pod of the same name.
        metadata = {"uid": self.sandbox.uid, "annotations": {PID_ANNOTATION: str(pid) if pid else None}}
        patch = {"metadata": metadata, "status": self._status()}
        if patch != self._reported:
            self._reported = patch
            try:
                await self.sandbox.host.api.call("PATCH", f"{self._path}/status", patch)
            except ApiError as error:
                log.warning("%s: the status was refused: %s", self._path, error)

    def _status(self) -> Json:
        statuses = [container.status for container in self.containers]
        ready = all(status["ready"] for status in statuses)
        for kind, holds in {"Initialized": True, "ContainersReady": ready, "Ready": ready and self._gates_open}.items():
            if self._conditions.get(kind, {}).get("status") != str(holds):
                self._conditions[kind] = {"type": kind, "status": str(holds), "lastTransitionTime": timestamp()}
        return {
            **self.sandbox.ip_status,
            "podIPs": [{"ip": self.sandbox.address}],
            "phase": self._phase(statuses),
            "startTime": self._start_time,
            "conditions": list(self._conditions.values()),
            "containerStatuses": statuses,
        }

    def _phase(self, statuses: list[Json]) -> str:
        if all("terminated" in status["state"] for status in statuses):
            return "Failed" if any(status["state"]["terminated"]["exitCode"] for status in statuses) else "Succeeded"
        return "Running" if all(container.log_offsets for container in self.containers) else "Pending"
