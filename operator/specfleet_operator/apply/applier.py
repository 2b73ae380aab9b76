"""Writes a resource's children, and only when they or what we want of them have changed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Protocol

from specfleet_operator.causes import Stall
from specfleet_operator.kube.client import ApiError, KubeClient
from specfleet_operator.kube.manifests import Manifest, annotation, digest
from specfleet_operator.kube.names import KEPT_ANNOTATION, RENDERED_ANNOTATION, child_key
from specfleet_operator.policy.state import Change

_LASTING_ERRORS = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
_MALFORMED = ("failed to create typed patch object", "failed to convert new object")
"""How the API server's message begins when an apply has an unknown field, a wrong type or a bad quantity.

It answers these with the status 500, although they too last until the spec changes.
"""


class LiveChildren(Protocol):
    """What has been observed of a resource's children."""

    @property
    def children(self) -> Mapping[str, Manifest]:
        """Those that the resource owns, by `child_key`."""

    @property
    def foreign(self) -> Sequence[str]:
        """The kind and name of each object that has a child's name and another owner."""

    def made_before(self, key: str) -> bool: ...


def _content(manifest: Manifest) -> str:
    """A digest of the parts of an object that the operator sets."""
    rights = [manifest.get("rules"), manifest.get("subjects")]
    data = [manifest.get("data"), manifest.get("binaryData")]
    return digest([manifest.get("spec"), *data, manifest["metadata"].get("labels"), *rights])


class Applier:
    """Applies one resource's children, restores those that were edited or deleted, and prunes Deployments."""

    def __init__(self, kube: KubeClient, on_write: Callable[[], None]) -> None:
        self._kube = kube
        self._on_write = on_write
        self._settled: dict[str, tuple[str, str]] = {}
        """By `child_key`: digests of the manifest last applied, and of the object that the server made of it."""
        self._pruned: set[str] = set()
        """The `child_key`s that the last pass deleted. They are still listed as made, and may be wanted again."""

    async def apply(self, children: Sequence[Manifest], observed: LiveChildren, existed: bool) -> tuple[Change, ...]:
        """Writes the children, and deletes any other Deployment. Returns the repairs, as `write` does."""
        repairs = await self.write(children, observed, existed)
        unwanted = observed.children.keys() - map(child_key, children)
        self._pruned = {key for key in unwanted if key.endswith("/Deployment")}
        for key in self._pruned:  # last, once the Service has let go of a gateway
            self._on_write()
            await self._kube.delete(observed.children[key])
        return repairs

    async def write(self, children: Sequence[Manifest], observed: LiveChildren, existed: bool) -> tuple[Change, ...]:
        """Returns the repairs that this took. `existed` says that the children have been made before."""
        if observed.foreign:
            taken = ", ".join(observed.foreign)
            raise Stall(
                "NameTaken", f"{taken}: exists and is not owned by this resource; remove it or use another name"
            )
        repairs = []
        for child in children:
            name = f"{child['kind']} {child['metadata']['name']}"
            live = observed.children.get(child_key(child))
            try:
                edited = await self._write_one(child, live)
            except ApiError as error:
                if error.status in _LASTING_ERRORS or str(error).startswith(_MALFORMED):
                    raise Stall("ApplyRefused", f"{name}: {error}") from error
                raise
            should_exist = existed and observed.made_before(child_key(child)) and child_key(child) not in self._pruned
            if edited or (should_exist and live is None):
                repairs.append(Change("Restore", f"{name} was {'edited' if edited else 'deleted'}, and is put back"))
        return tuple(repairs)

    async def _write_one(self, child: Manifest, live: Manifest | None) -> bool:
        """Writes the child if it is due. Returns whether that undid somebody's edit."""
        key = child_key(child)
        wanted = digest(child)
        if live and self._settled.get(key) == (wanted, _content(live)):
            return False
        # With the uid, and without force where we saw nothing, a namesake that has just appeared is not taken over.
        annotations = child["metadata"].get("annotations", {}) | {RENDERED_ANNOTATION: wanted}
        metadata = {"annotations": annotations} | ({"uid": live["metadata"]["uid"]} if live else {})
        child = child | {"metadata": child["metadata"] | metadata}
        self._on_write()
        if live is None or annotation(live, RENDERED_ANNOTATION) != wanted:
            result = await self._kube.apply(child, force=live is not None)
            edited = False
            if live and annotation(live, KEPT_ANNOTATION):
                return False  # An edit may be why its template is no longer kept, so the next pass looks for one.
        else:
            # We want what we last applied, so whatever this write changes was somebody's edit.
            result = await self._repair(child)
            edited = _content(result) != _content(live)
        self._settled[key] = (wanted, _content(result))
        return edited

    async def _repair(self, child: Manifest) -> Manifest:
        """Undoes an edit in two writes.

        An apply takes our fields back, but keeps what others added to a list, or fails on it. A merge drops that.
        """
        with suppress(ApiError):
            await self._kube.apply(child, force=True)
        metadata = {key: value for key, value in child["metadata"].items() if key != "ownerReferences"}
        return await self._kube.merge(child | {"metadata": metadata})
