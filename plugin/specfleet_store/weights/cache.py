"""One repository's folder in the model cache, which pods may share.

specfleet/NAME-HASH/
    versions/VERSION/       one version's files. Each was checked before it got there, and never changes
    versions/VERSION.json   which blobs are in it so far, and the files' sizes
    refs/HASH.STAGE         the version that a tag or a prefix last had, for when the store is down
    parts/                  downloads under way
    lock                    held by whoever writes the versions or the parts
"""

import fcntl
import json
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from specfleet_store.weights.archive import unpack
from specfleet_store.weights.errors import Abandoned
from specfleet_store.weights.files import find_root
from specfleet_store.weights.source import THREADS, Blob, short_hash

_FOLDER = "specfleet"
_LOCK_POLL_S = 0.1
_REMOVAL_PASSES = 4 * THREADS
"""Until the parts' folder has gone, each thread that has yet to see that it must stop may add two files to it."""


class Version:
    """A folder that only ever gets the blobs of one listing, so it cannot mix two versions."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._record = folder.with_suffix(".json")

    def blob_ids(self) -> set[str]:
        """The blobs that it holds. If a file has gone or been cut short since, it holds none."""
        try:
            record = json.loads(self._record.read_bytes())
            intact = all((self.folder / name).stat().st_size == size for name, size in record["files"].items())
            return set(record["blobs"]) if intact else set()
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return set()

    def model_folder(self) -> Path:
        return self.folder / find_root(self._file_sizes())

    def add(self, blob: Blob, file: Path) -> None:
        """Takes a checked file away from the parts."""
        ids = self.blob_ids() | {blob.id}
        self.folder.mkdir(parents=True, exist_ok=True)
        if blob.is_archive:
            unpack(file, self.folder, str(blob))
            file.unlink()
        else:
            (self.folder / blob.name).parent.mkdir(parents=True, exist_ok=True)
            file.replace(self.folder / blob.name)
        record = {"blobs": sorted(ids), "files": self._file_sizes()}
        _write_whole(self._record, json.dumps(record), file.with_suffix(".json"))

    def remove(self) -> None:
        self._record.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _file_sizes(self) -> dict[str, int]:
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in files}


class Repository:
    """The versions of one model."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.parts = folder / "parts"

    @classmethod
    def of(cls, cache: Path, name: str) -> "Repository":
        readable = re.sub(r"[^\w.]+", "-", name, flags=re.ASCII)[-100:]
        return cls(cache.expanduser().absolute() / _FOLDER / f"{readable}-{short_hash(name):.12}")

    def version(self, blobs: Sequence[Blob]) -> Version:
        return Version(self.folder / "versions" / short_hash(*(blob.id for blob in blobs)))

    def link_from_other_version(self, blob: Blob) -> Path | None:
        """Returns a part with the blob's bytes if another version has them. It takes no more disk."""
        part = self.parts / f"{blob.id}.link"
        for folder in [] if blob.is_archive else self.folder.glob("versions/*/"):
            if blob.id in Version(folder).blob_ids():
                with suppress(OSError):  # Some volumes have no hard links.
                    part.unlink(missing_ok=True)
                    os.link(folder / blob.name, part)
                    return part
        return None

    def remember(self, reference: str, stage: str, version: Version, blobs: Sequence[Blob]) -> None:
        """Notes that these blobs of the version are all that a stage of a download needs."""
        path = self._ref(reference, stage)
        text = " ".join([version.folder.name, *(blob.id for blob in blobs)])
        with suppress(OSError):  # The cache may be read-only.
            if not path.exists() or path.read_text() != text:
                path.parent.mkdir(exist_ok=True)
                _write_whole(path, text, path.with_suffix(f".{secrets.token_hex(4)}"))

    def recall(self, reference: str, stage: str) -> Version | None:
        try:
            name, *ids = self._ref(reference, stage).read_text().split()
        except (OSError, ValueError):
            return None
        version = Version(self.folder / "versions" / Path(name).stem)
        return version if ids and version.blob_ids() >= set(ids) else None

    @contextmanager
    def locked(self, stop: threading.Event) -> Iterator[None]:
        """Waits for the lock, until `stop` is set. The system frees the lock of a process that dies."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "lock").open("ab") as file:
            while not _try_lock(file.fileno()):
                if stop.wait(_LOCK_POLL_S):
                    raise Abandoned("the download was stopped")
            yield

    def remove_parts(self, but: Collection[str] = ()) -> None:
        """Keeps those of the blobs with these ids. The caller must hold the lock."""
        for _ in range(1 if but else _REMOVAL_PASSES):
            with suppress(OSError):
                for path in list(self.parts.iterdir()):
                    if path.stem not in but:
                        path.unlink(missing_ok=True)
                self.parts.rmdir()
                return

    def remove_others_parts(self, unused_s: float) -> None:
        """Removes the parts of the cache's other models, if no process has them and none has written for so long."""
        never_wait = threading.Event()
        never_wait.set()
        for parts in self.folder.parent.glob("*/parts"):
            other = Repository(parts.parent)
            if parts != self.parts:
                with suppress(OSError, Abandoned), other.locked(never_wait):
                    if all(time.time() - path.stat().st_mtime >= unused_s for path in parts.iterdir()):
                        other.remove_parts()

    def _ref(self, reference: str, stage: str) -> Path:
        return self.folder / "refs" / f"{short_hash(reference)}.{stage}"


def version_of(path: Path) -> str | None:
    """Returns the name of the version that a path in the cache belongs to. It is the same on every machine."""
    found = re.search(rf"/{_FOLDER}/[^/]+/versions/([0-9a-f]+)", path.as_posix())
    return found[1] if found else None


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _write_whole(path: Path, text: str, scratch: Path) -> None:
    try:
        scratch.write_text(text)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
