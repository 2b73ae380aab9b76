"""One pass over one resource: observe, decide, render, apply, report."""

import time

import aiohttp

from specfleet_api.resource import Control, SpeculativeDeployment
from specfleet_operator.apply.applier import Applier
from specfleet_operator.apply.deletion_cost import mark_departures
from specfleet_operator.apply.worker_groups import complete_groups
from specfleet_operator.kube.client import Kube
from specfleet_operator.observe.observer import Observer
from specfleet_operator.observe.scrape import Scraper
from specfleet_operator.observe.snapshot import Observation, Stall
from specfleet_operator.policy.decide import decide, hold
from specfleet_operator.policy.state import Decision, PolicyState
from specfleet_operator.render.children import render
from specfleet_operator.render.images import Images
from specfleet_operator.runtimes.control_client import Engines
from specfleet_operator.status.build import Outcome, build_status
from specfleet_operator.status.write import Reporter
from specfleet_operator.validation.allowlist import Allowed
from specfleet_operator.validation.pod_template import check_spec


class Reconciler:
    """Serves one resource. What its parts remember only saves requests; the policy's memory is in the status."""

    def __init__(
        self,
        kube: Kube,
        session: aiohttp.ClientSession,
        images: Images,
        pod_timeout_s: float,
        allowed: Allowed | None = None,
    ) -> None:
        self.kube = kube
        self.observer = Observer(kube, Scraper(session, pod_timeout_s))
        self.applier = Applier(kube, on_write=self.observer.invalidate)
        self.engines = Engines(pod_timeout_s)
        self.reporter = Reporter(kube)
        self.images, self.allowed = images, allowed or Allowed()

    async def reconcile(self, deployment: SpeculativeDeployment) -> None:
        seen = await self.observer.observe(deployment)
        state, now = PolicyState.recall(deployment.status), time.time()
        decision = decide(deployment.spec, seen, state, now)
        try:
            outcome = await self._carry_out(deployment, seen, decision, now)
        except Stall as stall:
            decision, outcome = hold(deployment.spec, seen, state, now), Outcome(stall=stall.cause)
        await self.reporter.report(deployment, build_status(deployment, seen, decision, outcome, now))

    async def _carry_out(
        self, deployment: SpeculativeDeployment, seen: Observation, decision: Decision, now: float
    ) -> Outcome:
        if deployment.spec.control is Control.PAUSED:
            return Outcome()
        try:
            image = self.images.choose(deployment, seen)
            check_spec(deployment.spec, self.allowed)
            children = render(deployment, decision, image, seen.token, seen, now)
            await mark_departures(self.kube, deployment.metadata.namespace, seen, decision.replicas)
            restored = await self.applier.apply(children, seen, existed=deployment.status.image is not None)
        finally:  # leaders of the last good spec need their workers, even while a new one is refused
            if await complete_groups(self.kube, seen):
                self.observer.invalidate()
        return Outcome(image, restored, unreached=await self.engines.converge(seen, decision))
