"""Finds a model's files, in a folder or on the hub."""

import glob
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.lfs_pointers import check_not_pointer

TOKENIZER_FILES = [
    "config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
]
"""Every file that loading a tokenizer may read."""
MEDUSA_FILE = "medusa_lm_head.safetensors"
INDEX = "model.safetensors.index.json"
"""Says which shard holds each tensor."""
_SINGLE_FILE = "model.safetensors"
_MODEL_FILES = ["model*.safetensors", INDEX, "generation_config.json", MEDUSA_FILE, *TOKENIZER_FILES]


def fetch(model: str, revision: str | None = None, weights: bool = True) -> Path:
    """Returns the folder that holds a model, or its GGUF file, after downloading it if it is on the hub.

    Without `weights`, only the configuration and the tokenizer are downloaded.
    """
    path = find_local(model)
    if path:
        if revision:
            kind = "folder" if Path(model).expanduser().is_dir() else "file"
            raise StartupError(f"{model} is a {kind}, so it has no revision {revision!r}; leave the revision out")
        return path
    with hub_errors(model, revision):
        if names_gguf(model):
            return Path(hf_hub_download(*hub_file(model), revision=revision))
        patterns = _MODEL_FILES if weights else TOKENIZER_FILES
        folder = _download(model, revision, patterns, needed=["config.json", "tokenizer.*"])
        if not weights:
            return folder
        missing = [glob.escape(name) for name in shard_names(folder) if not (folder / name).exists()]
        if missing:  # The weights have an unusual name.
            folder = _download(model, revision, [*_MODEL_FILES, *missing, "gptq_model*.safetensors"], needed=missing)
        return folder


def _download(model: str, revision: str | None, patterns: list[str], needed: list[str]) -> Path:
    """Downloads the files that match `patterns`, and tries another commit if any of those `needed` is absent.

    The hub client lists the files of the commit that the model's summary names, but a caching mirror may serve them
    under another commit. When the listing fails, the client raises, or returns whatever part of that commit is cached.
    """
    snapshot = partial(
        snapshot_download, model, allow_patterns=patterns, ignore_patterns=["model*/*", "*/*.safetensors"]
    )
    try:
        folder = Path(snapshot(revision=revision))
    except errors.LocalEntryNotFoundError:
        commit = _commit_if_served(model, revision)
        if not commit:
            raise
    else:
        if all(any(folder.glob(pattern)) for pattern in needed):
            return folder
        commit = _commit_if_served(model, revision)
        if not commit:
            return folder
    folder = Path(snapshot(revision=commit))
    hf_hub_download(model, "config.json", revision=revision)  # This records the branch's commit, for use offline.
    return folder


def _commit_if_served(model: str, revision: str | None) -> str | None:
    with suppress(Exception):  # The error of the listing, or of the missing file, says more.
        return served_commit(model, "config.json", revision)
    return None


def served_commit(repository: str, name: str, revision: str | None) -> str | None:
    """Returns the commit from which the hub serves a file."""
    return get_hf_file_metadata(hf_hub_url(repository, name, revision=revision)).commit_hash


def find_local(model: str) -> Path | None:
    """Returns a model's path on this machine, or None if the name can only be a hub id.

    A folder without safetensors files stands for its GGUF file.
    """
    try:
        path = Path(model).expanduser()
        is_folder = path.is_dir()
    except (OSError, RuntimeError) as error:
        raise StartupError(f"model {model!r:.80} cannot be a folder's name or a hub id: {error}") from error
    if is_folder:
        files = [] if any(path.glob("[!.]*.safetensors*")) else sorted(filter(is_gguf, path.glob("[!.]*")))
        if len(files) > 1:
            raise StartupError(f"{model} holds {', '.join(file.name for file in files)}; name one of these files")
        return files[0] if files else path
    if is_gguf(path):
        return path
    if model.startswith(("/", ".", "~")) or path.exists():
        if names_gguf(model):
            raise StartupError(f"there is no file {model!r}")
        raise StartupError(f"model {model!r} is not a folder; name the folder that holds config.json, or a hub id")
    return None


def names_gguf(model: str) -> bool:
    return model.lower().endswith(".gguf")


def is_gguf(path: Path) -> bool:
    return names_gguf(path.name) and path.is_file()


def hub_file(model: str) -> tuple[str, str]:
    """Splits `owner/repository/file` into the repository and the file."""
    parts = model.split("/", 2)
    if len(parts) < 3:
        raise StartupError(f"there is no file {model!r}; name one on the hub as owner/repository/file.gguf")
    return "/".join(parts[:2]), parts[2]


@contextmanager
def hub_errors(model: str, revision: str | None) -> Iterator[None]:
    """Turns the hub client's errors into a `StartupError` that names the remedy."""
    try:
        yield
    except StartupError:
        raise
    except errors.GatedRepoError as error:
        raise StartupError(
            f"model {model!r} is gated; accept its terms on the hub and give a token in HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"model {model!r} has no revision {revision!r}") from error
    except errors.RemoteEntryNotFoundError as error:
        raise StartupError(f"the hub has no file {model!r}; check its name, and the letter case") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"model {model!r} is neither a folder nor on the hub; check the name, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
        raise StartupError(f"cannot download model {model!r}: {' '.join(str(error).split())}") from error


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that must hold a JSON object."""
    try:
        data = json.loads(path.read_bytes())  # Given bytes, it also reads a BOM and UTF-16.
    except FileNotFoundError as error:
        raise StartupError(f"{path.parent} has no {path.name}") from error
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(data, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return data


def shard_names(folder: Path) -> list[str]:
    """Returns the names of the safetensors files that the model should have."""
    index = folder / INDEX
    check_not_pointer(index)
    if not index.exists():
        found = [path.name for path in folder.glob("[!.]*.safetensors")]  # macOS leaves a ._ file beside each copy.
        return found if len(found) == 1 else [_SINGLE_FILE]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(map(_is_file_name, weight_map.values())):
        raise StartupError(f"weight_map in {index} must map each tensor to the name of a file in that folder")
    return sorted(set(weight_map.values()))


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name
