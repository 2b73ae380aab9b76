"""What a download needs of a bucket or a registry."""

import hashlib
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple, Protocol

PIECE_BYTES = 256 * 1024
"""How much is read from a connection at a time."""
THREADS = 8
"""The most connections of one download."""


class Blob(NamedTuple):
    """An object in a bucket, or a layer in a registry."""

    name: str
    """The path of the one file that it holds. It is empty for an archive that may hold any."""
    version: str
    """Its ETag or its digest."""
    size_bytes: int
    is_archive: bool = False

    @property
    def id(self) -> str:
        return short_hash(self.name, self.version, str(self.size_bytes))

    def __str__(self) -> str:
        return self.name or f"layer {self.version:.19}"


class Source(Protocol):
    """One model in its store. Each method raises `FetchError`, and any thread may call it."""

    repository: str
    """What all the model's versions have in common: the store's address, and the prefix or the repository."""
    reference: str
    """Which of them is wanted: a tag or a digest."""
    is_atomic: bool
    """Whether a listing always shows one whole version. Objects in a bucket change one by one."""

    def blobs(self) -> list[Blob]:
        """Lists the model as it is now, in the order in which its blobs apply."""

    def read(self, blob: Blob, start: int, end: int) -> Generator[bytes, None, None]:
        """Yields the bytes from `start` up to `end`, all of the listed version. It may raise `NoRanges`."""

    def verify(self, blob: Blob, file: Path) -> None:
        """Raises `Corrupt` unless the file has the blob's digest."""


def short_hash(*words: str) -> str:
    return hashlib.sha256("\0".join(words).encode(errors="replace")).hexdigest()[:24]
