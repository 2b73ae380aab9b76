"""Recognises what a clone or a copy can leave in place of a model's file: a Git LFS pointer or a broken link."""

from contextlib import suppress
from pathlib import Path

from specfleet_api.settings import StartupError

_POINTER = b"version https://git-lfs.github.com/spec/"


def check_not_pointer(path: Path) -> None:
    """Refuses a Git LFS pointer or a broken link. The file's reader explains any other fault, a missing file too."""
    with suppress(OSError):
        if path.is_symlink() and not path.exists():
            raise StartupError(f"{path} links to {path.readlink()}, which is missing; copy the model with cp -rL")
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(_POINTER)) == _POINTER:
                    raise StartupError(f"{path} is only a Git LFS pointer; run git lfs pull to get the file")
