"""Brings a local cluster up and down."""

import base64
import codecs
import fcntl
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

import yaml

from specfleet_cli.cluster import control_plane, credentials
from specfleet_cli.cluster.agent.node import NODE
from specfleet_cli.cluster.control_plane import API_SERVER, CONTROLLER_MANAGER, ETCD, SCHEDULER
from specfleet_cli.cluster.layout import BUNDLED, ClusterError, Layout, tail, write_launcher
from specfleet_cli.cluster.monitoring.configuration import token_source
from specfleet_cli.cluster.monitoring.servers import MONITORS, Monitoring
from specfleet_cli.cluster.processes import AGENT, Processes, identity
from specfleet_cli.cluster.signals import uninterrupted
from specfleet_cli.cluster.tools import fetch_tools

RELEASE, NAMESPACE = "specfleet", "specfleet-system"
_COMPONENTS = (ETCD, API_SERVER, CONTROLLER_MANAGER, SCHEDULER, AGENT)
_OF_RELEASE = (f"--namespace={NAMESPACE}", f"--selector=app.kubernetes.io/instance={RELEASE}")
_CHART = (BUNDLED / "charts" / "specfleet").resolve()
_WAIT_S = 180


class LocalCluster:
    def __init__(self, folder: Path, say: Callable[[str], None] = lambda _: None) -> None:
        self.layout = Layout(folder.resolve())
        self.processes = Processes(self.layout)
        self.monitoring = Monitoring(self.layout, self.processes)
        self._say = say

    def up(
        self,
        values: Sequence[str] = (),
        *,
        operator: bool = True,
        gpus: int | None = None,
        attached: bool = False,
        monitoring: bool = False,
    ) -> None:
        """Returns when the cluster is ready. `values` are Helm's `--set` arguments for the chart.

        An `attached` cluster ends with the calling process, even if that is killed. Once a cluster has `monitoring`,
        it keeps it, and each `up` brings Prometheus and Alertmanager in line with the chart's values.
        """
        if monitoring and not operator:
            raise ClusterError("monitoring needs the chart and its operator")
        self._claim_folder()
        with self._locked():
            if self.processes.running():
                self._resume(values, operator, gpus)
                if operator and (monitoring or self.monitoring.urls()):
                    self._monitor()
                return
            tools = fetch_tools(self._say)
            self._discard()
            shutil.rmtree(self.layout.logs, ignore_errors=True)
            try:
                self._start(tools, gpus, attached)
                if operator:
                    self._install(values)
                if monitoring:
                    self._monitor()
            except BaseException:
                self._discard()
                raise

    def down(self) -> bool:
        """Ends every process and removes all but the logs. Returns whether anything was running."""
        if not self.layout.marker.is_file():
            return False
        with self._locked():
            was_running = bool(self.processes.running())
            self._discard()
        return was_running

    def kubectl(self, *args: str, input: str | None = None) -> str:
        return _run(self.layout.kubectl, args, input)

    def get(self, *args: str) -> Any:
        return json.loads(self.kubectl("get", *args, "--output=json", "--request-timeout=20s"))

    def _claim_folder(self) -> None:
        root = self.layout.root
        if platform.system() != "Linux":
            raise ClusterError("the local cluster needs Linux; on another system, use a Linux VM or WSL")
        if os.pathsep in str(root):
            raise ClusterError(f"{root} has a '{os.pathsep}', which KUBECONFIG cannot hold; choose another folder")
        if root.exists() and not root.is_dir():
            raise ClusterError(f"{root} is a file; choose a new or empty folder")
        root.mkdir(parents=True, exist_ok=True)
        if any(root.iterdir()) and not self.layout.marker.exists():
            raise ClusterError(f"{root} holds other files and is not a cluster's folder; choose a new or empty one")
        self.layout.marker.touch()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self.layout.marker.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._say(f"Waiting for another command that works on {self.layout.root}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _discard(self) -> None:
        with uninterrupted():
            self.processes.stop_all()
            shutil.rmtree(self.layout.state, ignore_errors=True)
            for path in (self.layout.kubeconfig, self.layout.kubectl, self.layout.helm):
                path.unlink(missing_ok=True)
            with suppress(OSError):
                self.layout.kubectl.parent.rmdir()

    def _resume(self, values: Sequence[str], operator: bool, gpus: int | None) -> None:
        """A cluster that was already running is never torn down by `up`: it may hold the user's work."""
        restart = f"run `specfleet cluster down --dir {shlex.quote(str(self.layout.root))}` first"
        if stopped := [name for name in _COMPONENTS if not self.processes.pid(name)]:
            raise ClusterError(f"the cluster has lost {', '.join(stopped)} (see {self.layout.logs}); {restart}")
        if gpus is not None:
            capacity = self.get("nodes")["items"][0]["status"]["capacity"]
            if gpus != int(capacity.get("nvidia.com/gpu", 0)):
                raise ClusterError(f"a running cluster cannot change to {gpus} GPUs; {restart}")
        self._say("The cluster is already running")
        if operator:
            self._install(values)

    def _start(self, tools: Path, gpus: int | None, attached: bool) -> None:
        layout, ports = self.layout, control_plane.Ports.free()
        server = control_plane.url(ports.api)
        layout.state.mkdir(mode=0o700)
        layout.home.mkdir()
        credentials.write_pki(layout.pki)
        credentials.write_admin_kubeconfig(layout, server)
        _write_clients(layout, tools)

        commands = control_plane.commands(layout, tools, ports)
        env = {"HOME": str(layout.home), "PATH": os.defpath}
        if platform.machine() == "aarch64":
            env["ETCD_UNSUPPORTED_ARCH"] = "arm64"  # etcd 3.4 asks for this

        self._say(f"Starting etcd and the API server at {server}")
        for name in (ETCD, API_SERVER):
            self.processes.spawn(name, commands[name], env, layout.home, layout.log(name))
        self._wait("the API server", self._api_is_ready, (ETCD, API_SERVER))

        self._say("Starting the controller manager, the scheduler and the node agent")
        for name in (CONTROLLER_MANAGER, SCHEDULER):
            self.processes.spawn(name, commands[name], env, layout.home, layout.log(name))
        options = {"root": str(layout.root), "server": server, "gpus": gpus, "owner": None}
        if attached:
            options["owner"] = identity(os.getpid())
        agent = [sys.executable, "-P", "-m", "specfleet_cli.cluster.agent", json.dumps(options)]
        self.processes.spawn(AGENT, agent, os.environ, Path.cwd(), layout.log(AGENT))
        self._wait("the node", self._node_is_ready)

    def _install(self, values: Sequence[str]) -> None:
        self._say(f"Installing the CRD and the operator with Helm, in the namespace {NAMESPACE}")
        arguments = ["upgrade", RELEASE, str(_CHART), "--install", "--reset-then-reuse-values", "--create-namespace"]
        _run(self.layout.helm, [*arguments, f"--namespace={NAMESPACE}", *(f"--set={value}" for value in values)])
        self.kubectl("wait", "customresourcedefinitions", "--all", "--for=condition=Established")
        self._wait("the operator", self._operator_is_ready)

    def _monitor(self) -> None:
        """The cluster lacks the Prometheus operator, so the chart's objects for it are rendered and not installed."""
        release = [RELEASE, f"--namespace={NAMESPACE}"]
        values = _run(self.layout.helm, ["get", "values", *release, "--output=json"])
        enabled = [f"--set=monitoring.{part}.enabled=true" for part in ("podMonitor", "rules", "alertmanagerConfig")]
        rendered = _run(self.layout.helm, ["template", *release, str(_CHART), "--values=-", *enabled], values)
        objects = [found for found in yaml.safe_load_all(rendered) if found]
        name, key = token_source(objects)
        stored = self.get("secret", name, f"--namespace={NAMESPACE}").get("data", {}).get(key)
        if not stored:
            raise ClusterError(f"Alertmanager needs the key {key} of the Secret {NAMESPACE}/{name}, which lacks it")
        token = os.fsdecode(base64.b64decode(stored).removeprefix(codecs.BOM_UTF8).strip())
        pod_range = IPv4Network(self.get("nodes", NODE)["spec"]["podCIDR"])
        self.monitoring.start(objects, token, pod_range, self._say)
        self._wait("monitoring", self.monitoring.is_ready, MONITORS)

    def _wait(self, what: str, is_ready: Callable[[], bool], needs: Sequence[str] = _COMPONENTS) -> None:
        deadline = time.monotonic() + _WAIT_S
        while True:
            for name in needs:
                if not self.processes.pid(name):
                    raise ClusterError(f"{name} stopped. {self.layout.log(name)} ends:\n{tail(self.layout.log(name))}")
            if is_ready():
                return
            if time.monotonic() > deadline:
                raise ClusterError(f"{what} was not ready after {_WAIT_S} s; the logs are in {self.layout.logs}")
            time.sleep(0.5)

    def _api_is_ready(self) -> bool:
        with suppress(ClusterError):
            return self.kubectl("get", "--raw=/readyz", "--request-timeout=5s") == "ok"
        return False

    def _node_is_ready(self) -> bool:
        """A pod needs a node that has lost its not-ready taint, and the default ServiceAccount."""
        items = self.get("nodes,serviceaccounts")["items"]
        return {item["kind"] for item in items if not item.get("spec", {}).get("taints")} == {"Node", "ServiceAccount"}

    def _operator_is_ready(self) -> bool:
        [deployment] = self.get("deployments", *_OF_RELEASE)["items"]
        status = deployment["status"]
        counts = {status.get(count, 0) for count in ("replicas", "updatedReplicas")}
        if status.get("observedGeneration") != deployment["metadata"]["generation"] or len(counts) > 1:
            return False  # a failing pod may be the one that is being replaced
        for pod in self.get("pods", *_OF_RELEASE)["items"]:
            if "deletionTimestamp" not in pod["metadata"]:
                for container in pod["status"].get("containerStatuses", []):
                    self._check_container(pod["metadata"]["name"], container)
        return bool(status.get("readyReplicas", 0) == deployment["spec"]["replicas"])

    def _check_container(self, pod: str, container: dict[str, Any]) -> None:
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason") == "CreateContainerConfigError":
            raise ClusterError(f"the operator cannot start: {waiting['message']}")
        if waiting.get("reason") == "CrashLoopBackOff":
            log = self.layout.pod_log(NAMESPACE, pod, container["name"])
            raise ClusterError(f"the operator keeps stopping. {log} ends:\n{tail(log)}")


def _write_clients(layout: Layout, tools: Path) -> None:
    """kubectl and helm, tied to this cluster and kept out of the user's own configuration and caches."""
    shared = {"KUBECONFIG": layout.kubeconfig, "KUBECACHEDIR": layout.home / "cache", "HOME": layout.home}
    write_launcher(layout.kubectl, [str(tools / "kubectl")], {**shared, "KUBERC": "off"})
    # HELM_KUBEAPISERVER and its like outrank a kubeconfig, so helm starts from an empty environment.
    settings = [f"{name}={value}" for name, value in {**shared, "PATH": os.defpath}.items()]
    write_launcher(layout.helm, ["/usr/bin/env", "-i", *settings, str(tools / "helm")], {})


def _run(program: Path, args: Sequence[str], input: str | None = None) -> str:
    try:
        done = subprocess.run([program, *args], input=input or "", capture_output=True, text=True, timeout=_WAIT_S)
    except subprocess.TimeoutExpired as error:
        raise ClusterError(f"`{program.name} {args[0]}` did not finish in {_WAIT_S} s") from error
    if done.returncode:
        raise ClusterError(f"`{program.name} {args[0]}` failed: {done.stderr.strip()}")
    return done.stdout
