"""The operator's /alerts and /metrics, as the chart installs them."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.deployment import (
    NO_PODS,
    SYSTEM,
    Resource,
    alert,
    alert_token,
    chart_values,
    eventually,
    leader,
    operator_metrics,
    post_alerts,
)
from tests.support.mutations import damaged, mutated, seeded

pytestmark = pytest.mark.slow

LATER = "2026-01-01T11:00:00.123Z"


@pytest.fixture
def post(cluster):
    return partial(post_alerts, leader(cluster), alert_token(cluster))


@pytest.fixture
def chat(cluster, namespace):
    chat = Resource(cluster, namespace, NO_PODS)
    chat.condition("Ready")
    return chat


def stored(chat):
    return [(alert["fingerprint"], alert["resolved"]) for alert in chat.status.get("alerts", [])]


@pytest.mark.full
def test_an_alert_sent_twice_late_or_out_of_order_has_one_effect_and_expires(cluster, namespace):
    # With an hour between passes, only the alert itself can have woken the loop.
    with chart_values(cluster, "operator.interval=3600"):
        post = partial(post_alerts, leader(cluster), alert_token(cluster))
        chat = Resource(cluster, namespace, NO_PODS | {"draft": {"model": "org/draft"}})
        chat.condition("Ready")
        fallback = partial(alert, namespace, specfleet_action="fallback")
        for _ in range(2):
            assert post(fallback()).json() == {"accepted": 1, "ignored": 0}
            assert stored(chat) == [("f1", False)]
            chat.decided("FallBack")
        for message in (fallback(status="resolved"), fallback()):
            assert post(message).status_code == 200
            assert stored(chat) == [("f1", True)]
        assert post(fallback(began=LATER), fallback(status="resolved")).status_code == 200
        assert stored(chat) == [("f1", False)]

    with chart_values(cluster, "alerts.expiry=5s"):
        other = Resource(cluster, namespace, NO_PODS | {"draft": {"model": "org/draft"}}, "other")
        other.condition("Ready")
        assert post_alerts(leader(cluster), alert_token(cluster), *[fallback("other")] * 2).status_code == 200
        other.until(lambda status: status["decisions"] and "alerts" not in status and status["speculation"]["k"])
        assert [decision["action"] for decision in other.status["decisions"]] == ["FallBack", "Resume"]
    assert stored(chat) == [("f1", False)]


def test_an_alerts_name_stays_on_one_line(chat, post):
    assert post(alert(chat.namespace, alertname="Größe\r\nERROR\x1b[2J")).status_code == 200
    assert chat.status["alerts"][0]["name"] == "Größe  ERROR [2J"


def test_no_alert_is_lost_to_the_loop_or_to_another_request(chat, post):
    def edit():
        for surge in range(2, 12):
            chat.patch(rollout={"maxSurge": surge})

    names = [f"f{number:02}" for number in range(24)]
    with ThreadPoolExecutor(5) as pool:
        editing = pool.submit(edit)
        codes = [*pool.map(lambda name: post(alert(chat.namespace, fingerprint=name)).status_code, names)]
        editing.result()
    chat.until(lambda status: True)
    assert codes == [200] * 24
    assert stored(chat) == [(name, False) for name in names]


def test_a_bad_request_is_refused_with_the_cause_and_spoils_no_good_alert(cluster, chat, post):
    good = alert(chat.namespace)
    pod = leader(cluster)
    for token in (None, "wrong", alert_token(cluster)[:-1]):
        assert post_alerts(pod, token, good).status_code == 401
    refused = [
        (post(content=b""), 400, "JSON"),
        (post(content=b"\xff\xfe"), 400, "JSON"),
        (post(content="[" * 100_000), 400, "JSON"),
        (post(content="{}"), 400, "alerts"),
        (post(good | {"startsAt": "soon"}), 400, "alerts.0.startsAt"),
        (post(good | {"startsAt": "0001-01-01T00:00:00+01:00"}), 400, "alerts.0.startsAt"),
        (post(good | {"fingerprint": "f" * 129}), 400, "128"),
        (post(good | {"annotations": {"text": "x" * (1 << 20)}}), 413, "1 MiB"),
        (post(alert(chat.namespace, specfleet_action="scale")), 422, "scale-up, fallback, reduce-k"),
        (post(alert(chat.namespace, name="")), 422, "speculativedeployment"),
        (post(alert(chat.namespace, name="chat/status")), 422, "speculativedeployment"),
    ]
    for answer, code, cause in refused:
        assert (answer.status_code, cause in answer.json()["error"]) == (code, True), answer.text
    unrelated = alert(chat.namespace, specfleet_action=""), alert(chat.namespace, "deleted")
    assert post(*unrelated).json() == {"accepted": 0, "ignored": 2}
    assert stored(chat) == []

    assert post(alert(chat.namespace, specfleet_action="scale", fingerprint="f2"), good).status_code == 422
    assert stored(chat) == [("f1", False)]
    assert operator_metrics(pod)["specfleet_operator_alert_requests_total", "401"] >= 3


def test_a_body_of_nothing_but_faults_takes_little_memory(cluster, post):
    process = Path("/proc", leader(cluster)["metadata"]["annotations"]["specfleet.dev/pid"])

    def peak_mib():
        return int((process / "status").read_text().partition("VmHWM:")[2].split()[0]) >> 10

    (process / "clear_refs").write_text("5")  # the peak starts again from the present size
    before = peak_mib()
    labels = dict.fromkeys(map("{:x}".format, range(100_000)), 1)
    for alerts, cause in (
        ([{}] * 340_000, "alerts.0.status"),
        ([alert("a") | {"labels": labels}], "alerts.0.labels.0"),
    ):
        reply = post(content=json.dumps({"alerts": alerts}, separators=",:"))
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text
    assert peak_mib() - before < 60


@pytest.mark.full
def test_stalled_bodies_hold_up_only_their_own_token_and_are_given_up(cluster, chat, post):
    pod = leader(cluster)
    key = f"namespace.{chat.namespace}"
    cluster.kubectl(
        "-n", SYSTEM, "patch", "secret", "specfleet-alerts", "-p", json.dumps({"stringData": {key: "slow"}})
    )
    slow = partial(post_alerts, pod, "slow", alert(chat.namespace))
    eventually(lambda: slow().status_code == 200)
    head = b"POST /alerts HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer slow\r\nContent-Length: 1048576\r\n\r\n{"
    with ExitStack() as stack:
        uploads = [stack.enter_context(socket.create_connection((pod["status"]["podIP"], 8080), 60)) for _ in range(4)]
        for upload in uploads:
            upload.sendall(head)
        assert post(alert(chat.namespace)).status_code == 200
        assert "over 4 MiB" in slow().text
        for upload in uploads:
            assert upload.recv(12) == b"HTTP/1.1 503"
    assert slow().status_code == 200
    cluster.kubectl("-n", SYSTEM, "patch", "secret", "specfleet-alerts", "-p", json.dumps({"data": {key: None}}))


def test_a_token_can_be_limited_to_one_namespace_and_withdrawn(cluster, chat):
    def set_token(data):
        cluster.kubectl("-n", SYSTEM, "patch", "secret", "specfleet-alerts", "-p", json.dumps(data))

    key = f"namespace.{chat.namespace}"
    post = partial(post_alerts, leader(cluster), "of-one-team")
    set_token({"stringData": {key: "\ufeffof-one-team\r\n"}})
    eventually(lambda: post(alert(chat.namespace)).status_code == 200)
    assert stored(chat) == [("f1", False)]
    assert post(alert("default")).status_code == 403
    set_token({"data": {key: None}})
    eventually(lambda: post(alert(chat.namespace)).status_code == 401)


def test_the_metrics_follow_a_resource_and_end_with_it(cluster, namespace):
    spec = {"replicas": 2, "draft": {"model": "org/draft"}, "slo": {"timeToFirstToken": "150ms"}}
    chat = Resource(cluster, namespace, NO_PODS | spec)
    pod = leader(cluster)
    chat.until(lambda status: True)
    chat.patch(replicas=3)
    chat.until(lambda status: status["replicas"] == 3)

    def of_resource():
        found = operator_metrics(pod).items()
        return {
            (key[0], *sorted(set(key[1:]) - {namespace, "chat"})): value for key, value in found if namespace in key
        }

    expected = {
        ("specfleet_deployment_replicas",): 3,
        ("specfleet_deployment_ready_replicas",): 0,
        ("specfleet_deployment_desired_replicas",): 3,
        ("specfleet_deployment_k",): 4,
        ("specfleet_deployment_fallback_below",): 0.25,
        ("specfleet_deployment_slo_seconds", "time_to_first_token"): 0.15,
        ("specfleet_deployment_condition", "Ready", "Unschedulable"): 0,
        ("specfleet_deployment_condition", "AsExpected", "Stalled"): 0,
        ("specfleet_deployment_condition", "Degraded", "Unschedulable"): 1,
        ("specfleet_deployment_decisions_total", "ScaleUp"): 1,
    }
    eventually(lambda: of_resource() == expected, explain=of_resource)
    found = operator_metrics(pod)
    assert found["specfleet_operator_leader",] == 1
    assert found["specfleet_operator_writes_total", "Deployment"] >= 2
    assert found["specfleet_operator_passes_total", "ok"] >= 2
    for name in ("resources", "oldest_pass_age_seconds", "pass_seconds_count", "pass_lateness_seconds_count"):
        assert found[f"specfleet_operator_{name}",] > 0
    chat.kubectl("delete", "specdep/chat")
    eventually(lambda: not of_resource())


@pytest.mark.full
@seeded(150)
@given(data=st.data())
def test_no_body_gets_a_5xx(post, chat, namespace, data):
    body = {"version": "4", "alerts": [alert(namespace), alert(namespace, status="resolved", fingerprint="")]}
    reply = post(content=data.draw(mutated(body).map(json.dumps) | damaged(json.dumps(body).encode())))
    assert reply.status_code in (200, 400, 422), reply.text
