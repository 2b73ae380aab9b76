"""Merges one part of a manifest over another."""

from typing import Any

from specfleet_api.resource import Spec
from specfleet_operator.kube.names import ENGINE
from specfleet_operator.observe.snapshot import Manifest

_MERGE_KEYS = {"containers": "name", "env": "name", "volumes": "name", "volumeMounts": "mountPath"}


def merge(base: Manifest, overlay: Manifest) -> Manifest:
    """Maps merge by key, and lists of named things by name. Tolerations add up. Any other value is replaced."""
    return base | {key: _merged(key, base.get(key), value) for key, value in overlay.items()}


def _merged(field: str, ours: Any, theirs: Any) -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return merge(ours, theirs)
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return theirs
    if key := _MERGE_KEYS.get(field):
        items, added = ({item[key]: item for item in side} for side in (ours, theirs))
        # A variable is replaced whole, or it could have both a value and a valueFrom.
        return [*(items | added if field == "env" else merge(items, added)).values()]
    return [*ours, *(item for item in theirs if item not in ours)] if field == "tolerations" else theirs


def users_overlay(spec: Spec) -> Manifest:
    overlay = without_nulls(spec.pod_template or {})
    for container in overlay.get("spec", {}).get("containers", []):
        container.setdefault("name", ENGINE)
        for variable in container.get("env", []):
            if "value" in variable:  # Kubernetes would expand $(NAME), which could copy a token
                variable["value"] = variable["value"].replace("$", "$$")
    return overlay


def without_nulls(manifest: Manifest) -> Manifest:
    """A copy. A key with nothing after it in YAML is null, and means the same as no key."""

    def copy(value: Any) -> Any:
        if isinstance(value, dict):
            return without_nulls(value)
        return [copy(item) for item in value] if isinstance(value, list) else value

    return {key: copy(value) for key, value in manifest.items() if value is not None}
