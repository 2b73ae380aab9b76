"""Mounts the files that a runtime's image lacks, from a ConfigMap.

A file's key holds a digest of its text, and a pod template lists the keys that it mounts. So a new release of the
plugin changes no file under a pod, and it counts as a new layout, which a Deployment takes when it must roll anyway.
"""

from collections.abc import Mapping
from pathlib import PurePosixPath

from specfleet_operator.kube.manifests import Manifest, digest
from specfleet_operator.kube.names import (
    ENGINE,
    LAYOUT_ANNOTATION,
    PLUGIN,
    PLUGIN_CONFIG_MAP,
    PLUGIN_FOLDER,
    PLUGIN_VOLUME,
    component_child_names,
)
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.render.layout import LAYOUT, has_rolled_out

_MOST_BYTES = 2**20
"""What the API server lets a ConfigMap hold."""


def plugin_overlay(name: str, files: Mapping[str, str]) -> Manifest:
    """An overlay that mounts these files, which are given by path, in the engine of the resource `name`."""
    if not files:
        return {}
    items = [{"key": _key(path, text), "path": path} for path, text in files.items()]
    source = {"name": component_child_names(name, PLUGIN)[PLUGIN_CONFIG_MAP], "items": items}
    mount = {"name": PLUGIN_VOLUME, "mountPath": PLUGIN_FOLDER, "readOnly": True}
    return {
        "metadata": {"annotations": {LAYOUT_ANNOTATION: f"{LAYOUT}+{digest(items)}"}},
        "spec": {
            "containers": [{"name": ENGINE, "volumeMounts": [mount]}],
            "volumes": [{"name": PLUGIN_VOLUME, "configMap": source}],
        },
    }


def plugin_children(
    files: Mapping[str, str], deployments: Mapping[str, Manifest], observed: Observation
) -> dict[str, Manifest]:
    """The body of the ConfigMap by its `child_key`, for the engines' `deployments` as they are about to be applied.

    The files of other releases stay until no pod, and no ReplicaSet that may yet make one, can need them.
    """
    if not files:
        return {}
    data = _available(files, observed)
    needed = set().union(*map(_mounted_keys, deployments.values()))
    live = [observed.children[key] for key in deployments if key in observed.children]
    if all(has_rolled_out(each) and _mounted_keys(each) <= needed for each in live):
        data = {key: text for key, text in data.items() if key in needed}
    elif sum(len(text.encode()) for text in data.values()) > _MOST_BYTES:
        # Rollouts have failed through several upgrades. A ConfigMap that cannot be written would block the next too.
        needed = needed.union(*map(_mounted_keys, live))
        data = {key: text for key, text in data.items() if key in needed}
    archives = {key: text for key, text in data.items() if key.endswith(".zip")}
    texts = {key: text for key, text in data.items() if key not in archives}
    return {PLUGIN_CONFIG_MAP: {"binaryData": archives} | ({"data": texts} if texts else {})}


def can_mount(deployment: Manifest, files: Mapping[str, str], observed: Observation) -> bool:
    """Whether the plugin that a Deployment mounts is still whole. That of another release cannot be put back."""
    return _mounted_keys(deployment) <= _available(files, observed).keys()


def _key(path: str, text: str) -> str:
    return f"{digest(text)}.{PurePosixPath(path).name}"


def _available(files: Mapping[str, str], observed: Observation) -> dict[str, str]:
    """By key: these files, and those in the live ConfigMap that nobody has edited."""
    config_map = observed.children.get(PLUGIN_CONFIG_MAP, {})
    live = config_map.get("data", {}) | config_map.get("binaryData", {})
    intact = {key: text for key, text in live.items() if key.startswith(f"{digest(text)}.")}
    return intact | {_key(path, text): text for path, text in files.items()}


def _mounted_keys(deployment: Manifest) -> set[str]:
    volumes = deployment["spec"]["template"]["spec"].get("volumes", [])
    sources = [volume.get("configMap", {}) for volume in volumes if volume["name"] == PLUGIN_VOLUME]
    return {item["key"] for source in sources for item in source.get("items", [])}
