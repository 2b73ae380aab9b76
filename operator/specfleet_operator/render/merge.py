"""Merges one part of a manifest over another."""

from typing import Any

from specfleet_operator.kube.manifests import Manifest, escape_variables
from specfleet_operator.kube.names import ENGINE

_MERGE_KEYS = {"containers": "name", "env": "name", "volumes": "name", "volumeMounts": "mountPath"}
"""The lists that merge entry by entry, and the field that identifies an entry."""


def merge(base: Manifest, overlay: Manifest) -> Manifest:
    """Maps merge by key, and lists of named things by name. Tolerations add up. Any other value is replaced."""
    return base | {key: _merged(key, base.get(key), value) for key, value in overlay.items()}


def _merged(field: str, base: Any, overlay: Any) -> Any:
    if isinstance(base, dict) and isinstance(overlay, dict):
        return merge(base, overlay)
    if not (isinstance(base, list) and isinstance(overlay, list)):
        return overlay
    if field == "tolerations":
        return [*base, *(item for item in overlay if item not in base)]
    if field not in _MERGE_KEYS:
        return overlay
    key = _MERGE_KEYS[field]
    items = {item[key]: item for item in base}
    added = {item[key]: item for item in overlay}
    # A variable is replaced whole, or it could have both a value and a valueFrom.
    merged = items | added if field == "env" else merge(items, added)
    return list(merged.values())


def pod_template_overlay(pod_template: Manifest | None) -> Manifest:
    """Prepares a spec's `podTemplate` for merging: its container gets its name, and its variables are escaped."""
    overlay = without_nulls(pod_template or {})
    for container in overlay.get("spec", {}).get("containers", []):
        container.setdefault("name", ENGINE)
        for variable in container.get("env", []):
            if "value" in variable:
                variable["value"] = escape_variables(variable["value"])
    return overlay


def without_nulls(manifest: Manifest) -> Manifest:
    """A deep copy without null values. A key with nothing after it in YAML is null, and means the same as no key."""

    def copy(value: Any) -> Any:
        if isinstance(value, dict):
            return without_nulls(value)
        return [copy(item) for item in value] if isinstance(value, list) else value

    return {key: copy(value) for key, value in manifest.items() if value is not None}
