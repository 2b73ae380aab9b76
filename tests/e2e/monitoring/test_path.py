"""Real engines, the operator, Prometheus and Alertmanager, with the chart's own rules and route."""

import json
import socket
from ipaddress import ip_address

import httpx
import psutil
import pytest
from typer.testing import CliRunner

from specfleet_cli.cluster.monitoring.servers import MONITORS
from specfleet_cli.main import app
from tests.support.deployment import Resource, eventually, on_cpu
from tests.support.monitoring import empty_queries, firing, prometheus_api, query

pytestmark = pytest.mark.slow


@pytest.mark.full
def test_an_alert_adds_a_replica_which_goes_when_it_resolves_and_the_dashboard_shows_it(cluster, namespace, tiny):
    autoscaling = {"maxReplicas": 2, "scaleDownDelay": "5s"}
    slo = {"timeToFirstToken": "0.001ms", "timePerOutputToken": "5s"}
    # A long prompt in small chunks, so that the first token comes later than the first bucket's 10 ms.
    fields = {"autoscaling": autoscaling, "slo": slo, "batching": {"maxSequences": 2, "maxTokens": 16}}
    chat = Resource(cluster, namespace, on_cpu(tiny.target, tiny.draft, **fields))
    chat.condition("Ready", timeout=180)

    # One client makes no queue, so the operator's own scaling sees nothing that a replica would mend.
    with chat.traffic(chat.ips(), max_tokens=16, padding="." * 80):
        assert "alert SpecfleetSlowFirstToken" in chat.decided("ScaleUp")
        status = chat.until(lambda status: status["readyReplicas"] == 2, timeout=180)
        assert firing(status) == {("SpecfleetSlowFirstToken", "scale-up")}
        assert all(chat.complete(ip).usage.completion_tokens == 48 for ip in chat.ips())
        eventually(lambda: len(query(cluster, f'up{{namespace="{namespace}"}} == 1')) == 2)
        eventually(lambda: not empty_queries(cluster, namespace), explain=lambda: empty_queries(cluster, namespace))

    chat.until(lambda status: not firing(status))  # far sooner than the alert would expire
    assert "replicas 2 -> 1" in chat.decided("ScaleDown")
    eventually(lambda: len(chat.pods()) == 1)


def test_a_fallback_alert_rests_the_draft_and_resolves_when_the_spec_accepts_the_rate(cluster, namespace, tiny):
    # Under Adaptive from the start, the operator would fall back before the alert fired.
    chat = Resource(cluster, namespace, on_cpu(tiny.target, tiny.useless_draft, speculation={"mode": "Fixed"}))
    chat.condition("Ready", timeout=180)
    with chat.traffic(chat.ips()):
        assert "SpecfleetLowAcceptance is firing" in chat.decided("Alert")
        chat.patch(speculation={"mode": "Adaptive"})
        assert "an alert asks for fallback" in chat.condition("Speculating", "False", "Fallback")["message"]
        eventually(lambda: chat.policies() == [("adaptive", 0, True)])
        chat.patch(speculation={"fallbackBelow": 0})
        chat.until(lambda status: not firing(status))
        assert "K 0 -> " in chat.decided("Resume")


def test_a_pod_with_an_address_outside_the_clusters_range_is_not_scraped(cluster, namespace):
    labels = {"specfleet.dev/deployment": "chat", "app.kubernetes.io/component": "engine"}
    with socket.create_server(("127.0.0.1", 0)) as ours:
        port = ours.getsockname()[1]
        container = {"name": "engine", "image": "none", "ports": [{"name": "http", "containerPort": port}]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "stray", "labels": labels}}
        pod["spec"] = {"schedulerName": "none", "containers": [container]}
        cluster.kubectl("-n", namespace, "create", "-f", "-", input=json.dumps(pod))
        status = json.dumps({"status": {"podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]}})
        cluster.kubectl("-n", namespace, "patch", "pod/stray", "--subresource=status", "--type=merge", "-p", status)

        def addresses(state):
            return {found["discoveredLabels"]["__address__"] for found in prometheus_api(cluster, "targets")[state]}

        eventually(lambda: f"127.0.0.1:{port}" in addresses("droppedTargets"))
        assert f"127.0.0.1:{port}" not in addresses("activeTargets")


@pytest.mark.full
def test_up_again_keeps_the_addresses_and_restarts_only_what_changed(cluster):
    def up(*args):
        result = CliRunner().invoke(app, ["cluster", "up", "--dir", str(cluster.dir), *args])
        assert result.exit_code == 0, result.output
        assert f"Prometheus:    {urls['prometheus']}" in result.output
        return {name: cluster.local.processes.pid(name) for name in MONITORS}

    def rules():
        return {rule["name"] for group in prometheus_api(cluster, "rules")["groups"] for rule in group["rules"]}

    urls = cluster.local.monitoring.urls()
    before = {name: cluster.local.processes.pid(name) for name in MONITORS}
    for pid in before.values():
        listening = [c.laddr.ip for c in psutil.Process(pid).net_connections() if c.status in ("LISTEN", "NONE")]
        assert listening and all(ip_address(address).is_loopback for address in listening)
    assert up("--monitoring") == before
    assert "SpecfleetIdleGPUs" in rules()

    after = up("--set=monitoring.rules.alerts.idleGpus.enabled=false")
    assert [name for name in MONITORS if after[name] != before[name]] == ["prometheus"]
    assert "SpecfleetIdleGPUs" not in rules()

    cluster.local.processes.stop("alertmanager")
    again = up()
    assert [name for name in MONITORS if again[name] != after[name]] == ["alertmanager"]
    assert cluster.local.monitoring.is_ready()


def test_the_relay_adds_no_token_of_its_own(cluster):
    url = f"{cluster.local.monitoring.urls()['alert-relay']}/alerts"
    assert httpx.post(url, json={"alerts": []}, timeout=30, trust_env=False).status_code == 401
