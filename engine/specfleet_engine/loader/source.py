"""A model's files, opened and checked before any weight is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from specfleet_api.settings import DraftQuantization, Quantization, StartupError
from specfleet_engine.checkpoint.hub import fetch, find_local, is_gguf, names_gguf
from specfleet_engine.checkpoint.quantization.storage import AT_LOAD
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.tokenizer.tokenizer import Tokenizer


@dataclass
class Source:
    folder: Path
    """Or a GGUF file."""
    whole: ModelConfig
    tokenizer: Tokenizer
    ranks: int = 1
    int8: bool = False
    full_layers: frozenset[int] = frozenset()
    return_attention_scores: bool = False

    @property
    def config(self) -> ModelConfig:
        return self.whole.shard(self.ranks)


def quantise(config: ModelConfig, wish: Quantization | DraftQuantization, fast_int8: bool) -> tuple[ModelConfig, bool]:
    """The model as it will be loaded, and whether its other matrices, such as the one for logits, are int8."""
    if wish not in AT_LOAD:
        return config, fast_int8 and wish == DraftQuantization.AUTO
    if config.storage:
        raise StartupError(
            f"a checkpoint that is quantised already ({config.storage.method}) cannot be loaded as {wish};"
            " leave its quantization out"
        )
    return replace(config, storage=AT_LOAD[wish][0]), wish != Quantization.FP8


@contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError, OSError) as error:
        raise StartupError(f"cannot load the models: {' '.join(str(error).split())}") from error


def check_target(model: str) -> None:
    if is_gguf(path) if (path := find_local(model)) else names_gguf(model):
        raise StartupError(f"{model} is GGUF, which can only be a draft: the file lacks its tokenizer's full rules")


def open_source(model: str, revision: str | None) -> Source:
    folder = fetch(model, revision)
    source = Source(folder, read_config(folder), Tokenizer(folder))
    if source.tokenizer.size > source.config.vocabulary:
        raise StartupError(f"{model} has {source.tokenizer.size} tokens but only {source.config.vocabulary} embeddings")
    return source


def check_same_tokens(target: Tokenizer, draft: Tokenizer) -> None:
    for index in range(max(target.size, draft.size)):
        ours, theirs = target.vocabulary.get(index), draft.vocabulary.get(index)
        if ours != theirs:
            raise StartupError(
                f"the draft needs the target's tokenizer, but token {index} is {ours!r} in the target"
                f" and {theirs!r} in the draft"
            )
