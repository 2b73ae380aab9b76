"""Checks whether each part of a starting cluster is ready. A check raises httpx.HTTPError if the API is away."""

from typing import Any

import httpx

from specfleet_cli.cluster.paths import ClusterError, ClusterPaths, tail


def api_server_is_ready(api: httpx.Client) -> bool:
    return api.get("/readyz", timeout=5).text == "ok"


def node_is_ready(api: httpx.Client) -> bool:
    """Whether a pod could run: that needs a node that has lost its not-ready taint, and the default ServiceAccount."""
    if all(node["spec"].get("taints") for node in _list(api, "/api/v1/nodes")):
        return False
    return bool(_list(api, "/api/v1/namespaces/default/serviceaccounts"))


def operator_is_ready(api: httpx.Client, layout: ClusterPaths, namespace: str, release: str) -> bool:
    """Whether the operator's rollout is complete. Raises ClusterError if its pod cannot run."""
    of_release = f"labelSelector=app.kubernetes.io/instance={release}"
    [deployment] = _list(api, f"/apis/apps/v1/namespaces/{namespace}/deployments?{of_release}")
    status = deployment["status"]
    is_observed = status.get("observedGeneration") == deployment["metadata"]["generation"]
    has_old_pods = status.get("replicas", 0) != status.get("updatedReplicas", 0)
    if not is_observed or has_old_pods:
        return False  # Pods are not judged yet, since a failing one may be the one that is being replaced.
    for pod in _list(api, f"/api/v1/namespaces/{namespace}/pods?{of_release}"):
        if "deletionTimestamp" not in pod["metadata"]:
            _raise_if_operator_cannot_run(layout, pod)
    return bool(status.get("readyReplicas", 0) == deployment["spec"]["replicas"])


def _raise_if_operator_cannot_run(layout: ClusterPaths, pod: dict[str, Any]) -> None:
    for container in pod["status"].get("containerStatuses", []):
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason") == "CreateContainerConfigError":
            raise ClusterError(f"the operator cannot start: {waiting['message']}")
        if waiting.get("reason") == "CrashLoopBackOff":
            log = layout.pod_log(pod["metadata"]["namespace"], pod["metadata"]["name"], container["name"])
            raise ClusterError(f"the operator keeps stopping. {log} ends:\n{tail(log)}")


def _list(api: httpx.Client, path: str) -> list[dict[str, Any]]:
    return list(api.get(path).raise_for_status().json()["items"])
