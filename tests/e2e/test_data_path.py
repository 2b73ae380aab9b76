"""The gateway, the draft pool and changes of draft, on the local cluster and under load."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from specfleet_api import metrics
from tests.support.deployment import (
    Resource,
    eventually,
    ips,
    kill,
    manifest,
    on_cpu,
    pods,
    restarts,
    samples,
    settled,
    total,
)
from tests.support.tiny_models import other_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SEEDS = range(4)


def served_by(chat):
    return chat.get("service/chat")["spec"]["selector"]["app.kubernetes.io/component"]


def offered(ip):
    return {model["id"] for model in httpx.get(f"http://{ip}:8000/v1/models", trust_env=False).json()["data"]}


def text(chat, ip, seed):
    chunks = chat.complete(ip, max_tokens=200, temperature=0.8 * (seed % 2), seed=seed, stream=True)
    assert chunks[-1].choices[0].finish_reason == "length"
    return "".join(chunk.choices[0].delta.content for chunk in chunks)


def texts(chat, ip):
    """The reply for each seed, from requests that run one at a time."""
    return [text(chat, ip, seed) for seed in SEEDS]


@contextmanager
def streaming(chat, addresses):
    """Fails if a request does, or if its text is not that of an undisturbed run."""
    expected = texts(chat, addresses[0])
    stop = threading.Event()

    def send(seed, ip):
        while not stop.is_set():
            assert text(chat, ip, seed) == expected[seed]

    with ThreadPoolExecutor(len(SEEDS)) as pool:
        senders = [pool.submit(send, *pair) for pair in zip(SEEDS, itertools.cycle(addresses))]
        try:
            yield expected
        finally:
            stop.set()
    for sender in senders:
        sender.result()


def test_a_kill_a_scale_down_and_a_rollout_fail_no_stream(cluster, namespace, tiny):
    chat = Resource(cluster, namespace, on_cpu(tiny.target, tiny.draft, replicas=2))
    settled(chat)
    engines = chat.processes()
    chat.patch(gateway={"replicas": 2})
    settled(chat)
    eventually(lambda: served_by(chat) == "gateway")
    assert engines < chat.processes()

    copied = {"specfleet.dev/deployment": "chat", "app.kubernetes.io/component": "engine"}
    flags = ["--labels=" + ",".join(map("=".join, copied.items())), "--image=any", "--command"]
    chat.kubectl("run", "impostor", *flags, "--", "specfleet", "serve", "--kv-size=16Mi", tiny.useless_draft)
    chat.kubectl("wait", "pod/impostor", "--for=jsonpath={.status.podIP}")
    impostor = chat.get("pod/impostor")["status"]["podIP"]
    gateways = ips(chat, "gateway")

    def kill_a_busy_engine():
        """Returns the streams resumed so far. The victim's replies may all end just before the kill."""
        ours = [pod for pod in pods(chat, "engine") if pod["metadata"]["name"] != "impostor"]
        victim = eventually(lambda: next((p for p in ours if total([p["status"]["podIP"]], metrics.RUNNING) > 1), None))
        kill(victim)
        eventually(lambda: restarts(chat.get("pod", victim["metadata"]["name"])) > restarts(victim))
        eventually(lambda: total(gateways, metrics.REPLICAS) == 4)
        return total(gateways, metrics.RESUMED)

    with streaming(chat, gateways):
        assert any(kill_a_busy_engine() for _ in range(5))
        assert total([impostor], metrics.PROMPT_TOKENS) == 0
        chat.kubectl("delete", "pod/impostor")
        chat.kubectl("scale", "specdep/chat", "--replicas=1")
        eventually(lambda: len(chat.pods()) == 3)
        (old,) = ips(chat, "engine")
        chat.patch(batching={"maxSequences": 8})
        eventually(lambda: len(chat.pods()) == 3 and old not in ips(chat, "engine"), 240)
    assert ips(chat, "gateway") == gateways

    who = f"--as=system:serviceaccount:{namespace}:chat-gateway"
    rights = ("list pods", "get deployment/chat", "get deployment/other", "get secrets", "patch pods", "get configmaps")
    allowed = [chat.kubectl("auth", "can-i", *right.split(), who, check=False).startswith("yes") for right in rights]
    assert allowed == [True, True, False, False, False, False]

    chat.patch(gateway=None)
    eventually(lambda: len(chat.pods()) == 1)
    assert served_by(chat) == "engine" and not chat.get("deployment/chat-gateway")
    assert "Restore" not in [decision["action"] for decision in chat.status["decisions"]]


@pytest.mark.full
def test_a_request_wakes_a_deployment_at_zero_through_a_stopping_gateway_too(cluster, namespace, tiny):
    spec = on_cpu(tiny.target, autoscaling={"minReplicas": 0, "maxReplicas": 1, "scaleDownDelay": "6s"})
    refusal = cluster.kubectl("-n", namespace, "apply", "-f", "-", input=manifest("chat", spec), check=False)
    assert "minReplicas 0 needs spec.gateway" in refusal
    chat = Resource(cluster, namespace, spec | {"gateway": {"replicas": 1}})
    chat.condition("Ready", reason="ScaledToZero", timeout=180)
    eventually(lambda: len(chat.pods()) == 1)
    (ip,) = ips(chat, "gateway")
    for model in (tiny.draft, tiny.target):  # No engine can tell the gateway of these.
        chat.patch(target={"model": model})
        eventually(lambda model=model: offered(ip) == {model, "chat"})
    assert chat.complete(ip).usage.completion_tokens == 48
    assert chat.decided("ScaleUp") == "replicas 0 -> 1: requests held by the gateway: 1"

    eventually(lambda: len(chat.pods()) == 1, 180)
    chat.patch(control="Paused")
    chat.condition("Reconciling", "False")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(chat.complete, ip)
        eventually(lambda: total([ip], metrics.HELD))
        chat.kubectl("delete", "pods", "--all", "--wait=false")
        chat.patch(control="Active")
        assert held.result().usage.completion_tokens == 48


@pytest.mark.full
def test_a_draft_is_swapped_under_load_and_a_bad_one_is_refused(cluster, namespace, tiny, tmp_path):
    chat = Resource(
        cluster, namespace, on_cpu(tiny.target, tiny.useless_draft, replicas=2, speculation={"mode": "Fixed"})
    )
    settled(chat)
    processes = chat.processes()
    engines = ips(chat, "engine")

    def drafts():
        return [sample.labels["model"] for ip in engines for sample in samples(ip, metrics.DRAFT)]

    with streaming(chat, engines):
        other_tokenizer(tmp_path)
        chat.patch(draft={"model": str(tmp_path)})
        assert "needs the target's tokenizer" in chat.condition("DraftLoaded", "False", "DraftRefused")["message"]
        chat.condition("Ready")
        assert drafts() == [tiny.useless_draft] * 2 and total(engines, metrics.DRAFT_SWAP) == 1
        assert str(tmp_path) not in str(chat.get("configmap/chat-policy")["data"])

        chat.patch(draft={"model": tiny.draft})
        chat.condition("DraftLoaded")
        assert drafts() == [tiny.draft] * 2 and tiny.draft in chat.decided("SwapDraft")
        chat.until(lambda status: status["speculation"].get("acceptanceRate", 0) > 0.7)
    assert chat.processes() == processes

    chat.patch(control="Paused")  # so that only the ConfigMap can tell the new process its draft
    chat.until(lambda status: True)
    kill(pods(chat, "engine")[0])
    chat.until(lambda status: status["readyReplicas"] == 1)
    chat.until(lambda status: status["readyReplicas"] == 2)
    assert drafts() == [tiny.draft] * 2


@pytest.mark.full
def test_a_pool_drafts_for_two_engines_and_may_be_killed(cluster, namespace, tiny, tmp_path):
    spec = on_cpu(tiny.target, tiny.draft, replicas=2, speculation={"mode": "Fixed"})
    chat = Resource(cluster, namespace, spec)
    settled(chat)
    local = texts(chat, chat.ips()[0])
    chat.patch(draft={"pool": {"replicas": 1, "kvSize": "16Mi"}})
    settled(chat)
    engines = ips(chat, "engine")
    (worker,) = pods(chat, "draft")

    def drafting():
        before = [total([ip], metrics.ACCEPTED_TOKENS) for ip in engines]
        for ip, count in zip(engines, before, strict=True):
            eventually(lambda ip=ip, count=count: total([ip], metrics.ACCEPTED_TOKENS) > count + 100, 180)

    with streaming(chat, engines) as remote:
        assert remote == local and not total(engines, metrics.DRAFT)
        drafting()
        kill(worker)
        eventually(lambda: total(engines, metrics.DRAFT_WORKERS) == 0)
        drafting()
        other_tokenizer(tmp_path)
        chat.patch(draft={"model": str(tmp_path)})
        assert "needs the target's tokenizer" in chat.condition("DraftLoaded", "False", "DraftRefused", 180)["message"]
        drafting()
    chat.condition("Ready")

    chat.patch(draft=None)
    eventually(lambda: len(chat.pods()) == 2)
    assert ips(chat, "engine") == engines
