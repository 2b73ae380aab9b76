"""A container's environment: what it inherits from the host, and what its spec declares."""

import base64
import os
import re
import site
import sys
from collections.abc import Mapping
from pathlib import Path

from specfleet_cli.cluster.agent.api import Api, ApiError, Json
from specfleet_cli.cluster.paths import ClusterPaths
from specfleet_cli.third_party.cache import user_cache

_INHERITED = re.compile(
    r"HF_.*|SSL_CERT_.*|(?!AWS_).*_CA_BUNDLE|GRPC_DEFAULT_SSL_ROOTS_FILE_PATH|(?i:(https?|all)_proxy)"
    r"|LANG|LC_.*|TZ|TMPDIR|CC|LD_LIBRARY_PATH|CUDA_.*|OMP_NUM_THREADS"
)
"""The host's variables that pods inherit: those for the model hub, TLS, proxies, the locale and the hardware."""
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
"""`$$` or `$(NAME)`."""
_LABEL_OR_ANNOTATION = re.compile(r"metadata\.(labels|annotations)\['(.*)'\]")


class ConfigError(Exception):
    """The container cannot start until something that it refers to exists."""


def host_environment(layout: ClusterPaths) -> dict[str, str]:
    """The variables that stand in for an image's: they lead to this installation, the model hub and its cache."""
    programs = layout.pod_launcher.parent
    hub_home = Path(os.environ.get("HF_HOME") or user_cache() / "huggingface").expanduser().absolute()
    not_proxied = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "localhost,127.0.0.1,127.0.0.0/8"]
    env = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    python_path = os.environ.get("PYTHONPATH")
    if python_path:
        env["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in python_path.split(os.pathsep))
    return env | {
        "PATH": os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "PYTHONUNBUFFERED": "1",
        # A pod has a HOME of its own, so that it cannot come upon ~/.kube. These three default to
        # folders under HOME, and must stay the user's.
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": str(user_cache()),
        "HF_HOME": str(hub_home),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, not_proxied))),
    }


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Expands references as Kubernetes does: `$(NAME)` is replaced if NAME is known, and `$$` is one dollar sign."""
    return _REFERENCE.sub(lambda match: "$" if match[1] is None else variables.get(match[1], match[0]), text)


def combine(inherited: Mapping[str, str], declared: Mapping[str, str], pod: Json, container: Json) -> dict[str, str]:
    """Merges the two sets of variables.

    A declared value wins, unless it would move an inherited folder into an emptyDir. So pods share the host's model
    cache, and do not each download their models again.
    """
    empty_dirs = {volume["name"] for volume in pod["spec"].get("volumes", []) if "emptyDir" in volume}
    mount_paths = [mount["mountPath"] for mount in container.get("volumeMounts", []) if mount["name"] in empty_dirs]
    env = dict(inherited)
    for name, value in declared.items():
        is_in_empty_dir = any(Path(value).is_relative_to(path) for path in mount_paths)
        if not (is_in_empty_dir and name in inherited):
            env[name] = value
    return env


async def declared_variables(api: Api, pod: Json, container: Json) -> dict[str, str]:
    """Resolves a container's `envFrom` and `env`. Raises ConfigError if something that they need is missing."""
    namespace = pod["metadata"]["namespace"]
    variables: dict[str, str] = {}
    for source in container.get("envFrom", []):
        kind = "secretRef" if "secretRef" in source else "configMapRef"
        data = await read_data(api, namespace, kind, source[kind])
        variables |= {source.get("prefix", "") + key: value for key, value in data.items()}
    for variable in container.get("env", []):
        name = variable["name"]
        if not variable.get("valueFrom"):
            variables[name] = expand(variable.get("value", ""), variables)
            continue
        [(kind, reference)] = variable["valueFrom"].items()
        if kind == "fieldRef":
            variables[name] = _field_value(pod, reference["fieldPath"])
            continue
        data = await read_data(api, namespace, kind, reference)
        if reference["key"] in data:
            variables[name] = data[reference["key"]]
        elif not reference.get("optional"):
            raise ConfigError(f"the variable {name} needs the key {reference['key']}, which {reference['name']} lacks")
    return variables


async def read_data(api: Api, namespace: str, kind: str, reference: Json) -> dict[str, str]:
    """Returns the data of the Secret or ConfigMap that `reference` names."""
    is_secret = kind.startswith("secret")
    path = f"/api/v1/namespaces/{namespace}/{'secrets' if is_secret else 'configmaps'}/{reference['name']}"
    try:
        stored = await api.call("GET", path)
    except ApiError as error:
        if error.status == 404 and reference.get("optional"):
            return {}
        raise ConfigError(str(error)) from error
    plain: dict[str, str] = {} if is_secret else stored.get("data", {})
    encoded = stored.get("data" if is_secret else "binaryData", {})
    return plain | {key: os.fsdecode(base64.b64decode(value)) for key, value in encoded.items()}


def _field_value(pod: Json, path: str) -> str:
    """Resolves a `fieldRef` of the downward API."""
    match = _LABEL_OR_ANNOTATION.fullmatch(path)
    if match:
        return str(pod["metadata"].get(match[1], {}).get(match[2], ""))
    section, name = path.split(".")
    # A pod has one address, so `podIPs` and `hostIPs` read the same as `podIP` and `hostIP`.
    return str(pod[section].get(name.replace("IPs", "IP"), ""))
