"""Reads the conditions of a Kubernetes object."""

from collections.abc import Mapping
from typing import Any


def true_condition(status: Mapping[str, Any], kind: str) -> Mapping[str, Any] | None:
    """Returns the condition of this type if its status is True."""
    conditions = status.get("conditions", [])
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, "True")), None)


def is_ready(status: Mapping[str, Any]) -> bool:
    return true_condition(status, "Ready") is not None
