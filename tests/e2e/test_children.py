"""The objects that a resource owns. No engine runs here: there are no replicas, or they wait for a GPU."""

import json
import time

import pytest

from tests.support.deployment import NO_PODS, Resource, chart_values, eventually, operator_down

pytestmark = pytest.mark.slow

CHILDREN = ("deployment/chat", "service/chat", "configmap/chat-policy", "pdb/chat-engine", "secret/chat-control")


def versions(chat):
    return [item["metadata"]["resourceVersion"] for item in chat.items("specdep/chat", *CHILDREN)]


def container(chat):
    return chat.get("deployment", chat.name)["spec"]["template"]["spec"]["containers"][0]


def patches_served(cluster):
    """Counts writes that change nothing too, which leave no other trace."""
    lines = cluster.kubectl("get", "--raw=/metrics").splitlines()
    writes = [line for line in lines if line.startswith("apiserver_request_total") and 'dry_run=""' in line]
    kinds = ("speculativedeployments", "deployments", "services", "configmaps", "secrets", "poddisruptionbudgets")
    ours = [line for line in writes if any(f'resource="{kind}"' in line for kind in kinds)]
    return sum(float(line.split()[-1]) for line in ours if 'verb="APPLY"' in line or 'verb="PATCH"' in line)


def test_a_label_from_someone_else_stays_and_nothing_is_written_while_nothing_changes(cluster, namespace):
    eventually(lambda: not cluster.get("specdep", "--all-namespaces")["items"])
    chat = Resource(cluster, namespace, NO_PODS | {"resources": {"requests": {"cpu": "0.5", "memory": "1024Mi"}}})
    chat.condition("Ready")
    chat.kubectl("label", "deployment/chat", "team=search")
    time.sleep(3)
    before = versions(chat), patches_served(cluster)
    time.sleep(5)
    assert (versions(chat), patches_served(cluster)) == before
    assert before[1] > 0
    assert chat.get("deployment/chat")["metadata"]["labels"]["team"] == "search"
    assert chat.status["decisions"] == []


def test_edited_and_deleted_children_are_restored_with_an_event_each(cluster, namespace):
    chat = Resource(cluster, namespace, NO_PODS)
    chat.condition("Ready")

    def contents():
        return [child and (child.get("data") or child["spec"]) for child in map(chat.get, CHILDREN[:4])]

    original = contents()
    port = json.dumps([{"op": "replace", "path": "/spec/ports/0/port", "value": 80}])
    meddling = [
        ("set", "image", "deployment/chat", "engine=other:1"),
        ("set", "env", "deployment/chat", "EXTRA=1"),
        ("scale", "deployment/chat", "--replicas=2"),
        ("patch", "service/chat", "--type=json", "-p", port),
        ("patch", "pdb/chat-engine", "-p", json.dumps({"spec": {"maxUnavailable": 0}})),
        ("delete", "deployment/chat"),
        ("delete", "configmap/chat-policy"),
        ("delete", "pdb/chat-engine"),
    ]
    for count, command in enumerate(meddling, start=1):
        chat.kubectl(*command)
        chat.until(lambda status, count=count: len(status["decisions"]) == count, timeout=20)
        assert contents() == original, command
    assert {decision["action"] for decision in chat.status["decisions"]} == {"Restore"}
    assert "PodDisruptionBudget chat-engine was deleted" in chat.decided("Restore")
    chat.assert_one_event_for_each_decision()


@pytest.mark.parametrize(
    "create",
    [("deployment", "chat", "--image=theirs", "--replicas=0"), ("service", "clusterip", "chat", "--tcp=80")],
    ids=["Deployment", "Service"],
)
def test_a_namesake_that_is_not_ours_is_left_alone(cluster, namespace, create):
    kind = create[0]
    cluster.kubectl("-n", namespace, "create", *create)
    theirs = cluster.get("-n", namespace, kind, "chat")
    chat = Resource(cluster, namespace, NO_PODS)
    assert f"{kind.title()} chat" in chat.condition("Stalled", reason="NameTaken")["message"]
    after = chat.get(kind, "chat")
    assert (after["spec"], after["metadata"]["labels"]) == (theirs["spec"], theirs["metadata"]["labels"])
    assert "ownerReferences" not in after["metadata"]
    chat.kubectl("delete", kind, "chat")
    chat.condition("Ready")


def test_a_child_that_the_server_refuses_stalls_until_the_spec_is_corrected(cluster, namespace):
    chat = Resource(cluster, namespace, NO_PODS | {"podTemplate": {"spec": {"dnsPolicy": "Nearest"}}})
    assert 'Unsupported value: "Nearest"' in chat.condition("Stalled", reason="ApplyRefused")["message"]
    chat.apply(NO_PODS)
    chat.condition("Ready")


def test_paused_changes_nothing_until_it_is_lifted(cluster, namespace):
    chat = Resource(cluster, namespace, NO_PODS)
    chat.condition("Ready")
    chat.patch(control="Paused", replicas=2)
    chat.condition("Reconciling", "False", "Paused")
    assert chat.get("deployment/chat")["spec"]["replicas"] == 0
    chat.patch(control="Active")
    assert "Insufficient nvidia.com/gpu" in chat.condition("Ready", "False", "Unschedulable")["message"]
    assert chat.get("deployment/chat")["spec"]["replicas"] == 2


def test_the_longest_name_works_and_switching_scalers_causes_no_dip(cluster, namespace):
    chat = Resource(cluster, namespace, NO_PODS | {"replicas": 3}, name="a" * 63)
    chat.until(lambda status: status["replicas"] == 3)
    chat.patch(autoscaling={"scaleDownDelay": "1h"}, replicas=1)
    chat.until(lambda status: True)
    chat.patch(autoscaling=None)
    assert chat.until(lambda status: True)["decisions"] == []
    assert [item["spec"]["replicas"] for item in chat.items("deployments")] == [3]


@pytest.mark.full
def test_only_an_image_on_the_allow_list_runs(cluster, namespace):
    chat = Resource(cluster, namespace, NO_PODS | {"image": "registry.example.com/engine:7"})
    assert "registry.example.com/engine:7" in chat.condition("Stalled", reason="ImageNotAllowed")["message"]
    assert chat.items("deployments") == []
    with chart_values(cluster, "engine.allowedImages={registry.example.com/engine:*}"):
        chat.condition("Ready")
        chat.patch(image="registry.example.com/other:7")
        chat.condition("Stalled", reason="ImageNotAllowed")
        assert container(chat)["image"] == "registry.example.com/engine:7"


@pytest.mark.full
def test_a_namespace_can_be_deleted_while_the_operator_is_down(cluster, namespace):
    Resource(cluster, namespace, NO_PODS).condition("Ready")
    with operator_down(cluster):
        cluster.kubectl("delete", "namespace", namespace, "--timeout=90s")
        assert namespace not in cluster.kubectl("get", "namespaces")
