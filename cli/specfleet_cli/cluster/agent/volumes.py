"""Stands in for mounts: each volume is a host folder, and paths in variables and arguments are rewritten to it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from specfleet_cli.cluster.agent.api import Json
from specfleet_cli.cluster.agent.environment import ConfigError, read_data
from specfleet_cli.cluster.agent.sandbox import Sandbox
from specfleet_cli.cluster.agent.unsupported import TOKEN_MOUNT
from specfleet_cli.cluster.paths import write_private

_JSON_PATH = re.compile(r'"/(?:[^"\\]|\\.)*"')
"""A JSON string that holds an absolute path."""


async def mounted_folders(sandbox: Sandbox, container: Json) -> dict[Path, Path]:
    """Returns the host folder for each of a container's mount paths."""
    volumes = {volume["name"]: volume for volume in sandbox.pod["spec"].get("volumes", [])}
    folders = {}
    for mount in container.get("volumeMounts", []):
        if mount["mountPath"] != TOKEN_MOUNT:
            folder = await _host_folder(sandbox, volumes[mount["name"]]) / mount.get("subPath", "")
            if "subPath" in mount and not folder.exists():
                _make_folder(folder)
            folders[Path(mount["mountPath"])] = folder
    return folders


def relocate(word: str, folders: Mapping[Path, Path]) -> str:
    """Rewrites a path to the host folder of the deepest mount that holds it.

    The path may be the word, the value in `--flag=VALUE`, or a string of a JSON object in either place.
    """
    if re.match(r"(-[^=]*=)?\{", word):
        with suppress(ValueError):
            return _JSON_PATH.sub(lambda found: json.dumps(relocate(json.loads(found[0]), folders)), word)
    match = re.fullmatch(r"(-[^=]*=)?(/.*)", word)
    if not match:
        return word
    flag = match[1] or ""
    path = Path(match[2])
    for mount in (path, *path.parents):
        if mount in folders:
            return f"{flag}{folders[mount] / path.relative_to(mount)}"
    return word


async def _host_folder(sandbox: Sandbox, volume: Json) -> Path:
    if "emptyDir" in volume:
        return _make_folder(sandbox.home / "volumes" / volume["name"])
    if "configMap" in volume:
        return await _write_config_map(sandbox, volume)
    if "persistentVolumeClaim" in volume:
        source = await _source_behind_claim(sandbox, volume["persistentVolumeClaim"]["claimName"])
    else:
        source = volume["hostPath"]
    folder = Path(source["path"])
    if source.get("type") == "DirectoryOrCreate":
        return _make_folder(folder)
    if source.get("type") == "Directory" and not folder.is_dir():
        raise ConfigError(f"the volume {volume['name']} needs the folder {folder}")
    return folder


async def _write_config_map(sandbox: Sandbox, volume: Json) -> Path:
    """Writes a ConfigMap's `data` as files, and returns their folder. They change only when a container starts."""
    source = volume["configMap"]
    data = await read_data(sandbox.host.api, sandbox.namespace, "configMapRef", source)
    folder = _make_folder(sandbox.home / "volumes" / volume["name"])
    for item in source.get("items") or [{"key": key, "path": key} for key in data]:
        if item["key"] in data:
            write_private(folder / item["path"], data[item["key"]], item.get("mode", source["defaultMode"]))
        elif not source.get("optional"):
            raise ConfigError(f"the volume {volume['name']} needs the key {item['key']}, which {source['name']} lacks")
    return folder


async def _source_behind_claim(sandbox: Sandbox, name: str) -> Json:
    """Returns the `hostPath` or `local` source of the PersistentVolume that a claim is bound to."""
    api = sandbox.host.api
    claim = await api.call("GET", f"/api/v1/namespaces/{sandbox.namespace}/persistentvolumeclaims/{name}")
    if not claim["spec"].get("volumeName"):
        raise ConfigError(f"the claim {name} is not bound")
    volume = await api.call("GET", f"/api/v1/persistentvolumes/{claim['spec']['volumeName']}")
    source: Json | None = volume["spec"].get("hostPath") or volume["spec"].get("local")
    if not source:
        raise ConfigError(f"the local cluster supports only hostPath and local volumes behind the claim {name}")
    return source


def _make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the folder {folder}: {error.strerror}") from error
    return folder
