"""Brings one resource's store in step with its status, and deletes what is no longer needed.

    discard                             the last value of `draft.learning.discard`
    TARGET/discard                      the same once it has changed, for the engines
    TARGET/samples/
    TARGET/drafts/LINEAGE/promoted      the promoted version's number
    TARGET/drafts/LINEAGE/vNUMBER/

Only keys of that shape are ever deleted.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from specfleet_api.learning import StoreReport
from specfleet_store.drafts import CARD, DRAFTS
from specfleet_store.samples import DISCARD, SAMPLES, prune_samples
from specfleet_store.store import Entry, Store, open_store

KEPT_VERSIONS = 3
"""The newest versions stay, so that one can be pinned."""
KEPT_LINEAGES = 3
"""Of earlier targets and base drafts, so many keep their promoted version, for a rollback."""
_PROMOTED = "promoted"
_SAMPLE_KEY = re.compile(rf"([0-9a-f]{{16}})/{SAMPLES}/[^/]+")
_DRAFT_KEY = re.compile(rf"([0-9a-f]{{16}}/{DRAFTS}/[0-9a-f]{{16}})/(?:{_PROMOTED}|v([0-9]{{1,7}})(\.partial)?/(.+))")


@dataclass(frozen=True)
class Wanted:
    """What the resource says."""

    target: str
    lineage: str
    discard: int
    retention_s: int
    max_bytes: int
    promoted: int | None
    """None leaves the store's own as it is."""
    keep: Collection[int] = ()


def sync_store(location: str, wanted: Wanted, now: float) -> StoreReport:
    """Raises OSError if the store cannot be read or written."""
    store = open_store(location)
    if _read_number(store, DISCARD) != wanted.discard:
        store.write(f"{wanted.target}/{DISCARD}", str(wanted.discard).encode())
        store.delete(
            each.key for each in store.entries() if _SAMPLE_KEY.fullmatch(each.key) or _DRAFT_KEY.fullmatch(each.key)
        )
    store.write(DISCARD, str(wanted.discard).encode())  # also shows early that the store cannot be written
    current = f"{wanted.target}/{DRAFTS}/{wanted.lineage}"
    if wanted.promoted is not None:
        store.write(f"{current}/{_PROMOTED}", str(wanted.promoted).encode())

    entries = store.entries()
    store.delete(each.key for each in entries if (key := _SAMPLE_KEY.fullmatch(each.key)) and key[1] != wanted.target)
    lineages: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        key = _DRAFT_KEY.fullmatch(entry.key)
        if key:
            lineages[key[1]].append(entry)
    files = lineages.pop(current, [])
    _retire(store, lineages)

    promoted = _read_number(store, f"{current}/{_PROMOTED}")
    finished_at = _finished_versions(files)
    kept = {promoted, *wanted.keep, *sorted(finished_at)[-KEPT_VERSIONS:]} & finished_at.keys()
    # A round that has failed or was killed may resume from its checkpoint, for as long as its samples last.
    next_version = max(finished_at, default=0) + 1
    resumable = {
        each for each in files if _version(each) == next_version and now - each.modified_at < wanted.retention_s
    }
    store.delete(each.key for each in files if not _is_of(each, kept) and each not in resumable)

    target = open_store(f"{location.rstrip('/')}/{wanted.target}")
    samples = prune_samples(target, retention_s=wanted.retention_s, max_bytes=wanted.max_bytes, now=now)
    trained_at = max(finished_at.values(), default=0)
    new_tokens = sum(file.reply_tokens for file in samples if file.complete and file.captured_at > trained_at)
    return StoreReport(promoted=promoted, versions=tuple(sorted(kept)), new_tokens=new_tokens)


def _retire(store: Store, lineages: dict[str, list[Entry]]) -> None:
    """Leaves only the promoted version of the latest few that have one."""
    promoted = {folder: _read_number(store, f"{folder}/{_PROMOTED}") for folder in lineages}
    worth_keeping = [folder for folder in lineages if promoted[folder]]
    worth_keeping.sort(key=lambda folder: max(each.modified_at for each in lineages[folder]))
    for folder, files in lineages.items():
        stays = folder in worth_keeping[-KEPT_LINEAGES:]
        store.delete(each.key for each in files if not (stays and _is_of(each, {promoted[folder]})))


def _finished_versions(files: list[Entry]) -> dict[int, float]:
    """When each whole version was written."""
    return {_version(each): each.modified_at for each in files if each.key.endswith(f"/v{_version(each)}/{CARD}")}


def _version(entry: Entry) -> int:
    """The version that a file, or a checkpoint's file, belongs to. It is 0 for the lineage's own."""
    key = _DRAFT_KEY.fullmatch(entry.key)
    assert key
    return int(key[2] or 0)


def _is_of(entry: Entry, versions: Collection[int]) -> bool:
    """Whether a file is the lineage's own, or part of one of these finished versions."""
    return entry.key.endswith(f"/{_PROMOTED}") or (_version(entry) in versions and ".partial/" not in entry.key)


def _read_number(store: Store, key: str) -> int:
    try:
        text = store.read(key).decode("utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        return 0
    if not re.fullmatch(r"[0-9]{1,10}", text):
        raise OSError(f"the store's file {key} must hold a number, not {text!r:.40}; correct or delete it")
    return int(text)
