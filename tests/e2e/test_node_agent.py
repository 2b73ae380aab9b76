"""The node agent, seen through the real API server."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import time
import venv
from ipaddress import ip_address, ip_network
from pathlib import Path

import aiohttp
import psutil
import pytest
import yaml

from specfleet_cli.cluster.agent import sandbox
from specfleet_cli.cluster.agent.api import Api
from specfleet_cli.cluster.credentials import admin_tls, server_url
from specfleet_cli.cluster.paths import ClusterError, ClusterPaths
from specfleet_cli.cluster.processes import identity
from tests.support.cli import eventually

pytestmark = pytest.mark.slow

IDLE = ["sleep", "600"]
SERVE_FILES = ["sh", "-c", 'exec python -m http.server --bind "$SPECFLEET_HOST" 8000']
WEB = [{"name": "web", "containerPort": 8000}]
QUICK = {"periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": 10}


class Pods:
    """Creates and watches plain pods of one container in a test's namespace."""

    def __init__(self, cluster, namespace):
        self.cluster = cluster
        self.namespace = namespace

    def kubectl(self, *args, **options):
        return self.cluster.kubectl("-n", self.namespace, *args, **options)

    def create(self, name, command, spec=None, **container):
        containers = [{"name": "main", "image": "unused", "command": command, **container}]
        metadata = {"name": name, "labels": {"tier": "gold"}}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": containers}}
        pod["spec"] |= spec or {}
        path = f"/api/v1/namespaces/{self.namespace}/pods"
        self.cluster.request("POST", path, params={"fieldValidation": "Strict"}, json=pod)

    def get(self, name):
        return self.cluster.get("-n", self.namespace, "pod", name)

    def container(self, name, holds):
        def check():
            statuses = self.get(name)["status"].get("containerStatuses")
            return statuses and holds(statuses[0]) and statuses[0]

        return eventually(check)

    def pid(self, name):
        self.container(name, lambda status: "running" in status["state"])
        return int(self.get(name)["metadata"]["annotations"]["specfleet.dev/pid"])

    def output(self, name, command, spec=None, **container):
        self.create(name, command, {"restartPolicy": "Never", **(spec or {})}, **container)
        self.container(name, lambda status: "terminated" in status["state"])
        return self.kubectl("logs", name)

    def env(self, name, spec=None, **container):
        show = ["python", "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
        return json.loads(self.output(name, show, spec, **container))


@pytest.fixture
def pods(cluster, namespace):
    return Pods(cluster, namespace)


def waiting(reason):
    return lambda status: status["state"].get("waiting", {}).get("reason") == reason


def test_variables_come_from_every_source(pods):
    pods.kubectl("create", "configmap", "plain", "--from-literal=colour=grün $(A)", "--from-literal=SIZE=9")
    pods.kubectl("create", "secret", "generic", "hidden", "--from-literal=word=s3cret")
    env = pods.env(
        "env",
        envFrom=[{"configMapRef": {"name": "plain"}, "prefix": "X_"}, {"secretRef": {"name": "no", "optional": True}}],
        env=[
            {"name": "A", "value": "one"},
            {"name": "B", "value": "$(A) $$(A) $(LATER) $(X_SIZE)"},
            {"name": "LATER", "valueFrom": {"configMapKeyRef": {"name": "plain", "key": "colour"}}},
            {"name": "WORD", "valueFrom": {"secretKeyRef": {"name": "hidden", "key": "word"}}},
            {"name": "NONE", "valueFrom": {"secretKeyRef": {"name": "hidden", "key": "no", "optional": True}}},
            {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": "TIER", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['tier']"}}},
        ],
    )
    status = pods.get("env")["status"]
    assert [env[name] for name in ("B", "LATER", "WORD", "TIER")] == [
        "one $(A) $(LATER) 9",
        "grün $(A)",
        "s3cret",
        "gold",
    ]
    assert env["IP"] == env["SPECFLEET_HOST"] == status["podIP"]
    assert "NONE" not in env
    assert status["phase"] == "Succeeded"
    assert pods.output("args", ["echo"], args=["$(A)", "$$(A)"], env=[{"name": "A", "value": "1"}]) == "1 $(A)\n"


def test_a_pod_waits_for_its_secret(pods):
    pods.create("late", IDLE, env=[{"name": "A", "valueFrom": {"secretKeyRef": {"name": "soon", "key": "a"}}}])
    assert "soon" in pods.container("late", waiting("CreateContainerConfigError"))["state"]["waiting"]["message"]
    pods.kubectl("create", "secret", "generic", "soon", "--from-literal=a=1")
    assert psutil.Process(pods.pid("late")).environ()["A"] == "1"


def test_specfleet_is_found_under_any_path(pods):
    assert "cluster" in pods.output("help", ["specfleet", "--help"], env=[{"name": "PATH", "value": "/nowhere"}])


def test_the_hosts_model_cache_replaces_one_in_an_empty_dir(pods):
    from huggingface_hub.constants import HF_HOME

    env = pods.env(
        "cache",
        {"volumes": [{"name": "cache", "emptyDir": {}}]},
        volumeMounts=[{"name": "cache", "mountPath": "/cache"}],
        env=[{"name": "HF_HOME", "value": "/cache/hub"}],
    )
    assert env["HF_HOME"] == HF_HOME


def test_paths_in_arguments_and_variables_lead_into_the_mounted_folders(pods, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/file").write_text("from the host")
    volumes = [{"name": "host", "hostPath": {"path": str(tmp_path)}}, {"name": "empty", "emptyDir": {}}]
    mounts = [{"name": "host", "mountPath": "/data", "subPath": "inner"}, {"name": "empty", "mountPath": "/data/tmp"}]
    script = 'cp "${1#--from=}" "$COPY" && cat "$COPY" && echo " $2"'
    printed = pods.output(
        "mounts",
        ["sh", "-c", script, "sh", "--from=/data/file", "/database"],
        {"volumes": volumes},
        volumeMounts=mounts,
        env=[{"name": "COPY", "value": "/data/tmp/copy"}],
    )
    assert printed == "from the host /database\n"
    assert [path.name for path in (tmp_path / "inner").iterdir()] == ["file"]


def test_a_mounted_secret_is_refreshed_when_its_pod_changes(pods):
    pods.kubectl("create", "secret", "generic", "keys", "--from-literal=word=first", "--from-literal=other=hidden")
    volumes = [{"name": "keys", "secret": {"secretName": "keys", "items": [{"key": "word", "path": "file"}]}}]
    script = 'while sleep 0.1; do echo "$(ls "$0") $(cat "$0/file")"; done'
    mounts = [{"name": "keys", "mountPath": "/etc/keys"}]
    pods.create("reader", ["sh", "-c", script, "/etc/keys"], {"volumes": volumes}, volumeMounts=mounts)
    pods.pid("reader")
    eventually(lambda: pods.kubectl("logs", "reader"))
    pods.kubectl("patch", "secret", "keys", "-p", json.dumps({"stringData": {"word": "second"}}))
    pods.kubectl("annotate", "pod", "reader", "refresh=now")
    eventually(lambda: "second" in pods.kubectl("logs", "reader"), 45)  # sooner than the refresh of each minute
    assert set(pods.kubectl("logs", "reader").splitlines()) == {"file first", "file second"}


def test_a_config_map_is_mounted_and_found_by_a_path_in_json(pods):
    pods.kubectl("create", "configmap", "code", "--from-literal=one=first", "--from-literal=two=second")
    volumes = [{"name": "code", "configMap": {"name": "code", "items": [{"key": "two", "path": "package/file"}]}}]
    script = (
        "import json, os, sys; print(open(json.loads(sys.argv[1].partition('=')[2])['model']).read(), os.listdir())"
    )
    printed = pods.output(
        "code",
        ["python", "-c", script, '--config={"model": "/opt/code/package/file"}'],
        {"volumes": volumes},
        volumeMounts=[{"name": "code", "mountPath": "/opt/code"}],
        workingDir="/opt/code",
    )
    assert printed == "second ['package']\n"


def test_a_pod_of_vllms_image_waits_for_an_environment_and_then_listens_only_at_its_address(pods, cluster, tmp_path):
    script = "import socket, sys; print(sys.prefix, socket.create_server(('0.0.0.0', 0)).getsockname()[0])"
    pods.create("vllm", ["python3", "-c", script], {"restartPolicy": "Never"}, image="vllm/vllm-openai:any")
    assert "--vllm-env" in pods.container("vllm", waiting("CreateContainerConfigError"))["state"]["waiting"]["message"]
    venv.create(tmp_path, symlinks=True)
    with pytest.raises(ClusterError, match="does not hold vLLM"):
        cluster.local.up(operator=False, vllm_env=tmp_path)
    (tmp_path / "bin/vllm").touch()
    cluster.local.up(operator=False, vllm_env=tmp_path)
    try:
        pods.container("vllm", lambda status: "terminated" in status["state"])
    finally:
        cluster.local.layout.vllm_env.unlink()
    assert pods.kubectl("logs", "vllm").split() == [str(tmp_path), pods.get("vllm")["status"]["podIP"]]


def test_a_pod_waits_for_a_host_folder_that_must_exist(pods, tmp_path):
    volumes = [{"name": "host", "hostPath": {"path": str(tmp_path / "later"), "type": "Directory"}}]
    pods.create("folder", IDLE, {"volumes": volumes}, volumeMounts=[{"name": "host", "mountPath": "/data"}])
    assert "later" in pods.container("folder", waiting("CreateContainerConfigError"))["state"]["waiting"]["message"]
    (tmp_path / "later").mkdir()
    assert pods.pid("folder")


def test_a_pod_has_its_own_accounts_rights_or_none(pods, cluster):
    def as_pod(*args):
        command = [cluster.local.layout.kubectl, f"--kubeconfig={env['KUBECONFIG']}", *args]
        return subprocess.run(command, capture_output=True, text=True)

    pods.create("account", IDLE)
    env = psutil.Process(pods.pid("account")).environ()
    assert f"system:serviceaccount:{pods.namespace}:default" in as_pod("auth", "whoami").stdout
    assert "Forbidden" in as_pod("get", "secrets").stderr

    bare = pods.env("bare", {"automountServiceAccountToken": False})
    assert not [name for name in bare if name.startswith("KUBE")]
    assert bare["HOME"] != str(Path.home())


async def test_a_token_is_renewed(pods, cluster, tmp_path):
    pods.create("account", IDLE)
    pod = pods.get("account")
    layout = ClusterPaths(tmp_path)
    layout.state.mkdir()
    layout.pki.symlink_to(cluster.local.layout.pki)
    server = server_url(cluster.local.layout)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=admin_tls(layout))) as session:
        box = sandbox.Sandbox(sandbox.Host(Api(server, session), layout, None, {}), pod, "127.0.0.1")
        config = Path((await box.prepare_environment(pod["spec"]["containers"][0]))["KUBECONFIG"])
        token = Path(yaml.safe_load(config.read_text())["users"][0]["user"]["tokenFile"])
        first = token.read_text()
        renewal = asyncio.create_task(box.keep_token_fresh(renewal_s=0.2))
        await asyncio.to_thread(eventually, lambda: token.read_text() != first)
        renewal.cancel()
    assert "serviceaccount" in cluster.kubectl(f"--kubeconfig={config}", "auth", "whoami")


def test_two_pods_share_a_port_and_readiness_follows_the_probe(pods, cluster, tmp_path):
    probe = {"httpGet": {"path": "/ready", "port": "web"}, **QUICK}
    pods.create("http", SERVE_FILES, workingDir=str(tmp_path), ports=WEB, readinessProbe=probe)
    pods.create("tcp", SERVE_FILES, ports=WEB, readinessProbe={"tcpSocket": {"port": "web"}, **QUICK})
    pods.kubectl("wait", "pod/tcp", "--for=condition=Ready")
    eventually(lambda: "404" in pods.kubectl("logs", "http", check=False))
    assert not pods.container("http", lambda status: status["started"])["ready"]
    (tmp_path / "ready").touch()
    pods.kubectl("wait", "pod/http", "--for=condition=Ready")
    (tmp_path / "ready").unlink()
    pods.kubectl("wait", "pod/http", "--for=condition=Ready=False")

    network = ip_network(cluster.get("nodes")["items"][0]["spec"]["podCIDR"])
    addresses = {ip_address(pods.get(name)["status"]["podIP"]) for name in ("http", "tcp")}
    assert len(addresses) == 2
    assert all(address.is_loopback and address in network for address in addresses)


def test_liveness_waits_for_startup_and_then_restarts(pods, tmp_path):
    pods.create(
        "slow",
        IDLE,
        workingDir=str(tmp_path),
        startupProbe={"exec": {"command": ["sh", "-c", "echo >> tries; rm loaded"]}, **QUICK, "failureThreshold": 99},
        livenessProbe={"exec": {"command": ["false"]}, **QUICK},
    )
    eventually(lambda: (tmp_path / "tries").exists() and len((tmp_path / "tries").read_text()) >= 3)
    status = pods.container("slow", bool)
    assert (status["restartCount"], status["started"], status["ready"]) == (0, False, False)
    (tmp_path / "loaded").touch()
    status = pods.container("slow", lambda status: status["restartCount"] == 1)
    assert status["lastState"]["terminated"]["exitCode"] == 128 + signal.SIGTERM


def test_a_crash_backs_off_and_reports_the_end_of_its_log(pods):
    pods.create("crash", ["sh", "-c", "echo no such model; exit 78"], terminationMessagePolicy="FallbackToLogsOnError")
    pods.create("typo", ["no-such-program"])
    status = pods.container("crash", waiting("CrashLoopBackOff"))
    ended = status["lastState"]["terminated"]
    assert (ended["exitCode"], ended["message"]) == (78, "no such model\n")
    assert status["restartCount"] >= 1
    assert pods.kubectl("logs", "crash", "--previous") == "no such model\n"
    assert (
        "no-such-program" in pods.container("typo", waiting("CrashLoopBackOff"))["lastState"]["terminated"]["message"]
    )


def test_a_killed_process_takes_its_children_along_and_is_restarted(pods):
    pods.create("family", ["sh", "-c", "sleep 600 & wait"])
    first = pods.pid("family")
    [child] = eventually(psutil.Process(first).children)
    os.kill(first, signal.SIGKILL)
    status = pods.container("family", lambda status: status["restartCount"] == 1 and status["ready"])
    assert status["lastState"]["terminated"]["exitCode"] == 137
    assert pods.pid("family") != first
    assert identity(child.pid) is None


def test_pre_stop_comes_before_sigterm(pods, tmp_path):
    script = "trap 'echo term >> order; exit' TERM; touch order; while sleep 0.1; do :; done"
    hook = {"exec": {"command": ["sh", "-c", "sleep 0.5; echo hook >> order"]}}
    pods.create("exec", ["sh", "-c", script], workingDir=str(tmp_path), lifecycle={"preStop": hook})
    probe = {"tcpSocket": {"port": 8000}, **QUICK}
    drain = {"httpGet": {"path": "/drain", "port": 8000}}
    pods.create("http", SERVE_FILES, readinessProbe=probe, lifecycle={"preStop": drain})
    pods.kubectl("wait", "pod/http", "--for=condition=Ready")
    eventually((tmp_path / "order").exists)
    pods.kubectl("delete", "pods", "--all")
    assert (tmp_path / "order").read_text() == "hook\nterm\n"
    assert "GET /drain" in (pods.cluster.dir / "logs" / pods.namespace / "http" / "main.log").read_text()


@pytest.mark.parametrize(
    "container",
    [
        {"command": ["sh", "-c", "trap '' TERM; exec sleep 600"]},
        {"command": IDLE, "lifecycle": {"preStop": {"sleep": {"seconds": 500}}}},
    ],
    ids=["ignores SIGTERM", "sleeps in preStop"],
)
def test_a_process_gets_its_grace_period_and_no_more(pods, container):
    pods.create("stubborn", spec={"terminationGracePeriodSeconds": 500}, **container)
    pid = pods.pid("stubborn")
    eventually(lambda: psutil.Process(pid).name() == "sleep")
    pods.kubectl("delete", "pod", "stubborn", "--wait=false")
    time.sleep(2.5)
    assert identity(pid)
    pods.kubectl("delete", "pod", "stubborn", "--grace-period=1", "--timeout=60s")
    assert identity(pid) is None


def test_a_forced_deletion_ends_the_process(pods):
    pods.create("forced", IDLE)
    pid = pods.pid("forced")
    pods.kubectl("delete", "pod", "forced", "--force", "--grace-period=0")
    eventually(lambda: identity(pid) is None)


def test_what_a_process_cannot_have_is_reported_and_not_run(pods, tmp_path):
    touch = ["touch", str(tmp_path / "ran")]
    pods.create("entry", None)
    pods.create("init", touch, {"initContainers": [{"name": "first", "image": "unused", "command": ["true"]}]})
    volumes = {"volumes": [{"name": "v", "downwardAPI": {}}]}
    pods.create("volume", touch, volumes, volumeMounts=[{"name": "v", "mountPath": "/etc/settings"}])
    with socket.create_server(("127.0.0.1", 0)) as ours:
        pods.create("host", touch, readinessProbe={"tcpSocket": {"host": "127.0.0.1", "port": ours.getsockname()[1]}})
        causes = {"entry": "`command`", "init": "initContainers", "volume": "downwardAPI volume", "host": "other than"}
        for name, cause in causes.items():
            assert cause in pods.container(name, waiting("CreateContainerConfigError"))["state"]["waiting"]["message"]
    pods.kubectl("delete", "pods", "--all", "--timeout=20s")
    assert not (tmp_path / "ran").exists()


def test_readiness_is_restored_after_the_control_plane_clears_it(pods):
    pods.create("idle", IDLE)
    pods.kubectl("wait", "pod/idle", "--for=condition=Ready")
    cleared = json.dumps({"status": {"conditions": [{"type": "Ready", "status": "False"}]}})
    assert "no change" not in pods.kubectl("patch", "pod", "idle", "--subresource=status", "-p", cleared)
    pods.kubectl("wait", "pod/idle", "--for=condition=Ready")
