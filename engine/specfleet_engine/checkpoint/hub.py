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
from specfleet_engine.checkpoint.lfs_pointers import refuse_stand_in

TOKENIZER_FILES = ["config.json", "tokenizer.json", "tokenizer.model", "tokenizer_config.json"]
TOKENIZER_FILES += ["special_tokens_map.json", "added_tokens.json", "chat_template.jinja"]
TOKENIZER_FILES += ["additional_chat_templates/tool_use.jinja"]
MEDUSA_FILE = "medusa_lm_head.safetensors"
INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_FILES = ["model*.safetensors", INDEX, "generation_config.json", MEDUSA_FILE, *TOKENIZER_FILES]


def fetch(model: str, revision: str | None = None, weights: bool = True) -> Path:
    """The folder that holds the model, or its GGUF file, after a download if it is on the hub."""
    if path := find_local(model):
        if revision:
            kind = "folder" if Path(model).expanduser().is_dir() else "file"
            raise StartupError(f"{model} is a {kind}, so it has no revision {revision!r}; leave the revision out")
        return path
    with hub_errors(model, revision):
        if names_gguf(model):
            return Path(hf_hub_download(*hub_file(model), revision=revision))
        folder = _download(model, revision, _FILES if weights else TOKENIZER_FILES, ["config.json", "tokenizer.*"])
        if weights and (missing := [name for name in shard_names(folder) if not (folder / name).exists()]):
            needed = [*map(glob.escape, missing)]
            folder = _download(model, revision, [*_FILES, *needed, "gptq_model*.safetensors"], needed)
        return folder


def _download(model: str, revision: str | None, patterns: list[str], needed: list[str]) -> Path:
    """The client lists the commit in the model's summary. A caching mirror may serve the files under another.

    When the listing fails, the client raises, or else returns whatever part of that commit is cached.
    """
    at = partial(snapshot_download, model, allow_patterns=patterns, ignore_patterns=["model*/*", "*/*.safetensors"])
    try:
        folder = Path(at(revision=revision))
    except errors.LocalEntryNotFoundError:
        if not (commit := _commit_if_served(model, revision)):
            raise
    else:
        if all(any(folder.glob(each)) for each in needed) or not (commit := _commit_if_served(model, revision)):
            return folder
    folder = Path(at(revision=commit))
    hf_hub_download(model, "config.json", revision=revision)  # records the branch's commit, for use offline
    return folder


def _commit_if_served(model: str, revision: str | None) -> str | None:
    with suppress(Exception):  # the listing's own error, or the missing file's, says more
        return served_commit(model, "config.json", revision)
    return None


def served_commit(repository: str, name: str, revision: str | None) -> str | None:
    return get_hf_file_metadata(hf_hub_url(repository, name, revision=revision)).commit_hash


def find_local(model: str) -> Path | None:
    """None if it can only be a hub id. A folder without safetensors stands for its GGUF file."""
    try:
        is_folder = (path := Path(model).expanduser()).is_dir()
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
    """The repository and the file in `owner/repository/file`."""
    if len(parts := model.split("/", 2)) < 3:
        raise StartupError(f"there is no file {model!r}; name one on the hub as owner/repository/file.gguf")
    return "/".join(parts[:2]), parts[2]


@contextmanager
def hub_errors(model: str, revision: str | None) -> Iterator[None]:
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
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library it uses
        raise StartupError(f"cannot download model {model!r}: {' '.join(str(error).split())}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())  # from bytes, it detects a BOM and UTF-16
    except FileNotFoundError as error:
        raise StartupError(f"{path.parent} has no {path.name}") from error
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(data, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return data


def shard_names(folder: Path) -> list[str]:
    refuse_stand_in(index := folder / INDEX)
    if not index.exists():
        found = [path.name for path in folder.glob("[!.]*.safetensors")]  # macOS leaves a ._ file beside each copy
        return found if len(found) == 1 else [_SINGLE]
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(n, str) and Path(n).name == n for n in places.values()):
        raise StartupError(f"weight_map in {index} must map each tensor to the name of a file in that folder")
    return sorted(set(places.values()))
