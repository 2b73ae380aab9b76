"""Writes a resource's children, and only when they or what we want of them have changed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus

from specfleet_operator.kube.client import ApiError, Kube
from specfleet_operator.kube.names import RENDERED_ANNOTATION, child_key
from specfleet_operator.observe.snapshot import Manifest, Observation, Stall, digest
from specfleet_operator.policy.state import Change
from specfleet_operator.render.children import made_before

_LASTING = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
_MALFORMED = ("failed to create typed patch object", "failed to convert new object")
"""How an apply answers an unknown field, a wrong type or a bad quantity, with the status 500."""


def _content(manifest: Manifest) -> str:
    rights = manifest.get("rules"), manifest.get("subjects")
    return digest([manifest.get("spec"), manifest.get("data"), manifest["metadata"].get("labels"), *rights])


class Applier:
    def __init__(self, kube: Kube, on_write: Callable[[], None]) -> None:
        self._kube = kube
        self._on_write = on_write
        self._settled: dict[str, tuple[str, str]] = {}
        """By kind: the manifest last applied, and the object that the server made of it, with its defaults."""

    async def apply(self, children: Sequence[Manifest], seen: Observation, existed: bool) -> tuple[Change, ...]:
        """Returns the repairs that this took. `existed` says that the children have been made before."""
        if seen.foreign:
            raise Stall(
                "NameTaken",
                f"{', '.join(seen.foreign)}: exists and is not owned by this resource; remove it or use another name",
            )
        repairs = []
        for child in children:
            name, live = f"{child['kind']} {child['metadata']['name']}", seen.children.get(child_key(child))
            try:
                edited = await self._write(child, live)
            except ApiError as error:
                if error.status in _LASTING or str(error).startswith(_MALFORMED):
                    raise Stall("ApplyRefused", f"{name}: {error}") from error
                raise
            if edited or (existed and live is None and made_before(child_key(child), seen)):
                repairs.append(Change("Restore", f"{name} was {'edited' if edited else 'deleted'}, and is put back"))
        for key in seen.children.keys() - map(child_key, children):
            if key.endswith("/Deployment"):  # last, once the Service has let go of a gateway
                self._on_write()
                await self._kube.delete(seen.children[key])
        return tuple(repairs)

    async def _write(self, child: Manifest, live: Manifest | None) -> bool:
        """Whether the write undid somebody's edit."""
        kind, wanted = child_key(child), digest(child)
        if live and self._settled.get(kind) == (wanted, _content(live)):
            return False
        # With the uid, and without force where we saw nothing, a namesake that has just appeared is not taken over.
        annotations = child["metadata"].get("annotations", {}) | {RENDERED_ANNOTATION: wanted}
        metadata = {"annotations": annotations} | ({"uid": live["metadata"]["uid"]} if live else {})
        child = child | {"metadata": child["metadata"] | metadata}
        self._on_write()
        if live is None or live["metadata"].get("annotations", {}).get(RENDERED_ANNOTATION) != wanted:
            result, edited = await self._kube.apply(child, force=live is not None), False
        else:
            result = await self._repair(child)
            edited = _content(result) != _content(live)
        self._settled[kind] = (wanted, _content(result))
        return edited

    async def _repair(self, child: Manifest) -> Manifest:
        """An apply takes our fields back, but keeps what others added to a list, or fails on it. A merge drops that."""
        with suppress(ApiError):
            await self._kube.apply(child, force=True)
        metadata = {key: value for key, value in child["metadata"].items() if key != "ownerReferences"}
        return await self._kube.merge(child | {"metadata": metadata})
