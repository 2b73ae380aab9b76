"""Two operators, of which the leader hangs, is replaced or is killed."""

import signal

import pytest

from tests.support.deployment import (
    NO_PODS,
    OPERATOR,
    SYSTEM,
    Resource,
    alert,
    alert_token,
    chart_values,
    eventually,
    kill,
    leader,
    on_cpu,
    operator_metrics,
    operator_pods,
    post_alerts,
    wait_for_operator,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def two_operators(cluster):
    with chart_values(cluster, "operator.replicas=2", "operator.leaseDuration=8"):
        yield


def name_of(pod):
    return pod["metadata"]["name"]


def holder(cluster):
    return cluster.get("-n", SYSTEM, "lease/specfleet-operator")["spec"].get("holderIdentity")


@pytest.mark.full
def test_a_standby_does_nothing_until_the_leader_hangs_and_the_leader_then_stands_by(cluster, namespace):
    chat = Resource(cluster, namespace, NO_PODS)
    token = alert_token(cluster)
    chat.condition("Ready")
    first = leader(cluster)
    [second] = (pod for pod in operator_pods(cluster) if name_of(pod) != name_of(first))
    refusal = post_alerts(second, token, alert(namespace))
    assert (refusal.status_code, refusal.headers["Connection"]) == (503, "close")
    assert post_alerts(first, token, alert(namespace)).status_code == 200
    assert operator_metrics(second)["specfleet_operator_resources",] == 0

    kill(first, signal.SIGSTOP)
    try:
        chat.patch(replicas=1)
        chat.decided("ScaleUp")
        assert holder(cluster) == name_of(second)
    finally:
        kill(first, signal.SIGCONT)
    eventually(lambda: name_of(leader(cluster)) == name_of(second))

    def stands_by():
        found = operator_metrics(first)
        return (found["specfleet_operator_leader",], found["specfleet_operator_resources",]) == (0, 0)

    eventually(stands_by)  # the Service may have dropped it for its failed probes, before it saw the Lease
    assert post_alerts(second, token, alert(namespace, fingerprint="f2")).status_code == 200
    assert [alert["fingerprint"] for alert in chat.status["alerts"]] == ["f1", "f2"]
    chat.patch(replicas=0)
    assert "Restore" not in [decision["action"] for decision in chat.until(lambda status: True)["decisions"]]


@pytest.mark.full
def test_a_rolling_upgrade_completes_and_a_stopping_leader_hands_over_at_once(cluster, namespace):
    # With a Lease of an hour, only a release can pass the lead on in time.
    with chart_values(cluster, "operator.leaseDuration=3600"):
        eventually(lambda: holder(cluster) in map(name_of, operator_pods(cluster)))
        old = {name_of(pod) for pod in operator_pods(cluster)}
        cluster.kubectl("-n", SYSTEM, "rollout", "restart", OPERATOR)
        wait_for_operator(cluster)
        assert name_of(leader(cluster)) not in old
        Resource(cluster, namespace, NO_PODS).condition("Ready")


@pytest.mark.full
def test_kill_9_under_load_drops_no_request_and_the_successor_carries_on(cluster, namespace, tiny):
    spec = {
        "speculation": {"k": 32, "maxK": 32, "fallbackBelow": 0},
        "autoscaling": {"maxReplicas": 2, "scaleDownDelay": "1h"},
    }
    chat = Resource(cluster, namespace, on_cpu(tiny.target, tiny.draft, **spec))
    chat.condition("Ready")
    # Two replicas and a lower K are now known to the status alone: the spec says 1 and 32.
    chat.patch(autoscaling={"minReplicas": 2})
    chat.until(lambda status: status["readyReplicas"] == 2)
    chat.patch(autoscaling={"minReplicas": 1})
    ips = chat.ips()
    processes = chat.processes()

    with chat.traffic(ips, clients=2, stream=True) as answers:
        chat.until(lambda status: status["speculation"]["k"] < 32)
        # The first is restarted in its pod. The second pod goes for good, so the standby waits for the Lease to lapse.
        for surge, for_good in ((2, False), (3, True)):
            victim = leader(cluster)
            kill(victim)
            before = chat.status
            served = len(answers)
            if for_good:
                cluster.kubectl("-n", SYSTEM, "delete", "pod", name_of(victim), "--wait=false")
            chat.patch(rollout={"maxSurge": surge})
            after = chat.until(lambda status: True)
            eventually(lambda served=served: len(answers) > served + 4)

            k = before["speculation"]["k"]
            since = [decision for decision in after["decisions"] if decision not in before["decisions"]]
            # The successor may go on tuning, but only from where its predecessor stopped.
            assert f"K {k} -> " in since[0]["reason"] if since else after["speculation"]["k"] == k
            assert (after["readyReplicas"], chat.get("deployment/chat")["spec"]["replicas"]) == (2, 2)
            assert chat.processes() == processes
        assert name_of(leader(cluster)) != name_of(victim)
    assert {answer[-1].choices[0].finish_reason for answer in answers} == {"length"}
    wait_for_operator(cluster)
