"""Builds the Service that selects either the engines or the gateway, and the headless one over all pods."""

from specfleet_api.kube.labels import CANARY_LABEL, COMPONENT_LABEL, DEPLOYMENT_LABEL, LEADER, ROLE_LABEL, WORKER
from specfleet_api.resource import Spec
from specfleet_api.settings import CONTROL_PORT, GRPC_PORT, HTTP_PORT
from specfleet_operator.kube.manifests import Manifest
from specfleet_operator.kube.names import CANARY_DEPLOYMENT, GATEWAY, labels, selector
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.runtimes.base import Capability
from specfleet_operator.runtimes.registry import RUNTIMES


def service_spec(name: str, spec: Spec, observed: Observation, candidate: Spec | None = None) -> Manifest:
    """`candidate` is the spec of a new revision that has pods of its own, which the Service selects too."""
    if routes_through_gateway(spec, observed):
        return _service(labels(name, GATEWAY), HTTP_PORT, GRPC_PORT)
    specs = [spec, candidate] if candidate else [spec]
    # While single pods and groups serve side by side, no label picks out both and leaves out the workers.
    # Named ports do, since a worker has none.
    leaders_only = spec.target.nodes > 1 and all(pod.leads for pod in observed.pods)
    pod_labels = labels(name) | ({ROLE_LABEL: LEADER} if leaders_only else {})
    # Named ports also keep gRPC from the pods that lack it, while the runtime changes.
    runtimes = {each.runtime for each in specs} | {pod.runtime for pod in (*observed.pods, *observed.canary_pods)}
    have_grpc = [Capability.GRPC in RUNTIMES[runtime].capabilities for runtime in runtimes]
    if any(_has_groups(each, observed) for each in specs) or not all(have_grpc):
        return _service(pod_labels, "http", "grpc" if any(have_grpc) else None)
    return _service(pod_labels, HTTP_PORT, GRPC_PORT)


def pods_service_spec(name: str) -> Manifest:
    """Nothing dials this Service. It is there because Istio gives mutual TLS to a call to a pod's address only if a
    headless Service lists that address and port.

    A port declared as HTTP or gRPC would be matched by the Host header, which such a call lacks. One declared as TCP
    would conflict with the other Service. So the two ports that both have declare no protocol, in name or field.
    """
    return {
        "clusterIP": "None",
        "selector": {DEPLOYMENT_LABEL: name},
        # Pods are also called while they load and while they drain.
        "publishNotReadyAddresses": True,
        # A pod's first address need not be of the family that Services have by default.
        "ipFamilyPolicy": "PreferDualStack",
        "ports": [
            {"name": "api", "port": HTTP_PORT},
            {"name": "rpc", "port": GRPC_PORT},
            {"name": "control", "port": CONTROL_PORT, "appProtocol": "tcp"},
        ],
    }


def routes_through_gateway(spec: Spec, observed: Observation) -> bool:
    """Whether the Service is to select the gateway. It moves, either way, only once the other side can serve."""
    selected = observed.children.get("Service", {}).get("spec", {}).get("selector", {})
    selects_gateway = selected.get(COMPONENT_LABEL) == GATEWAY
    gateway_ready = any(pod.ready for pod in observed.gateways)
    if spec.gateway:
        return selects_gateway or gateway_ready or not observed.ready
    engines_coming = not observed.ready and bool(spec.autoscaling or spec.replicas)
    return selects_gateway and gateway_ready and engines_coming


def scale_selector(name: str, spec: Spec, observed: Observation) -> str:
    """The selector of the scale subresource, which matches one pod of each replica."""
    terms = [selector(name)]
    if _has_groups(spec, observed):
        terms.append(f"{ROLE_LABEL} notin ({WORKER})")
    if CANARY_DEPLOYMENT in observed.children:
        terms.append(f"!{CANARY_LABEL}")
    return ",".join(terms)


def _has_groups(spec: Spec, observed: Observation) -> bool:
    return spec.target.nodes > 1 or bool(observed.groups) or observed.has_workers


def _service(pod_labels: dict[str, str], http_port: str | int, grpc_port: str | int | None) -> Manifest:
    ports = [{"name": "http", "port": HTTP_PORT, "targetPort": http_port}]
    if grpc_port:
        ports.append({"name": "grpc", "port": GRPC_PORT, "targetPort": grpc_port, "appProtocol": "kubernetes.io/h2c"})
    return {"selector": pod_labels, "ports": ports}
