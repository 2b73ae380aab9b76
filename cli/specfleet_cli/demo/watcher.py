"""Follows the demo's resource through the API server, and shows each decision as it appears."""

import time
from collections.abc import Callable, Collection
from typing import Any

import httpx

from specfleet_api.kube.conditions import is_ready
from specfleet_api.kube.labels import COMPONENT_LABEL
from specfleet_api.resource import GROUP, PLURAL, VERSION, SpeculativeDeployment
from specfleet_api.status import DecisionRecord, LearningPhase, Status
from specfleet_cli.cluster.credentials import admin_client
from specfleet_cli.cluster.paths import ClusterError, ClusterPaths
from specfleet_cli.demo.screen import Screen
from specfleet_cli.demo.traffic import DemoClients

_PATIENCE_S = 600
"""The longest wait. A vLLM pod starts slowly beside a busy one, and in fallback it tries the draft seldom."""


class DemoError(ClusterError):
    """A stage of the demo failed, or did not happen in time."""


class ResourceWatcher:
    """Polls the resource and its pods while the demo waits, and tells `traffic` which pods are ready."""

    def __init__(self, layout: ClusterPaths, name: str, traffic: DemoClients, screen: Screen) -> None:
        self.status = Status()
        self.pods: list[dict[str, Any]] = []
        """The engines' pods."""
        self.decisions: list[DecisionRecord] = []
        self.decided_at = time.monotonic()
        """When the latest decision was first seen, on the monotonic clock."""
        self._name = name
        self._traffic = traffic
        self._screen = screen
        # Starting kubectl every second would take a good part of a core from the engine.
        self._api = admin_client(layout)

    @property
    def k(self) -> int | None:
        return self.status.speculation.k if self.status.speculation else None

    def until(self, what: str, happened: Callable[[], object], unless: Collection[str] = ()) -> None:
        """Polls once a second until `happened` is true. `what` names the event in an error.

        The wait fails after `_PATIENCE_S`, or at a new decision whose action is in `unless`.
        """
        known = len(self.decisions)
        deadline = time.monotonic() + _PATIENCE_S
        with self._screen.watching():
            while True:
                self._poll()
                for decision in self.decisions[known:]:
                    if decision.action in unless:
                        raise DemoError(f"waited for {what}, but got {decision.action}: {decision.reason}")
                if happened():
                    return
                if time.monotonic() > deadline:
                    raise DemoError(f"waited {_PATIENCE_S} s in vain for {what}. Last seen: {self.status_line()}")
                self._screen.status_line(self.status_line())
                time.sleep(1)

    def until_decided(self, action: str, unless: Collection[str] = ()) -> None:
        """Waits for a new decision with this action. Earlier ones do not count."""
        known = len(self.decisions)
        self.until(f"a {action} decision", lambda: action in [d.action for d in self.decisions[known:]], unless)

    def status_line(self) -> str:
        """One line with the replicas, K, acceptance, speed-up, KV usage, throughput and learning, where known."""
        status = self.status
        speculation = status.speculation
        parts = [f"ready {status.ready_replicas or 0}/{status.replicas or 0}"]
        if speculation:
            parts.append(f"K {speculation.k}")
            if speculation.acceptance_rate is not None:
                parts.append(f"acceptance {speculation.acceptance_rate:.2f}")
            if speculation.speedup is not None:
                parts.append(f"speed-up {speculation.speedup:.1f}x")
        if status.kv_usage is not None:
            parts.append(f"KV {status.kv_usage:.0%}")
        tokens_per_s = self._traffic.tokens_per_s()
        if tokens_per_s:
            parts.append(f"{tokens_per_s:.0f} tok/s")
        learning = status.learning
        if learning and learning.phase == LearningPhase.COLLECTING:
            parts.append(f"captured {learning.new_tokens}/{learning.round_tokens}")
        elif learning:
            parts.append(learning.phase.lower())
        return "  ".join(parts)

    def _get(self, path: str) -> Any:
        try:
            return self._api.get(path).raise_for_status().json()
        except httpx.HTTPError as error:
            raise DemoError(f"cannot read {path} from the API server: {error}") from error

    def _poll(self) -> None:
        """Reads the cluster and shows new decisions. Raises DemoError on a stall or a failed request."""
        resource = self._get(f"/apis/{GROUP}/{VERSION}/namespaces/default/{PLURAL}/{self._name}")
        self.status = SpeculativeDeployment.model_validate(resource).status
        self.pods = self._get(f"/api/v1/namespaces/default/pods?labelSelector={COMPONENT_LABEL}=engine")["items"]
        self._traffic.addresses = [pod["status"]["podIP"] for pod in self.pods if _is_serving(pod)]
        for decision in self.status.decisions:
            if decision not in self.decisions:
                self.decisions.append(decision)
                self.decided_at = time.monotonic()
                self._screen.decision(decision.action, decision.reason)
        for condition in self.status.conditions:
            if (condition.type, condition.status) == ("Stalled", "True"):
                raise DemoError(f"the resource is Stalled ({condition.reason}): {condition.message}")
        if self._traffic.failure:
            raise DemoError(self._traffic.failure)


def _is_serving(pod: dict[str, Any]) -> bool:
    return is_ready(pod["status"]) and "deletionTimestamp" not in pod["metadata"]
