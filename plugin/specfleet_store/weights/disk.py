"""The room on the cache's volume."""

import shutil
from pathlib import Path

from specfleet_store.weights.errors import FetchError

MORE_ROOM = "give it a larger volume, or remove models from it"


def has_room(folder: Path, size_bytes: int) -> bool:
    usage = shutil.disk_usage(folder)
    return size_bytes <= usage.free or not usage.total  # Some network file systems report no sizes.


def check_room(folder: Path, size_bytes: int) -> None:
    if not has_room(folder, size_bytes):
        free_bytes = shutil.disk_usage(folder).free
        raise FetchError(
            f"the model cache is too full: it has {free_bytes / 1e6:,.1f} MB free, and {size_bytes / 1e6:,.1f} MB are"
            f" needed; {MORE_ROOM}"
        )
