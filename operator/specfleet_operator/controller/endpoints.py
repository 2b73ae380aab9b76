"""Runs the passes over the SpeculativeEndpoints, and carries what they and their members' passes tell each other."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from http import HTTPStatus

from specfleet_api.endpoint_resource import ENDPOINT_KIND
from specfleet_api.kube.credentials import CredentialsError
from specfleet_api.resource import SpeculativeDeployment
from specfleet_operator.controller.endpoint_reconcile import EndpointReconciler
from specfleet_operator.controller.work_queue import WorkQueue
from specfleet_operator.kube.client import ApiError, KubeClient
from specfleet_operator.kube.manifests import Manifest
from specfleet_operator.observe.endpoint_snapshot import MemberFleet
from specfleet_operator.observe.snapshot import GatewayStats, Observation
from specfleet_operator.render.gateway import fronted_runtime
from specfleet_store.tenants import gateway_token

log = logging.getLogger(__name__)

_MAX_POLL_S = 2

_Key = tuple[str, str]
"""A resource's namespace and name."""


class Endpoints:
    """The endpoints' work queue, with what feeds it.

    The endpoints are polled and not watched. kopf looks for a kind only at its start, and stops for good when it is
    refused, while a cluster may lack this CRD or the rights to it, or get them later.
    """

    def __init__(
        self,
        kube: KubeClient,
        interval_s: float,
        make_reconciler: Callable[..., EndpointReconciler],
    ) -> None:
        """`make_reconciler` takes the keyword `fleet_of`."""
        self.queue = WorkQueue(interval_s, partial(make_reconciler, fleet_of=self._fleet_of))
        self._kube = kube
        self._poll_s = min(interval_s, _MAX_POLL_S)
        self._fleets: dict[_Key, MemberFleet] = {}
        self._deployments: dict[_Key, tuple[str, int, Mapping[str, str]]] = {}
        """The uid, generation and labels of each deployment, which decide all that an endpoint reads of it."""

    async def poll(self, namespace: str | None) -> None:
        """Runs until it is cancelled."""
        last_problem = ""
        while True:
            problem = ""
            try:
                self._take(await self._kube.list_metadata(ENDPOINT_KIND, namespace))
            except (ApiError, CredentialsError) as error:
                problem = str(error)
                if isinstance(error, ApiError) and error.status == HTTPStatus.NOT_FOUND:
                    problem = "the cluster lacks their CRD"
                    self._take([])
            if problem and problem != last_problem:
                log.warning("cannot list %ss, and deployments go on without: %s", ENDPOINT_KIND, problem)
            last_problem = problem
            await asyncio.sleep(self._poll_s)

    def deployment_changed(self, deployment: Manifest, *, deleted: bool) -> None:
        """Takes a watch event. Most are of a status, and change no endpoint."""
        metadata = deployment["metadata"]
        key = (metadata["namespace"], metadata["name"])
        before = self._deployments.pop(key, None)
        if not deleted:
            self._deployments[key] = (metadata["uid"], metadata["generation"], metadata.get("labels", {}))
        if deleted or (before and before[0] != metadata["uid"]):
            self._fleets.pop(key, None)
        if self._deployments.get(key) != before:
            self._wake_namespace(key[0], deployment)

    def exchange(self, deployment: SpeculativeDeployment, observed: Observation) -> Observation:
        """Notes what a deployment's pass has seen, and returns that with the endpoints' requests in its gateways'."""
        key = (deployment.metadata.namespace, deployment.metadata.name)
        if "Secret" in observed.children and key in self._deployments:
            fleet = MemberFleet(
                fronted_runtime(deployment.spec, observed),
                gateway_token(observed.token),
                old_pods=tuple(
                    pod.name for pod in observed.ready if pod.reading.load and not pod.reading.knows_tenants
                ),
                spec=deployment.spec,
            )
            if self._fleets.get(key) != fleet:
                self._fleets[key] = fleet
                self._wake_namespace(key[0], {})
        stats = [observed.gateway_stats]
        stats += [reconciler.traffic.stats(key[1]) for reconciler in self.queue.reconcilers_in(key[0]).values()]
        together = GatewayStats(
            held=sum(each.held for each in stats),
            idle=all(each.idle for each in stats),
            split=tuple(count for each in stats for count in each.split),
        )
        return replace(observed, gateway_stats=together)

    def _fleet_of(self, namespace: str, name: str) -> MemberFleet | None:
        return self._fleets.get((namespace, name))

    def _wake_namespace(self, namespace: str, changed: Manifest) -> None:
        for name in self.queue.reconcilers_in(namespace):
            self.queue.child_changed(namespace, name, changed)

    def _take(self, listing: Sequence[Manifest]) -> None:
        gone = self.queue.watched
        for metadata in listing:
            key = (metadata["namespace"], metadata["name"])
            gone.discard(key)
            self.queue.resource_changed(*key, metadata["generation"], metadata["resourceVersion"])
        for key in gone:
            self.queue.resource_changed(*key, None)
