"""The control loop, closed over real engines. An engine takes seconds to start, so each test tells a long story."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.deployment import Resource, chart_values, eventually, kill, metrics_page, on_cpu

pytestmark = pytest.mark.slow

KINDS = "deployments,replicasets,pods,services,configmaps,secrets"


def k_of(status):
    return status["speculation"]["k"]


def test_from_apply_to_an_answer_through_live_changes_to_deletion(cluster, namespace, tiny):
    spec = on_cpu(tiny.target, tiny.draft, speculation={"k": 32, "maxK": 32})
    chat = Resource(cluster, namespace, spec)
    chat.kubectl("wait", "specdep/chat", "--for=condition=Ready", "--timeout=240s")
    (ip,) = chat.ips()
    processes = chat.processes()
    answer = chat.complete(ip)
    assert answer.usage.completion_tokens == 48
    assert chat.policies() == [("adaptive", 32, False)]

    # The draft is as large as the target, so a depth of 32 is far too much.
    with chat.traffic([ip]):
        assert "K 32 -> " in chat.decided("LowerK")
    chat.patch(control="Advisory")  # pins K for the comparisons below
    status = chat.until(lambda status: True)
    tuned = k_of(status)
    assert 1 <= tuned < 32
    assert status["speculation"]["acceptanceRate"] > 0.5
    assert status["speculation"]["speedup"] > 0
    eventually(lambda: chat.policies() == [("adaptive", tuned, False)])
    assert chat.complete(ip).choices[0].message.content == answer.choices[0].message.content
    header, row = chat.kubectl("get", "specdep").splitlines()
    assert header.split() == ["NAME", "READY", "REPLICAS", "K", "ACCEPTANCE", "SPEEDUP", "KV", "PROBLEM", "AGE"]
    assert row.split()[:4] == ["chat", "True", "1", str(tuned)]

    chat.kubectl("scale", "specdep/chat", "--replicas=2")
    chat.until(lambda status: status["readyReplicas"] == 2)
    assert chat.policies() == [("adaptive", tuned, False)] * 2
    assert chat.processes() > processes
    processes = chat.processes()

    chat.apply(spec)
    with chart_values(cluster, "engine.image=specfleet-engine:next"):
        chat.patch(rollout={"maxSurge": 2})  # its observedGeneration shows that the new operator has made a pass
        status = chat.until(lambda status: True)
        assert (k_of(status), status["readyReplicas"], chat.processes()) == (tuned, 2, processes)
        assert len(chat.items("replicasets")) == 1

    chat.patch(speculation={"mode": "Fixed", "k": 3})
    eventually(lambda: chat.policies() == [("fixed", 3, False)] * 2)
    assert json.loads(chat.get("configmap/chat-policy")["data"]["policy"])["k"] == 3
    assert chat.processes() == processes
    chat.assert_one_event_for_each_decision()

    chat.kubectl("delete", "specdep/chat")
    eventually(lambda: not chat.items(KINDS, "-l", "specfleet.dev/deployment"))


def test_a_useless_draft_falls_back_and_a_probe_finds_when_it_suits(cluster, namespace, tiny):
    spec = on_cpu(tiny.target, tiny.useless_draft, replicas=2, speculation={"fallbackBelow": 0.1})
    chat = Resource(cluster, namespace, spec)
    chat.condition("Ready")
    ips = chat.ips()
    processes = chat.processes()

    with chat.traffic(ips):
        assert "is under fallbackBelow 0.1" in chat.decided("FallBack")
        eventually(lambda: chat.policies() == [("adaptive", 0, False), ("adaptive", 0, True)])
    assert k_of(chat.status) == 0
    chat.condition("Speculating", "False", "Fallback")
    chat.condition("Ready")

    # At this temperature the noise, which draft and target share, outweighs what the two disagree on.
    with chat.traffic(ips, temperature=2):
        assert "K 0 -> " in chat.decided("Resume")
        eventually(lambda: all(k > 0 and not probe for _, k, probe in chat.policies()))
    assert chat.processes() == processes

    hung = chat.pods()[0]
    kill(hung, signal.SIGSTOP)
    try:
        assert hung["metadata"]["name"] in chat.condition("MetricsAvailable", "False")["message"]
        chat.patch(speculation={"mode": "Disabled"})
        eventually(lambda: 'mode="disabled"' in metrics_page(ips[1]))
    finally:
        kill(hung, signal.SIGCONT)
    eventually(lambda: chat.policies() == [("disabled", 0, False)] * 2)
    chat.assert_one_event_for_each_decision()


@pytest.mark.full
def test_a_queue_scales_up_quiet_scales_down_and_a_stopping_pod_finishes_its_stream(cluster, namespace, tiny):
    autoscaling = {"maxReplicas": 2, "scaleDownDelay": "5s"}
    chat = Resource(cluster, namespace, on_cpu(tiny.target, autoscaling=autoscaling, batching={"maxSequences": 1}))
    chat.condition("Ready")

    with chat.traffic(chat.ips(), clients=5, max_tokens=60):
        assert "replicas 1 -> 2" in chat.decided("ScaleUp")
        chat.condition("ScalingLimited", reason="AtMaximum")
        chat.until(lambda status: status["readyReplicas"] == 2)
    assert "replicas 2 -> 1" in chat.decided("ScaleDown")
    eventually(lambda: len(chat.pods()) == 1)
    assert [decision["action"] for decision in chat.status["decisions"]] == ["ScaleUp", "ScaleDown"]
    chat.assert_one_event_for_each_decision()

    # Streams wait their turn in a batch of one, so the last is far from done when the pod is told to stop.
    (ip,) = chat.ips()
    options = {"max_tokens": 200, "stream": True, "stream_options": {"include_usage": True}}
    with ThreadPoolExecutor(6) as pool:
        streams = [pool.submit(chat.complete, ip, **options) for _ in range(6)]
        eventually(lambda: re.search(r"num_requests_waiting\{.*\} [345]", metrics_page(ip)))
        chat.kubectl("delete", "specdep/chat")
    assert [stream.result()[-1].usage.completion_tokens for stream in streams] == [200] * 6


@pytest.mark.full
def test_an_engine_that_cannot_start_stalls_with_its_own_message_until_corrected(cluster, namespace, tiny, tmp_path):
    typo = str(tmp_path / "no-such-$(SPECFLEET_CONTROL_TOKEN)")
    chat = Resource(cluster, namespace, on_cpu(tiny.target, hubTokenSecret="absent"))
    assert "absent" in chat.condition("Stalled", reason="ContainerCannotStart")["message"]

    chat.apply(on_cpu(typo))
    assert typo in chat.condition("Stalled", reason="EngineCannotStart")["message"]
    chat.condition("Reconciling", "False")

    chat.apply(on_cpu(tiny.target))
    chat.condition("Ready")
    chat.condition("Stalled", "False")
    assert chat.complete(chat.ips()[0]).usage.completion_tokens == 48


@pytest.mark.full
def test_the_idle_pod_stops_first_although_it_is_the_older(cluster, namespace, tiny):
    chat = Resource(cluster, namespace, on_cpu(tiny.target))
    chat.condition("Ready")
    (older,) = chat.ips()
    chat.patch(replicas=2)
    chat.until(lambda status: status["readyReplicas"] == 2)
    (younger,) = set(chat.ips()) - {older}
    with chat.traffic([younger], clients=4, max_tokens=200):
        eventually(lambda: re.search(r"num_requests_running\{.*\} [34]", metrics_page(younger)))
        chat.patch(replicas=1)
        eventually(lambda: len(chat.pods()) == 1)
    assert chat.ips() == [younger]
