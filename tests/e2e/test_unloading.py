"""Unloading the draft, with the real operator and Kubernetes controllers, and pods that stand in for vLLM."""

import pytest

from specfleet_api.kube.conditions import is_ready
from specfleet_api.kube.labels import ROLE_LABEL, WORKER
from tests.support.cluster import running_cluster
from tests.support.deployment import Resource, eventually
from tests.support.stand_in_vllm import make_environment

pytestmark = [pytest.mark.slow, pytest.mark.full]


@pytest.fixture(scope="module")
def acceptance(tmp_path_factory):
    """The file that holds the acceptance rate of every pod's draft."""
    return tmp_path_factory.mktemp("vllm") / "acceptance"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, acceptance):
    environment = make_environment(acceptance.with_name("venv"), acceptance)
    with running_cluster(tmp_path_factory.mktemp("cluster"), ["operator.interval=1"], vllm_env=environment) as cluster:
        yield cluster


def is_worker(pod):
    return pod["metadata"]["labels"].get(ROLE_LABEL) == WORKER


def has_draft(pod):
    return "--speculative-config" in " ".join(pod["spec"]["containers"][0]["args"])


def serving(chat):
    """For each replica that is ready and stays, by uid: whether it was started with the draft."""
    return {
        pod["metadata"]["uid"]: has_draft(pod)
        for pod in chat.pods()
        if is_ready(pod["status"]) and "deletionTimestamp" not in pod["metadata"] and not is_worker(pod)
    }


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_draft_leaves_all_replicas_but_one_and_comes_back_with_no_outage(cluster, namespace, acceptance, nodes):
    def settles(is_done):
        def check():
            pods = serving(chat)
            assert pods
            return len(pods) == 2 and is_done(pods) and pods

        return eventually(check, explain=lambda: chat.status)

    acceptance.write_text("0.8")
    models = {"target": {"model": "org/big", "tensorParallel": nodes, "nodes": nodes}, "draft": {"model": "org/small"}}
    rollout = {"maxSurge": 0, "maxUnavailable": 1, "unrouteDelay": "0s"}
    fields = {"replicas": 2, "rollout": rollout, "speculation": {"unloadAfter": "3s"}}
    chat = Resource(cluster, namespace, {"runtime": "vLLM", "device": "cpu"} | models | fields)
    chat.condition("Ready", timeout=180)
    first = serving(chat)

    acceptance.write_text("0")
    unloaded = settles(lambda pods: sum(pods.values()) == 1)
    assert [unloaded[uid] for uid in unloaded.keys() & first.keys()] == [True]
    chat.condition("DraftLoaded", "False", "Unloaded")
    chat.condition("Reconciling", "False")
    assert (chat.status["readyReplicas"], chat.status["speculation"]["k"]) == (2, 0)
    eventually(lambda: sorted(map(has_draft, filter(is_worker, chat.pods()))) == [False, True] * (nodes - 1))

    chat.patch(batching={"maxSequences": 7})
    assert sum(settles(lambda pods: pods.keys().isdisjoint(unloaded)).values()) == 1

    acceptance.write_text("0.8")
    settles(lambda pods: all(pods.values()))
    chat.condition("DraftLoaded")
    eventually(lambda: not chat.get("deployment", "chat-plain"))
    wanted = ["FallBack", "UnloadDraft", "Resume", "ReloadDraft"]
    assert [each["action"] for each in chat.status["decisions"] if not each["action"].endswith("K")] == wanted
    chat.assert_one_event_for_each_decision()
    eventually(lambda: list(map(has_draft, chat.pods())) == [True] * 2 * nodes)
