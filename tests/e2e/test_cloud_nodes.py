"""The GPU examples under the real scheduler, on Nodes with the sizes, labels and taints of GKE's and EKS's."""

from datetime import UTC, datetime

import pytest

from specfleet_api.kube.labels import COMPONENT_LABEL
from specfleet_api.resource import GPU
from tests.support.paths import ROOT
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

ONE_L4 = {"cpu": "7910m", "memory": "27Gi", "ephemeral-storage": "9Gi", GPU: "1"}
"""What pods can have of 8 cores, 32 GiB of memory and a 20 GiB disk, once that holds the system and the image."""
EIGHT_H100 = {"cpu": "190", "memory": "1800Gi", "ephemeral-storage": "170Gi", GPU: "8"}
"""With a 400 GB disk, of which GKE reserves the most."""
MACHINES = {
    "GKE": {"g2-standard-8": ONE_L4, "a3-highgpu-8g": EIGHT_H100},
    "EKS": {"g6.2xlarge": ONE_L4, "p5.48xlarge": EIGHT_H100},
}
"""The small and the large machine of each cloud."""


@pytest.fixture
def add_node(cluster, namespace):
    """Registers a Node that has no kubelet, and so runs nothing."""
    names = []

    def add(machine, allocatable):
        now = datetime.now(UTC).isoformat()
        room = allocatable | {"pods": "58"}
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now, "lastTransitionTime": now}
        labels = {"node.kubernetes.io/instance-type": machine, "kubernetes.io/os": "linux"}
        node = {
            "metadata": {"name": machine, "labels": labels},
            "spec": {"taints": [{"key": GPU, "value": "present", "effect": "NoSchedule"}]},
            "status": {"capacity": room, "allocatable": room, "conditions": [ready]},
        }
        cluster.request("POST", "/api/v1/nodes", json=node)
        names.append(machine)

    yield add
    for name in names:
        cluster.request("DELETE", f"/api/v1/nodes/{name}")
    cluster.kubectl("-n", namespace, "delete", "specdep,deployments,replicasets", "--all")
    cluster.kubectl("-n", namespace, "delete", "pods", "--all", "--force")


def placed(cluster, namespace, example, count):
    """Applies an example, and returns the component and the node of each of its pods."""
    cluster.kubectl("-n", namespace, "apply", "-f", ROOT / "examples" / example)

    def pods():
        return cluster.get("-n", namespace, "pods")["items"]

    eventually(
        lambda: sum("nodeName" in pod["spec"] for pod in pods()) == count,
        explain=lambda: [pod["status"] for pod in pods()],
        pause_s=0.2,
    )
    return sorted((pod["metadata"]["labels"][COMPONENT_LABEL], pod["spec"]["nodeName"]) for pod in pods())


def test_the_first_example_is_placed_on_a_node_with_one_l4(cluster, namespace, add_node):
    add_node("g6.2xlarge", ONE_L4)
    assert placed(cluster, namespace, "gpu.yaml", 1) == [("engine", "g6.2xlarge")]


@pytest.mark.full
@pytest.mark.parametrize("cloud", MACHINES)
@pytest.mark.parametrize(("example", "engines", "workers"), [("llama-70b.yaml", 1, 0), ("draft-pool.yaml", 4, 1)])
def test_the_larger_examples_find_their_machines(cluster, namespace, add_node, cloud, example, engines, workers):
    for machine, allocatable in MACHINES[cloud].items():
        add_node(machine, allocatable)
    small, large = MACHINES[cloud]
    expected = [("draft", small)] * workers + [("engine", large)] * engines
    assert placed(cluster, namespace, example, engines + workers) == expected


@pytest.mark.parametrize("example", ["eks.yaml", "ingress-nginx.yaml"])
def test_the_api_server_takes_the_ingresses(cluster, example):
    printed = cluster.kubectl(
        "apply", "--dry-run=server", "--validate=strict", "-f", ROOT / "examples/expose" / example
    )
    assert "ingress.networking.k8s.io/chat created" in printed
