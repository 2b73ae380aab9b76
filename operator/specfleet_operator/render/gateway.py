"""Builds the gateway's workload, its PodDisruptionBudget, and the rights with which it finds the engines."""

from specfleet_api.resource import Gateway, SpeculativeDeployment, seconds
from specfleet_api.settings import GRPC_PORT, HTTP_PORT
from specfleet_operator.kube.manifests import Manifest, escape_variables
from specfleet_operator.kube.names import GATEWAY, PDB, labels
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.render.merge import pod_template_overlay
from specfleet_operator.render.parts import (
    api_key_variables,
    base_template,
    container_ports,
    deployment_body,
    env_overlay,
    merge_all,
    tracing_variables,
)
from specfleet_operator.runtimes.specfleet import LISTEN_ARGS

_RBAC = "rbac.authorization.k8s.io"


def gateway_children(deployment: SpeculativeDeployment, image: str, observed: Observation) -> dict[str, Manifest]:
    """The bodies of the gateway's objects, by `child_key`. Empty if the spec has no gateway."""
    gateway = deployment.spec.gateway
    if not gateway:
        return {}
    name = deployment.metadata.name
    namespace = deployment.metadata.namespace
    account = f"{name}-{GATEWAY}"
    pod_labels = labels(name, GATEWAY)
    rules = [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
        {"apiGroups": ["apps"], "resources": ["replicasets"], "verbs": ["get"]},
        {"apiGroups": ["apps"], "resources": ["deployments"], "resourceNames": [name], "verbs": ["get"]},
    ]
    pdb = {"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    children: dict[str, Manifest] = {
        "ServiceAccount": {},
        "Role": {"apiVersion": f"{_RBAC}/v1", "rules": rules},
        "RoleBinding": {
            "apiVersion": f"{_RBAC}/v1",
            "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": account},
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": namespace}],
        },
        PDB: {
            "apiVersion": "policy/v1",
            "spec": pdb | ({} if observed.other_gateway_pdb else {"selector": {"matchLabels": pod_labels}}),
        },
        "Deployment": deployment_body(
            pod_labels, _gateway_template(deployment, gateway, image), replicas=gateway.replicas
        ),
    }
    return {f"{GATEWAY}/{kind}": body for kind, body in children.items()}


def _gateway_template(deployment: SpeculativeDeployment, gateway: Gateway, image: str) -> Manifest:
    """The pod holds a ServiceAccount's token, so of `podTemplate` it takes only what pulling the image needs."""
    name = deployment.metadata.name
    spec = deployment.spec
    pod_labels = labels(name, GATEWAY)
    args = [
        f"--deployment={deployment.metadata.namespace}/{name}",
        f"--model={spec.target.model}",
        f"--alias={name}",
        f"--routing={'prefix' if gateway.routing == 'Prefix' else 'round-robin'}",
        f"--max-streams={gateway.max_streams}",
        f"--max-held={gateway.max_held}",
        f"--hold-timeout={seconds(gateway.hold_timeout)}",
        *(["--require-api-key"] if spec.api_key_secret else []),
    ]
    container = {
        "name": GATEWAY,
        "image": image,
        "command": ["specfleet", "gateway"],
        "args": [*LISTEN_ARGS, *map(escape_variables, args)],
        "ports": container_ports(http=HTTP_PORT, grpc=GRPC_PORT),
    }
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    pod = {
        "serviceAccountName": f"{name}-{GATEWAY}",
        "automountServiceAccountToken": True,
        "topologySpreadConstraints": [spread | {"labelSelector": {"matchLabels": pod_labels}}],
        "imagePullSecrets": pod_template_overlay(spec.pod_template).get("spec", {}).get("imagePullSecrets", []),
    }
    return merge_all(
        # A gateway has no control token, so a new one does not restart it.
        base_template(pod_labels, container, resources=gateway.resources, gpus=0, rollout=spec.rollout, token=""),
        env_overlay(GATEWAY, [*tracing_variables(spec), *api_key_variables(spec)]),
        {"spec": pod},
    )
