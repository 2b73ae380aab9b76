"""What the workloads of a gateway and of an endpoint share: their rights, their budget and their placement."""

from collections.abc import Sequence

from specfleet_operator.kube.manifests import Manifest
from specfleet_operator.kube.names import PDB, SCRATCH_VOLUME, SHM_VOLUME
from specfleet_operator.observe.snapshot import Pod

_RBAC = "rbac.authorization.k8s.io"
_GPU_NODE_LABELS = (
    "nvidia.com/gpu.present",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-count",
    "k8s.amazonaws.com/accelerator",
    "kubernetes.azure.com/accelerator",
)
_EVICTABLE = {"cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes": f"{SCRATCH_VOLUME},{SHM_VOLUME}"}
"""Cluster Autoscaler would otherwise keep a GPU node for the sake of these emptyDirs."""


def router_children(
    namespace: str,
    account: str,
    *,
    pod_labels: dict[str, str],
    deployments: list[str],
    live_account: Manifest,
    pull_secrets: Sequence[str],
    other_pdb: bool,
) -> dict[str, Manifest]:
    """The bodies of the objects beside the Deployment, by kind. The pods may read the `deployments`."""
    rules = [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
        {"apiGroups": ["apps"], "resources": ["replicasets"], "verbs": ["get"]},
        {"apiGroups": ["apps"], "resources": ["deployments"], "resourceNames": deployments, "verbs": ["get"]},
    ]
    pdb = {"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    return {
        "ServiceAccount": _service_account(live_account, pull_secrets),
        "Role": {"apiVersion": f"{_RBAC}/v1", "rules": rules},
        "RoleBinding": {
            "apiVersion": f"{_RBAC}/v1",
            "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": account},
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": namespace}],
        },
        PDB: {
            "apiVersion": "policy/v1",
            "spec": pdb | ({} if other_pdb else {"selector": {"matchLabels": pod_labels}}),
        },
    }


def router_overlay(account: str, pod_labels: dict[str, str]) -> Manifest:
    """Gives the pods their account's token, and spreads them over the nodes that have no GPU."""
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    no_gpu_label = [{"key": key, "operator": "DoesNotExist"} for key in _GPU_NODE_LABELS]
    without_gpus = {"weight": 100, "preference": {"matchExpressions": no_gpu_label}}
    pod = {
        "serviceAccountName": account,
        "automountServiceAccountToken": True,
        "topologySpreadConstraints": [spread | {"labelSelector": {"matchLabels": pod_labels}}],
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [without_gpus]}},
    }
    return {"metadata": {"annotations": _EVICTABLE}, "spec": pod}


def none_can_start(pods: Sequence[Pod]) -> bool:
    """Whether there are pods, and each lacks a node or its image, so that a new template restarts nothing."""
    return bool(pods) and all(map(_lacks_node_or_image, pods))


def _lacks_node_or_image(pod: Pod) -> bool:
    return pod.unschedulable is not None or (pod.failure is not None and pod.failure.reason == "ImagePullFailed")


def _service_account(live: Manifest, pull_secrets: Sequence[str]) -> Manifest:
    """Gives the account the pull secrets that its image may need. Its own stay."""
    names = dict.fromkeys([*(secret.get("name") for secret in live.get("imagePullSecrets", [])), *pull_secrets])
    return {"imagePullSecrets": [{"name": name} for name in names if name]} if any(names) else {}
