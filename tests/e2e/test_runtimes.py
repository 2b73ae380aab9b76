"""vLLM's objects under real admission and real controllers. No container runs: the test reports for the pods."""

import json

import pytest

from specfleet_api.kube.conditions import is_ready
from specfleet_api.kube.labels import COMPONENT_LABEL, ROLE_LABEL
from specfleet_api.resource import RuntimeName
from specfleet_api.vllm import VLLM_IMAGE
from tests.e2e.test_placement import NO_LOCAL_NODE, remove_pods
from tests.support.deployment import NO_PODS, Resource, eventually
from tests.support.nodes import gpu_node, report_for_pods, set_pod_status
from tests.support.rendering import pod
from tests.support.vllm_specs import VLLM

pytestmark = pytest.mark.slow

SMALL = {"resources": {"requests": {"cpu": 1}}}


@pytest.fixture
def restricted(cluster, namespace):
    cluster.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    with gpu_node(cluster, "first"), gpu_node(cluster, "second"):
        yield namespace


def runtimes(pods, component):
    labels = [each["metadata"]["labels"] for each in pods]
    return {RuntimeName.of_pod(each) for each in labels if each[COMPONENT_LABEL] == component}


def test_the_runtime_changes_both_ways_and_each_gateway_can_always_reach_each_engine(cluster, restricted):
    gateway = {"replicas": 1, "podTemplate": pod(affinity=NO_LOCAL_NODE)}
    chat = Resource(cluster, restricted, NO_PODS | SMALL | {"replicas": 1, "gateway": gateway})

    def settle(runtime):
        """Returns the runtimes of the gateways and of the serving engines, as they were at each look."""
        seen = []

        def done(status):
            pods = chat.pods()
            staying = [each for each in pods if "deletionTimestamp" not in each["metadata"]]
            seen.append((runtimes(pods, "gateway"), runtimes(staying, "engine")))
            report_for_pods(chat)
            return is_ready(status) and seen[-1] == ({runtime}, {runtime})

        chat.until(done)
        return seen

    settle("Specfleet")
    for runtime in ("vLLM", "Specfleet"):
        chat.patch(runtime=runtime)
        seen = settle(runtime)
        assert all(engines for _, engines in seen)
        assert not any("Specfleet" in gateways and "vLLM" in engines for gateways, engines in seen)
        images = {each["spec"]["containers"][0]["image"] for each in chat.pods()}
        assert len(images - {VLLM_IMAGE}) == 1 and (VLLM_IMAGE in images) == (runtime == "vLLM")
    assert "Restore" not in {decision["action"] for decision in chat.status["decisions"]}
    remove_pods(chat)


def test_a_group_is_admitted_with_its_ranks_and_a_deleted_plugin_is_put_back(cluster, restricted):
    target = {"model": "org/model", "pipelineParallel": 2, "nodes": 2}
    chat = Resource(cluster, restricted, VLLM | SMALL | {"target": target})
    [leader] = eventually(lambda: [each for each in chat.pods() if each["spec"].get("nodeName")])
    set_pod_status(chat, leader, podIP="127.0.0.9", podIPs=[{"ip": "127.0.0.9"}])
    [worker] = eventually(lambda: chat.items("pods", f"--selector={ROLE_LABEL}=worker"))
    [rank] = [each for each in worker["spec"]["containers"][0]["env"] if each["name"] == "SPECFLEET_NODE_RANK"]
    assert worker["metadata"]["labels"][rank["valueFrom"]["fieldRef"]["fieldPath"].split("'")[1]] == "1"

    files = chat.get("configmap/chat-plugin")["binaryData"]
    chat.kubectl("delete", "configmap/chat-plugin")
    assert "ConfigMap chat-plugin was deleted" in chat.decided("Restore")
    assert chat.get("configmap/chat-plugin")["binaryData"] == files and len(chat.items("replicasets")) == 1
    edit = {"binaryData": dict.fromkeys(files, "AAAA")}
    chat.kubectl("patch", "configmap/chat-plugin", "--type=merge", f"--patch={json.dumps(edit)}")
    eventually(lambda: chat.get("configmap/chat-plugin")["binaryData"] == files)
    remove_pods(chat)
