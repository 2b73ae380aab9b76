"""The names, labels and annotations of the objects that a SpeculativeEndpoint owns."""

from specfleet_api.kube.labels import COMPONENT_LABEL, ENDPOINT_COMPONENT, ENDPOINT_LABEL
from specfleet_api.resource import GROUP
from specfleet_operator.kube.names import PDB

CHILD_KINDS = ("Secret", "ServiceAccount", "Role", "RoleBinding", "Service", PDB, "Deployment")
CONFIG_KEY = "config.json"
"""The key of the pods' config file in the Secret."""
REFRESH_ANNOTATION = f"{GROUP}/refresh"
"""On a pod. Its value means nothing: a change makes the kubelet refresh the pod's Secrets at once."""


def child_name(name: str) -> str:
    """The name of every child of the endpoint `name`."""
    return f"{name}-{ENDPOINT_COMPONENT}"


def key_of(kind: str) -> str:
    """The `child_key` of the child of this kind."""
    return f"{ENDPOINT_COMPONENT}/{kind}"


def labels(name: str) -> dict[str, str]:
    return {ENDPOINT_LABEL: name, COMPONENT_LABEL: ENDPOINT_COMPONENT}


def selector(name: str) -> str:
    return ",".join(f"{key}={value}" for key, value in labels(name).items())
