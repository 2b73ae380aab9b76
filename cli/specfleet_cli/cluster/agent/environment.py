"""A container's environment: what the host lends it, then what its spec asks for."""

import base64
import os
import re
import site
import sys
from collections.abc import Mapping
from pathlib import Path

from specfleet_cli.cluster.agent.api import Api, ApiError, Json
from specfleet_cli.cluster.layout import Layout, user_cache

_LENT = re.compile(
    r"HF_.*|SSL_CERT_.*|.*_CA_BUNDLE|GRPC_DEFAULT_SSL_ROOTS_FILE_PATH|(?i:(https?|all)_proxy)"
    r"|LANG|LC_.*|TZ|TMPDIR|CC|LD_LIBRARY_PATH|CUDA_.*|OMP_NUM_THREADS"
)
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_FIELD = re.compile(r"metadata\.(labels|annotations)\['(.*)'\]")


class ConfigError(Exception):
    """The container cannot start until something that it refers to exists."""


def host_environment(layout: Layout) -> dict[str, str]:
    """What an image would provide: this installation of specfleet, and the way to the model hub and its cache."""
    programs = layout.pod_launcher.parent
    hub_home = Path(os.environ.get("HF_HOME") or user_cache() / "huggingface").expanduser().absolute()
    direct = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "localhost,127.0.0.1,127.0.0.0/8"]
    env = {name: value for name, value in os.environ.items() if _LENT.fullmatch(name)}
    if search := os.environ.get("PYTHONPATH"):
        env["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in search.split(os.pathsep))
    return env | {
        "PATH": os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "PYTHONUNBUFFERED": "1",
        # A pod has a HOME of its own, so that it cannot come upon ~/.kube. These would have moved with it.
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": str(user_cache()),
        "HF_HOME": str(hub_home),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, direct))),
    }


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Kubernetes' rule: `$(NAME)` is replaced if NAME is known, and `$$` is one dollar sign."""
    return _REFERENCE.sub(lambda match: "$" if match[1] is None else variables.get(match[1], match[0]), text)


def combine(lent: Mapping[str, str], declared: Mapping[str, str], pod: Json, container: Json) -> dict[str, str]:
    """The spec wins, except where it moves a folder of ours, such as the model cache, into an emptyDir."""
    empty = {volume["name"] for volume in pod["spec"].get("volumes", []) if "emptyDir" in volume}
    absent = [mount["mountPath"] for mount in container.get("volumeMounts", []) if mount["name"] in empty]
    moved = {name for name, value in declared.items() if any(Path(value).is_relative_to(path) for path in absent)}
    return {**lent, **{name: value for name, value in declared.items() if name not in moved or name not in lent}}


async def declared_variables(api: Api, pod: Json, container: Json) -> dict[str, str]:
    namespace = pod["metadata"]["namespace"]
    variables: dict[str, str] = {}
    for source in container.get("envFrom", []):
        kind = "secretRef" if "secretRef" in source else "configMapRef"
        data = await _read(api, namespace, kind, source[kind])
        variables |= {source.get("prefix", "") + key: value for key, value in data.items()}
    for variable in container.get("env", []):
        name = variable["name"]
        if not variable.get("valueFrom"):
            variables[name] = expand(variable.get("value", ""), variables)
            continue
        [(kind, reference)] = variable["valueFrom"].items()
        if kind == "fieldRef":
            variables[name] = _field(pod, reference["fieldPath"])
        elif reference["key"] in (data := await _read(api, namespace, kind, reference)):
            variables[name] = data[reference["key"]]
        elif not reference.get("optional"):
            raise ConfigError(f"the variable {name} needs the key {reference['key']}, which {reference['name']} lacks")
    return variables


async def _read(api: Api, namespace: str, kind: str, reference: Json) -> dict[str, str]:
    secret = kind.startswith("secret")
    path = f"/api/v1/namespaces/{namespace}/{'secrets' if secret else 'configmaps'}/{reference['name']}"
    try:
        data: dict[str, str] = (await api.call("GET", path)).get("data", {})
    except ApiError as error:
        if error.status == 404 and reference.get("optional"):
            return {}
        raise ConfigError(str(error)) from error
    return {key: os.fsdecode(base64.b64decode(value)) for key, value in data.items()} if secret else data


def _field(pod: Json, path: str) -> str:
    if match := _FIELD.fullmatch(path):
        return str(pod["metadata"].get(match[1], {}).get(match[2], ""))
    section, name = path.split(".")
    return str(pod[section].get(name.replace("IPs", "IP"), ""))  # a pod has one address, so each list has one entry
