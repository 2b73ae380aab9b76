"""A test's handle on a local cluster."""

import json
import subprocess

from specfleet_cli.cluster.layout import tail
from specfleet_cli.cluster.lifecycle import NAMESPACE, LocalCluster


class Cluster:
    def __init__(self, local: LocalCluster):
        self.local = local
        self.dir = local.layout.root
        self.kubeconfig = local.layout.kubeconfig

    def kubectl(self, *args, input=None, check=True) -> str:
        """Returns what kubectl printed. With `check=False`, a failure's error text follows it."""
        command = [self.local.layout.kubectl, *map(str, args)]
        done = subprocess.run(command, input=input or "", capture_output=True, text=True, timeout=300)
        assert not (check and done.returncode), f"kubectl {' '.join(command[1:])} failed: {done.stderr}"
        return done.stdout + done.stderr if done.returncode else done.stdout

    def get(self, *args):
        return json.loads(self.kubectl("get", *args, "-o", "json"))

    def log_tails(self, namespace=None):
        logs = self.local.layout.logs
        folders = [logs / name for name in (NAMESPACE, namespace) if name]
        paths = [logs / "node-agent.log", *(path for folder in folders for path in sorted(folder.rglob("*.log")))]
        return "\n".join(f"==> {path} <==\n{tail(path, 30)}" for path in paths)
