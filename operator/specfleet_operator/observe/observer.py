"""Looks at one resource's children, its pods and their metrics."""

import asyncio
import base64
import re
import secrets
import time
from dataclasses import dataclass, replace

from specfleet_api.kube.labels import DEPLOYMENT_LABEL, ROLE_LABEL, WORKER
from specfleet_api.kube.owners import controller_uid
from specfleet_api.resource import RuntimeName, SpeculativeDeployment
from specfleet_operator.kube.client import KubeClient
from specfleet_operator.kube.manifests import Manifest, pdb_covers
from specfleet_operator.kube.names import (
    CANARY,
    CANARY_DEPLOYMENT,
    DRAFT,
    ENGINE,
    GATEWAY,
    PDB,
    PLAIN,
    PLAIN_DEPLOYMENT,
    PLUGIN,
    TOKEN_KEY,
    TRAINER,
    TRAINER_JOB,
    TRIAL,
    TRIAL_DEPLOYMENT,
    child_names,
    component_child_names,
    kind_of,
    labels,
    optional_components,
    selector,
)
from specfleet_operator.observe.devices import count_devices
from specfleet_operator.observe.platform import read_platform
from specfleet_operator.observe.pods import owned_pods
from specfleet_operator.observe.scrape import Scraper
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.observe.trainer import claim_problem, is_unbound, read_trainer
from specfleet_operator.observe.worker_groups import find_groups, with_workers
from specfleet_operator.runtimes.base import Capability
from specfleet_operator.runtimes.registry import RUNTIMES

_MAX_AGE_S = 30
"""Bounds the harm of a change that no watch reports: a Secret's, a foreign PDB's, or one in a watch's gap."""
_FAILED_WORKERS_KEPT = 32


@dataclass(frozen=True)
class Expected:
    """What tells the engine pods that are up to date."""

    settings: str
    """The settings annotation of such a replica."""
    canary_settings: str = ""
    """That of a pod of the new revision, if there is one."""
    canary_runtime: RuntimeName | None = None


class Observer:
    """Makes one resource's `Observation`. It scrapes in every pass, but reads the cluster only after a change."""

    def __init__(self, kube: KubeClient, scraper: Scraper) -> None:
        self.max_age_s: float = _MAX_AGE_S
        self._kube = kube
        self._scraper = scraper
        self._cached = Observation()
        self._valid_for: tuple[str, int] | None = None
        self._expected = Expected("")
        self._read_at = 0.0
        self._changes = 0
        self._failed_workers: dict[str, Manifest] = {}
        """By uid, oldest first."""

    def invalidate(self) -> None:
        self._valid_for = None
        self._changes += 1

    def notice(self, child: Manifest) -> None:
        """Takes an object from a watch, and keeps it if it is a group's worker that has failed.

        A StatefulSet deletes such a pod at once, so no list would show why it was evicted.
        """
        self.invalidate()
        metadata = child["metadata"]
        if metadata.get("labels", {}).get(ROLE_LABEL) == WORKER and child.get("status", {}).get("phase") == "Failed":
            self._failed_workers[metadata["uid"]] = child
            if len(self._failed_workers) > _FAILED_WORKERS_KEPT:
                del self._failed_workers[next(iter(self._failed_workers))]

    async def child(self, deployment: SpeculativeDeployment, kind: str) -> Manifest | None:
        """One of the engines' own objects, ahead of an observation, since the spec in force says what to observe."""
        if self._is_fresh(deployment):
            return self._cached.children.get(kind)
        live = await self._kube.get(kind, deployment.metadata.namespace, child_names(deployment.metadata.name)[kind])
        return live if live and controller_uid(live) == deployment.metadata.uid else None

    def _is_fresh(self, deployment: SpeculativeDeployment) -> bool:
        version = (deployment.metadata.uid, deployment.metadata.generation)
        return version == self._valid_for and time.monotonic() - self._read_at <= self.max_age_s

    async def observe(self, deployment: SpeculativeDeployment, expected: Expected) -> Observation:
        """`deployment` has the spec in force."""
        version = (deployment.metadata.uid, deployment.metadata.generation)
        if not self._is_fresh(deployment) or expected != self._expected:
            changes = self._changes
            self._cached = await self._read(deployment, expected)
            self._expected = expected
            self._read_at = time.monotonic()
            # Watches see only labelled objects, so a name that we do not hold can change hands unseen.
            missing = _wanted_names(deployment, expected).keys() - self._cached.children.keys()
            complete = missing == ({PDB} if self._cached.pdb_name_taken else set())
            self._valid_for = version if complete and changes == self._changes else None
        elif self._cached.store_problem:  # no watch tells of a claim, and the engines must get it as soon as it comes
            self._cached = await self._with_claim(deployment, self._cached)
        observed = self._cached
        engines, gateway_stats = await asyncio.gather(
            self._scraper.scrape((*observed.pods, *observed.trial_pods, *observed.canary_pods)),
            self._scraper.gateway_stats(_gateways_to_scrape(deployment, observed)),
        )
        scraped = {pod.name: pod for pod in engines}
        return replace(
            observed,
            pods=tuple(scraped[pod.name] for pod in observed.pods),
            trial_pods=tuple(scraped[pod.name] for pod in observed.trial_pods),
            canary_pods=tuple(scraped[pod.name] for pod in observed.canary_pods),
            gateway_stats=gateway_stats,
            alerts=tuple(deployment.status.alerts or ()),
        )

    async def _read(self, deployment: SpeculativeDeployment, expected: Expected) -> Observation:
        namespace = deployment.metadata.namespace
        name = deployment.metadata.name
        names = _wanted_names(deployment, expected)
        existing = await self._fetch(namespace, names)
        # The Deployment of a component that has left the spec is read too, so that it can be deleted.
        so_far = Observation(children=existing)
        optional = {f"{component}/Deployment": f"{name}-{component}" for component in (GATEWAY, DRAFT)}
        extra = {key: child for key, child in optional.items() if key not in names and so_far.made_before(key)}
        # The plain Deployment's pods may be all that serve, so it is looked for even if the main one's list is lost.
        capabilities = RUNTIMES[deployment.spec.runtime].capabilities
        if Capability.UNLOAD_DRAFT in capabilities or so_far.made_before(PLAIN_DEPLOYMENT):
            extra[PLAIN_DEPLOYMENT] = f"{name}-{PLAIN}"
        if Capability.SWAP_DRAFT not in capabilities or so_far.made_before(TRIAL_DEPLOYMENT):
            extra |= component_child_names(name, TRIAL)
        if expected.canary_settings or so_far.made_before(CANARY_DEPLOYMENT) or "Deployment" not in existing:
            extra |= component_child_names(name, CANARY)
        if deployment.spec.learning or so_far.made_before(TRAINER_JOB):
            extra |= component_child_names(name, TRAINER)
        existing |= await self._fetch(namespace, extra)
        ours = {key: child for key, child in existing.items() if controller_uid(child) == deployment.metadata.uid}
        foreign = tuple(
            f"{kind_of(key)} {names[key]}" for key in names if key in existing and key not in ours and key != PDB
        )
        template = ours.get("Deployment", {}).get("spec", {}).get("template", {})
        pod_labels = template.get("metadata", {}).get("labels") or labels(name)
        other_pdbs = await self._kube.list(PDB, namespace, f"!{DEPLOYMENT_LABEL}")
        gateways, stopping_gateways = await self._component_pods(deployment, GATEWAY, ours)
        draft_workers, _ = await self._component_pods(deployment, DRAFT, ours)
        all_pods = await self._kube.list("Pod", namespace, f"{DEPLOYMENT_LABEL}={name}")
        observed = Observation(
            children=ours,
            foreign=foreign,
            token=_control_token(ours.get("Secret", {})),
            other_pdb=any(pdb_covers(pdb, pod_labels) for pdb in other_pdbs),
            other_gateway_pdb=any(pdb_covers(pdb, labels(name, GATEWAY)) for pdb in other_pdbs),
            plain_name_taken=PLAIN_DEPLOYMENT in existing and PLAIN_DEPLOYMENT not in ours,
            trial_name_taken=TRIAL_DEPLOYMENT in existing and TRIAL_DEPLOYMENT not in ours,
            canary_name_taken=CANARY_DEPLOYMENT in existing and CANARY_DEPLOYMENT not in ours,
            pdb_name_taken=PDB in existing and PDB not in ours,
            gateways=gateways,
            stopping_gateways=stopping_gateways,
            draft_workers=draft_workers,
            devices=count_devices(all_pods, on_gpus=deployment.spec.device == "cuda"),
            platform=await read_platform(self._kube, deployment),
        )
        observed = await self._with_trainer(deployment, observed)
        observed = await self._with_claim(deployment, observed)
        has_engines = bool(ours.keys() & {"Deployment", PLAIN_DEPLOYMENT, CANARY_DEPLOYMENT})
        return await self._with_engines(deployment, observed, expected) if has_engines else observed

    async def _fetch(self, namespace: str, names: dict[str, str]) -> dict[str, Manifest]:
        found = await asyncio.gather(*(self._kube.get(kind_of(key), namespace, name) for key, name in names.items()))
        return {key: child for key, child in zip(names, found, strict=True) if child}

    async def _list(self, deployment: SpeculativeDeployment, component: str, *kinds: str) -> list[list[Manifest]]:
        """Lists a component's objects of each kind, in turn.

        Pods must come first: each one's ReplicaSet is older than it, and so is in the later list.
        """
        wanted = selector(deployment.metadata.name, component)
        return [await self._kube.list(kind, deployment.metadata.namespace, wanted) for kind in kinds]

    async def _component_pods(
        self, deployment: SpeculativeDeployment, component: str, ours: dict[str, Manifest]
    ) -> list[tuple[Pod, ...]]:
        """The gateway's or the draft pool's pods: those that stay, and those that are stopping."""
        live = ours.get(f"{component}/Deployment")
        if not live:
            return [(), ()]
        pods, replica_sets = await self._list(deployment, component, "Pod", "ReplicaSet")
        return [tuple(owned_pods(live, replica_sets, pods, None, stopping=stopping)) for stopping in (False, True)]

    async def _with_trainer(self, deployment: SpeculativeDeployment, observed: Observation) -> Observation:
        job = observed.children.get(TRAINER_JOB)
        if not job:
            return observed
        (pods,) = await self._list(deployment, TRAINER, "Pod")
        return replace(observed, trainer=read_trainer(job, pods, time.time()))

    async def _with_claim(self, deployment: SpeculativeDeployment, observed: Observation) -> Observation:
        learning = deployment.spec.learning
        name = learning.store.claim_name if learning else None
        if name is None:
            return observed
        claim = await self._kube.get("PersistentVolumeClaim", deployment.metadata.namespace, name)
        unbound = claim is not None and is_unbound(claim, time.time())
        return replace(observed, store_problem=claim_problem(name, claim), store_unbound=unbound)

    async def _with_engines(
        self, deployment: SpeculativeDeployment, observed: Observation, expected: Expected
    ) -> Observation:
        settings_digest = expected.settings
        main = observed.children.get("Deployment")
        plain = observed.children.get(PLAIN_DEPLOYMENT)
        groups = []
        labelled, replica_sets = await self._list(deployment, ENGINE, "Pod", "ReplicaSet")
        pods = owned_pods(main, replica_sets, labelled, settings_digest) if main else []
        if plain:
            pods += [replace(pod, unloaded=True) for pod in owned_pods(plain, replica_sets, labelled, settings_digest)]
            stopping = owned_pods(plain, replica_sets, labelled, None, stopping=True)
            observed = replace(observed, unloaded_pods_stop=bool(stopping))
        replicas = len(pods)
        trial = observed.children.get(TRIAL_DEPLOYMENT)
        if trial:
            pods += owned_pods(trial, replica_sets, labelled, settings_digest)
            stopping = owned_pods(trial, replica_sets, labelled, None, stopping=True)
            observed = replace(observed, trial_pods_stop=bool(stopping))
        with_trial = len(pods)
        canary = observed.children.get(CANARY_DEPLOYMENT)
        if canary:
            pods += owned_pods(canary, replica_sets, labelled, expected.canary_settings)
            stopping = owned_pods(canary, replica_sets, labelled, None, stopping=True)
            observed = replace(observed, canary_pods_stop=bool(stopping))
        if any(pod.leads for pod in pods):
            groups = find_groups(pods, labelled, replica_sets, *await self._list(deployment, ENGINE, "StatefulSet"))
            by_leader = {group.leader["metadata"]["uid"]: group for group in groups}
            failed = list(self._failed_workers.values())
            pods = [with_workers(pod, by_leader.get(pod.uid), failed) for pod in pods]
        has_workers = any(pod["metadata"]["labels"].get(ROLE_LABEL) == WORKER for pod in labelled)
        return replace(
            observed,
            pods=tuple(pods[:replicas]),
            trial_pods=tuple(pods[replicas:with_trial]),
            canary_pods=tuple(pods[with_trial:]),
            groups=tuple(groups),
            has_workers=has_workers,
        )


def _wanted_names(deployment: SpeculativeDeployment, expected: Expected) -> dict[str, str]:
    """The name of each child that the spec asks for, by `child_key`."""
    names = child_names(deployment.metadata.name)
    for component in optional_components(deployment.spec):
        names |= component_child_names(deployment.metadata.name, component)
    if expected.canary_runtime and RUNTIMES[expected.canary_runtime].files():
        names |= component_child_names(deployment.metadata.name, PLUGIN)
    return names


def _gateways_to_scrape(deployment: SpeculativeDeployment, observed: Observation) -> list[Pod]:
    """Only a canary and scaling to zero need the gateways' metrics. One that is stopping may still hold requests."""
    autoscaling = deployment.spec.autoscaling
    if (not autoscaling or autoscaling.min_replicas) and not observed.canary_pods:
        return []
    return [*(pod for pod in observed.gateways if pod.ready), *(pod for pod in observed.stopping_gateways if pod.ip)]


def _control_token(secret: Manifest) -> str:
    """The Secret's token, or a new one if that is missing or could not go into a header."""
    token = base64.b64decode(secret.get("data", {}).get(TOKEN_KEY, ""))
    return token.decode() if re.fullmatch(rb"[!-~]{16,512}", token) else secrets.token_urlsafe(32)
