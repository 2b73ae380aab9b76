"""Applies a resource that learns to a local cluster, sends it traffic, and only watches."""

import itertools
import json
import shutil
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from specfleet_api.kube.conditions import is_ready
from specfleet_api.resource import GROUP, KIND, PLURAL, VERSION
from specfleet_api.settings import HTTP_PORT
from specfleet_api.status import DecisionRecord, Status
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.prompts import Prompt
from specfleet_cli.cluster.credentials import admin_client
from specfleet_cli.cluster.lifecycle import LocalCluster

_NAME = "support"
_POLL_S = 5
_CLAIM = {
    "apiVersion": "v1",
    "kind": "PersistentVolumeClaim",
    "metadata": {"name": "drafts"},
    "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "10Gi"}}},
}


@dataclass(frozen=True)
class Moment:
    """The status at one time after the apply."""

    seconds: float
    phase: str
    version: int
    k: int
    acceptance: float | None
    speedup: float | None
    tokens: int
    """The reply tokens that the clients have had so far."""


@dataclass
class History:
    moments: list[Moment] = field(default_factory=list)
    decisions: list[tuple[float, str, str]] = field(default_factory=list)
    replies: list[tuple[int, str]] = field(default_factory=list)
    """Each reply in the order of arrival, with its prompt's index."""
    failures: list[str] = field(default_factory=list)
    tokens: int = 0

    @property
    def promoted_at(self) -> list[float]:
        return [seconds for seconds, action, _ in self.decisions if action == "PromoteDraft"]


@dataclass(frozen=True)
class Plan:
    spec: dict[str, Any]
    prompts: Sequence[Prompt]
    max_tokens: int
    clients: int
    promotions: int
    limit_s: float
    after_s: float
    """How long the traffic goes on after the last promotion."""


def run_fleet(plan: Plan, folder: Path) -> tuple[History, Path | None]:
    """Returns what happened, and a copy in `folder` of the version that serves at the end, if it is a learned one."""
    cluster = LocalCluster(folder / "cluster")
    cluster.up(gpus=0, attached=True)
    try:
        resource = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": {"name": _NAME}, "spec": plan.spec}
        for manifest in (_CLAIM, resource):
            cluster.kubectl("apply", "-f", "-", input=json.dumps(manifest))
        history = _watch(cluster, plan)
        version = history.moments[-1].version if history.moments else 0
        if not version:
            return history, None
        volume = cluster.get("persistentvolumes")["items"][0]["spec"]["hostPath"]["path"]
        (learned,) = Path(volume).glob(f"{_NAME}/*/drafts/*/v{version}")
        return history, shutil.copytree(learned, folder / "draft")
    finally:
        cluster.down()


def _watch(cluster: LocalCluster, plan: Plan) -> History:
    history = History()
    clients = _Clients(plan, history)
    api = admin_client(cluster.layout)
    started = time.monotonic()
    seen: list[DecisionRecord] = []
    end_s = plan.limit_s
    try:
        while (seconds := time.monotonic() - started) < end_s:
            resource = api.get(f"/apis/{GROUP}/{VERSION}/namespaces/default/{PLURAL}/{_NAME}").raise_for_status().json()
            status = Status.model_validate(resource["status"])
            for condition in status.conditions:
                if (condition.type, condition.status) == ("Stalled", "True"):
                    raise BenchError(f"the resource is Stalled: {condition.message}")
            if not clients.started and status.ready_replicas:
                pods = api.get("/api/v1/namespaces/default/pods", params={"labelSelector": status.selector}).json()
                clients.start(next(pod["status"]["podIP"] for pod in pods["items"] if is_ready(pod["status"])))
            for decision in status.decisions:
                if decision not in seen:
                    seen.append(decision)
                    history.decisions.append((seconds, decision.action, decision.reason))
                    print(f"{seconds / 60:5.1f} min  {decision.action}: {decision.reason}", flush=True)
            if status.learning and status.speculation:
                history.moments.append(
                    Moment(
                        seconds=seconds,
                        phase=status.learning.phase,
                        version=status.learning.version,
                        k=status.speculation.k,
                        acceptance=status.speculation.acceptance_rate,
                        speedup=status.speculation.speedup,
                        tokens=history.tokens,
                    )
                )
            if len(history.promoted_at) >= plan.promotions:
                end_s = history.promoted_at[-1] + plan.after_s
            time.sleep(_POLL_S)
    finally:
        clients.stop()
    return history


class _Clients:
    """Each sends the next prompt as soon as it has the reply to its last."""

    def __init__(self, plan: Plan, history: History) -> None:
        self._plan = plan
        self._history = history
        self._indexes = itertools.cycle(range(len(plan.prompts)))
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []

    @property
    def started(self) -> bool:
        return bool(self._threads)

    def start(self, address: str) -> None:
        self._threads = [threading.Thread(target=self._send, args=(address,)) for _ in range(self._plan.clients)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _send(self, address: str) -> None:
        url = httpx.URL(scheme="http", host=address, port=HTTP_PORT, path="/v1/chat/completions")
        with httpx.Client(trust_env=False, timeout=300) as http:
            while not self._stopping.is_set():
                with self._lock:
                    index = next(self._indexes)
                messages = self._plan.prompts[index].conversation()
                body = {"model": _NAME, "messages": messages, "temperature": 0, "max_tokens": self._plan.max_tokens}
                try:
                    reply = http.post(url, json=body).raise_for_status().json()
                except httpx.HTTPError as error:
                    self._history.failures.append(str(error))
                    self._stopping.wait(1)
                    continue
                with self._lock:
                    self._history.replies.append((index, reply["choices"][0]["message"]["content"]))
                    self._history.tokens += reply["usage"]["completion_tokens"]
