"""`specfleet top` and `kubectl specfleet`, on the real API server."""

import fcntl
import json
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios
import tomllib
from contextlib import contextmanager

import pyte
import pytest
import yaml

from specfleet_cli.cluster.paths import write_launcher
from tests.support.deployment import NO_PODS, Resource, eventually, on_cpu
from tests.support.gitops_health import ROOT, argo, kstatus

pytestmark = pytest.mark.slow

TOP = [sys.executable, "-m", "specfleet_cli", "top"]


@pytest.fixture
def env(cluster, tmp_path):
    """The plugin is on PATH as pyproject.toml declares it, and kubectl is not."""
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    module, function = scripts["kubectl-specfleet"].split(":")
    write_launcher(
        tmp_path / "bin/kubectl-specfleet", [sys.executable, "-c", f"import {module}; {module}.{function}()"], {}
    )
    kept = {name: os.environ[name] for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ}
    own = {"PATH": tmp_path / "bin", "HOME": tmp_path, "KUBECONFIG": cluster.kubeconfig, "TERM": "xterm"}
    return kept | {name: str(value) for name, value in own.items()}


def run(env, *command, status=0):
    done = subprocess.run(command, env=env, input="", capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done


def table(done):
    return [line.split() for line in done.stdout.split("\n\n")[0].splitlines()[1:]]


def idle(cluster, namespace, name="chat"):
    resource = Resource(cluster, namespace, NO_PODS, name)
    resource.condition("Ready")
    return resource


@contextmanager
def terminal(env, *command):
    """Gives the process, and a function that waits until a terminal would show some text."""
    outer, inner = pty.openpty()
    fcntl.ioctl(inner, termios.TIOCSWINSZ, struct.pack("4H", 24, 160, 0, 0))
    screen = pyte.Screen(160, 24)
    before = termios.tcgetattr(inner)
    stream = pyte.ByteStream(screen)
    process = subprocess.Popen(command, env=env, stdin=inner, stdout=inner, stderr=inner)

    def read():
        while select.select([outer], [], [], 0)[0]:
            stream.feed(os.read(outer, 65536))
        return "\n".join(" ".join(line.split()) for line in screen.display)

    def shows(text):
        return eventually(lambda: text in (page := read()) and page, explain=read)

    try:
        yield process, shows, lambda keys: os.write(outer, keys)
        eventually(lambda: read() is not None and process.poll() is not None)
        read()
        assert (process.returncode, screen.cursor.hidden, screen.title) == (0, False, "")
        assert termios.tcgetattr(inner) == before
    finally:
        process.kill()
        process.wait()
        os.close(outer)
        os.close(inner)


@pytest.mark.full
def test_resources_are_chosen_as_kubectl_chooses_them(cluster, namespace, env, tmp_path):
    idle(cluster, namespace, "a")
    idle(cluster, namespace, "b").kubectl("label", "specdep/b", "team=search")
    figures = ["Ready", "0/0", "0", "-", "-", "-"]
    assert table(run(env, *TOP, "-n", namespace)) == [["a", *figures], ["b", *figures]]
    assert [namespace, "a", *figures] in table(run(env, *TOP, "-A"))
    assert table(run(env, *TOP, "-n", namespace, "-l", "team=search")) == [["b", *figures]]
    nothing = run(env, *TOP, "-n", "kube-public")
    assert (nothing.stdout, "No SpeculativeDeployment found" in nothing.stderr) == ("", True)

    kubectl = cluster.local.layout.kubectl
    for words in (["specfleet", "a"], ["specfleet", "top", "a"]):
        assert table(run(env, kubectl, *words, f"--namespace={namespace}")) == [["a", *figures]]

    (tmp_path / "bin/kubectl").symlink_to(kubectl)
    config = yaml.safe_load(cluster.kubectl("config", "view", "--flatten"))
    config["contexts"].append({"name": "team", "context": config["contexts"][0]["context"] | {"namespace": namespace}})
    (tmp_path / "other config").write_text(json.dumps(config))
    assert (
        len(table(run(env, "kubectl", "specfleet", "--kubeconfig", tmp_path / "other config", "--context=team"))) == 2
    )


def test_an_error_names_its_cause(cluster, namespace, env, tmp_path):
    def error(*flags):
        done = run(env, *TOP, *flags, status=1)
        assert (done.stdout, done.stderr.count("\n"), done.stderr[:7]) == ("", 1, "error: ")
        return done.stderr

    (tmp_path / "broken").write_text("clusters: [")
    assert "kubectl is not on PATH" in error("--kubeconfig", tmp_path / "broken")
    (tmp_path / "bin/kubectl").symlink_to(cluster.local.layout.kubectl)
    assert str(tmp_path / "broken") in error("--kubeconfig", tmp_path / "broken")
    assert "no such file" in error("--kubeconfig", tmp_path / "absent")
    assert "elsewhere" in error("--context=elsewhere")
    assert '"absent" not found' in error("-n", namespace, "absent")

    config = yaml.safe_load(cluster.kubectl("config", "view", "--flatten"))
    config["users"][0]["user"]["as"] = "nobody"
    (tmp_path / "nobody").write_text(json.dumps(config))
    assert 'User "nobody" cannot list' in error("--kubeconfig", tmp_path / "nobody")


def test_text_from_the_cluster_stays_text(cluster, namespace, env):
    resource = Resource(cluster, namespace, NO_PODS | {"image": "[bold]x[/oops]:smile:"})
    resource.condition("Stalled")
    record = {"time": "2030-01-01T00:00:00Z", "action": "[red]Act", "reason": "a\x1b]0;title\x07\x1b[2J\nb"}
    patch = json.dumps({"status": {"decisions": [record]}})

    def printed():
        resource.kubectl("patch", "specdep/chat", "--subresource=status", "--type=merge", "-p", patch)
        return "Act" in (text := run(env, *TOP, "-n", namespace).stdout) and text

    text = eventually(printed)
    assert "\x1b" not in text
    assert "[bold]x[/oops]:smile:" in text
    with terminal(env, *TOP, "-n", namespace) as (process, shows, _):
        assert "[bold]x[/oops]:smile:" in shows(r"[red]Act a\x1b]0;title\x07\x1b[2J b")
        process.send_signal(signal.SIGTERM)


def test_the_live_view_follows_changes_and_outlasts_an_error(cluster, namespace, env):
    resource = idle(cluster, namespace)
    command = [cluster.local.layout.kubectl, "specfleet", "chat", "-n", namespace, "--interval=0.5"]
    with terminal(env, *command) as (_, shows, press):
        shows("chat Ready 0/0")
        resource.patch(control="Paused")
        shows("chat Paused 0/0")
        resource.kubectl("delete", "specdep/chat", "--cascade=foreground")
        assert "chat " in shows("Out of date: Error from server (NotFound)").split("NAME")[1]
        resource.apply(NO_PODS)
        assert "Out of date" not in shows("chat Ready 0/0")
        press(b"q")


def test_fallback_on_a_real_engine_is_shown_and_stays_ready(cluster, namespace, env, tiny):
    resource = Resource(cluster, namespace, on_cpu(tiny.target, tiny.useless_draft))
    assert kstatus(resource.get("specdep/chat")) == "InProgress"
    resource.kubectl("wait", "specdep/chat", "--for=condition=Ready", "--timeout=240s")
    ready_since = resource.condition("Ready")["lastTransitionTime"]
    with resource.traffic(resource.ips()):
        resource.condition("Speculating", "False", "Fallback")
    resource.condition("Reconciling", "False")

    found = resource.get("specdep/chat")
    done = run(env, *TOP, "-n", namespace, "--once")
    assert (kstatus(found), argo(found)[0]) == ("Current", "Healthy")
    assert resource.condition("Ready")["lastTransitionTime"] == ready_since
    [[_, state, replicas, k, acceptance, _, _]] = table(done)
    assert (state, replicas, k) == ("Fallback", "1/1", "0")
    assert float(acceptance) < 0.25
    assert found["status"]["decisions"][-1]["reason"] in done.stdout
