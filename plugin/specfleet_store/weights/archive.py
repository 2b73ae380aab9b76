"""Unpacks a model's files from a tar layer. It makes only plain files, so no later path can lead through a link."""

import re
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from specfleet_store.weights.disk import check_room
from specfleet_store.weights.errors import FetchError
from specfleet_store.weights.files import is_model_file, safe_path

_SYSTEM_PATH = re.compile(r"(bin|boot|dev|etc|lib|lib64|proc|run|sbin|sys|usr|var)/")
"""These belong to an image's base system."""
_VITAL_FILE = re.compile(r".*\.safetensors|(adapter_)?config\.json|tokenizer.*|chat_template\.jinja")
_WHITEOUT = ".wh."
"""In an image, `.wh.NAME` removes what earlier layers have put at NAME."""
_OPAQUE_WHITEOUT = ".wh..wh..opq"
"""This removes all that they have put into its folder."""


def unpack(archive: Path, folder: Path, label: str) -> None:
    """Applies a layer to the folder. Each file is written beside the archive, and moved there once it is whole."""
    earlier = {path for path in folder.rglob("*") if path.is_file()}
    try:
        with tarfile.open(archive, "r:*") as tar:
            for member in tar:
                name = safe_path(member.name)
                if PurePosixPath(name).name.startswith(_WHITEOUT):
                    earlier -= _white_out(folder / name, earlier)
                elif is_model_file(name, member.size) and not _SYSTEM_PATH.match(name):
                    _extract(tar, member, folder / name, archive.with_suffix(".unpacking"))
                    earlier.discard(folder / name)
    except (tarfile.TarError, EOFError, zlib.error):
        raise FetchError(f"{label} is no sound tar archive, plain or with gzip; push the model again") from None


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path, scratch: Path) -> None:
    if (member.issym() or member.islnk()) and _VITAL_FILE.fullmatch(path.name):
        raise FetchError(f"{member.name!r:.100} is only a link; copy the model with cp -rL, and push the copy")
    stream = tar.extractfile(member) if member.isfile() else None
    if stream is None:
        return
    check_room(scratch.parent, member.size)
    with stream, scratch.open("wb") as file:
        shutil.copyfileobj(stream, file, 2**20)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch.replace(path)


def _white_out(marker: Path, earlier: set[Path]) -> set[Path]:
    """Removes those of the earlier layers' files that the marker hides, and returns them."""
    hidden = marker.parent if marker.name == _OPAQUE_WHITEOUT else marker.parent / marker.name.removeprefix(_WHITEOUT)
    removed = {path for path in earlier if path.is_relative_to(hidden)}
    for path in removed:
        path.unlink()
    return removed
