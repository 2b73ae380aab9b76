"""Files under keys such as `samples/a.jsonl`, in a folder or an S3 bucket."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from specfleet_store.entry import Entry as Entry

S3_SCHEME = "s3://"
_FILE_MODE = 0o660
_FOLDER_MODE = 0o2770
"""With the set-group-ID bit, so that new files belong to the folder's group and not to their writer's."""
_LOST_AND_FOUND = "lost+found"
"""A folder at the top of many volumes, which only root may read."""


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
    """Implements `Store`. Its files hold user data, so only their owner and group may read them.

    The group may also write and delete, since the pods that share a volume need not have the same user.
    """

    def __init__(self, root: Path) -> None:
        self.root = root

    def entries(self, folder: str = "") -> list[Entry]:
        return sorted(self._walk(f"{folder}/" if folder else ""))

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

    def _walk(self, prefix: str) -> Iterator[Entry]:
        """Passes over whatever another process deletes meanwhile."""
        with suppress(FileNotFoundError), os.scandir(self.root / prefix) as children:
            for child in children:
                if child.is_dir(follow_symlinks=False):
                    if child.name != _LOST_AND_FOUND:
                        yield from self._walk(f"{prefix}{child.name}/")
                    continue
                with suppress(FileNotFoundError):
                    stat = child.stat()
                    yield Entry(prefix + child.name, stat.st_size, stat.st_mtime)

    @contextmanager
    def _replacing(self, key: str) -> Iterator[Path]:
        path = self.root / key
        _make_folder(path.parent)
        part = path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")
        try:
            part.touch(mode=_FILE_MODE)
            _set_mode(part, _FILE_MODE)
            yield part
            part.replace(path)
        finally:
            part.unlink(missing_ok=True)


def _make_folder(path: Path) -> None:
    """Makes a folder and its missing parents. One that exists keeps its mode."""
    if path.is_dir():
        return
    _make_folder(path.parent)
    with suppress(FileExistsError):
        path.mkdir(mode=_FOLDER_MODE)
        _set_mode(path, _FOLDER_MODE)


def _set_mode(path: Path, mode: int) -> None:
    """Gives back what the umask has taken."""
    with suppress(OSError):  # some network file systems have fixed modes
        path.chmod(mode)
