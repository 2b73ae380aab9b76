"""Looks at one resource's children, its pods and their metrics."""

import asyncio
import base64
import re
import secrets
import time
from dataclasses import replace

from specfleet_api.resource import DEPLOYMENT_LABEL, ROLE_LABEL, WORKER, SpeculativeDeployment
from specfleet_operator.apply.worker_groups import find_groups, with_workers
from specfleet_operator.kube.client import Kube
from specfleet_operator.kube.names import (
    BUDGET,
    DRAFT,
    ENGINE,
    GATEWAY,
    TOKEN_KEY,
    child_names,
    companion_names,
    companions,
    kind_of,
    labels,
    selector,
)
from specfleet_operator.observe.pods import controller_uid, owned_pods
from specfleet_operator.observe.scrape import Scraper
from specfleet_operator.observe.snapshot import Manifest, Observation, Pod
from specfleet_operator.render.children import made_before
from specfleet_operator.render.pdb import covers
from specfleet_operator.render.pod import applied_settings

_MAX_AGE_S = 30
"""Bounds the harm of a change that no watch reports: a Secret's, another budget's, or one in a watch's gap."""


class Observer:
    """Reads the cluster again only when something has changed there. Metrics are always fresh."""

    def __init__(self, kube: Kube, scraper: Scraper) -> None:
        self.max_age_s: float = _MAX_AGE_S
        self._kube = kube
        self._scraper = scraper
        self._seen = Observation()
        self._valid_for: tuple[str, int] | None = None
        self._read_at = 0.0
        self._changes = 0

    def invalidate(self) -> None:
        self._valid_for = None
        self._changes += 1

    async def observe(self, deployment: SpeculativeDeployment) -> Observation:
        version = (deployment.metadata.uid, deployment.metadata.generation)
        if version != self._valid_for or time.monotonic() - self._read_at > self.max_age_s:
            changes = self._changes
            self._seen, self._read_at = await self._read(deployment), time.monotonic()
            # Watches see only labelled objects, so a name that we do not hold can change hands unseen.
            missing = _wanted(deployment).keys() - self._seen.children.keys()
            complete = missing == ({BUDGET} if self._seen.budget_name_taken else set())
            self._valid_for = version if complete and changes == self._changes else None
        seen, bounds = self._seen, deployment.spec.autoscaling
        holding = [*(pod for pod in seen.gateways if pod.ready), *(pod for pod in seen.stopping_gateways if pod.ip)]
        sleepy = holding if bounds and not bounds.min_replicas else ()
        pods, callers = await asyncio.gather(self._scraper.scrape(seen.pods), self._scraper.callers(sleepy))
        return replace(seen, pods=pods, callers=callers, alerts=tuple(deployment.status.alerts or ()))

    async def _read(self, deployment: SpeculativeDeployment) -> Observation:
        namespace, name, names = deployment.metadata.namespace, deployment.metadata.name, _wanted(deployment)
        existing = await self._fetch(namespace, names)
        gone = {f"{component}/Deployment": f"{name}-{component}" for component in (GATEWAY, DRAFT)}
        made = Observation(children=existing)
        existing |= await self._fetch(namespace, {k: gone[k] for k in gone.keys() - names if made_before(k, made)})
        ours = {key: child for key, child in existing.items() if controller_uid(child) == deployment.metadata.uid}
        foreign = tuple(
            f"{kind_of(key)} {names[key]}" for key in names if key in existing and key not in ours and key != BUDGET
        )
        template = ours.get("Deployment", {}).get("spec", {}).get("template", {})
        pod_labels = template.get("metadata", {}).get("labels") or labels(name)
        budgets = await self._kube.list(BUDGET, namespace, f"!{DEPLOYMENT_LABEL}")
        gateways, stopping_gateways = await self._companions(deployment, GATEWAY, ours)
        draft_workers, _ = await self._companions(deployment, DRAFT, ours)
        seen = Observation(
            children=ours,
            foreign=foreign,
            token=_token(ours.get("Secret", {})),
            other_budget=any(covers(budget, pod_labels) for budget in budgets),
            other_gateway_budget=any(covers(budget, labels(name, GATEWAY)) for budget in budgets),
            budget_name_taken=BUDGET in existing and BUDGET not in ours,
            gateways=gateways,
            stopping_gateways=stopping_gateways,
            draft_workers=draft_workers,
        )
        return await self._with_engines(deployment, seen) if "Deployment" in ours else seen

    async def _fetch(self, namespace: str, names: dict[str, str]) -> dict[str, Manifest]:
        found = await asyncio.gather(*(self._kube.get(kind_of(key), namespace, name) for key, name in names.items()))
        return {key: child for key, child in zip(names, found, strict=True) if child}

    async def _list(self, deployment: SpeculativeDeployment, component: str, *kinds: str) -> list[list[Manifest]]:
        """Pods must come first: each one's ReplicaSet is older than it, and so is in the later list."""
        wanted = selector(deployment.metadata.name, component)
        return [await self._kube.list(kind, deployment.metadata.namespace, wanted) for kind in kinds]

    async def _companions(
        self, deployment: SpeculativeDeployment, component: str, ours: dict[str, Manifest]
    ) -> list[tuple[Pod, ...]]:
        """Those that stay, and those that are stopping."""
        if not (live := ours.get(f"{component}/Deployment")):
            return [(), ()]
        pods, replica_sets = await self._list(deployment, component, "Pod", "ReplicaSet")
        return [tuple(owned_pods(live, replica_sets, pods, None, stopping)) for stopping in (False, True)]

    async def _with_engines(self, deployment: SpeculativeDeployment, seen: Observation) -> Observation:
        live, groups = seen.children["Deployment"], []
        labelled, replica_sets = await self._list(deployment, ENGINE, "Pod", "ReplicaSet")
        pods = owned_pods(live, replica_sets, labelled, applied_settings(deployment.spec, live))
        if any(pod.leads for pod in pods):
            groups = find_groups(pods, labelled, replica_sets, *await self._list(deployment, ENGINE, "StatefulSet"))
            by_leader = {group.leader["metadata"]["uid"]: group for group in groups}
            pods = [with_workers(pod, by_leader.get(pod.uid)) for pod in pods]
        has_workers = any(pod["metadata"]["labels"].get(ROLE_LABEL) == WORKER for pod in labelled)
        return replace(seen, pods=tuple(pods), groups=tuple(groups), has_workers=has_workers)


def _wanted(deployment: SpeculativeDeployment) -> dict[str, str]:
    names = child_names(deployment.metadata.name)
    for component in companions(deployment.spec):
        names |= companion_names(deployment.metadata.name, component)
    return names


def _token(secret: Manifest) -> str:
    token = base64.b64decode(secret.get("data", {}).get(TOKEN_KEY, ""))
    return token.decode() if re.fullmatch(rb"[!-~]{16,512}", token) else secrets.token_urlsafe(32)
