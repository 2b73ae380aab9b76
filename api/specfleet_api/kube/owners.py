"""Follows owner references. Any pod can copy a resource's labels, so only its owner chain shows whose it is."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any


def controller_of(manifest: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the owner reference that is marked as the object's controller, or an empty one."""
    owners = manifest["metadata"].get("ownerReferences", [])
    return next((owner for owner in owners if owner.get("controller")), {})


def controller_uid(manifest: Mapping[str, Any]) -> str | None:
    return controller_of(manifest).get("uid")


def is_owner_chain(*objects: Mapping[str, Any]) -> bool:
    """Whether each object is controlled by the next, as in `is_owner_chain(pod, replica_set, deployment)`.

    Uids are compared and not names, so an object that has taken the name of a deleted owner does not count.
    """
    return all(controller_uid(child) == owner["metadata"]["uid"] for child, owner in pairwise(objects))
