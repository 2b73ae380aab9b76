"""A model's files, opened and checked before any weight is read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from specfleet_api.settings import DraftQuantization, Quantization, StartupError
from specfleet_engine.checkpoint.hub import (
    MISTRAL_FILE,
    fetch,
    fetch_config_files,
    find_local,
    is_gguf,
    names_gguf,
    shard_names,
)
from specfleet_engine.checkpoint.quantization.storage import AT_LOAD
from specfleet_engine.checkpoint.safetensors_model import check_present
from specfleet_engine.checkpoint.unsupported import UnsupportedModel
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.interface import Kernels, ProcessGroup
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.models.llama import Llama
from specfleet_engine.models.registry import load_model
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from specfleet_store.weights.url import is_url


@dataclass
class ModelSource:
    """A target or draft model that is on disk and not yet loaded, with the choices of how to load it."""

    folder: Path
    """The model's folder, or its GGUF file."""
    full_config: ModelConfig
    """The shape of the whole model, before it is sharded."""
    tokenizer: Tokenizer
    ranks: int = 1
    """How many ranks it is sharded over."""
    int8: bool = False
    """Whether the matrices that have no other quantisation are packed as int8."""
    full_layers: frozenset[int] = frozenset()
    """The layers whose KV stays in full precision."""
    return_attention_scores: bool = False

    @property
    def config(self) -> ModelConfig:
        """The shape of one rank's shard."""
        return self.full_config.shard(self.ranks)

    def quantise(self, quantization: Quantization | DraftQuantization, fast_int8: bool) -> None:
        """Chooses how `load` will quantise the weights."""
        self.full_config, self.int8 = quantise(self.full_config, quantization, fast_int8)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return self.config.weight_bytes(dtype, self.int8)

    def load(self, weights: Weights, kernels: Kernels, process_group: ProcessGroup | None = None) -> Llama:
        """Reads this rank's weights into the model class of its family."""
        return load_model(
            self.full_config, weights, kernels, int8=self.int8, process_group=process_group if self.ranks > 1 else None
        )


def quantise(
    config: ModelConfig, quantization: Quantization | DraftQuantization, fast_int8: bool
) -> tuple[ModelConfig, bool]:
    """Returns the model as it will be loaded, and whether its other matrices, such as the LM head, are int8.

    `fast_int8` says that int8 is faster on the back end, which makes it a draft's `auto`.
    """
    if quantization not in AT_LOAD:
        return config, fast_int8 and quantization == DraftQuantization.AUTO
    check_quantisable(config, quantization)
    storage, _ = AT_LOAD[quantization]
    return replace(config, storage=storage), quantization != Quantization.FP8


def check_quantisable(config: ModelConfig, quantization: Quantization | DraftQuantization) -> None:
    if quantization in AT_LOAD and config.storage:
        raise StartupError(
            f"a checkpoint that is quantised already ({config.storage.method}) cannot be loaded as {quantization};"
            " leave its quantization out"
        )


@contextmanager
def memory_errors() -> Iterator[None]:
    """Turns a failed allocation or read into a `StartupError`."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError, OSError) as error:
        raise StartupError(f"cannot load the models: {' '.join(str(error).split())}") from error


def check_target(model: str, revision: str | None = None) -> None:
    """Refuses a GGUF file as the target, if possible before it is downloaded."""
    if _holds_gguf(model, revision):
        raise StartupError(f"{model} is GGUF, which can only be a draft: the file lacks its tokenizer's full rules")


def _holds_gguf(model: str, revision: str | None) -> bool:
    """Only a prefix or a tag must be fetched to tell."""
    path = fetch_config_files(model, revision) if is_url(model) and not names_gguf(model) else find_local(model)
    return is_gguf(path) if path else names_gguf(model)


def open_source(model: str, revision: str | None, check: Callable[[ModelConfig], object] | None = None) -> ModelSource:
    """Downloads a model if it is not local, and reads its configuration and its tokenizer.

    The weights come last, once those two have been read and `check` has accepted the configuration.
    """
    config = read_checkpoint_config(fetch_config_files(model, revision))
    if check:
        check(config)
    tokenizer_folder = fetch(model, revision, weights=False)
    tokenizer = Tokenizer(tokenizer_folder)
    if tokenizer.size > config.vocabulary:
        raise StartupError(f"{model} has {tokenizer.size} tokens but only {config.vocabulary} embeddings")
    folder = fetch(model, revision)
    if folder != tokenizer_folder:  # The branch has moved on meanwhile.
        tokenizer = Tokenizer(folder)
    if not is_gguf(folder):
        check_present(folder, shard_names(folder))
    return ModelSource(folder, read_config(folder), tokenizer)  # The weights may show that the head is not tied.


def read_checkpoint_config(folder: Path) -> ModelConfig:
    """Is `read_config`, but recognises a checkpoint in Mistral's own format, which has no config.json."""
    if (folder / MISTRAL_FILE).exists() and not (folder / "config.json").exists() and not any(folder.glob("*.pth")):
        raise UnsupportedModel(f"{folder} has no config.json, but the {MISTRAL_FILE} of Mistral's own format")
    return read_config(folder)


def check_same_tokens(target: Tokenizer, draft: Tokenizer) -> None:
    """Refuses a draft in which any token id stands for another token than in the target."""
    for index in range(max(target.size, draft.size)):
        target_token = target.vocabulary.get(index)
        draft_token = draft.vocabulary.get(index)
        if target_token != draft_token:
            raise StartupError(
                f"the draft needs the target's tokenizer, but token {index} is {target_token!r} in the target"
                f" and {draft_token!r} in the draft"
            )
