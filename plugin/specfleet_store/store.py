"""Files under keys such as `samples/a.jsonl`, in a folder or an S3 bucket."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

S3_SCHEME = "s3://"


class Entry(NamedTuple):
    key: str
    size_bytes: int
    modified_at: float
    """In seconds since the epoch."""


class Store(Protocol):
    """Every failure is an `OSError`, and a missing key a `FileNotFoundError`. No reader sees half of a file."""

    def entries(self, folder: str = "") -> list[Entry]:
        """The files at any depth under `folder`, sorted by key."""

    def read(self, key: str) -> bytes: ...

    def write(self, key: str, data: bytes) -> None: ...

    def download(self, key: str, path: Path) -> None: ...

    def upload(self, path: Path, key: str) -> None: ...

    def delete(self, keys: Iterable[str]) -> None:
        """Passes over a key that has gone already."""


def open_store(location: str) -> Store:
    """The store at a folder's path or an `s3://` URL. It is not touched yet, and need not exist."""
    if location.startswith(S3_SCHEME):
        from specfleet_store.s3 import S3Store  # boto3 is slow to import, and some builds of vLLM lack it

        return S3Store(location)
    return FolderStore(Path(location))


class FolderStore:
    """Implements `Store`. Only the owner and the group may read its files, since they hold user data."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def entries(self, folder: str = "") -> list[Entry]:
        found = []
        for parent, _, names in os.walk(self.root / folder, onerror=_raise_unless_missing):
            for name in names:
                path = Path(parent, name)
                with suppress(FileNotFoundError):
                    stat = path.stat()
                    found.append(Entry(path.relative_to(self.root).as_posix(), stat.st_size, stat.st_mtime))
        return sorted(found)

    def read(self, key: str) -> bytes:
        return (self.root / key).read_bytes()

    def write(self, key: str, data: bytes) -> None:
        with self._replacing(key) as part:
            part.write_bytes(data)

    def download(self, key: str, path: Path) -> None:
        shutil.copyfile(self.root / key, path)

    def upload(self, path: Path, key: str) -> None:
        with self._replacing(key) as part:
            shutil.copyfile(path, part)

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            (self.root / key).unlink(missing_ok=True)
            with suppress(OSError):  # the first folder that is not empty ends it
                for parent in Path(key).parents[:-2]:
                    (self.root / parent).rmdir()

    @contextmanager
    def _replacing(self, key: str) -> Iterator[Path]:
        path = self.root / key
        path.parent.mkdir(parents=True, exist_ok=True)
        part = path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")
        try:
            part.touch(mode=0o660)
            yield part
            part.replace(path)
        finally:
            part.unlink(missing_ok=True)


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
