"""Where a local cluster keeps its files."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

BUNDLED = Path(__file__).parents[1] / "bundled"
"""The chart, the CRD and the examples, as shipped in the package."""


class ClusterError(Exception):
    """The local cluster cannot do what was asked. The message names the cause."""


@dataclass(frozen=True)
class ClusterPaths:
    """The paths inside a cluster's folder."""

    root: Path

    @property
    def marker(self) -> Path:
        """A file that marks the folder as a cluster's. It is also the lock that `up` and `down` hold."""
        return self.root / ".specfleet-cluster"

    @property
    def kubeconfig(self) -> Path:
        return self.root / "kubeconfig"

    @property
    def kubectl(self) -> Path:
        return self.root / "bin" / "kubectl"

    @property
    def helm(self) -> Path:
        return self.root / "bin" / "helm"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def state(self) -> Path:
        """The cluster's working files, which are private to the user and are removed by `down`."""
        return self.root / "state"

    @property
    def pki(self) -> Path:
        return self.state / "pki"

    @property
    def home(self) -> Path:
        """HOME for the Kubernetes programs, which keeps them out of the user's own."""
        return self.state / "home"

    @property
    def pod_launcher(self) -> Path:
        """The script that runs when a pod's command is `specfleet`."""
        return self.state / "pod-bin" / "specfleet"

    @property
    def vllm_env(self) -> Path:
        """A link to the virtual environment that stands in for vLLM's image, if the cluster has one."""
        return self.state / "vllm-env"

    @property
    def volumes(self) -> Path:
        """Holds a folder for each PersistentVolume that the cluster has provisioned."""
        return self.state / "volumes"

    @property
    def monitoring(self) -> Path:
        """The configuration and data of Prometheus and Alertmanager."""
        return self.state / "monitoring"

    def log(self, component: str) -> Path:
        return self.logs / f"{component}.log"

    def pod_log(self, namespace: str, pod: str, container: str) -> Path:
        return self.logs / namespace / pod / f"{container}.log"


def write_private(path: Path, text: str, mode: int = 0o600) -> None:
    """Writes a file that only the user can read. It is replaced atomically, so a reader never sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(os.fsencode(text))
    partial.replace(path)


def write_launcher(path: Path, command: list[str], env: Mapping[str, str | Path]) -> None:
    """Writes a shell script that runs `command` with `env` added, and with the script's own arguments."""
    exports = "".join(f"export {name}={shlex.quote(str(value))}\n" for name, value in env.items())
    write_private(path, f'#!/bin/sh\n{exports}exec {shlex.join(command)} "$@"\n', 0o700)


def tail(path: Path, lines: int = 15, start: int = 0, limit_bytes: int = 4096) -> str:
    """Returns the last lines of a log, from no earlier than the byte offset `start`. A missing log is empty."""
    try:
        with path.open("rb") as file:
            file.seek(max(start, path.stat().st_size - limit_bytes))
            return b"".join(file.readlines()[-lines:]).decode(errors="replace")
    except FileNotFoundError:
        return ""
