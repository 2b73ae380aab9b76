"""Builds the list of objects that a resource owns."""

import base64

from specfleet_api.resource import KIND, SpeculativeDeployment
from specfleet_operator.kube.manifests import Manifest, owned_by
from specfleet_operator.kube.names import (
    CHILDREN_ANNOTATION,
    ENGINE,
    GATEWAY,
    MODEL_KEY,
    PDB,
    PODS_SERVICE,
    POLICY_KEY,
    TOKEN_KEY,
    TRAINER_JOB,
    child_names,
    component_child_names,
    kind_of,
    labels,
)
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.state import Decision
from specfleet_operator.render.adapters import adapter_annotations, adapter_config
from specfleet_operator.render.applied_spec import applied_spec_annotations
from specfleet_operator.render.canary import canary_config, canary_deployment
from specfleet_operator.render.draft_pool import draft_pool_children
from specfleet_operator.render.engines import engine_deployments
from specfleet_operator.render.gateway import gateway_children, to_front
from specfleet_operator.render.merge import merge
from specfleet_operator.render.pdb import pdb_spec
from specfleet_operator.render.plugin import plugin_children
from specfleet_operator.render.pod import draft_config
from specfleet_operator.render.service import pods_service_spec, routes_through_gateway, service_spec
from specfleet_operator.render.trainer import trainer_job
from specfleet_operator.runtimes.registry import RUNTIMES


def render(
    deployment: SpeculativeDeployment,
    decision: Decision,
    image: str,
    token: str,
    *,
    gateway_image: str | None = None,
    canary_image: str | None = None,
    observed: Observation | None = None,
    now: float = 0,
) -> list[Manifest]:
    """Returns the children in the order of applying. The engines' Deployment is last, and lists the others.

    `deployment` has the spec in force. `image` is its engines', and stands in for each other image that is not given.
    """
    name = deployment.metadata.name
    spec = deployment.spec
    observed = observed or Observation()

    candidate = decision.canary.spec
    config = canary_config(decision) | {POLICY_KEY: decision.policy.to_json(), MODEL_KEY: spec.target.name}
    config |= adapter_config(spec, decision.adapters, observed)
    bodies: dict[str, Manifest] = {
        "Secret": {
            "metadata": {"annotations": applied_spec_annotations(spec)},
            "data": {TOKEN_KEY: base64.b64encode(token.encode()).decode()},
        },
        "ConfigMap": {"data": config | draft_config(spec, decision.state.swap)},
        "Service": {"spec": service_spec(name, spec, observed, candidate if decision.canary.replicas else None)},
        PODS_SERVICE: {"spec": pods_service_spec(name)},
    }
    if not observed.pdb_name_taken:
        bodies[PDB] = {"apiVersion": "policy/v1", "spec": pdb_spec(name, decision.replicas, observed, now)}

    engines = engine_deployments(deployment, decision, image, token, observed=observed)
    engines |= canary_deployment(deployment, decision, canary_image or image, token, observed=observed)
    files = RUNTIMES[spec.runtime].files() or (RUNTIMES[candidate.runtime].files() if candidate else {})
    optional = plugin_children(files, engines, observed)
    optional |= gateway_children(to_front(deployment, decision.canary), gateway_image or image, observed)
    optional |= draft_pool_children(deployment, image, token, observed, now=now)
    if not spec.gateway and routes_through_gateway(spec, observed):
        # A gateway that has left the spec stays as it is until an engine can take its requests.
        key = f"{GATEWAY}/Deployment"
        optional[key] = {"apiVersion": "apps/v1", "spec": observed.children[key]["spec"]}

    main = engines.pop("Deployment")
    optional |= engines

    # A Deployment that is about to be deleted stays on the list, so that it is looked for until it has gone.
    leaving = sorted(key for key in observed.children.keys() - optional.keys() if key.endswith("/Deployment"))
    trainer = [TRAINER_JOB] if spec.learning or TRAINER_JOB in observed.children else []
    listed = ",".join([*bodies, "Deployment", *optional, *leaving, *trainer])
    annotations = (
        {CHILDREN_ANNOTATION: listed} | adapter_annotations(decision.adapters) | applied_spec_annotations(spec)
    )
    main = merge(main, {"metadata": {"annotations": annotations}})
    return [_child(deployment, key, body) for key, body in (bodies | optional | {"Deployment": main}).items()]


def render_trainer(
    deployment: SpeculativeDeployment, decision: Decision, image: str, observed: Observation
) -> Manifest | None:
    """The trainer Job, if it has a task."""
    learning = decision.state.learning
    if learning.task is None:
        return None
    return _child(deployment, TRAINER_JOB, trainer_job(deployment, learning, image, observed.platform))


def _child(deployment: SpeculativeDeployment, key: str, body: Manifest) -> Manifest:
    """Gives a body the kind, name, labels and owner that go with its `child_key`."""
    name = deployment.metadata.name
    component = key.rpartition("/")[0] or ENGINE
    names = component_child_names(name, component) | child_names(name)
    metadata = {"name": names[key], "labels": labels(name, component)} | owned_by(KIND, deployment.metadata)
    return merge({"apiVersion": "v1", "kind": kind_of(key), "metadata": metadata}, body)
