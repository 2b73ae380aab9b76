"""Reads resources through kubectl, so that kubeconfigs, contexts and log-in plugins mean just what they mean there."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError, field_validator

from specfleet_api.fields import Model
from specfleet_api.kube.salvage import salvage
from specfleet_api.resource import GROUP, KIND, PLURAL, Control, Metadata
from specfleet_api.status import Status
from specfleet_cli.cluster.paths import ClusterPaths

_TIMEOUT_S = 30


class TopError(Exception):
    """The resources cannot be read. The message names the cause."""


class _Spec(Model):
    control: str = Control.ACTIVE


class Resource(Model):
    """A SpeculativeDeployment as `top` needs it. Little of the spec is read, so a newer release's can be shown."""

    metadata: Metadata
    spec: _Spec = _Spec()
    status: Status = Status()

    @field_validator("status", mode="before")
    @classmethod
    def _without_invalid_values(cls, status: object) -> object:
        """One resource's bad value must not hide all the others."""
        return salvage(Status, status)[0] if isinstance(status, dict) else status


@dataclass(frozen=True)
class Source:
    """Which resources to read, and from which cluster, in kubectl's terms."""

    names: tuple[str, ...] = ()
    namespace: str | None = None
    all_namespaces: bool = False
    selector: str | None = None
    kubeconfig: str | None = None
    context: str | None = None

    def read(self) -> list[Resource]:
        text = self._get()
        try:
            found = json.loads(text)
            resources = [Resource.model_validate(item) for item in found.get("items", [found])]
        except ValidationError as error:
            first = error.errors()[0]
            raise TopError(f"cannot read {'.'.join(map(str, first['loc']))} of a resource: {first['msg']}") from error
        except ValueError as error:
            raise TopError(f"kubectl did not print JSON: {text[:200]}") from error
        return sorted(resources, key=lambda each: (each.metadata.namespace, each.metadata.name))

    def _get(self) -> str:
        options = {
            "namespace": self.namespace,
            "selector": self.selector,
            "kubeconfig": self.kubeconfig,
            "context": self.context,
        }
        command = [self._kubectl(), "get", f"{PLURAL}.{GROUP}", "--output=json"]
        command += [f"--{name}={value}" for name, value in options.items() if value]
        command += ["--all-namespaces"] if self.all_namespaces else []
        try:
            done = subprocess.run(
                [*command, "--", *self.names],
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise TopError(f"kubectl got no answer in {_TIMEOUT_S} s; check the network, and log in") from None
        except OSError as error:
            raise TopError(f"cannot run {command[0]}: {error.strerror}") from error
        if done.returncode:
            raise TopError(_cause(done.stderr) or f"kubectl exited with {done.returncode}")
        return done.stdout

    def _kubectl(self) -> str:
        """Finds kubectl. A local cluster brings its own, which is seldom on PATH."""
        found = shutil.which("kubectl")
        if found:
            return found
        kubeconfig = self.kubeconfig or os.environ.get("KUBECONFIG")
        if kubeconfig:
            local = ClusterPaths(Path(kubeconfig).absolute().parent)
            if local.marker.is_file() and local.kubectl.is_file():
                return str(local.kubectl)
        raise TopError("kubectl is not on PATH; install it, or name a local cluster's kubeconfig with --kubeconfig")


def _cause(stderr: str) -> str:
    """Reduces kubectl's error output to one line."""
    if "doesn't have a resource type" in stderr:
        return f"this cluster has no {KIND} resource; install the specfleet chart, or choose another --context"
    # kubectl logs each retry of discovery before it gives its own summary.
    lines = [line.removeprefix("error: ") for line in stderr.splitlines() if "memcache.go" not in line]
    return " ".join(lines).strip()
