"""Which of a store's files belong to a model. Files are listed by kind, so no pickle and no code is among them."""

import json
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from specfleet_store.weights.errors import FetchError
from specfleet_store.weights.source import Blob

SAFETENSORS = ".safetensors"
GGUF = ".gguf"
SUBFOLDER = re.compile(r"additional_chat_templates|[0-9]+_\w+")
"""The folders that belong to the model above them: transformers' templates, and sentence-transformers' modules."""
_SMALL_FILE = re.compile(r".*\.(json|jinja|txt|tiktoken|model(\.v\w+)?)", re.DOTALL)
_SMALL_BYTES = 128 * 2**20
"""No tokenizer is larger. Data sets have the same suffixes."""
_CONFIGS = ("config.json", "adapter_config.json", "params.json")
_INDEX = "model.safetensors.index.json"
_MODELCAR_FOLDER = "models"


def safe_path(name: str) -> str:
    """Returns a path from a store as one that lies inside whichever folder it is joined to."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts or "\0" in name:
        raise FetchError(f"it holds the path {name!r:.100}, which leads out of the model's folder; push it anew")
    return "/".join(parts)


def is_model_file(name: str, size_bytes: int = 0) -> bool:
    """Judges a `safe_path` by its suffix. Hidden files, such as macOS's ._ copies, never count."""
    if any(part.startswith(".") for part in name.split("/")):
        return False
    is_small = bool(_SMALL_FILE.fullmatch(name)) and size_bytes <= _SMALL_BYTES
    return is_small or name.endswith(SAFETENSORS) or _is_gguf(name)


def choose(blobs: list[Blob]) -> list[Blob]:
    """Returns the blobs that are part of the model, or may be."""
    blobs = [blob for blob in blobs if not blob.name or is_model_file(blob.name, blob.size_bytes)]
    if not blobs or all(blob.name for blob in blobs):
        root = find_root([blob.name for blob in blobs])
        blobs = [blob for blob in blobs if _belongs(PurePosixPath(blob.name), root)]
    if any(blob.name.endswith(SAFETENSORS) for blob in blobs):
        return [blob for blob in blobs if not _is_gguf(blob.name)]
    ggufs = [blob.name for blob in blobs if _is_gguf(blob.name)]
    if len(ggufs) > 1:
        raise FetchError(f"it holds {', '.join(ggufs):.300}; name one of these files, or keep each apart")
    return blobs


def find_root(names: Collection[str]) -> PurePosixPath:
    """Returns the folder that holds the model: the highest one with a configuration or a GGUF file."""
    paths = map(PurePosixPath, names)
    folders = {path.parent for path in paths if path.name in _CONFIGS or _is_gguf(path.name)}
    if not folders:
        raise FetchError("it has no config.json or adapter_config.json; check that it names a model's own folder")
    folders = {folder for folder in folders if folder.parts[:1] == (_MODELCAR_FOLDER,)} or folders
    depth = min(len(folder.parts) for folder in folders)
    highest = sorted(folder for folder in folders if len(folder.parts) == depth)
    if len(highest) > 1:
        raise FetchError(f"it holds several models, in {', '.join(map(str, highest)):.300}; push each apart")
    return highest[0]


def check_weights(folder: Path) -> None:
    """Refuses a model that lacks any of its weights, as one does whose upload has not ended."""
    names = {path.name for path in folder.iterdir()}
    if _INDEX in names and "model.safetensors" not in names:
        missing = sorted(_shards(folder / _INDEX) - names)
        if missing:
            raise FetchError(f"it has no {missing[0]:.100}, which {_INDEX} names; upload that file")
    if not any(name.endswith(SAFETENSORS) or _is_gguf(name) for name in names):
        raise FetchError(
            "it has no .safetensors file. Pickled weights (.bin, .pt) can run code and are never fetched; convert them"
        )


def _shards(index: Path) -> set[str]:
    try:
        return {str(name) for name in json.loads(index.read_bytes())["weight_map"].values()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return set()  # The model's loader says what is wrong with it.


def _belongs(path: PurePosixPath, root: PurePosixPath) -> bool:
    """Other folders hold other models, such as the checkpoints of a training run."""
    return path.parent == root or (path.parent.parent == root and bool(SUBFOLDER.fullmatch(path.parent.name)))


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(GGUF)
