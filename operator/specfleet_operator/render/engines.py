"""Builds the engines' Deployments: the main one and, while the draft is unloaded, the plain one."""

from specfleet_api.resource import Spec, SpeculativeDeployment
from specfleet_operator.kube.manifests import Manifest
from specfleet_operator.kube.names import DRAFT_ANNOTATION, PLAIN_DEPLOYMENT, UNLOADED_LABELS, labels
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.state import Decision
from specfleet_operator.render.gateway import gateways_lag
from specfleet_operator.render.layout import (
    has_rolled_out,
    keep_running_template,
    makes_same_pods,
    runtime_of,
    with_live_template,
)
from specfleet_operator.render.merge import merge
from specfleet_operator.render.parts import deployment_body
from specfleet_operator.render.plugin import can_mount
from specfleet_operator.render.pod import engine_template
from specfleet_operator.runtimes.registry import RUNTIMES


def engine_deployments(
    deployment: SpeculativeDeployment, decision: Decision, image: str, token: str, *, observed: Observation
) -> dict[str, Manifest]:
    """Their bodies, by `child_key`.

    The main one's selector matches the plain one's pods too. Kubernetes tells them apart by their owners.
    """
    name = deployment.metadata.name
    spec = deployment.spec
    restart = decision.state.swap.restart

    def body(key: str, replicas: int) -> Manifest:
        with_draft = key != PLAIN_DEPLOYMENT
        own_labels = {} if with_draft else UNLOADED_LABELS
        template = engine_template(name, spec, image, token, platform=observed.platform, with_draft=with_draft)
        metadata = {"labels": own_labels, "annotations": {DRAFT_ANNOTATION: restart} if restart else {}}
        wanted = deployment_body(
            labels(name) | own_labels,
            merge(template, {"metadata": metadata}),
            replicas=replicas,
            max_surge=spec.rollout.max_surge,
            max_unavailable=decision.max_unavailable,
        )
        live = observed.children.get(key)
        waits = _main_waits if with_draft else _plain_waits
        if live and waits(spec, decision, wanted, observed):
            return with_live_template(wanted, live)
        can_start = live and can_mount(live, RUNTIMES[spec.runtime].files(), observed)
        return keep_running_template(wanted, live if can_start else None)

    bodies = {"Deployment": body("Deployment", decision.main_replicas)}
    if decision.plain_replicas is not None:
        bodies[PLAIN_DEPLOYMENT] = body(PLAIN_DEPLOYMENT, decision.plain_replicas)
    return bodies


def _main_waits(spec: Spec, decision: Decision, wanted: Manifest, observed: Observation) -> bool:
    """A new runtime waits for the gateways, which must be able to front it first. A new template waits for its turn."""
    main = observed.children["Deployment"]
    if runtime_of(main) is not spec.runtime and gateways_lag(spec, observed):
        return True
    return not makes_same_pods(main, wanted) and _next_to_roll(decision, wanted, observed) != "Deployment"


def _plain_waits(spec: Spec, decision: Decision, wanted: Manifest, observed: Observation) -> bool:
    """A new template waits for its turn. On its way out the plain Deployment only shrinks."""
    if not decision.state.unload.active:
        return True
    plain = observed.children[PLAIN_DEPLOYMENT]
    return not makes_same_pods(plain, wanted) and _next_to_roll(decision, wanted, observed) != PLAIN_DEPLOYMENT


def _next_to_roll(decision: Decision, wanted: Manifest, observed: Observation) -> str:
    """The `child_key` of the Deployment that may take a new template.

    They take turns, or each would use the whole of maxSurge and maxUnavailable. The main one is first, unless it is
    whole and the plain one is not: its pods may then be all that serve.
    """
    main = observed.children.get("Deployment")
    plain = observed.children.get(PLAIN_DEPLOYMENT)
    if not (main and plain and decision.state.unload.active and has_rolled_out(main)):
        return "Deployment"
    return PLAIN_DEPLOYMENT if makes_same_pods(main, wanted) or not has_rolled_out(plain) else "Deployment"
