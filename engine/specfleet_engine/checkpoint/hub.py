"""Finds a model's files, in a folder, on the hub, or at a URL."""

import glob
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.hub_cache import cache_folder, tidy_cache
from specfleet_engine.checkpoint.hub_errors import is_unwritable, with_retries
from specfleet_engine.checkpoint.lfs_pointers import check_not_pointer
from specfleet_engine.checkpoint.remote import fetch_url
from specfleet_store.weights.url import is_url

log = logging.getLogger(__name__)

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
QUANT_FILE = "hf_quant_config.json"
"""Where NVIDIA's Model Optimizer names its format."""
MODULES_FILE = "modules.json"
"""Where sentence-transformers lists what follows the model."""
MISTRAL_FILE = "params.json"
"""What takes the place of config.json in Mistral's own format."""
_CONFIG_FILES = ["config.json", QUANT_FILE, MODULES_FILE, MISTRAL_FILE]
"""The files that say what a checkpoint is."""
_SMALL_FILES = [*_CONFIG_FILES, *TOKENIZER_FILES, "generation_config.json"]
_NEEDED = ["config.json", "tokenizer.*"]


def fetch(model: str, revision: str | None = None, weights: bool = True) -> Path:
    """Returns the folder that holds a model, or its GGUF file, after downloading it if it is not local.

    Without `weights`, only the configuration and the tokenizer are downloaded.
    """
    if is_url(model):
        folder = fetch_url(model, revision, weights=weights)
        return find_local(str(folder)) or folder
    if not weights:
        return _fetch(model, revision, partial(_download, model, revision, _SMALL_FILES, _NEEDED))
    return _fetch(model, revision, partial(_download_model, model, revision))


def fetch_config_files(model: str, revision: str | None) -> Path:
    """Like `fetch`, but downloads only the files that say what a checkpoint is."""
    if is_url(model):
        return fetch(model, revision, weights=False)
    return _fetch(model, revision, partial(_download, model, revision, _CONFIG_FILES, ["config.json"]))


def _fetch(model: str, revision: str | None, download: Callable[..., Path]) -> Path:
    """Returns a local model's path, or the result of `download`, which takes the keyword `cached_only`."""
    path = find_local(model)
    if path:
        if revision:
            kind = "folder" if Path(model).expanduser().is_dir() else "file"
            raise StartupError(f"{model} is a {kind}, so it has no revision {revision!r}; leave the revision out")
        return path
    if names_gguf(model):
        download = partial(_download_gguf, model, revision)
    with tidy_cache():
        return with_retries(partial(_download_or_use_cache, model, download), model, revision)


def _download_or_use_cache(model: str, download: Callable[..., Path]) -> Path:
    """Downloads, but settles for the commit that the cache holds if the cache may not be written."""
    try:
        return download(cached_only=False)
    except OSError as error:
        if is_unwritable(error):
            with suppress(OSError):
                path = download(cached_only=True)
                log.warning("Using %s as it is in %s, which may not be written.", model, cache_folder())
                return path
        raise


def _download_gguf(model: str, revision: str | None, *, cached_only: bool) -> Path:
    return Path(hf_hub_download(*hub_file(model), revision=revision, local_files_only=cached_only))


def _download_model(model: str, revision: str | None, *, cached_only: bool) -> Path:
    """Downloads the small files and the weights. Shards are left on the hub if it also has the weights in one file."""
    patterns = [*_SMALL_FILES, _SINGLE_FILE, MEDUSA_FILE, INDEX]
    folder = _download(model, revision, patterns, _NEEDED, cached_only=cached_only)
    missing = [glob.escape(name) for name in shard_names(folder) if not (folder / name).exists()]
    if not missing or (folder / MEDUSA_FILE).exists():
        return folder
    if not (folder / INDEX).exists():  # The weights have an unusual name.
        patterns += ["model*.safetensors", "gptq_model*.safetensors"]
    return _download(model, revision, [*patterns, *missing], missing, cached_only=cached_only)


def _download(model: str, revision: str | None, patterns: list[str], needed: list[str], *, cached_only: bool) -> Path:
    """Downloads the files that match `patterns`, and tries another commit if any of those `needed` is absent.

    The hub client lists the files of the commit that the model's summary names, but a caching mirror may serve them
    under another commit. When the listing fails, the client raises, or returns whatever part of that commit is cached.
    """
    snapshot = partial(
        snapshot_download, model, allow_patterns=patterns, ignore_patterns=["model*/*", "*/*.safetensors"]
    )
    if cached_only:
        return Path(snapshot(revision=revision, local_files_only=True))
    try:
        folder = Path(snapshot(revision=revision))
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        # Which of the two a failed listing raises depends on the client's release.
        if isinstance(error, errors.HfHubHTTPError) and "/tree/" not in str(error.response.url):
            raise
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
    """Returns a model's path on this machine, or None if the name can only be a hub id or a URL.

    A folder without safetensors files stands for its GGUF file.
    """
    if is_url(model):
        return None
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
    """Returns the names of the safetensors files that the model should have.

    As in transformers, model.safetensors wins over an index, which an earlier save may have left behind.
    """
    check_not_pointer(folder / _SINGLE_FILE)
    if (folder / _SINGLE_FILE).is_file():
        return [_SINGLE_FILE]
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
