"""Builds the objects that a resource owns. No I/O."""

import base64

from specfleet_api.resource import (
    COMPONENT_LABEL,
    GROUP,
    KIND,
    LEADER,
    ROLE_LABEL,
    VERSION,
    WORKER,
    Spec,
    SpeculativeDeployment,
)
from specfleet_api.settings import GRPC_PORT, HTTP_PORT
from specfleet_operator.kube.names import (
    BUDGET,
    ENGINE,
    GATEWAY,
    POLICY_KEY,
    TOKEN_KEY,
    child_names,
    companion_names,
    labels,
    selector,
)
from specfleet_operator.observe.snapshot import Manifest, Observation
from specfleet_operator.policy.state import Decision
from specfleet_operator.render.gateway import gateway_children, kept, pool_children
from specfleet_operator.render.merge import merge
from specfleet_operator.render.pdb import budget_spec
from specfleet_operator.render.pod import SETTINGS_ANNOTATION, draft_flags, pod_settings, pod_template

__all__ = [
    "ENGINE",
    "SETTINGS_ANNOTATION",
    "TOKEN_KEY",
    "child_names",
    "made_before",
    "pod_settings",
    "render",
    "scale_selector",
    "selector",
]

_CHILDREN_ANNOTATION = f"{GROUP}/children"
"""On the Deployment, which is applied last: the kinds made with it."""
_DRAFT_ANNOTATION = f"{GROUP}/draft"
"""On the pods: replaces those that cannot take a new draft while they serve."""
_FIRST_CHILDREN = "Secret,ConfigMap,Service,Deployment"


def made_before(kind: str, seen: Observation) -> bool:
    """Whether the operator that last applied the children made this kind. If not, its absence is no deletion."""
    annotations = seen.children.get("Deployment", {}).get("metadata", {}).get("annotations", {})
    return kind in annotations.get(_CHILDREN_ANNOTATION, _FIRST_CHILDREN).split(",")


def scale_selector(name: str, spec: Spec, seen: Observation) -> str:
    """Matches one pod of each replica."""
    return f"{selector(name)},{ROLE_LABEL} notin ({WORKER})" if _has_groups(spec, seen) else selector(name)


def _has_groups(spec: Spec, seen: Observation) -> bool:
    return spec.target.nodes > 1 or bool(seen.groups) or seen.has_workers


def _service_spec(name: str, spec: Spec, seen: Observation) -> Manifest:
    """While single pods and groups serve side by side, no label picks out both. Workers then lack the named ports."""
    if _through_gateway(spec, seen):
        return _service(labels(name, GATEWAY), HTTP_PORT, GRPC_PORT)
    leaders_only = spec.target.nodes > 1 and all(pod.leads for pod in seen.pods)
    http, grpc = ("http", "grpc") if _has_groups(spec, seen) else (HTTP_PORT, GRPC_PORT)
    return _service(labels(name) | ({ROLE_LABEL: LEADER} if leaders_only else {}), http, grpc)


def _through_gateway(spec: Spec, seen: Observation) -> bool:
    """The Service moves, either way, only once the other side can serve."""
    selected = seen.children.get("Service", {}).get("spec", {}).get("selector", {})
    there, up = selected.get(COMPONENT_LABEL) == GATEWAY, any(pod.ready for pod in seen.gateways)
    if spec.gateway:
        return there or up or not seen.ready
    return there and up and not seen.ready and bool(spec.autoscaling or spec.replicas)


def _service(chosen: dict[str, str], http: str | int, grpc: str | int) -> Manifest:
    return {
        "selector": chosen,
        "ports": [
            {"name": "http", "port": HTTP_PORT, "targetPort": http},
            {"name": "grpc", "port": GRPC_PORT, "targetPort": grpc, "appProtocol": "kubernetes.io/h2c"},
        ],
    }


def render(
    deployment: SpeculativeDeployment,
    decision: Decision,
    image: str,
    token: str,
    seen: Observation | None = None,
    now: float = 0,
) -> list[Manifest]:
    name, seen = deployment.metadata.name, seen or Observation()
    names = {kind: child for kind, child in child_names(name).items() if kind != BUDGET or not seen.budget_name_taken}
    spec, swap = deployment.spec, decision.state.swap
    others = gateway_children(deployment, image, seen) | pool_children(deployment, image, token, seen)
    if not spec.gateway and _through_gateway(spec, seen):
        others[f"{GATEWAY}/Deployment"] = kept(seen.children[f"{GATEWAY}/Deployment"])
    leaving = sorted(key for key in seen.children.keys() - others.keys() if key.endswith("/Deployment"))
    template = pod_template(name, spec, image, token, seen.children.get("Deployment"))
    if swap.restart:
        template = merge(template, {"metadata": {"annotations": {_DRAFT_ANNOTATION: swap.restart}}})
    bodies: dict[str, Manifest] = {
        "Secret": {"data": {TOKEN_KEY: base64.b64encode(token.encode()).decode()}},
        "ConfigMap": {"data": {POLICY_KEY: decision.policy.to_json()} | draft_flags(spec, swap)},
        "Service": {"spec": _service_spec(name, deployment.spec, seen)},
        BUDGET: {"apiVersion": "policy/v1", "spec": budget_spec(name, decision.replicas, seen, now)},
        "Deployment": {
            "apiVersion": "apps/v1",
            "metadata": {"annotations": {_CHILDREN_ANNOTATION: ",".join([*names, *others, *leaving])}},
            "spec": {
                "replicas": decision.replicas,
                "selector": {"matchLabels": labels(name)},
                "strategy": {
                    "type": "RollingUpdate",
                    "rollingUpdate": {
                        "maxSurge": deployment.spec.rollout.max_surge,
                        "maxUnavailable": decision.max_unavailable,
                    },
                },
                "revisionHistoryLimit": 2,
                "template": template,
            },
        },
    }
    # Without blockOwnerDeletion, which would need the right to update the resource's finalizers.
    owner = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "name": name, "uid": deployment.metadata.uid}
    metadata = {
        "namespace": deployment.metadata.namespace,
        "labels": labels(name),
        "ownerReferences": [owner | {"controller": True}],
    }
    *first, last = [
        merge({"apiVersion": "v1", "kind": kind, "metadata": metadata | {"name": child}}, bodies[kind])
        for kind, child in names.items()
    ]
    return [*first, *(_companion(name, key, metadata, body) for key, body in others.items()), last]


def _companion(name: str, key: str, metadata: Manifest, body: Manifest) -> Manifest:
    component, kind = key.split("/")
    own = {"name": companion_names(name, component)[key], "labels": labels(name, component)}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata | own} | body
