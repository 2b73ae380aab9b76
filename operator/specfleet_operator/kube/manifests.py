"""Kubernetes objects as plain dictionaries."""

import hashlib
import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from specfleet_api.resource import GROUP, VERSION, Metadata

Manifest = dict[str, Any]

_QUANTITY_UNITS = {"n": Decimal("1e-9"), "u": Decimal("1e-6"), "m": Decimal("1e-3"), "": Decimal(1)}
_QUANTITY_UNITS |= {unit: Decimal(1000**power) for power, unit in enumerate("kMGTPE", start=1)}
_QUANTITY_UNITS |= {f"{unit}i": Decimal(1024**power) for power, unit in enumerate("KMGTPE", start=1)}


def digest(value: object) -> str:
    """A short hash of a JSON value. Digests are stored in pod templates and statuses, so it must never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def annotation(manifest: Manifest, key: str) -> str:
    """The annotation's value, or an empty string."""
    return str(manifest["metadata"].get("annotations", {}).get(key, ""))


def owned_by(kind: str, resource: Metadata) -> Manifest:
    """The metadata that makes an object a child of this resource."""
    # Without blockOwnerDeletion, which would need the right to update the resource's finalizers.
    owner = {"apiVersion": f"{GROUP}/{VERSION}", "kind": kind, "name": resource.name, "uid": resource.uid}
    return {"namespace": resource.namespace, "ownerReferences": [owner | {"controller": True}]}


def parse_quantity(quantity: int | str) -> Decimal:
    """A resource's amount, such as `500m` or `8Gi`, as a number."""
    parts = re.fullmatch(r"([-+]?[0-9.]*(?:[eE][-+]?[0-9]+)?)([a-zA-Z]*)", str(quantity))
    if not parts or parts[2] not in _QUANTITY_UNITS:
        raise ValueError(f"{quantity!r} is not a quantity")
    number = parts[1] if re.search("[0-9]", parts[1]) else "0"  # Kubernetes reads a bare unit as 0
    return Decimal(number) * _QUANTITY_UNITS[parts[2]]


def escape_variables(text: str) -> str:
    """Keeps an argument or a variable's value as it is written.

    Kubernetes would expand $(NAME), which could copy a token into a model's name, and reduces $$ to $.
    """
    return text.replace("$", "$$")


def pdb_covers(pdb: Manifest, pod_labels: Mapping[str, str]) -> bool:
    """Whether a PodDisruptionBudget selects a pod with these labels. One without a selector selects none."""
    label_selector = pdb["spec"].get("selector")
    return label_selector is not None and selects(label_selector, pod_labels)


def selects(label_selector: Manifest, labels: Mapping[str, str]) -> bool:
    if not label_selector.get("matchLabels", {}).items() <= labels.items():
        return False
    return all(_matches(term, labels.get(term["key"])) for term in label_selector.get("matchExpressions", []))


def _matches(term: Manifest, label_value: str | None) -> bool:
    """Evaluates one of `matchExpressions`: In, NotIn, Exists or DoesNotExist."""
    found = label_value in term.get("values", ()) if term["operator"] in ("In", "NotIn") else label_value is not None
    return found == (term["operator"] in ("In", "Exists"))
