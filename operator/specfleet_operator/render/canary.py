"""Builds the Deployment whose pods try a new revision of the target, and what they read from the ConfigMap."""

from specfleet_api.adapters import to_json
from specfleet_api.kube.labels import CANARY_LABEL
from specfleet_api.policy import POLICY_ENV
from specfleet_api.resource import REPLICA_LIMIT, Spec, SpeculativeDeployment
from specfleet_operator.kube.manifests import Manifest
from specfleet_operator.kube.names import CANARY_DEPLOYMENT, CANARY_POLICY_KEY, ENGINE, SETTINGS_ANNOTATION, labels
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy import adapters
from specfleet_operator.policy.revision import attempt_key
from specfleet_operator.policy.state import AdaptersState, Decision, SwapState
from specfleet_operator.render.gateway import gateways_lag
from specfleet_operator.render.layout import keep_running_template, with_live_template
from specfleet_operator.render.parts import config_variable, deployment_body, env_overlay, merge_all
from specfleet_operator.render.plugin import can_mount
from specfleet_operator.render.pod import draft_config, engine_template
from specfleet_operator.render.service import routes_through_gateway
from specfleet_operator.runtimes.registry import RUNTIMES

_LABELS = {CANARY_LABEL: "true"}


def canary_deployment(
    deployment: SpeculativeDeployment, decision: Decision, image: str, token: str, *, observed: Observation
) -> dict[str, Manifest]:
    """Its body by its `child_key`, or nothing. `image` is the new revision's."""
    name = deployment.metadata.name
    plan = decision.canary
    live = observed.children.get(CANARY_DEPLOYMENT)
    if plan.spec is None or not plan.replicas or _waits_for_gateways(plan.spec, observed):
        if live is None or plan.replicas is None:
            return {}
        return {CANARY_DEPLOYMENT: with_live_template(_body(name, {}, replicas=0), live)}
    # It gets no learning store, so that its replies train no draft for the serving revision.
    template = merge_all(
        engine_template(name, plan.spec, image, token, platform=observed.platform),
        env_overlay(ENGINE, [config_variable(name, POLICY_ENV, CANARY_POLICY_KEY)]),
        {"metadata": {"labels": _LABELS, "annotations": {SETTINGS_ANNOTATION: attempt_key(plan.spec)}}},
    )
    can_start = live and can_mount(live, RUNTIMES[plan.spec.runtime].files(), observed)
    body = _body(name, template, replicas=plan.replicas)
    return {CANARY_DEPLOYMENT: keep_running_template(body, live if can_start else None)}


def _body(name: str, template: Manifest, *, replicas: int) -> Manifest:
    """The pods of an earlier attempt all stop at once, since nothing depends on them."""
    pod_labels = labels(name) | _LABELS
    return deployment_body(pod_labels, template, replicas=replicas, max_surge=0, max_unavailable=REPLICA_LIMIT)


def _waits_for_gateways(spec: Spec, observed: Observation) -> bool:
    """A gateway must be able to front the new runtime. Before a canary, it must also be what the Service selects."""
    return gateways_lag(spec, observed) or bool(spec.rollout.canary and not routes_through_gateway(spec, observed))


def canary_config(decision: Decision) -> dict[str, str]:
    """The ConfigMap's entries. Where both revisions read one key, the serving one's entry must win."""
    plan = decision.canary
    config = {} if plan.replicas is None else {CANARY_POLICY_KEY: plan.policy.to_json()}
    if plan.spec is None:
        return config
    if plan.spec.target.slots:
        wanted = adapters.plan(plan.spec, AdaptersState(served=decision.state.adapters.served))
        config[wanted.key] = to_json(wanted.at_start, wanted.required)
    return config | draft_config(plan.spec, SwapState())
