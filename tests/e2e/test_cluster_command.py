"""`specfleet cluster`, run as a user runs it."""

import asyncio
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
import zipfile
from contextlib import suppress
from ipaddress import ip_address

import httpx
import psutil
import pytest
from typer.testing import CliRunner

from specfleet_cli.cluster import tools
from specfleet_cli.cluster.credentials import admin_tls
from specfleet_cli.cluster.debian import fetch_alertmanager
from specfleet_cli.cluster.lifecycle import LocalCluster
from specfleet_cli.cluster.paths import ClusterError
from specfleet_cli.cluster.processes import identity
from specfleet_cli.main import app
from specfleet_cli.third_party.cache import user_cache
from tests.support.cli import eventually, processes_of, start
from tests.support.cluster import Cluster
from tests.support.paths import ROOT


@pytest.fixture
def local(tmp_path):
    cluster = LocalCluster(tmp_path / "it's my clüster")
    yield cluster
    cluster.down()


def run(command, local, *args, **options):
    child = start("cluster", command, "--dir", local.layout.root, *args, **options)
    output = child.communicate()[0]
    return child.returncode, output


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / "thesis").write_text("mine")
    (tmp_path / "kubeconfig").write_text("mine")
    before = files(tmp_path)
    up = CliRunner().invoke(app, ["cluster", "up", "--dir", str(tmp_path)])
    down = CliRunner().invoke(app, ["cluster", "down", "--dir", str(tmp_path)])
    assert (up.exit_code, down.exit_code) == (1, 0)
    assert "holds other files" in up.output
    assert "No cluster" in down.output
    assert files(tmp_path) == before


@pytest.mark.parametrize(("name", "cause"), [("file", "is a file"), ("file/x", "Not a directory"), ("a:b", "':'")])
def test_an_unusable_folder_is_named(tmp_path, name, cause):
    (tmp_path / "file").touch()
    result = CliRunner().invoke(app, ["cluster", "up", "--dir", str(tmp_path / name)])
    assert result.exit_code == 1
    assert cause in result.output


def test_monitoring_without_the_operator_is_refused(tmp_path):
    result = CliRunner().invoke(app, ["cluster", "up", "--dir", str(tmp_path), "--monitoring", "--no-operator"])
    assert result.exit_code == 2
    assert "it needs the chart" in result.output
    assert not files(tmp_path)


def test_alertmanager_comes_from_path_or_its_absence_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with pytest.raises(ClusterError, match="alertmanager is not on PATH, and there is no apt"):
        fetch_alertmanager(print)
    (tmp_path / "alertmanager").touch(0o700)
    assert fetch_alertmanager(print)[0] == tmp_path / "alertmanager"


def test_a_first_fetch_asks_the_channel_from_inside_an_event_loop_too(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tools, "CHANNEL", (tmp_path / "empty").as_uri())

    async def inside():
        tools.fetch_tools(print)

    for fetch in (lambda: tools.fetch_tools(print), lambda: asyncio.run(inside())):
        with pytest.raises(ClusterError, match="cannot fetch etcd, Kubernetes and Helm from file:"):
            fetch()


@pytest.fixture
def installed(tmp_path):
    """The package as pip would lay it out, built from a copy of the checkout that is then removed."""
    copy = tmp_path / "copy"
    left_out = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=left_out)
    build = ["wheel", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", f"--wheel-dir={tmp_path}", copy]
    without_kernels = {**os.environ, "CC": "false"}  # they are optional, and slow to compile
    subprocess.run([sys.executable, "-m", "pip", *build], env=without_kernels, check=True)
    shutil.rmtree(copy)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    return tmp_path / "site"


@pytest.mark.slow
@pytest.mark.full
def test_an_installed_package_runs_a_cluster_and_leaves_the_users_files_alone(local, installed, tmp_path):
    for folder in ("charts", "crds", "examples"):
        assert files(installed / "specfleet_cli" / "bundled" / folder) == files(ROOT / folder)
    home = tmp_path / "home"
    (home / ".kube").mkdir(parents=True)
    for name in ("config", "kuberc"):
        (home / ".kube" / name).write_text("[ whoever reads this fails")
    before = files(home)
    env = {
        **os.environ,
        "HOME": str(home),
        "KUBECONFIG": str(home / ".kube" / "config"),
        "HELM_CACHE_HOME": str(home / "helm"),
        "XDG_CACHE_HOME": str(user_cache()),
        "PYTHONPATH": str(installed),
        "PATH": os.defpath,
    }

    status, output = run("up", local, "--set", "operator.interval=7", "--gpus", "2", env=env, cwd=tmp_path)
    assert status == 0, output
    example = installed / "specfleet_cli" / "bundled" / "examples" / "cpu.yaml"
    subprocess.run([local.layout.kubectl, "apply", "--dry-run=server", "-f", example], env=env, check=True)
    assert local.get("nodes")["items"][0]["status"]["allocatable"]["nvidia.com/gpu"] == "2"
    [pod] = local.get("pods", "--namespace=specfleet-system")["items"]
    operator = psutil.Process(int(pod["metadata"]["annotations"]["specfleet.dev/pid"]))
    assert "--interval=7" in operator.cmdline()
    assert operator.environ()["PYTHONPATH"] == str(installed)
    whoami = local.kubectl("auth", "whoami", f"--kubeconfig={operator.environ()['KUBECONFIG']}")
    assert "system:serviceaccount:specfleet-system:specfleet-operator" in whoami

    running = processes_of(local.layout.root)
    assert len(running) == 6
    listeners = [c.laddr for process in running for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listeners
    assert all(ip_address(address.ip).is_loopback for address in listeners)

    status, output = run("up", local, env=env, cwd=tmp_path)
    assert (status, "already running" in output) == (0, True)
    status, output = run("up", local, "--gpus", "3", env=env, cwd=tmp_path)
    assert (status, "cannot change" in output) == (1, True)
    assert processes_of(local.layout.root) == running

    assert run("down", local, env=env)[0] == 0
    assert not processes_of(local.layout.root)
    assert sorted(path.name for path in local.layout.root.iterdir()) == [".specfleet-cluster", "logs"]
    assert run("down", local, env=env) == (0, f"No cluster is running in {local.layout.root}\n")
    assert files(home) == before


@pytest.mark.slow
@pytest.mark.full
def test_pods_outlive_the_api_server_and_down_outlives_the_agent(local):
    def pid_of(name):
        return eventually(lambda: cluster.get("pod", name)["metadata"].get("annotations", {}).get("specfleet.dev/pid"))

    assert run("up", local, "--no-operator")[0] == 0
    cluster = Cluster(local)
    layout = local.layout
    processes = local.processes
    etcd = psutil.Process(processes.pid("etcd"))
    urls = [arg.partition("=")[2] for arg in etcd.cmdline() if arg.startswith("--listen-")]
    assert len(urls) == 2
    for url in urls:
        for tls in (ssl.create_default_context(), admin_tls(layout)):
            tls.load_verify_locations(layout.pki / "etcd-ca.crt")
            with pytest.raises(httpx.TransportError):
                httpx.get(f"{url}/version", verify=tls, trust_env=False)
        tls.load_cert_chain(layout.pki / "etcd.crt", layout.pki / "etcd.key")
        assert httpx.get(f"{url}/version", verify=tls, trust_env=False).is_success

    for name in ("steady", "victim"):
        local.kubectl("run", name, "--image=unused", "--command", "--", "sleep", "600")
    steady = pid_of("steady")
    victim = pid_of("victim")
    api = psutil.Process(processes.pid("kube-apiserver"))
    argv = api.cmdline()
    api.kill()
    os.kill(int(victim), signal.SIGKILL)
    eventually(lambda: "tried again" in layout.log("node-agent").read_text())
    with processes.spawn("kube-apiserver", argv, env={}, cwd=layout.home, log=layout.log("kube-apiserver")):
        try:
            eventually(lambda: cluster.kubectl("get", "--raw=/readyz", check=False) == "ok", pause_s=1)
            eventually(lambda: pid_of("victim") != victim)
            assert pid_of("steady") == steady
            bound = json.dumps({"spec": {"nodeName": "specfleet-local"}})
            local.kubectl("run", "later", "--image=unused", f"--overrides={bound}", "--command", "--", "sleep", "600")
            assert identity(int(pid_of("later")))

            os.kill(processes.pid("node-agent"), signal.SIGKILL)
            status, output = run("up", local)
            assert (status, "lost node-agent" in output) == (1, True)
            assert identity(int(steady))
        finally:
            assert run("down", local)[0] == 0
    assert not processes_of(layout.root)


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_up_leaves_nothing(local, sent):
    child = start("cluster", "up", "--dir", local.layout.root)
    eventually(lambda: local.processes.pid("kube-apiserver"), timeout_s=500)
    while child.poll() is None:  # an impatient user
        child.send_signal(sent)
        with suppress(subprocess.TimeoutExpired):
            child.wait(0.02)
    child.communicate()
    assert child.returncode != 0
    assert not processes_of(local.layout.root)
    assert not local.layout.kubeconfig.exists()


@pytest.mark.slow
def test_a_failed_up_says_why_and_leaves_nothing(local):
    status, output = run("up", local, "--set", "operator.interval")
    assert status == 1
    assert 'key "interval" has no value' in output
    assert "Traceback" not in output
    assert not processes_of(local.layout.root)


@pytest.mark.slow
def test_an_attached_cluster_ends_with_its_owner(local):
    script = (
        "import os, pathlib, sys; from specfleet_cli.cluster.lifecycle import LocalCluster;"
        "LocalCluster(pathlib.Path(sys.argv[1])).up(operator=False, attached=True); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-P", "-c", script, local.layout.root]).returncode == -signal.SIGKILL
    eventually(lambda: not processes_of(local.layout.root))
