"""One pass over one SpeculativeEndpoint: observe, render, apply, and write the status."""

import time
from collections.abc import Callable

import aiohttp

from specfleet_api.endpoint_config import ADMIN_PORT, EndpointConfig, config_digest
from specfleet_api.endpoint_resource import EndpointSpec, SpeculativeEndpoint
from specfleet_operator.apply.applier import Applier
from specfleet_operator.apply.mounted_secrets import SecretRefresher
from specfleet_operator.causes import Stall
from specfleet_operator.controller.failures import FailureReporter
from specfleet_operator.kube.client import KubeClient
from specfleet_operator.kube.kinds import ENDPOINTS
from specfleet_operator.kube.resource_cache import ResourceCache, UnreadableResource
from specfleet_operator.observe.endpoint import EndpointObserver
from specfleet_operator.observe.endpoint_snapshot import EndpointObservation, MemberFleet
from specfleet_operator.observe.endpoint_traffic import MemberTraffic
from specfleet_operator.observe.scrape import Scraper
from specfleet_operator.observe.snapshot import Pod
from specfleet_operator.render.endpoint import config_secret, endpoint_rights, endpoint_settings, endpoint_workload
from specfleet_operator.render.endpoint_config import build_config, live_config
from specfleet_operator.status.endpoint import EndpointOutcome, build_endpoint_status, wanted_certificate
from specfleet_operator.status.write import ConditionWriter
from specfleet_operator.validation.allowlist import Allowlist
from specfleet_operator.validation.pod_template import check_endpoint_template
from specfleet_operator.validation.spillover import allowed_targets


class EndpointReconciler:
    """Runs the passes over one endpoint."""

    def __init__(
        self,
        kube: KubeClient,
        session: aiohttp.ClientSession,
        *,
        image: str,
        allowlist: Allowlist,
        pod_timeout_s: float,
        fleet_of: Callable[[str, str], MemberFleet | None],
        wake: Callable[[str, str], None],
    ) -> None:
        """`fleet_of` and `wake` take a deployment's namespace and name."""
        self.cache = ResourceCache(kube, ENDPOINTS)
        self.observer = EndpointObserver(kube, Scraper(session, pod_timeout_s, ADMIN_PORT), fleet_of, pod_timeout_s)
        self.status_writer = ConditionWriter(kube, self.cache)
        self.failures = FailureReporter(self.status_writer)
        self.traffic = MemberTraffic()
        self._applier = Applier(kube, on_write=self.observer.invalidate)
        self._refresher = SecretRefresher(kube)
        self._image = image
        self._allowlist = allowlist
        self._wake = wake

    async def reconcile(self, endpoint: SpeculativeEndpoint | UnreadableResource) -> None:
        if isinstance(endpoint, UnreadableResource):
            await self._close(endpoint)
            raise endpoint.stall()
        spec = endpoint.spec
        namespace = endpoint.metadata.namespace
        observed = await self.observer.observe(endpoint, endpoint_settings(spec))
        for member in self.traffic.update(observed.readings):
            self._wake(namespace, member)
        targets, stall = allowed_targets(spec.spillover or (), self._allowlist.spillover_hosts)
        built = build_config(spec, targets, observed)
        try:
            await self._apply(endpoint, built.config, observed)
        except Stall as refusal:
            stall = refusal.cause
        lagging, wanted = _lagging_pods(spec, built.config, observed)
        lag_s = await self._refresher.refresh(namespace, lagging, wanted)
        outcome = EndpointOutcome(stall, tuple(pod.name for pod in lagging if pod in observed.pods), lag_s)
        status = build_endpoint_status(endpoint, observed, built, outcome, now=time.time())
        await self.status_writer.write(endpoint, status)

    async def _apply(
        self, endpoint: SpeculativeEndpoint, config: EndpointConfig, observed: EndpointObservation
    ) -> None:
        """The config comes first, so that a key is revoked whatever else is refused."""
        await self._applier.write([config_secret(endpoint.metadata, config)], observed.config, existed=False)
        await self._applier.write(endpoint_rights(endpoint, config, observed), observed.workload, existed=False)
        check_endpoint_template(endpoint.spec.pod_template, self._allowlist)
        await self._applier.write(endpoint_workload(endpoint, self._image, observed), observed.workload, existed=False)

    async def _close(self, endpoint: UnreadableResource) -> None:
        """Lets nobody in, since a spec that cannot be read may have revoked any key."""
        self.traffic.update({})
        config = await self.observer.children(endpoint.metadata, ["Secret"])
        closed = live_config(config).model_copy(update={"tenants": (), "allow_anonymous": False})
        await self._applier.write([config_secret(endpoint.metadata, closed)], config, existed=False)


def _lagging_pods(
    spec: EndpointSpec, config: EndpointConfig, observed: EndpointObservation
) -> tuple[list[Pod], object]:
    """The pods that are not known to have the newest config and certificate, and the digests of those two."""
    digest = config_digest(config.to_text().encode())
    certificate = wanted_certificate(spec, observed)

    def lags(pod: Pod) -> bool:
        reading = observed.readings[pod.uid]
        if reading is None:
            return True
        mounts_certificate = certificate is not None and pod.current and reading.certificate_digest is not None
        return reading.config_digest != digest or (mounts_certificate and reading.certificate_digest != certificate)

    scraped = (pod for pod in (*observed.pods, *observed.stopping_pods) if pod.uid in observed.readings)
    return list(filter(lags, scraped)), (digest, certificate)
