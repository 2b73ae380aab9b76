"""Looks at a checkpoint's files before vLLM does, so that no pickle is loaded and a wrong name is explained."""

import json
import re
from argparse import Namespace
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from specfleet_vllm.failures import StartupError

_HUB_TIMEOUT_S = 30
_PICKLE_FORMATS = ("pt", "npcache")
_FORMATS_WITH_PICKLE_FALLBACK = ("auto", "hf")
_SIDE_PICKLES = ("mask_embedding.pt", "*Dense*/pytorch_model.bin", "audio_tokenizer/pytorch_model.bin")
"""Some of vLLM's model classes read these whatever the load format, a `.bin` only if it has no safetensors twin."""


@dataclass(frozen=True)
class Checkpoint:
    """A folder, or a model on the hub."""

    name: str
    revision: str | None = None
    token: str | bool | None = None
    weights_cache: str | None = None
    """vLLM's `--download-dir`."""

    @classmethod
    def of(cls, name: str, revision: str | None, args: Namespace) -> "Checkpoint":
        return cls(name, revision, token=args.hf_token, weights_cache=args.download_dir)

    @property
    def is_readable(self) -> bool:
        """False for a single file, a bucket's URL or `REPO:QUANT`, which have loaders of their own in vLLM."""
        path = Path(self.name)
        return path.is_dir() or not (path.is_file() or ":" in self.name)

    def files(self) -> list[str]:
        """Lists its files. If the hub gives no answer, weights that are in the cache will do."""
        if Path(self.name).is_dir():
            return _files_in(Path(self.name))
        try:
            info = huggingface_hub.model_info(
                self.name, revision=self.revision or "main", token=self.token, timeout=_HUB_TIMEOUT_S
            )
        except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
            cached = self._cached_files()
            if _has_all_weights(cached):
                return cached
            self._raise_if_lasting(error)
            raise
        return [sibling.rfilename for sibling in info.siblings or []]

    def config(self) -> dict[str, Any]:
        """Returns its config.json, or nothing if it has none, as with Mistral's own format."""
        if "config.json" not in self.files():
            return {}
        path = Path(self.name, "config.json")
        if not path.is_file():
            path = Path(
                huggingface_hub.hf_hub_download(self.name, "config.json", revision=self.revision, token=self.token)
            )
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise StartupError(f"the config.json of model {self.name!r} is no JSON object: {error}") from None

    def _cached_files(self) -> list[str]:
        try:
            folder = huggingface_hub.snapshot_download(
                self.name,
                revision=self.revision,
                cache_dir=self.weights_cache,
                local_files_only=True,
                allow_patterns="*.safetensors",
            )
        except (OSError, ValueError):
            return []
        return _files_in(Path(folder))

    def _raise_if_lasting(self, error: Exception) -> None:
        model = f"model {self.name!r}"
        if isinstance(error, errors.GatedRepoError):
            raise StartupError(f"{model} is gated; accept its terms on the hub and give a token in HF_TOKEN")
        if isinstance(error, errors.RevisionNotFoundError):
            raise StartupError(f"{model} has no revision {self.revision!r}")
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            raise StartupError(
                f"{model} is neither a folder nor on the hub; check the name, or set HF_TOKEN if it is private"
            )
        if isinstance(error, errors.OfflineModeIsEnabled):
            raise StartupError(f"{model} is neither a folder nor in the cache, and HF_HUB_OFFLINE is set")


def safe_load_format(asked: str, checkpoints: list[Checkpoint]) -> str:
    """Returns the `--load-format` with which vLLM reads these checkpoints and opens no pickle.

    vLLM's default takes `.bin` and `.pt` files where it finds no safetensors.
    """
    asked = asked.lower()
    if asked in _PICKLE_FORMATS:
        raise StartupError(f"--load-format {asked} reads pickles, which can run code; use safetensors")
    listings = {each.name: each.files() for each in checkpoints if each.is_readable and asked != "dummy"}
    for name, files in listings.items():
        _refuse_side_pickles(name, files)
    if asked not in _FORMATS_WITH_PICKLE_FALLBACK:
        return asked
    for name, files in listings.items():
        if not any(file.endswith(".safetensors") for file in files):
            raise StartupError(
                f"model {name!r} has no .safetensors file. Pickled weights (.bin, .pt) can run code and are never"
                " loaded; convert them"
            )
    weights = [
        [file for file in files if "/" not in file and file.endswith(".safetensors")] for files in listings.values()
    ]
    is_mistral = any(file.startswith("consolidated") for files in weights for file in files)
    has_own_loader = not all(each.is_readable for each in checkpoints)
    # Only `auto` picks a loader for each checkpoint. It is safe where each has safetensors at its top.
    return asked if (is_mistral or has_own_loader) and all(weights) else "safetensors"


def _refuse_side_pickles(name: str, files: list[str]) -> None:
    for file in files:
        has_twin = file.endswith(".bin") and str(PurePosixPath(file).with_name("model.safetensors")) in files
        if not has_twin and any(fnmatch(file, pattern) for pattern in _SIDE_PICKLES):
            raise StartupError(
                f"vLLM would load {file} of model {name!r}, but a pickle can run code and is never loaded"
            )


def _has_all_weights(files: list[str]) -> bool:
    """False after a download that was cut short, which vLLM would take for a broken model."""
    weights = [file for file in files if file.endswith(".safetensors")]
    shard_counts = re.findall(r"-of-(\d+)\.safetensors", " ".join(weights))
    return len(weights) >= max(map(int, shard_counts), default=1)


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
