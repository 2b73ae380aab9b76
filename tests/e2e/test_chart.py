"""`helm install`, `upgrade` and `uninstall`, on a cluster of their own."""

import json
import shutil
import subprocess

import pytest
import yaml
from typer.testing import CliRunner

from specfleet_cli.main import app
from specfleet_operator.main import Options
from specfleet_operator.validation.allowlist import Allowlist
from tests.support.cluster import running_cluster
from tests.support.deployment import (
    NO_PODS,
    SYSTEM,
    Resource,
    alert,
    alert_token,
    eventually,
    leader,
    on_cpu,
    post_alerts,
)
from tests.support.endpoint_resource import EndpointResource
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

CHART = ROOT / "charts/specfleet"

CRD = "crd/speculativedeployments.specfleet.dev"
CRDS = (CRD, "crd/speculativeendpoints.specfleet.dev")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("bare"), operator=False) as cluster:
        cluster.kubectl("create", "namespace", SYSTEM)
        cluster.kubectl("label", "namespace", SYSTEM, "pod-security.kubernetes.io/enforce=restricted")
        yield cluster


def helm(cluster, *args, check=True):
    done = subprocess.run([cluster.local.layout.helm, *map(str, args)], capture_output=True, text=True, timeout=200)
    assert bool(done.returncode) != check, done.stderr
    return done.stdout if check else done.stderr


def deploy(cluster, *values, verb="install", chart=CHART, release="specfleet", namespace=SYSTEM):
    helm(
        cluster,
        *verb.split(),
        release,
        chart,
        "-n",
        namespace,
        *(f"--set={v}" for v in ("operator.interval=1", *values)),
    )
    cluster.kubectl("wait", CRD, "--for=condition=Established")
    cluster.kubectl("-n", namespace, "rollout", "status", f"deployment/{release}-operator", "--timeout=120s")


def rendered(cluster, *values, flags=()):
    text = helm(cluster, "template", "specfleet", CHART, *flags, *(f"--set={value}" for value in values))
    return {item["kind"]: item for item in yaml.safe_load_all(text) if item}


@pytest.fixture
def older_chart(tmp_path):
    """The chart with another engine image, and a CRD that lacks a field."""
    chart = shutil.copytree(CHART, tmp_path / "older")
    for name, present, older in (
        ("values.yaml", "specfleet-engine:", "older-engine:"),
        ("templates/crd.yaml", "timeToFirstToken", "olderField"),
    ):
        (chart / name).write_text((chart / name).read_text().replace(present, older))
    return chart


@pytest.mark.full
def test_an_upgrade_and_an_uninstall_disturb_no_engine(cluster, namespace, tiny, older_chart):
    deploy(cluster, chart=older_chart)
    spec = on_cpu(tiny.target, tiny.draft, speculation={"k": 32, "maxK": 32})
    chat = Resource(cluster, namespace, spec)
    chat.condition("Ready")
    with chat.traffic(chat.ips()):
        chat.decided("LowerK")
    chat.patch(control="Advisory")  # K holds, whatever the operator makes of the measurements
    chat.until(lambda status: chat.policies() == [("adaptive", status["speculation"]["k"], False)])
    assert "timeToFirstToken" not in json.dumps(cluster.get(CRD))

    def engines():
        status = chat.until(lambda status: True)
        return chat.processes(), chat.policies(), status["speculation"]["k"], len(chat.items("replicasets"))

    before = engines()
    deploy(cluster, verb="upgrade --reuse-values")
    assert "timeToFirstToken" in json.dumps(cluster.get(CRD))
    assert "--engine-image=older-engine:" in json.dumps(leader(cluster))
    chat.patch(rollout={"maxSurge": 2})  # the operator must be at work to observe it
    assert engines() == before

    deploy(cluster, verb="upgrade --reset-then-reuse-values")
    assert "--engine-image=older-engine:" not in json.dumps(leader(cluster))
    chat.patch(slo={"timeToFirstToken": "2s"})
    assert chat.get("specdep/chat")["spec"]["slo"] == {"timeToFirstToken": "2s"}
    assert engines() == before
    assert "Restore" not in [decision["action"] for decision in chat.status["decisions"]]

    token = alert_token(cluster)
    deploy(cluster, "operator.replicas=2", "networkPolicy.enabled=true", verb="upgrade")
    eventually(lambda: post_alerts(leader(cluster), token, alert(namespace)).status_code == 200)
    assert cluster.get("-n", SYSTEM, "networkpolicy/specfleet-operator")["spec"]["ingress"][0]["from"]

    helm(cluster, "uninstall", "specfleet", "-n", SYSTEM)
    kinds = "pods,services,secrets,networkpolicies,roles,clusterroles,clusterrolebindings"
    eventually(lambda: not cluster.get(kinds, "-A", "-l", "app.kubernetes.io/instance=specfleet")["items"])
    assert engines() == before
    assert chat.complete(chat.ips()[0]).usage.completion_tokens == 48

    deploy(cluster)
    chat.patch(slo=None)
    assert engines() == before
    helm(cluster, "uninstall", "specfleet", "-n", SYSTEM)


@pytest.mark.full
def test_releases_for_one_namespace_each_have_no_rights_elsewhere(cluster, namespace):
    cluster.kubectl("delete", *CRDS, "--ignore-not-found")
    deploy(cluster, f"operator.watchNamespace={namespace}", release="team")
    ours = Resource(cluster, namespace, NO_PODS)
    theirs = Resource(cluster, "default", NO_PODS)
    ours.condition("Ready")
    EndpointResource(cluster, namespace, {}).until(
        lambda status: status["deployments"] == ["chat"] and status.get("url")
    )
    assert theirs.status == {"observedGeneration": -1}
    pod = leader(cluster, release="team")
    token = alert_token(cluster, release="team")
    assert post_alerts(pod, token, alert(namespace)).status_code == 200
    assert "does not watch" in post_alerts(pod, token, alert("default")).json()["error"]
    assert not cluster.get("clusterroles,clusterrolebindings", "-l", "app.kubernetes.io/instance=team")["items"]
    for where, request in [("default", "list specdep"), ("default", "get secrets"), (SYSTEM, "get secrets/other")]:
        account = f"--as=system:serviceaccount:{SYSTEM}:team-operator"
        assert cluster.kubectl("auth", "can-i", "-n", where, *request.split(), account, check=False).startswith("no")

    second = {"release": "second", "namespace": "default"}
    deploy(cluster, "operator.watchNamespace=default", "crd.install=false", "alerts.enabled=false", **second)
    theirs.condition("Ready")
    assert post_alerts(leader(cluster, **second), token, alert("default")).status_code == 404
    helm(cluster, "uninstall", "second", "-n", "default")
    helm(cluster, "uninstall", "team", "-n", SYSTEM)
    cluster.kubectl("delete", *CRDS)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("operator.replica=2", "replica"),
        ("operator.interval=0", "interval"),
        ("operator.interval=5s", "interval"),
        ("operator.watchNamespace=a_b", "watchNamespace"),
        ("engine.allowedImages=one", "allowedImages"),
        ("operator.podLabels.inject=true", "podLabels"),
        ("alerts.expiry=0s", "expiry"),
        ("monitoring.rules.alerts.kvNearFull.threshold=90.5", "threshold"),
    ],
)
def test_a_bad_value_is_refused_by_name(cluster, value, complaint):
    answer = helm(cluster, "template", CHART, f"--set={value}", check=False)
    assert "schema" in answer
    assert complaint in answer


def test_values_reach_the_operator(cluster, monkeypatch):
    lists = {name: (f"{name}-*", "x") for name in vars(Allowlist()) if name != "spillover_hosts"}
    values = [f"engine.allowed{name.title().replace('_', '')}={{{','.join(both)}}}" for name, both in lists.items()]
    values += ["engine.allowedImages={x-*}", "operator.interval=0.5", "alerts.tokenSecret=mine", "alerts.expiry=2m"]
    lists["spillover_hosts"] = ("*.example.com", "[::1]:8000")
    values.append("endpoint.allowedSpilloverHosts={*.example.com,[::1]:8000}")
    made = rendered(
        cluster, *values, "operator.leaseDuration=9", "operator.watchNamespace=team", "operator.nodeSelector.a=b"
    )
    pod = made["Deployment"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    calls = []

    async def run(kubeconfig, images, *, interval_s, host, port, options):
        calls.append((images, interval_s, options))

    monkeypatch.setattr("specfleet_operator.main.run", run)
    env = {variable["name"]: variable.get("value", "pod") for variable in container["env"]}
    assert CliRunner().invoke(app, ["operator", *container["args"]], env=env).exit_code == 0
    [(images, interval, options)] = calls
    assert (images.allowed, interval) == (("x-*",), 0.5)
    assert options == Options(
        "team", Allowlist(**lists), ("default", "specfleet-operator"), 9, "pod", ("default", "mine"), 120
    )
    assert pod["nodeSelector"] == {"a": "b"}
    assert not made.keys() & {"Secret", "NetworkPolicy"}


def test_a_network_policy_with_no_peers_admits_nobody(cluster):
    made = rendered(cluster, "networkPolicy.enabled=true", flags=["--set-json=networkPolicy.from=[]"])
    spec = made["NetworkPolicy"]["spec"]
    assert (spec["policyTypes"], spec.get("ingress")) == (["Ingress"], None)
