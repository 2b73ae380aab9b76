"""A test's handle on a local cluster."""

import argparse
import json
import subprocess
from contextlib import contextmanager
from functools import cached_property

from specfleet_cli.cluster.credentials import admin_client
from specfleet_cli.cluster.lifecycle import NAMESPACE, LocalCluster
from specfleet_cli.cluster.paths import tail
from tests.support import pod_command


def _parse_get(args):
    """Returns the query, and the flags that only kubectl knows. Parsing changes a parser, so threads share none."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("words", nargs="+")
    parser.add_argument("-n", "--namespace", default="default")
    parser.add_argument("-A", "--all-namespaces", action="store_true")
    parser.add_argument("-l", "--selector", default="")
    parser.add_argument("--field-selector", default="")
    return parser.parse_known_intermixed_args([str(arg) for arg in args])


@contextmanager
def running_cluster(folder, values=(), **options):
    """Starts a cluster whose pods run tests/support/pod_command.py. `options` are those of `LocalCluster.up`."""
    local = LocalCluster(folder, pod_command=pod_command.COMMAND, hpa_sync_period_s=1)
    local.up(values, gpus=0, attached=True, **options)
    try:
        yield Cluster(local)
    finally:
        local.down()


class Cluster:
    """Changes a cluster with kubectl, as a user does, and reads it over one connection, which makes polling cheap."""

    def __init__(self, local: LocalCluster):
        self.local = local
        self.dir = local.layout.root
        self.kubeconfig = local.layout.kubeconfig
        self._types = {}

    @cached_property
    def api(self):
        """An HTTP client of the API server, with the administrator's rights."""
        return admin_client(self.local.layout)

    def kubectl(self, *args, input=None, check=True) -> str:
        """Returns what kubectl printed. With `check=False`, a failure's error text follows it."""
        command = [self.local.layout.kubectl, *map(str, args)]
        done = subprocess.run(command, input=input or "", capture_output=True, text=True, timeout=300)
        assert not (check and done.returncode), f"kubectl {' '.join(command[1:])} failed: {done.stderr}"
        return done.stdout + done.stderr if done.returncode else done.stdout

    def request(self, method, path, **options):
        """Returns the API server's JSON reply, which must be a success."""
        reply = self.api.request(method, path, **options)
        assert reply.is_success, f"{method} {path} failed: {reply.text}"
        return reply.json()

    def get(self, *args, missing_ok=False):
        """What `kubectl get ARGS -o json` prints. With `missing_ok`, an object that does not exist is None.

        One object, or a list with selectors, is read directly. Only other forms start kubectl.
        """
        query, other_flags = _parse_get(args)
        types, *names = (part for word in query.words for part in word.split("/"))
        if other_flags or len(names) > 1:
            printed = self.kubectl("get", *args, "-o", "json", f"--ignore-not-found={missing_ok}")
            return json.loads(printed) if printed.strip() else None
        namespace = None if query.all_namespaces else query.namespace
        if names:
            path = f"{self._collection(types, namespace)}/{names[0]}"
            reply = self.api.get(path)
            if missing_ok and reply.status_code == 404:
                return None
            assert reply.is_success, f"GET {path} failed: {reply.text}"
            return _as_kubectl_shows(reply.json())
        selectors = {"labelSelector": query.selector, "fieldSelector": query.field_selector}
        items = []
        for type_name in types.split(","):
            listing = self.request("GET", self._collection(type_name, namespace), params=selectors)
            header = {"apiVersion": listing["apiVersion"], "kind": listing["kind"].removesuffix("List")}
            items += [_as_kubectl_shows(header | item) for item in listing["items"]]
        return {"apiVersion": "v1", "kind": "List", "items": items}

    def log_tails(self, namespace=None):
        logs = self.local.layout.logs
        folders = [logs / name for name in (NAMESPACE, namespace) if name]
        paths = [logs / "node-agent.log", *(path for folder in folders for path in sorted(folder.rglob("*.log")))]
        return "\n".join(f"==> {path} <==\n{tail(path, 30)}" for path in paths)

    def _collection(self, type_name, namespace):
        """The path of a type's objects. The type may have any name that kubectl knows it by."""
        if type_name.lower() not in self._types:
            self._discover_types()
        prefix, resource = self._types[type_name.lower()]
        scope = f"/namespaces/{namespace}" if namespace and resource["namespaced"] else ""
        return f"{prefix}{scope}/{resource['name']}"

    def _discover_types(self):
        groups = self.request("GET", "/apis")["groups"]
        for prefix in ["/api/v1", *(f"/apis/{group['preferredVersion']['groupVersion']}" for group in groups)]:
            for resource in self.api.get(prefix).json().get("resources", []):
                if "/" not in resource["name"]:  # A slash marks a subresource.
                    for name in (resource["name"], resource["kind"].lower(), *resource.get("shortNames", [])):
                        self._types.setdefault(name, (prefix, resource))


def _as_kubectl_shows(manifest):
    manifest["metadata"].pop("managedFields", None)
    return manifest
