"""Brings a local cluster up and down."""

import base64
import fcntl
import json
import os
import platform
import shlex
import shutil
import string
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

import httpx
import yaml

from specfleet_cli.cluster import control_plane, credentials, readiness
from specfleet_cli.cluster.agent.node import NODE
from specfleet_cli.cluster.agent.vllm_image import check_environment
from specfleet_cli.cluster.control_plane import API_SERVER, CONTROLLER_MANAGER, ETCD, HPA_SYNC_PERIOD_S, SCHEDULER
from specfleet_cli.cluster.monitoring.configuration import token_source
from specfleet_cli.cluster.monitoring.servers import MONITORS, Monitoring
from specfleet_cli.cluster.paths import BUNDLED, ClusterError, ClusterPaths, tail, write_launcher
from specfleet_cli.cluster.processes import AGENT, Processes, identity
from specfleet_cli.cluster.signals import uninterrupted
from specfleet_cli.cluster.tools import fetch_tools

RELEASE = "specfleet"
"""The name of the chart's Helm release."""
NAMESPACE = "specfleet-system"
"""The namespace of that release, and so of the operator."""
_COMPONENTS = (ETCD, API_SERVER, CONTROLLER_MANAGER, SCHEDULER, AGENT)
"""The processes that every cluster needs."""
_CHART = (BUNDLED / "charts" / "specfleet").resolve()
_THIS_INSTALLATION = (sys.executable, "-P", "-m", "specfleet_cli")
"""The `specfleet` command of the running Python. With -P, nothing is imported from the working folder."""
_TIMEOUT_S = 180
"""The longest wait for one component to become ready, or for one run of kubectl or helm."""
_POLL_INTERVAL_S = 0.2


class LocalCluster:
    """A Kubernetes cluster of local processes, with all its state in one folder.

    Any process can make one for an existing folder, and then use or stop the cluster that runs there.
    `say` receives progress messages. `pod_command` is what the command `specfleet` runs in a pod, where a real node
    would run the image.
    """

    def __init__(
        self,
        folder: Path,
        say: Callable[[str], None] = lambda _: None,
        *,
        pod_command: Sequence[str] = _THIS_INSTALLATION,
        hpa_sync_period_s: float = HPA_SYNC_PERIOD_S,
    ) -> None:
        self.layout = ClusterPaths(folder.resolve())
        self.processes = Processes(self.layout)
        self.monitoring = Monitoring(self.layout, self.processes)
        self._say = say
        self._pod_command = list(pod_command)
        self._hpa_sync_period_s = hpa_sync_period_s

    def up(
        self,
        values: Sequence[str] = (),
        *,
        operator: bool = True,
        gpus: int | None = None,
        attached: bool = False,
        monitoring: bool = False,
        vllm_env: Path | None = None,
    ) -> None:
        """Starts the cluster, or updates the one that is running, and returns when it is ready.

        `values` are Helm's `--set` arguments for the chart. An `attached` cluster ends with the calling process, even
        if that is killed. Once a cluster has `monitoring`, it keeps it, and each `up` brings Prometheus and
        Alertmanager in line with the chart's values. It also keeps its `vllm_env`, the virtual environment that runs
        the pods of vLLM's image, until another is given.
        """
        if monitoring and not operator:
            raise ClusterError("monitoring needs the chart and its operator")
        if vllm_env:
            check_environment(vllm_env)
        self._claim_folder()
        with self._locked():
            if self.processes.running():
                # A failure here leaves the cluster running, since it may hold the user's work.
                self._check_reusable(gpus)
                self._say("The cluster is already running")
                self._link_vllm_env(vllm_env)
                if operator:
                    self._install_chart(values)
                    if monitoring or self.monitoring.urls():
                        self._start_monitoring()
                return
            tools = fetch_tools(self._say)
            self._tear_down()
            shutil.rmtree(self.layout.logs, ignore_errors=True)
            try:
                self._start_components(tools, gpus, attached)
                self._link_vllm_env(vllm_env)
                if operator:
                    self._install_chart(values)
                if monitoring:
                    self._start_monitoring()
            except BaseException:
                self._tear_down()
                raise

    def down(self) -> bool:
        """Ends every process and removes all but the logs. Returns whether anything was running."""
        if not self.layout.marker.is_file():
            return False
        with self._locked():
            was_running = bool(self.processes.running())
            self._tear_down()
        return was_running

    def kubectl(self, *args: str, input: str | None = None) -> str:
        """Runs kubectl on this cluster, and returns its output. Raises ClusterError if it fails."""
        return _run(self.layout.kubectl, args, input)

    def get(self, *args: str) -> Any:
        """Returns the parsed JSON of `kubectl get ARGS`."""
        return json.loads(self.kubectl("get", *args, "--output=json", "--request-timeout=20s"))

    def _claim_folder(self) -> None:
        """Marks the folder as a cluster's. One that holds anything else is refused, since `down` deletes files."""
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
        """Lets one `up` or `down` at a time work on the folder."""
        with self.layout.marker.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._say(f"Waiting for another command that works on {self.layout.root}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _tear_down(self) -> None:
        with uninterrupted():
            self.processes.stop_all()
            shutil.rmtree(self.layout.state, ignore_errors=True)
            for path in (self.layout.kubeconfig, self.layout.kubectl, self.layout.helm):
                path.unlink(missing_ok=True)
            with suppress(OSError):
                self.layout.kubectl.parent.rmdir()

    def _check_reusable(self, gpus: int | None) -> None:
        """Raises ClusterError if the running cluster has lost a component, or has another number of GPUs."""
        remedy = f"run `specfleet cluster down --dir {shlex.quote(str(self.layout.root))}` first"
        stopped = [name for name in _COMPONENTS if not self.processes.pid(name)]
        if stopped:
            raise ClusterError(f"the cluster has lost {', '.join(stopped)} (see {self.layout.logs}); {remedy}")
        if gpus is not None:
            capacity = self.get("nodes")["items"][0]["status"]["capacity"]
            if gpus != int(capacity.get("nvidia.com/gpu", 0)):
                raise ClusterError(f"a running cluster cannot change to {gpus} GPUs; {remedy}")

    def _start_components(self, tools: Path, gpus: int | None, attached: bool) -> None:
        """Starts the control plane and the node agent, and waits until a pod could run."""
        layout = self.layout
        ports = control_plane.Ports.free()
        server = control_plane.url(ports.api)
        layout.state.mkdir(mode=0o700)
        layout.home.mkdir()
        credentials.write_pki(layout.pki)
        credentials.write_admin_kubeconfig(layout, server)
        _write_client_launchers(layout, tools)
        write_launcher(layout.pod_launcher, self._pod_command, {})

        commands = control_plane.commands(layout, tools, ports, self._hpa_sync_period_s)
        env = {"HOME": str(layout.home), "PATH": os.defpath}
        if platform.machine() == "aarch64":
            env["ETCD_UNSUPPORTED_ARCH"] = "arm64"  # etcd 3.4 does not start on Arm without this.

        self._say(f"Starting etcd and the API server at {server}")
        for name in (ETCD, API_SERVER):
            self.processes.spawn(name, commands[name], env=env, cwd=layout.home, log=layout.log(name))
        self._wait_for("the API server", readiness.api_server_is_ready, needs=(ETCD, API_SERVER))

        self._say("Starting the controller manager, the scheduler and the node agent")
        for name in (CONTROLLER_MANAGER, SCHEDULER):
            self.processes.spawn(name, commands[name], env=env, cwd=layout.home, log=layout.log(name))
        owner = identity(os.getpid()) if attached else None
        options = {"root": str(layout.root), "server": server, "gpus": gpus, "owner": owner}
        agent = [sys.executable, "-P", "-m", "specfleet_cli.cluster.agent", json.dumps(options)]
        self.processes.spawn(AGENT, agent, env=os.environ, cwd=Path.cwd(), log=layout.log(AGENT))
        self._wait_for("the node", readiness.node_is_ready)

    def _link_vllm_env(self, folder: Path | None) -> None:
        if folder:
            target = folder.resolve()
            self._say(f"vLLM pods run from {target}")
            self.layout.vllm_env.unlink(missing_ok=True)
            self.layout.vllm_env.symlink_to(target)

    def _install_chart(self, values: Sequence[str]) -> None:
        self._say(f"Installing the CRD and the operator with Helm, in the namespace {NAMESPACE}")
        arguments = ["upgrade", RELEASE, str(_CHART), "--install", "--reset-then-reuse-values", "--create-namespace"]
        _run(self.layout.helm, [*arguments, f"--namespace={NAMESPACE}", *(f"--set={value}" for value in values)])
        self.kubectl("wait", "customresourcedefinitions", "--all", "--for=condition=Established")
        self._wait_for("the operator", lambda api: readiness.operator_is_ready(api, self.layout, NAMESPACE, RELEASE))

    def _start_monitoring(self) -> None:
        """Runs Prometheus and Alertmanager, configured from the chart's monitoring objects.

        The cluster lacks the Prometheus operator, so those objects are rendered and not installed.
        """
        release = [RELEASE, f"--namespace={NAMESPACE}"]
        values = _run(self.layout.helm, ["get", "values", *release, "--output=json"])
        enabled = [f"--set=monitoring.{part}.enabled=true" for part in ("podMonitor", "rules", "alertmanagerConfig")]
        rendered = _run(self.layout.helm, ["template", *release, str(_CHART), "--values=-", *enabled], values)
        manifests = [manifest for manifest in yaml.safe_load_all(rendered) if manifest]
        token = self._read_alert_token(*token_source(manifests))
        pod_range = IPv4Network(self.get("nodes", NODE)["spec"]["podCIDR"])
        self.monitoring.start(manifests, token, pod_range, self._say)
        self._wait_for("monitoring", lambda _: self.monitoring.is_ready(), needs=MONITORS)

    def _read_alert_token(self, secret: str, key: str) -> str:
        """Reads the token as the operator does: one made from a file often has a byte-order mark or a line ending."""
        encoded = self.get("secret", secret, f"--namespace={NAMESPACE}").get("data", {}).get(key)
        if not encoded:
            raise ClusterError(f"Alertmanager needs the key {key} of the Secret {NAMESPACE}/{secret}, which lacks it")
        return base64.b64decode(encoded).decode("utf-8-sig", "surrogateescape").strip(string.whitespace)

    def _wait_for(
        self, what: str, is_ready: Callable[[httpx.Client], bool], needs: Sequence[str] = _COMPONENTS
    ) -> None:
        """Polls `is_ready`, and fails at once, with the end of its log, if a process in `needs` stops."""
        deadline = time.monotonic() + _TIMEOUT_S
        with credentials.admin_client(self.layout) as api:
            while True:
                for name in needs:
                    if not self.processes.pid(name):
                        log = self.layout.log(name)
                        raise ClusterError(f"{name} stopped. {log} ends:\n{tail(log)}")
                with suppress(httpx.HTTPError):
                    if is_ready(api):
                        return
                if time.monotonic() > deadline:
                    raise ClusterError(f"{what} was not ready after {_TIMEOUT_S} s; the logs are in {self.layout.logs}")
                time.sleep(_POLL_INTERVAL_S)


def _write_client_launchers(layout: ClusterPaths, tools: Path) -> None:
    """Writes a kubectl and a helm that are tied to this cluster, and stay out of the user's settings and caches."""
    shared = {"KUBECONFIG": layout.kubeconfig, "KUBECACHEDIR": layout.home / "cache", "HOME": layout.home}
    write_launcher(layout.kubectl, [str(tools / "kubectl")], {**shared, "KUBERC": "off"})
    # HELM_KUBEAPISERVER and its like outrank a kubeconfig, so helm starts from an empty environment.
    settings = [f"{name}={value}" for name, value in {**shared, "PATH": os.defpath}.items()]
    write_launcher(layout.helm, ["/usr/bin/env", "-i", *settings, str(tools / "helm")], {})


def _run(program: Path, args: Sequence[str], input: str | None = None) -> str:
    try:
        done = subprocess.run([program, *args], input=input or "", capture_output=True, text=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired as error:
        raise ClusterError(f"`{program.name} {args[0]}` did not finish in {_TIMEOUT_S} s") from error
    if done.returncode:
        raise ClusterError(f"`{program.name} {args[0]}` failed: {done.stderr.strip()}")
    return done.stdout
