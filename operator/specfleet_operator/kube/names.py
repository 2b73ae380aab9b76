"""The names and labels of the objects that a resource owns."""

from typing import Any

from specfleet_api.resource import COMPONENT_LABEL, DEPLOYMENT_LABEL, GROUP, Spec

ENGINE, GATEWAY, DRAFT = "engine", "gateway", "draft"
TOKEN_KEY = "token"
POLICY_KEY = "policy"
BUDGET = "PodDisruptionBudget"
SCRATCH_VOLUME = "scratch"
SHM_VOLUME = "shm"
CACHE_VOLUME = "model-cache"
RENDERED_ANNOTATION = f"{GROUP}/rendered"
"""A digest of the manifest last applied. It tells a change of ours from somebody else's."""

# Only for replicas of several pods.
LEADER_LABEL = f"{GROUP}/leader"
"""On a worker: its leader's uid."""
NODES_ANNOTATION = f"{GROUP}/nodes"
PLACEMENT_GATE = f"{GROUP}/placement"


def child_names(name: str) -> dict[str, str]:
    """By kind, in the order of applying: a pod cannot start before its Secret and ConfigMap exist."""
    return {
        "Secret": f"{name}-control",
        "ConfigMap": f"{name}-policy",
        "Service": name,
        BUDGET: f"{name}-{ENGINE}",
        "Deployment": name,
    }


def companion_names(name: str, component: str) -> dict[str, str]:
    """The same for the gateway or the draft pool, by `child_key`."""
    kinds = ("ServiceAccount", "Role", "RoleBinding", BUDGET) if component == GATEWAY else ()
    return {f"{component}/{kind}": f"{name}-{component}" for kind in (*kinds, "Deployment")}


def companions(spec: Spec) -> list[str]:
    return [component for component, wanted in ((GATEWAY, spec.gateway), (DRAFT, spec.pool)) if wanted]


def child_key(child: dict[str, Any]) -> str:
    """Its kind, after its component unless that is the engine."""
    component = child["metadata"].get("labels", {}).get(COMPONENT_LABEL, ENGINE)
    return str(child["kind"]) if component == ENGINE else f"{component}/{child['kind']}"


def kind_of(key: str) -> str:
    return key.rpartition("/")[2]


def labels(name: str, component: str = ENGINE) -> dict[str, str]:
    return {DEPLOYMENT_LABEL: name, COMPONENT_LABEL: component}


def selector(name: str, component: str = ENGINE) -> str:
    return ",".join(f"{key}={value}" for key, value in labels(name, component).items())
