"""Follows the demo's resource through the API server, and shows each decision as it appears."""

import time
from collections.abc import Callable
from typing import Any

import httpx

from specfleet_api.kube.conditions import is_ready
from specfleet_api.resource import GROUP, PLURAL, VERSION, DecisionRecord, SpeculativeDeployment, Status
from specfleet_cli.cluster.credentials import admin_tls, server_url
from specfleet_cli.cluster.layout import ClusterError, Layout
from specfleet_cli.demo.screen import Screen
from specfleet_cli.demo.traffic import Traffic


class DemoError(ClusterError):
    """A stage did not happen."""


class Fleet:
    def __init__(self, layout: Layout, name: str, traffic: Traffic, screen: Screen) -> None:
        self.status = Status()
        self.pods: list[dict[str, Any]] = []
        self.decisions: list[DecisionRecord] = []
        self.decided_at = time.monotonic()
        self._name, self._traffic, self._screen = name, traffic, screen
        # Starting kubectl every second would take a good part of a core from the engine.
        self._api = httpx.Client(base_url=server_url(layout), verify=admin_tls(layout), trust_env=False, timeout=30)

    @property
    def k(self) -> int | None:
        return self.status.speculation.k if self.status.speculation else None

    def until(self, what: str, happened: Callable[[], object], timeout_s: float = 120) -> None:
        deadline = time.monotonic() + timeout_s
        with self._screen.watching():
            while True:
                self._look()
                if happened():
                    return
                if time.monotonic() > deadline:
                    raise DemoError(f"waited {timeout_s:g} s in vain for {what}. Last seen: {self.figures()}")
                self._screen.figures(self.figures())
                time.sleep(1)

    def until_decided(self, action: str, timeout_s: float = 120) -> None:
        """Only a decision that is made from now on counts."""
        known = len(self.decisions)
        self.until(f"a {action} decision", lambda: action in [d.action for d in self.decisions[known:]], timeout_s)

    def figures(self) -> str:
        status, speculation = self.status, self.status.speculation
        parts = [f"ready {status.ready_replicas or 0}/{status.replicas or 0}"]
        if speculation:
            parts.append(f"K {speculation.k}")
            if speculation.acceptance_rate is not None:
                parts.append(f"acceptance {speculation.acceptance_rate:.2f}")
            if speculation.speedup is not None:
                parts.append(f"speed-up {speculation.speedup:.1f}x")
        if status.kv_usage is not None:
            parts.append(f"KV {status.kv_usage:.0%}")
        if rate := self._traffic.tokens_per_s():
            parts.append(f"{rate:.0f} tok/s")
        return "  ".join(parts)

    def _get(self, path: str) -> Any:
        try:
            return self._api.get(path).raise_for_status().json()
        except httpx.HTTPError as error:
            raise DemoError(f"cannot read {path} from the API server: {error}") from error

    def _look(self) -> None:
        resource = self._get(f"/apis/{GROUP}/{VERSION}/namespaces/default/{PLURAL}/{self._name}")
        self.status = SpeculativeDeployment.model_validate(resource).status
        self.pods = self._get("/api/v1/namespaces/default/pods")["items"]
        self._traffic.addresses = [pod["status"]["podIP"] for pod in self.pods if _serves(pod)]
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


def _serves(pod: dict[str, Any]) -> bool:
    return is_ready(pod["status"]) and "deletionTimestamp" not in pod["metadata"]
