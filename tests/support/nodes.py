"""Nodes for the real scheduler to fill. Nothing runs on them, so a test reports for their pods."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

from specfleet_api.kube.conditions import is_ready
from tests.support.waiting import eventually

_MERGE_PATCH = {"Content-Type": "application/merge-patch+json"}


@contextmanager
def gpu_node(cluster, name, disk="100Gi", labels=None, taint="nvidia.com/gpu"):
    """A tainted node with one GPU, 4 cores and 16 GiB."""
    room = {"cpu": "3900m", "memory": "14Gi", "ephemeral-storage": disk, "pods": "10", "nvidia.com/gpu": "1"}
    node = {
        "metadata": {"name": name, "labels": labels or {}},
        "spec": {"taints": [{"key": key, "effect": "NoSchedule"} for key in {"nvidia.com/gpu", taint}]},
        "status": {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
    }
    cluster.request("POST", "/api/v1/nodes", json=node)
    stop = threading.Event()

    def beat():
        """The pods of a node that is silent for most of a minute lose their readiness."""
        while not stop.wait(10):
            ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}
            status = {"status": {"conditions": [ready]}}
            cluster.request("PATCH", f"/api/v1/nodes/{name}/status", json=status, headers=_MERGE_PATCH)

    with ThreadPoolExecutor(1) as pool:
        beating = pool.submit(beat)
        try:
            # Admission taints a new node as not ready. Until a controller undoes that, pods would go to another.
            eventually(lambda: len(cluster.get("node", name)["spec"]["taints"]) == len(node["spec"]["taints"]))
            yield
        finally:
            stop.set()
            pool.shutdown()
            cluster.request("DELETE", f"/api/v1/nodes/{name}")
    beating.result()


def set_pod_status(chat, pod, **status):
    """Merges conditions by their type. The pod may have gone."""
    path = f"/api/v1/namespaces/{chat.namespace}/pods/{pod['metadata']['name']}/status"
    headers = {"Content-Type": "application/strategic-merge-patch+json"}
    chat.cluster.api.patch(path, json={"status": status}, headers=headers)


def report_for_pods(chat):
    """Does a kubelet's part: pods that have a node become ready, and those that stop are gone."""
    for pod in chat.pods():
        if "deletionTimestamp" in pod["metadata"]:
            path = f"/api/v1/namespaces/{chat.namespace}/pods/{pod['metadata']['name']}"
            chat.cluster.api.delete(path, params={"gracePeriodSeconds": 0})
        elif pod["spec"].get("nodeName") and not is_ready(pod["status"]):
            set_pod_status(chat, pod, phase="Running", conditions=[{"type": "Ready", "status": "True"}])
