"""The size of a model's weights: counted from its config, or taken from the sizes of its files."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import RepoFile, list_repo_tree
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from specfleet_api.settings import StartupError
from specfleet_cli.plan.errors import CannotSize
from specfleet_cli.plan.vllm.checkpoint import Checkpoint
from specfleet_engine.checkpoint.hub import INDEX, read_json, shard_names
from specfleet_engine.checkpoint.hub_errors import with_retries
from specfleet_engine.checkpoint.multimodal import text_name
from specfleet_engine.checkpoint.quantization.base import HEAD
from specfleet_engine.checkpoint.quantization.modelopt import ModelOpt
from specfleet_engine.checkpoint.quantization.registry import find_format
from specfleet_engine.checkpoint.remote import weight_file_sizes
from specfleet_engine.checkpoint.safetensors_model import check_present
from specfleet_store.weights.url import is_url

CONFIG = "config.json"
FILES = "the sizes of its files"
_NVFP4_BYTES = 0.5 + 1 / 16
"""Four bits, and a byte of scale for every 16 weights."""
_FILE_PATTERNS = ("model.safetensors", "model-*.safetensors", "*.safetensors")
"""A repository may hold its weights twice, so only the files that match the first pattern with a match count."""

BytesEach = Callable[[str], float | None]
"""Returns the size of one weight of a module, or None if the module is plain."""


class WeightSize(NamedTuple):
    """The memory of a whole model's weights, and what says so."""

    size_bytes: int
    source: str


def weight_size(checkpoint: Checkpoint, value_bytes: int, to_fp8: bool) -> WeightSize:
    """Sizes the weights as vLLM holds them. `to_fp8` says that it rounds a plain checkpoint as it loads.

    A config gives a plain model exactly, and a quantised one only roughly. So for that one the files come first.
    """
    if checkpoint.quantization:
        stored = _stored_size(checkpoint)
        if stored:
            return stored
    try:
        return WeightSize(_count_bytes(checkpoint, value_bytes, _bytes_each(checkpoint, to_fp8)), CONFIG)
    except CannotSize as error:
        stored = None if checkpoint.quantization else _stored_size(checkpoint)
        if not stored:
            raise CannotSize(f"{error}, and neither its files nor a total_size in {INDEX} are at hand") from error
    stored_bytes = 4 if checkpoint.stored_dtype == "float32" else 2
    return WeightSize(stored.size_bytes * (1 if to_fp8 else value_bytes) // stored_bytes, stored.source)


def _stored_size(checkpoint: Checkpoint) -> WeightSize | None:
    """Adds up the sizes of the safetensors files, or else takes the total that their index gives."""
    folder = checkpoint.folder
    with suppress(StartupError):  # The hub is out of reach, or the folder has only some of the files.
        total = _remote_size(checkpoint.remote, folder.name) if checkpoint.remote else 0
        total = total or _size_on_disk(folder)
        if total:
            return WeightSize(total, FILES)
    metadata = read_json(folder / INDEX).get("metadata") if (folder / INDEX).exists() else None
    total_size = metadata.get("total_size") if isinstance(metadata, dict) else None
    is_size = isinstance(total_size, int | float) and 1 < total_size < 2**60
    return WeightSize(int(total_size or 0), INDEX) if is_size else None


def _size_on_disk(folder: Path) -> int:
    names = shard_names(folder)
    check_present(folder, names)
    return sum((folder / name).stat().st_size for name in names)


def _remote_size(model: str, commit: str) -> int:
    sizes = weight_file_sizes(model) if is_url(model) else _sizes_on_hub(model, commit)
    totals = (sum(size for name, size in sizes.items() if fnmatchcase(name, pattern)) for pattern in _FILE_PATTERNS)
    return next(filter(None, totals), 0)


def _sizes_on_hub(model: str, commit: str) -> dict[str, int]:
    listing = with_retries(lambda: list(list_repo_tree(model, revision=commit)), model, commit)
    return {entry.path: entry.size for entry in listing if isinstance(entry, RepoFile) and "/" not in entry.path}


def _bytes_each(checkpoint: Checkpoint, to_fp8: bool) -> BytesEach:
    settings = checkpoint.quantization
    if not settings:
        return lambda module: 1 if to_fp8 and module != HEAD else None
    if checkpoint.data.get("expert_dtype", "fp8") != "fp8":
        raise CannotSize("its experts have a format of their own (expert_dtype)")
    try:
        if str(settings.get("quant_algo")).upper().endswith("NVFP4"):
            like_fp8 = ModelOpt(settings | {"quant_algo": "FP8"})  # It leaves out modules in the same way.
            return lambda module: _NVFP4_BYTES if like_fp8.storage(module) else None
        format = find_format(checkpoint.data, checkpoint.folder / CONFIG)
    except (StartupError, ValueError) as error:
        name = settings.get("quant_algo") or settings.get("format") or settings.get("quant_method")
        raise CannotSize(f"its config.json does not tell the size of its {name!r:.60} weights") from error
    assert format

    def bytes_each(module: str) -> float | None:
        storage = format.storage(module)
        return storage.bytes_each if storage else None

    return bytes_each


def _count_bytes(checkpoint: Checkpoint, value_bytes: int, bytes_each: BytesEach) -> int:
    total = 0.0
    for count, module in _parameters(_empty_model(checkpoint)):
        total += count * ((bytes_each(module) if module else None) or value_bytes)
    return round(total)


def _empty_model(checkpoint: Checkpoint) -> Any:
    """Builds the model in transformers, on the device that has no memory."""
    config = checkpoint.config
    if checkpoint.is_head:
        raise CannotSize("a trained head's config.json does not tell which matrices it has")
    mappings: tuple[Any, ...] = (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING)
    model_class = next((mapping[type(config)] for mapping in mappings if config and type(config) in mapping), None)
    if config is None or model_class is None:
        raise CannotSize(f"transformers has no language model of the type {checkpoint.data.get('model_type')!r:.60}")
    # A config may name kernels on the hub, which are code.
    config._attn_implementation = "eager"
    config._experts_implementation = "eager"
    try:
        with torch.device("meta"):
            model = model_class(config)
        model.tie_weights()  # On this device, transformers 5.0 does not do so by itself.
        return model
    except Exception as error:  # A bad field, or a library that only this architecture needs.
        raise CannotSize(f"transformers cannot build it ({' '.join(str(error).split()):.200})") from error


def _parameters(model: Any) -> Iterator[tuple[int, str | None]]:
    """Yields each tensor's count of values, with its module if it is a matrix that quantisers round."""
    for name, tensor in model.named_parameters():
        owner, _, last = name.rpartition(".")
        module = text_name(owner)
        if tensor.dim() == 3 and module.endswith(".experts"):
            # transformers stacks the experts, which checkpoints name one by one.
            yield tensor.numel(), f"{module}.0.{last.replace('gate_up', 'up')}"
        else:
            is_linear = tensor.dim() == 2 and isinstance(model.get_submodule(owner), torch.nn.Linear)
            yield tensor.numel(), module if is_linear and (module == HEAD or ".layers." in module) else None
