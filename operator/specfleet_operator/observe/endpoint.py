"""Looks at one SpeculativeEndpoint's members, Secrets, children and pods."""

import asyncio
import base64
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

import aiohttp
from pydantic import ValidationError

from specfleet_api import metrics
from specfleet_api.endpoint_resource import EndpointSpec, SpeculativeEndpoint
from specfleet_api.kube.labels import ENDPOINT_LABEL
from specfleet_api.kube.owners import controller_uid
from specfleet_api.resource import KIND, Metadata, Spec
from specfleet_operator.kube.client import ApiError, KubeClient
from specfleet_operator.kube.endpoint_names import CHILD_KINDS, child_name, key_of, labels, selector
from specfleet_operator.kube.manifests import Manifest, pdb_covers, selects
from specfleet_operator.kube.names import PDB
from specfleet_operator.observe.endpoint_snapshot import (
    Children,
    EndpointObservation,
    EndpointReading,
    Member,
    MemberFleet,
)
from specfleet_operator.observe.pods import owned_pods
from specfleet_operator.observe.scrape import Scraper
from specfleet_operator.observe.snapshot import Pod
from specfleet_operator.runtimes.pages import parse_gateway
from specfleet_operator.runtimes.prometheus import read_samples

_SECRET_READS_PER_S = 10
"""The operator may not watch Secrets, so it reads those of one endpoint in every pass, up to this rate."""
_MAX_AGE_S = 30
_TRAFFIC = (metrics.HELD, metrics.OPEN, metrics.ENDED, metrics.SPLIT)
_PROBLEM_LIMIT = 200


class EndpointObserver:
    """Makes one endpoint's observation. No watch tells of its pods, so it lists them in every pass."""

    def __init__(
        self, kube: KubeClient, scraper: Scraper, fleet_of: Callable[[str, str], MemberFleet | None], timeout_s: float
    ) -> None:
        """`fleet_of` takes a deployment's namespace and name."""
        self.max_age_s: float = _MAX_AGE_S
        self._kube = kube
        self._scraper = scraper
        self._fleet_of = fleet_of
        self._timeout_s = timeout_s
        self._cached = EndpointObservation()
        self._valid_for: object = None
        self._changes = 0
        self._read_at = -math.inf
        self._secrets_read_at = -math.inf

    def invalidate(self) -> None:
        self._changes += 1

    def notice(self, child: Manifest) -> None:
        """Takes a deployment of the namespace that has changed."""
        self.invalidate()

    async def observe(self, endpoint: SpeculativeEndpoint, settings_digest: str) -> EndpointObservation:
        """`settings_digest` is the settings annotation of a pod that is up to date with the spec."""
        metadata = endpoint.metadata
        changes = self._changes
        pods = await self._kube.list("Pod", metadata.namespace, selector(metadata.name))
        version = (metadata.uid, metadata.generation, changes, [pod["metadata"]["resourceVersion"] for pod in pods])
        now = time.monotonic()
        complete = len(self._cached.pods) >= endpoint.spec.replicas and not self._cached.workload.foreign
        if version != self._valid_for or not complete or now - self._read_at > self.max_age_s:
            self._cached = await self._read(endpoint, pods, settings_digest)
            self._valid_for = version
            self._read_at = now
        names = _secret_names(endpoint.spec)
        if names != self._cached.secrets.keys() or now - self._secrets_read_at > len(names) / _SECRET_READS_PER_S:
            found = await asyncio.gather(*(self._secret_data(metadata.namespace, name) for name in names))
            self._cached = replace(self._cached, secrets=dict(zip(names, found, strict=True)))
            self._secrets_read_at = now
        observed = self._cached
        members = (replace(each, fleet=self._fleet_of(metadata.namespace, each.name)) for each in observed.members)
        # A pod that is stopping may still hold requests, and take new ones on the connections that it has.
        serving = [pod for pod in observed.pods if pod.ready or pod.has_served]
        serving += [pod for pod in observed.stopping_pods if pod.ip]
        readings = await asyncio.gather(*map(self._scrape, serving))
        by_pod = {pod.uid: reading for pod, reading in zip(serving, readings, strict=True)}
        return replace(observed, members=tuple(members), readings=by_pod)

    async def children(self, metadata: Metadata, kinds: Iterable[str]) -> Children:
        name = child_name(metadata.name)
        kinds = list(kinds)
        found = await asyncio.gather(*(self._kube.get(kind, metadata.namespace, name) for kind in kinds))
        existing = {kind: child for kind, child in zip(kinds, found, strict=True) if child}
        ours = {kind: child for kind, child in existing.items() if controller_uid(child) == metadata.uid}
        return Children(
            children={key_of(kind): child for kind, child in ours.items()},
            foreign=tuple(f"{kind} {name}" for kind in existing if kind not in ours),
        )

    async def _read(
        self, endpoint: SpeculativeEndpoint, pods: list[Manifest], settings_digest: str
    ) -> EndpointObservation:
        metadata = endpoint.metadata
        namespace = metadata.namespace
        workload = await self.children(metadata, (kind for kind in CHILD_KINDS if kind != "Secret"))
        live = workload.children.get(key_of("Deployment"))
        replica_sets = await self._kube.list("ReplicaSet", namespace, selector(metadata.name))
        pod_labels = live["spec"]["template"]["metadata"]["labels"] if live else labels(metadata.name)
        other_pdbs = await self._kube.list(PDB, namespace, f"!{ENDPOINT_LABEL}")
        account = await self._kube.get("ServiceAccount", namespace, "default") or {}
        wanted = endpoint.spec.selector.to_manifest()
        members = [
            _member(deployment)
            for deployment in await self._kube.list(KIND, namespace)
            if selects(wanted, deployment["metadata"].get("labels", {}))
        ]
        return EndpointObservation(
            config=await self.children(metadata, ["Secret"]),
            workload=workload,
            members=tuple(sorted(members, key=lambda member: member.name)),
            secrets=self._cached.secrets,
            pods=tuple(owned_pods(live, replica_sets, pods, settings_digest)) if live else (),
            stopping_pods=tuple(owned_pods(live, replica_sets, pods, None, stopping=True)) if live else (),
            other_pdb=any(pdb_covers(pdb, pod_labels) for pdb in other_pdbs),
            pull_secrets=tuple(each["name"] for each in account.get("imagePullSecrets", []) if each.get("name")),
        )

    async def _secret_data(self, namespace: str, name: str) -> dict[str, bytes] | None:
        try:
            secret = await self._kube.get("Secret", namespace, name)
        except ApiError as error:
            if error.lasting:
                return None
            raise
        return secret and {key: base64.b64decode(value or "") for key, value in secret.get("data", {}).items()}

    async def _scrape(self, pod: Pod) -> EndpointReading | None:
        with suppress(TimeoutError, aiohttp.ClientError, ValueError):
            async with asyncio.timeout(self._timeout_s):
                return parse_endpoint(await self._scraper.fetch(pod.ip or ""))
        return None


def parse_endpoint(page: str) -> EndpointReading:
    """Reads the page of an endpoint's pod. Raises ValueError if it cannot be read."""
    info = {}
    traffic_lines = defaultdict(list)
    for line in page.split("\n"):
        if not line.startswith((*_TRAFFIC, metrics.ENDPOINT_CONFIG, metrics.ENDPOINT_CERTIFICATE)):
            continue
        for sample in read_samples(line):
            if "deployment" in sample.labels:
                traffic_lines[sample.labels["deployment"]].append(line)
            elif sample.value == 1:
                info[sample.name] = sample.labels
    certificate = info.get(metrics.ENDPOINT_CERTIFICATE, {})
    return EndpointReading(
        config_digest=info.get(metrics.ENDPOINT_CONFIG, {}).get("digest"),
        certificate_digest=certificate.get("digest"),
        certificate_problem=certificate.get("problem", "")[:_PROBLEM_LIMIT],
        traffic={member: parse_gateway("\n".join(lines)) for member, lines in traffic_lines.items()},
    )


def _secret_names(spec: EndpointSpec) -> set[str]:
    names = [tenant.api_key_secret for tenant in spec.tenants or ()]
    targets = [target.api_key_secret for target in spec.spillover or ()]
    return {name for name in (*names, *targets, spec.tls_secret) if name}


def _member(deployment: Manifest) -> Member:
    try:
        return Member(deployment["metadata"]["name"], Spec.model_validate(deployment["spec"]))
    except ValidationError:
        return Member(deployment["metadata"]["name"], None)
