"""Runs Prometheus, Alertmanager and the relay to the operator, on loopback."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Network
from pathlib import Path

import httpx
import yaml

from specfleet_cli.cluster.credentials import LOOPBACK
from specfleet_cli.cluster.debian import fetch_alertmanager
from specfleet_cli.cluster.monitoring import configuration
from specfleet_cli.cluster.monitoring.configuration import Json
from specfleet_cli.cluster.paths import ClusterPaths, write_private
from specfleet_cli.cluster.ports import free_ports
from specfleet_cli.cluster.processes import Processes
from specfleet_cli.cluster.tools import fetch_prometheus

RELAY = "alert-relay"
ALERTMANAGER = "alertmanager"
PROMETHEUS = "prometheus"
MONITORS = (RELAY, ALERTMANAGER, PROMETHEUS)
"""The names of the monitoring processes."""


@dataclass(frozen=True, kw_only=True)
class _Server:
    """How to run one monitoring process."""

    name: str
    command: list[str]
    cwd: Path
    env: Mapping[str, str]
    config_files: Mapping[Path, Json]


class Monitoring:
    """The monitoring processes of one cluster. Alerts pass from Prometheus to Alertmanager, the relay, the operator."""

    def __init__(self, layout: ClusterPaths, processes: Processes) -> None:
        self._layout = layout
        self._processes = processes
        self._folder = layout.monitoring
        self._urls_file = layout.monitoring / "urls.json"
        self._env_without_proxy = {"HOME": str(layout.home), "PATH": os.defpath}

    def urls(self) -> dict[str, str]:
        """Each server's URL, by its name. Empty for a cluster without monitoring."""
        return dict(json.loads(self._urls_file.read_bytes())) if self._urls_file.exists() else {}

    def start(self, manifests: list[Json], token: str, pod_range: IPv4Network, say: Callable[[str], None]) -> None:
        """Starts each server that is not running, and restarts one whose files change. Its port and data stay.

        `manifests` is the rendered chart, and `token` is the one that the operator's alert receiver takes.
        """
        prometheus = fetch_prometheus(say)
        alertmanager, alertmanager_cwd = fetch_alertmanager(say)
        if not self.urls():
            ports = zip(MONITORS, free_ports(len(MONITORS)), strict=True)
            write_private(self._urls_file, json.dumps({name: f"http://{LOOPBACK}:{port}" for name, port in ports}))
        token_file = self._folder / "token"
        write_private(token_file, token)
        self._ensure_running(self._relay(manifests, pod_range), say)
        self._ensure_running(self._alertmanager(manifests, alertmanager, alertmanager_cwd, token_file), say)
        self._ensure_running(self._prometheus(manifests, prometheus, pod_range), say)

    def is_ready(self) -> bool:
        with suppress(httpx.TransportError):
            return all(httpx.get(f"{url}/-/ready", trust_env=False).is_success for url in self.urls().values())
        return False

    def _ensure_running(self, server: _Server, say: Callable[[str], None]) -> None:
        texts = {path: yaml.safe_dump(content, sort_keys=False) for path, content in server.config_files.items()}
        if self._processes.pid(server.name) and all(path.read_text() == text for path, text in texts.items()):
            return
        say(f"Starting {server.name} at {self.urls()[server.name]}")
        self._processes.stop(server.name)
        for path, text in texts.items():
            write_private(path, text)
        log = self._layout.log(server.name)
        self._processes.spawn(server.name, server.command, env=server.env, cwd=server.cwd, log=log)

    def _relay(self, manifests: list[Json], pod_range: IPv4Network) -> _Server:
        namespace, selector = configuration.operator_pods(manifests)
        options = {
            "root": str(self._layout.root),
            "port": httpx.URL(self.urls()[RELAY]).port,
            "pod_range": str(pod_range),
            "namespace": namespace,
            "selector": selector,
        }
        command = [sys.executable, "-P", "-m", "specfleet_cli.cluster.monitoring.relay", json.dumps(options)]
        return _Server(name=RELAY, command=command, cwd=Path.cwd(), env=os.environ, config_files={})

    def _alertmanager(self, manifests: list[Json], program: Path, cwd: Path, token_file: Path) -> _Server:
        config_file = self._folder / "alertmanager.yaml"
        config = configuration.alertmanager(manifests, f"{self.urls()[RELAY]}/alerts", token_file)
        command = [
            str(program),
            *self._web_flags(ALERTMANAGER),
            f"--config.file={config_file}",
            f"--storage.path={self._folder / ALERTMANAGER}",
            "--cluster.listen-address=",  # An empty address turns off the listener for peers.
        ]
        return _Server(
            name=ALERTMANAGER, command=command, cwd=cwd, env=self._env_without_proxy, config_files={config_file: config}
        )

    def _prometheus(self, manifests: list[Json], program: Path, pod_range: IPv4Network) -> _Server:
        config = configuration.prometheus(
            manifests,
            kubeconfig=self._layout.kubeconfig,
            pod_range=pod_range,
            rule_file="rules.yaml",  # This is read as a pattern, so the folder, whose name may hold * or [, stays out.
            alertmanager_address=self._address(ALERTMANAGER),
        )
        command = [
            str(program),
            *self._web_flags(PROMETHEUS),
            "--config.file=prometheus.yaml",
            f"--storage.tsdb.path={self._folder / PROMETHEUS}",
            "--storage.tsdb.retention.time=1d",
        ]
        files = {self._folder / "prometheus.yaml": config, self._folder / "rules.yaml": configuration.rules(manifests)}
        return _Server(
            name=PROMETHEUS, command=command, cwd=self._folder, env=self._env_without_proxy, config_files=files
        )

    def _web_flags(self, name: str) -> list[str]:
        return [f"--web.listen-address={self._address(name)}", f"--web.external-url={self.urls()[name]}"]

    def _address(self, name: str) -> str:
        return self.urls()[name].removeprefix("http://")
