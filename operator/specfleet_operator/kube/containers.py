"""The small parts of a container's manifest."""

from collections.abc import Mapping

from specfleet_api.settings import HTTP_PORT
from specfleet_operator.kube.manifests import Manifest

_UNHEALTHY_GRACE_S = 30
"""How long a container that has failed its probe may take to stop. It would otherwise get the whole drain timeout."""


def container_ports(**ports: int) -> list[Manifest]:
    return [{"name": name, "containerPort": port} for name, port in ports.items()]


def literal_variables(values: Mapping[str, str]) -> list[Manifest]:
    return [{"name": name, "value": value} for name, value in values.items()]


def field_variable(name: str, path: str) -> Manifest:
    """A variable that holds a field of the pod itself."""
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def probes(port: int = HTTP_PORT) -> Manifest:
    """The probes of a server whose `/livez` answers while the models load, so that none limits how long that takes."""
    grace = {"terminationGracePeriodSeconds": _UNHEALTHY_GRACE_S}
    return {
        "startupProbe": _probe("/livez", port, period_s=2, failures=300) | grace,
        "livenessProbe": _probe("/livez", port, period_s=10, failures=6) | grace,
        "readinessProbe": _probe("/health", port, period_s=2, failures=3),
    }


def _probe(path: str, port: int, period_s: int, failures: int) -> Manifest:
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": period_s,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }
