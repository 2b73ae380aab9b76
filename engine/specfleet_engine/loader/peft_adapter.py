"""Fetches and reads a LoRA adapter as PEFT saves it. Only safetensors are read."""

import hashlib
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import errors, hf_hub_download
from safetensors import SafetensorError, safe_open

from specfleet_api.adapters import AdapterChoice
from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.hub_cache import tidy_cache
from specfleet_engine.checkpoint.hub_errors import with_retries
from specfleet_engine.checkpoint.lfs_pointers import check_not_pointer
from specfleet_engine.checkpoint.multimodal import is_vision, text_name
from specfleet_engine.checkpoint.remote import fetch_url
from specfleet_engine.loader.peft_config import PeftConfig
from specfleet_engine.models.lora import Adapter, LoraMatrices
from specfleet_store.weights.url import is_url

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_IF_MISSING = {
    CONFIG: "so it is no PEFT adapter",
    WEIGHTS: "and a pickle (adapter_model.bin) can run code, so it is never loaded; save the adapter as safetensors",
}
_PREFIX = "base_model.model."
_TENSOR = re.compile(rf"{re.escape(_PREFIX)}(.+)\.lora_[AB]\.weight")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True, eq=False)
class AdapterWeights:
    """An adapter in the host's memory."""

    digest: str
    """Of all its weights, with their scaling. It is the adapter's identity in caches and in fingerprints."""
    matrices: Adapter = field(repr=False)


@dataclass(frozen=True)
class AdapterFiles:
    """An adapter that is on disk, and whose configuration has been checked."""

    config: PeftConfig
    weights: Path


def fetch_adapter(choice: AdapterChoice) -> AdapterFiles:
    """Finds an adapter in a folder, or downloads it. Its configuration is checked before its weights are fetched."""
    folder = _fetched_folder(choice) if is_url(choice.model) else _local_folder(choice)
    if folder:
        return AdapterFiles(PeftConfig(_local_file(folder, CONFIG)), _local_file(folder, WEIGHTS))
    with tidy_cache():
        path = with_retries(partial(_download, choice.model, CONFIG, choice.revision), choice.model, choice.revision)
        config = PeftConfig(path)
        commit = path.parent.name  # The branch may move between the two downloads.
        weights = with_retries(partial(_download, choice.model, WEIGHTS, commit), choice.model, choice.revision)
    return AdapterFiles(config, weights)


def _fetched_folder(choice: AdapterChoice) -> Path:
    without_weights = fetch_url(choice.model, choice.revision, weights=False)
    PeftConfig(_local_file(without_weights, CONFIG))  # It raises if the adapter cannot be served.
    return fetch_url(choice.model, choice.revision, weights=True)


def _local_folder(choice: AdapterChoice) -> Path | None:
    """Returns None if the name can only be a hub id."""
    try:
        path = Path(choice.model).expanduser()
        is_folder = path.is_dir()
    except (OSError, RuntimeError) as error:
        raise StartupError(f"{choice.model!r:.80} cannot be a folder's name or a hub id: {error}") from error
    if is_folder and choice.revision:
        raise StartupError(f"{choice.model} is a folder, so it has no revision; leave the revision out")
    if not is_folder and (choice.model.startswith(("/", ".", "~")) or path.exists()):
        raise StartupError(f"{choice.model} is not a folder; name the one that holds {CONFIG}, or a hub id")
    return path if is_folder else None


def _local_file(folder: Path, name: str) -> Path:
    check_not_pointer(folder / name)
    if not (folder / name).is_file():
        raise StartupError(f"{folder} has no {name}, {_IF_MISSING[name]}")
    return folder / name


def _download(model: str, name: str, revision: str | None) -> Path:
    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except errors.RemoteEntryNotFoundError as error:
        raise StartupError(f"{model} has no {name}, {_IF_MISSING[name]}") from error


def read_adapter(files: AdapterFiles, dtype: torch.dtype, max_rank: int) -> AdapterWeights:
    """Returns the matrices in `dtype`, under the names that their modules have in a model for text alone."""
    try:
        with safe_open(files.weights, "pt") as file:
            stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  # They are memory-mapped.
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {files.weights}, which may be a cut-short download: {error}") from error
    modules = {_module_of(name, files.weights) for name in stored if not is_vision(name.removeprefix(_PREFIX))}
    if not modules:
        raise StartupError(f"{files.weights} changes no module of a language model")
    matrices = {text_name(module): _read_module(files, stored, module, dtype, max_rank) for module in sorted(modules)}
    return AdapterWeights(_digest(matrices), matrices)


def _module_of(tensor_name: str, path: Path) -> str:
    match = _TENSOR.fullmatch(tensor_name)
    if not match:
        raise StartupError(
            f"{path} holds {tensor_name:.200}, but only the lora_A and lora_B weights of attention and MLP matrices are"
            " supported, and no embeddings, LM head, biases or whole modules"
        )
    return match[1]


def _read_module(
    files: AdapterFiles, stored: dict[str, torch.Tensor], module: str, dtype: torch.dtype, max_rank: int
) -> LoraMatrices:
    where = f"{module:.200} in {files.weights}"
    if not files.config.targets(module):
        raise StartupError(f"{where} is none of the target_modules in {CONFIG}, so the files do not belong together")
    rank = files.config.rank(module)
    if rank > max_rank:
        raise StartupError(
            f"{where} has rank {rank}, and there is room for {max_rank};"
            " raise --max-adapter-rank (target.maxAdapterRank)"
        )
    a = stored.get(f"{_PREFIX}{module}.lora_A.weight")
    b = stored.get(f"{_PREFIX}{module}.lora_B.weight")
    if a is None or b is None:
        raise StartupError(f"{where} has only one of lora_A and lora_B")
    if (a.dim(), b.dim()) != (2, 2) or (a.shape[0], b.shape[1]) != (rank, rank):
        raise StartupError(f"{where} is {list(b.shape)} by {list(a.shape)}, but {CONFIG} gives it rank {rank}")
    for matrix in (a, b):
        if matrix.dtype not in _FLOATS:
            raise StartupError(f"{where} is {matrix.dtype}, but an adapter's weights must be plain floats")
        if not matrix.isfinite().all():
            raise StartupError(f"{where} has values that are NaN or infinite, so its training or its file is broken")
    return LoraMatrices(a.to(dtype, copy=True), (b.float() * files.config.scaling(module)).to(dtype))


def _digest(matrices: Adapter) -> str:
    digest = hashlib.sha256()
    for module, (a, b) in sorted(matrices.items()):
        digest.update(f"{module} {list(a.shape)} {list(b.shape)}".encode())
        digest.update(to_bytes(a))
        digest.update(to_bytes(b))
    return digest.hexdigest()[:32]


def to_bytes(matrix: torch.Tensor) -> bytes:
    return matrix.flatten().view(torch.uint8).numpy().tobytes()
