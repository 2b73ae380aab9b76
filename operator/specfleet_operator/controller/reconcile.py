"""One pass over one resource: observe, decide, render, apply, and write the status."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import aiohttp

from specfleet_api.resource import Control, Spec, SpeculativeDeployment
from specfleet_operator.apply.applier import Applier
from specfleet_operator.apply.canary import set_canary_weights
from specfleet_operator.apply.deletion_cost import set_deletion_costs
from specfleet_operator.apply.engines import configure_engines
from specfleet_operator.apply.trainer import apply_trainer
from specfleet_operator.apply.worker_groups import apply_worker_groups
from specfleet_operator.causes import Stall
from specfleet_operator.controller.failures import FailureReporter
from specfleet_operator.kube.client import KubeClient
from specfleet_operator.kube.kinds import DEPLOYMENTS
from specfleet_operator.kube.resource_cache import ResourceCache, UnreadableResource
from specfleet_operator.observe.observer import Expected, Observer
from specfleet_operator.observe.scrape import Scraper
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.decide import decide, hold
from specfleet_operator.policy.recovery import decide_from_stored
from specfleet_operator.policy.revision import Specs, attempt_key, choose_specs
from specfleet_operator.policy.state import Decision, PolicyState
from specfleet_operator.render.applied_spec import applied_spec
from specfleet_operator.render.children import render, render_trainer
from specfleet_operator.render.gateway import to_front
from specfleet_operator.render.images import ImagePolicy
from specfleet_operator.render.pod import pod_settings
from specfleet_operator.runtimes.control import ControlClient
from specfleet_operator.status.build import Outcome, build_status
from specfleet_operator.status.write import StatusWriter
from specfleet_operator.validation.allowlist import Allowlist
from specfleet_operator.validation.pod_template import check_spec


class Reconciler:
    """Runs the passes over one resource.

    What its parts remember only saves requests. The policy's state is in the status, so any operator can carry on.
    """

    def __init__(
        self,
        kube: KubeClient,
        session: aiohttp.ClientSession,
        *,
        images: ImagePolicy,
        allowlist: Allowlist,
        pod_timeout_s: float,
        with_endpoints: Callable[[SpeculativeDeployment, Observation], Observation] = lambda _, observed: observed,
    ) -> None:
        """`with_endpoints` adds to an observation the requests that endpoints have for the resource."""
        self.cache = ResourceCache(kube, DEPLOYMENTS)
        self.observer = Observer(kube, Scraper(session, pod_timeout_s))
        self.status_writer = StatusWriter(kube, self.cache)
        self.failures = FailureReporter(self.status_writer)
        self._kube = kube
        self._applier = Applier(kube, on_write=self.observer.invalidate)
        self._control = ControlClient(pod_timeout_s)
        self._images = images
        self._allowlist = allowlist
        self._with_endpoints = with_endpoints

    async def reconcile(self, resource: SpeculativeDeployment | UnreadableResource) -> None:
        if isinstance(resource, UnreadableResource):
            raise resource.stall()
        stored = PolicyState.load(resource.status)
        specs = await self._choose_specs(resource, stored)
        deployment = _with_spec(resource, specs.in_force)
        observed = await self.observer.observe(deployment, _expected(specs, stored))
        observed = self._with_endpoints(deployment, observed)
        now = time.time()
        deciding = partial(decide, deployment.spec, observed, now=now, candidate=specs.candidate)
        recovered = decide_from_stored(deciding, deployment.status, observed, now=now, damage=self.cache.damage)
        deployment = _with_state(deployment, recovered.state)
        decision = recovered.decision
        try:
            outcome = await self._carry_out(deployment, observed, decision, now)
        except Stall as stall:
            # The decision was not carried out, so the status must not record it.
            decision = hold(deployment.spec, observed, recovered.state, now, specs.candidate)
            outcome = Outcome(stall=stall.cause)
        if recovered.reset:
            decision = replace(decision, changes=(recovered.reset, *decision.changes))
        status = build_status(deployment, observed, decision, outcome, now=now)
        await self.status_writer.write(resource, status)

    async def _choose_specs(self, deployment: SpeculativeDeployment, state: PolicyState) -> Specs:
        live = await self.observer.child(deployment, "Deployment") or await self.observer.child(deployment, "Secret")
        applied = applied_spec(deployment.spec, live, state)
        has_ready_pod = bool(live and live.get("status", {}).get("readyReplicas"))
        return choose_specs(deployment.spec, applied, state, has_ready_pod=has_ready_pod)

    async def _carry_out(
        self, deployment: SpeculativeDeployment, observed: Observation, decision: Decision, now: float
    ) -> Outcome:
        if deployment.spec.control is Control.PAUSED:
            return Outcome()
        # First, so that a canary that has ended loses its traffic even if the spec is then refused.
        if await set_canary_weights(self._kube, deployment.metadata.namespace, observed, decision.canary):
            self.observer.invalidate()
        try:
            image, canary_image = self._checked_images(deployment, decision.canary.spec, observed)
            gateway_image = self._gateway_image(deployment, decision, observed)
            children = render(
                deployment,
                decision,
                image,
                observed.token,
                gateway_image=gateway_image,
                canary_image=canary_image,
                observed=observed,
                now=now,
            )
            await set_deletion_costs(self._kube, deployment.metadata.namespace, observed, decision)
            restored = await self._applier.apply(children, observed, existed=deployment.status.image is not None)
        finally:
            # Leaders of the last good spec need their workers, even while a new spec is refused.
            if await apply_worker_groups(self._kube, observed):
                self.observer.invalidate()
        unreached = await configure_engines(self._control, observed, decision)
        job = render_trainer(deployment, decision, self._images.choose_for_trainer(deployment.spec, image), observed)
        # Even a pod that has ended keeps its claim from being deleted.
        keep_ended = deployment.spec.learning is not None and not observed.store_problem
        wrote, refusal = await apply_trainer(self._kube, job, observed, keep_ended=keep_ended)
        if wrote:
            self.observer.invalidate()
        return Outcome(image, restored, unreached, gateway_image=gateway_image, trainer_refusal=refusal)

    def _checked_images(
        self, deployment: SpeculativeDeployment, candidate: Spec | None, observed: Observation
    ) -> tuple[str, str | None]:
        """The images of the serving revision and of a new one."""
        if candidate is None:
            return self._checked_image(deployment, observed), None
        canary_image = self._checked_image(_with_spec(deployment, candidate), observed)
        try:
            return self._checked_image(deployment, observed), canary_image
        except Stall as stall:
            remedy = "That is in the serving revision, so correct it first, with the old target and runtime"
            raise Stall(stall.cause.reason, f"{stall.cause.message}. {remedy}") from stall

    def _checked_image(self, deployment: SpeculativeDeployment, observed: Observation) -> str:
        """The engines' image. Raises `Stall` if that, or anything else in the spec, is not allowed."""
        image = self._images.choose(deployment, observed)
        check_spec(deployment.spec, self._allowlist)
        return image

    def _gateway_image(
        self, deployment: SpeculativeDeployment, decision: Decision, observed: Observation
    ) -> str | None:
        """None if it is the engines'. For a canary it goes with the new revision, since an older one may not split."""
        candidate = decision.canary.spec
        if candidate and candidate.rollout.canary and not decision.canary.failure:
            renewed = _with_spec(deployment, candidate)
            return self._images.choose_for_gateway(renewed, observed) or self._images.choose(renewed, observed)
        return self._images.choose_for_gateway(to_front(deployment, decision.canary), observed)


def _expected(specs: Specs, state: PolicyState) -> Expected:
    settings = pod_settings(specs.in_force, state.pod_settings)
    if specs.candidate is None:
        return Expected(settings)
    return Expected(settings, attempt_key(specs.candidate), specs.candidate.runtime)


def _with_spec(deployment: SpeculativeDeployment, spec: Spec) -> SpeculativeDeployment:
    return deployment.model_copy(update={"spec": spec})


def _with_state(deployment: SpeculativeDeployment, state: PolicyState) -> SpeculativeDeployment:
    return deployment.model_copy(update={"status": deployment.status.model_copy(update={"state": state.to_stored()})})
