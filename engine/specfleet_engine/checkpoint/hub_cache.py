"""Keeps the hub client's cache, which pods may share, free of the part files of downloads that were cut off.

The client writes `REPOSITORY/blobs/ETAG.*incomplete` while it holds `.locks/REPOSITORY/ETAG.lock`, and never resumes
another process's part. The system frees the lock of a process that dies.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from specfleet_api.util.exit_hooks import on_abrupt_exit

_PARTS = "models--*/blobs/*.incomplete"
_LOCK_WAIT_S = 0.05
_WATCH_S = 3
"""How long a part must stay unchanged, since on some network mounts a lock does not reach the other nodes."""


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser()


@contextmanager
def tidy_cache() -> Iterator[None]:
    """Wraps a download: removes the parts of dead processes first, and this one's own if it exits in the middle."""
    cache = cache_folder()
    remove_abandoned_parts(cache)
    with on_abrupt_exit(lambda: _remove_own_parts(cache)):
        yield


def remove_abandoned_parts(cache: Path, sleep: Callable[[float], None] = time.sleep) -> None:
    """Removes each part file that is neither locked nor growing. One that may not be removed stays."""
    unlocked = {}
    for part in _parts(cache):
        with suppress(OSError), _lock(cache, part):  # A lock that is held raises `TimeoutError`.
            unlocked[part] = _progress(part)
    if unlocked:
        sleep(_WATCH_S)
    for part, progress in unlocked.items():
        with suppress(OSError), _lock(cache, part):
            if _progress(part) == progress:
                part.unlink()


def _remove_own_parts(cache: Path) -> None:
    """Removes the part files that this process has open.

    The client's threads run on meanwhile. A part that one is just opening or renaming is left to the next download.
    """
    open_files = []
    with suppress(OSError):
        for descriptor in Path("/dev/fd").iterdir():
            with suppress(OSError):
                open_files.append(os.fstat(int(descriptor.name)))
    for part in _parts(cache):
        with suppress(OSError):
            status = part.stat()
            if any(os.path.samestat(status, file) for file in open_files):
                part.unlink()


def _parts(cache: Path) -> list[Path]:
    try:
        return list(cache.glob(_PARTS))
    except OSError:
        return []


@contextmanager
def _lock(cache: Path, part: Path) -> Iterator[None]:
    folder = cache / ".locks" / part.parent.parent.name
    folder.mkdir(parents=True, exist_ok=True)
    etag = part.name.partition(".")[0]
    with WeakFileLock(folder / f"{etag}.lock", timeout=_LOCK_WAIT_S):
        yield


def _progress(part: Path) -> tuple[int, int]:
    with part.open("rb") as file:  # Opening it makes NFS ask the server, where a plain stat may be a minute old.
        status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
