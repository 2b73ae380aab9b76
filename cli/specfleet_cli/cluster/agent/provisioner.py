"""Gives a folder of the cluster's to each PersistentVolumeClaim that names no storage class.

There is no default StorageClass for this. Admission would write it into such claims, and they could then no longer be
bound to a volume that the user has made without a class.
"""

import asyncio
import logging
import shutil
from contextlib import aclosing
from pathlib import Path

from kubernetes.utils import parse_quantity

from specfleet_cli.cluster.agent.api import Api, ApiError, Json

_CLAIMS = "/api/v1/persistentvolumeclaims"
_VOLUMES = "/api/v1/persistentvolumes"
_PROVISIONED_BY = {"pv.kubernetes.io/provisioned-by": "specfleet.dev/local-folder"}
"""The annotation of the volumes made here. It also tells the controller manager to leave their deletion to us."""
_SETTLE_S = 1
"""How long a claim waits for a volume of the user's, which may come after it in the same manifest."""
log = logging.getLogger(__name__)


async def keep_provisioning(api: Api, root: Path) -> None:
    """Makes a volume in `root` for each claim that needs one, and deletes it with its files when the claim is gone."""
    while True:
        try:
            claims = await api.call("GET", _CLAIMS)
            await asyncio.sleep(_SETTLE_S)
            await _reconcile(api, root, claims["items"])
            async with aclosing(api.watch(_CLAIMS, claims["metadata"]["resourceVersion"])) as events:
                await anext(events, None)
        except ApiError as error:
            log.warning("cannot provision volumes: %s", error)
            await asyncio.sleep(_SETTLE_S)


async def _reconcile(api: Api, root: Path, claims: list[Json]) -> None:
    volumes = (await api.call("GET", _VOLUMES))["items"]
    for claim in claims:
        if _wants_default_volume(claim) and not any(_can_bind(volume, claim) for volume in volumes):
            await api.call("POST", _VOLUMES, _volume_manifest(claim, root))
    in_use = {claim["spec"].get("volumeName") for claim in claims} | {_volume_name(claim) for claim in claims}
    for volume in volumes:
        name = volume["metadata"]["name"]
        if _is_disposable(volume) and name not in in_use:
            shutil.rmtree(root / name, ignore_errors=True)
            await api.call("DELETE", f"{_VOLUMES}/{name}")


def _wants_default_volume(claim: Json) -> bool:
    """Whether a claim leaves the choice of volume to the cluster. The class "" asks for a volume of the user's."""
    spec = claim["spec"]
    return spec["volumeMode"] == "Filesystem" and not spec.keys() & {"storageClassName", "volumeName", "selector"}


def _can_bind(volume: Json, claim: Json) -> bool:
    """Whether the controller manager has bound, or could bind, this volume to a claim that has no class."""
    offer = volume["spec"]
    request = claim["spec"]
    if parse_quantity(offer["capacity"]["storage"]) < parse_quantity(request["resources"]["requests"]["storage"]):
        return False
    if offer["volumeMode"] != request["volumeMode"] or not set(request["accessModes"]) <= set(offer["accessModes"]):
        return False
    if "claimRef" not in offer:
        return not offer.get("storageClassName")
    return all(offer["claimRef"].get(key) in (None, claim["metadata"][key]) for key in ("namespace", "name", "uid"))


def _is_disposable(volume: Json) -> bool:
    """Whether a volume was made here, and the user has not since asked to retain it."""
    is_ours = _PROVISIONED_BY.items() <= volume["metadata"].get("annotations", {}).items()
    return bool(is_ours and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete")


def _volume_name(claim: Json) -> str:
    return f"pvc-{claim['metadata']['uid']}"


def _volume_manifest(claim: Json, root: Path) -> Json:
    name = _volume_name(claim)
    return {
        "metadata": {"name": name, "annotations": _PROVISIONED_BY},
        "spec": {
            "accessModes": claim["spec"]["accessModes"],
            "capacity": {"storage": claim["spec"]["resources"]["requests"]["storage"]},
            "claimRef": {key: claim["metadata"][key] for key in ("namespace", "name", "uid")},
            "hostPath": {"path": str(root / name), "type": "DirectoryOrCreate"},
            "persistentVolumeReclaimPolicy": "Delete",
        },
    }
