"""Builds the engines' Deployments: the main one, the plain one while the draft is unloaded, and a trial's."""

from dataclasses import replace

from specfleet_api.resource import Spec, SpeculativeDeployment
from specfleet_operator.kube.manifests import Manifest, digest
from specfleet_operator.kube.names import (
    DRAFT_ANNOTATION,
    PLAIN_DEPLOYMENT,
    STORE_ANNOTATION,
    TRIAL_DEPLOYMENT,
    TRIAL_LABELS,
    UNLOADED_LABELS,
    labels,
)
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.state import Decision, PolicyState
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
from specfleet_operator.render.store import EngineStore, target_folder
from specfleet_operator.runtimes.base import Capability
from specfleet_operator.runtimes.registry import RUNTIMES


def engine_deployments(
    deployment: SpeculativeDeployment, decision: Decision, image: str, token: str, *, observed: Observation
) -> dict[str, Manifest]:
    """Their bodies, by `child_key`.

    The main one's selector matches the others' pods too. Kubernetes tells them apart by their owners.
    """
    name = deployment.metadata.name
    spec = deployment.spec
    state = decision.state

    def body(key: str, replicas: int) -> Manifest:
        own_labels, waits = _KINDS[key]
        store = _store(deployment, state, observed, key)
        with_draft = key != PLAIN_DEPLOYMENT
        template = engine_template(
            name,
            spec,
            image,
            token,
            platform=observed.platform,
            with_draft=with_draft,
            store=store if with_draft or not store else replace(store, learned=""),
            applied_settings=state.pod_settings,
        )
        # Plain pods are annotated with the version too, since `makes_same_pods` compares them with the main ones.
        annotations = {DRAFT_ANNOTATION: state.swap.restart, STORE_ANNOTATION: digest(vars(store)) if store else ""}
        metadata = {"labels": own_labels, "annotations": {key: text for key, text in annotations.items() if text}}
        wanted = deployment_body(
            labels(name) | own_labels,
            merge(template, {"metadata": metadata}),
            replicas=replicas,
            max_surge=spec.rollout.max_surge,
            max_unavailable=decision.max_unavailable,
        )
        live = observed.children.get(key)
        if live and waits(spec, decision, wanted, observed):
            return with_live_template(wanted, live)
        can_start = live and can_mount(live, RUNTIMES[spec.runtime].files(), observed)
        return keep_running_template(wanted, live if can_start else None)

    counts = {
        "Deployment": decision.main_replicas,
        PLAIN_DEPLOYMENT: decision.plain_replicas,
        TRIAL_DEPLOYMENT: decision.trial_replicas,
    }
    return {key: body(key, replicas) for key, replicas in counts.items() if replicas is not None}


def _store(
    deployment: SpeculativeDeployment, state: PolicyState, observed: Observation, key: str
) -> EngineStore | None:
    """Engines do without a claim that would keep them from starting. One that can swap drafts starts on the base."""
    spec = deployment.spec
    if not spec.learning or observed.store_problem or observed.store_unbound:
        return None
    folder = target_folder(deployment.metadata.namespace, deployment.metadata.name, spec)
    if Capability.SWAP_DRAFT in RUNTIMES[spec.runtime].capabilities:
        return EngineStore(folder)
    if key == TRIAL_DEPLOYMENT and state.trial:
        return EngineStore(folder, state.trial.challenger.learned)
    return EngineStore(folder, state.learning.name_of(state.learning.serving), state.learning.reloads)


def _main_waits(spec: Spec, decision: Decision, wanted: Manifest, observed: Observation) -> bool:
    """A new runtime waits for the gateways, which must be able to front it first. A new template waits for its turn.

    It also waits for the trial of a draft that the spec names, whose control the present pods are.
    """
    main = observed.children["Deployment"]
    trial = decision.state.trial
    if trial and trial.is_named and not trial.takes_turns:
        return True
    if runtime_of(main) is not spec.runtime and gateways_lag(spec, observed):
        return True
    return not makes_same_pods(main, wanted) and _next_to_roll(decision, wanted, observed) != "Deployment"


def _plain_waits(spec: Spec, decision: Decision, wanted: Manifest, observed: Observation) -> bool:
    """A new template waits for its turn. On its way out the plain Deployment only shrinks."""
    if not decision.state.unload.active:
        return True
    plain = observed.children[PLAIN_DEPLOYMENT]
    return not makes_same_pods(plain, wanted) and _next_to_roll(decision, wanted, observed) != PLAIN_DEPLOYMENT


def _trial_waits(spec: Spec, decision: Decision, wanted: Manifest, observed: Observation) -> bool:
    """On its way out the trial's Deployment only shrinks."""
    return not decision.trial_replicas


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


_KINDS = {
    "Deployment": ({}, _main_waits),
    PLAIN_DEPLOYMENT: (UNLOADED_LABELS, _plain_waits),
    TRIAL_DEPLOYMENT: (TRIAL_LABELS, _trial_waits),
}
"""By `child_key`: the labels that only its pods have, and whether it keeps its live template for now."""
