"""Learning on the local cluster: real engines, the real trainer Job, and a real S3 server."""

import pytest

from specfleet_api import metrics
from tests.support.deployment import (
    STAND_IN,
    Resource,
    eventually,
    ips,
    kill,
    leader,
    on_cpu,
    operator_metrics,
    pods,
    samples,
    settled,
)
from tests.support.learning import LEARNING, checked_traffic, create_claim, learnable_pair, wait_for_learning
from tests.support.s3 import S3Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return learnable_pair(tmp_path_factory.mktemp("models"))


def learning_spec(pair, learning=LEARNING, **fields):
    target, draft = pair
    spec = on_cpu(target, speculation={"lookup": False}, gateway={"replicas": 1}, kvCache={"size": "128Mi"}, **fields)
    return spec | {"draft": {"model": draft, "learning": learning}}


def versions(chat):
    labels = [sample.labels for ip in ips(chat, "engine") for sample in samples(ip, metrics.DRAFT)]
    return [each["learned"].rpartition("/")[2] for each in labels]


def running_trainer(chat, but=None):
    def find():
        running = (pod for pod in pods(chat, "trainer") if pod["status"].get("phase") == "Running")
        training = (pod for pod in running if "learn" in pod["spec"]["containers"][0]["command"])
        return next((pod for pod in training if not but or pod["metadata"]["uid"] != but["metadata"]["uid"]), None)

    return eventually(find, explain=lambda: chat.status)


def test_a_missing_claim_costs_only_the_samples(cluster, namespace):
    chat = Resource(cluster, namespace, STAND_IN | {"draft": {"model": "org/small", "learning": LEARNING}})
    chat.condition("Ready")
    assert "the claim drafts does not exist" in chat.warning("StoreMissing")

    create_claim(cluster, namespace)
    chat.until(lambda status: status["state"]["learning"].get("adopted"))
    assert chat.condition("Learning")["reason"] == "Collecting"
    eventually(lambda: ["--capture=" in str(pod["spec"]) for pod in pods(chat, "engine")] == [True])

    chat.patch(draft={"learning": None})
    chat.until(lambda status: "learning" not in status)
    eventually(lambda: not chat.items("jobs"))


@pytest.mark.full
def test_a_claim_that_is_deleted_is_let_go_by_the_engines_and_the_last_job(cluster, namespace):
    create_claim(cluster, namespace)
    chat = Resource(cluster, namespace, STAND_IN | {"draft": {"model": "org/small", "learning": LEARNING}})
    chat.until(lambda status: status.get("state", {}).get("learning", {}).get("adopted"))
    cluster.kubectl("-n", namespace, "delete", "pvc", "drafts", "--wait=false")
    eventually(lambda: not cluster.get("-n", namespace, "pvc", "drafts", missing_ok=True))
    assert not chat.items("jobs")


@pytest.mark.full
def test_a_useless_draft_is_trained_out_of_fallback_whatever_is_killed(cluster, namespace, pair):
    create_claim(cluster, namespace)
    spec = learning_spec(pair, replicas=2)
    chat = Resource(cluster, namespace, spec)
    settled(chat)
    with checked_traffic(chat, clients=3):
        chat.decided("FallBack")
        trainer = running_trainer(chat)
        chat.patch(draft={"learning": {"roundTokens": 10**6}})  # so that there is no second round
        trainer = running_trainer(chat, but=trainer)
        kill(trainer)
        kill(leader(cluster))
        running_trainer(chat, but=trainer)
        chat.kubectl("delete", "job", "chat-trainer")

        wait_for_learning(chat, phase="Trial")
        on_trial = chat.until(lambda status: status["state"]["trial"].get("firstTurn"))["state"]["trial"]["pod"]
        kill(chat.get("pod", on_trial))
        kill(leader(cluster))
        assert "version 1 is faster" in chat.decided("PromoteDraft", timeout=600)
        chat.until(lambda status: status["speculation"].get("acceptanceRate", 0) > 0.9 and status["speculation"]["k"])
        eventually(lambda: versions(chat) == ["v1", "v1"])
        assert operator_metrics(leader(cluster))["specfleet_deployment_draft_acceptance", namespace, "chat", "1"] > 0.9
    eventually(lambda: "--promoted=1" in str(chat.items("jobs")) and not chat.status["state"]["learning"].get("task"))

    chat.kubectl("delete", "specdep", "chat", "--cascade=foreground")
    chat.apply(spec | {"replicas": 1})
    assert "named in the store" in chat.decided("PromoteDraft")
    settled(chat)
    eventually(lambda: versions(chat) == ["v1"])

    processes = pods(chat, "engine")[0]["metadata"]["uid"]
    chat.patch(draft={"learning": {"discard": 1}})
    eventually(lambda: versions(chat) == [""])
    chat.until(lambda status: status["state"]["learning"].get("adopted"))
    assert pods(chat, "engine")[0]["metadata"]["uid"] == processes
    assert not list(cluster.dir.rglob("chat/*/drafts/*/v1/*"))


@pytest.mark.full
def test_one_replica_of_two_ranks_learns_through_a_bucket(cluster, namespace, pair, tmp_path):
    with S3Server(tmp_path) as s3:
        literals = [f"--from-literal={name}={value}" for name, value in s3.environment.items()]
        cluster.kubectl("-n", namespace, "create", "secret", "generic", "s3", *literals)
        url = f"{s3.new_bucket()}/learning"
        spec = learning_spec(pair, LEARNING | {"store": {"url": url}}, storageSecret="s3")
        spec["target"]["tensorParallel"] = 2
        chat = Resource(cluster, namespace, spec)
        settled(chat)
        with checked_traffic(chat, clients=1):
            wait_for_learning(chat, timeout=600, version=1)
            eventually(lambda: versions(chat) == ["v1"])
        assert list(s3.folder(url).glob(f"{namespace}/chat/*/drafts/*/v1/learning.json"))
