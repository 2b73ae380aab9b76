"""Stands in for mounts: each volume is a host folder, and paths in variables and arguments are rewritten to it."""

import asyncio
import hashlib
import json
import re
import shutil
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
_SYNC_PERIOD_S = 60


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
    if "secret" in volume:
        return await _write_secret(sandbox, volume)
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


async def keep_secrets_fresh(sandbox: Sandbox) -> None:
    """Rewrites a pod's Secret volumes as the kubelet does: about every minute, and when the pod's metadata changes."""
    volumes = [volume for volume in sandbox.pod["spec"].get("volumes", []) if "secret" in volume]
    while volumes:
        with suppress(TimeoutError):
            async with asyncio.timeout(_SYNC_PERIOD_S):
                await sandbox.metadata_changed.wait()
        sandbox.metadata_changed.clear()
        for volume in volumes:
            with suppress(ConfigError):  # The files stay as they are while the Secret, or a key of it, is missing.
                await _write_secret(sandbox, volume)


async def _write_config_map(sandbox: Sandbox, volume: Json) -> Path:
    """Writes a ConfigMap's entries as files, and returns their folder. They change only when a container starts."""
    files = await _files(sandbox, volume["name"], "configMapRef", volume["configMap"])
    folder = _make_folder(sandbox.home / "volumes" / volume["name"])
    for path, (text, mode) in files.items():
        write_private(folder / path, text, mode)
    return folder


async def _write_secret(sandbox: Sandbox, volume: Json) -> Path:
    """Writes a Secret's files behind the link `..data`, so that all change at once. Returns their folder."""
    source = volume["secret"]
    files = await _files(sandbox, volume["name"], "secretRef", source | {"name": source["secretName"]})
    folder = _make_folder(sandbox.home / "volumes" / volume["name"])
    version = folder / f"..{hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16]}"
    if version.exists():
        return folder
    version.mkdir()
    for path, (text, mode) in files.items():
        write_private(version / path, text, mode)
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").replace(folder / "..data")
    names = {Path(path).parts[0] for path in files}
    for entry in folder.iterdir():
        if not entry.is_symlink() and entry != version:
            shutil.rmtree(entry, ignore_errors=True)
        elif entry.is_symlink() and entry.name not in (*names, "..data"):
            entry.unlink()
    for name in names:
        with suppress(FileExistsError):
            (folder / name).symlink_to(f"..data/{name}")
    return folder


async def _files(sandbox: Sandbox, volume_name: str, kind: str, source: Json) -> dict[str, tuple[str, int]]:
    """Returns the text and the mode of each file of a ConfigMap's or a Secret's volume, by its path."""
    data = await read_data(sandbox.host.api, sandbox.namespace, kind, source)
    files = {}
    for item in source.get("items") or [{"key": key, "path": key} for key in data]:
        if item["key"] in data:
            files[item["path"]] = (data[item["key"]], item.get("mode", source["defaultMode"]))
        elif not source.get("optional"):
            raise ConfigError(f"the volume {volume_name} needs the key {item['key']}, which {source['name']} lacks")
    return files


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
