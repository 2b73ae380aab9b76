"""A trained head's files, opened and checked against the target and the settings before any weight is read."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from specfleet_api.settings import DraftQuantization, EngineSettings, KvDtype, StartupError
from specfleet_engine.checkpoint.head_weights import HeadWeights
from specfleet_engine.kernels.interface import Kernels
from specfleet_engine.loader.source import quantise
from specfleet_engine.models import medusa
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.eagle import Eagle, EagleTap, has_own_embeddings
from specfleet_engine.models.head_config import EagleConfig, HeadConfig, read_head_config
from specfleet_engine.models.llama import Llama
from specfleet_engine.models.medusa import MedusaHead, MedusaTap

_MAX_PASS_TOKENS = 256
"""The most tokens in one pass of a head. It is small, because on a GPU each token takes a row of logits."""


class Heads(NamedTuple):
    """A loaded trained head, with the tap that feeds it from the target's pass."""

    tap: EagleTap | MedusaTap
    parts: list[Eagle] | list[MedusaHead]
    """One EAGLE-3 head, or Medusa's heads in their order."""


@dataclass
class HeadSource:
    """A trained head that is on disk and not yet loaded."""

    folder: Path
    config: HeadConfig
    int8: bool = False

    def quantise(self, quantization: DraftQuantization, fast_int8: bool) -> None:
        """Chooses how `attach` will quantise the weights."""
        layer, self.int8 = quantise(self.config.layer, quantization, fast_int8)
        self.config = replace(self.config, layer=layer)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """Returns the memory that it will take. The tensors' names show which matrices it shares."""
        config = self.config
        weights = HeadWeights(self.folder, dtype)
        if isinstance(config, EagleConfig):
            shared = 0 if has_own_embeddings(config, weights) else 1
        else:
            lm_heads = {names.lm_head for names in medusa.find_names(config, weights) if names.lm_head}
            shared = config.heads - len(lm_heads)
        return config.weight_bytes(dtype, self.int8, shared)

    def attach(self, target: Llama, kernels: Kernels, dtype: torch.dtype, *, vocab_size: int, max_tokens: int) -> Heads:
        """Loads the head and taps the target. Passes of `target` that are compiled later save its hidden states."""
        config = self.config
        weights = HeadWeights(self.folder, dtype)
        max_rows = min(max_tokens, _MAX_PASS_TOKENS)
        if isinstance(config, EagleConfig):
            eagle = Eagle(
                config, weights, kernels, int8=self.int8, target=target, vocab_size=vocab_size, max_rows=max_rows
            )
            heads = Heads(EagleTap(config, weights, kernels, max_tokens), [eagle])
        else:
            parts = medusa.load_heads(
                config, weights, kernels, int8=self.int8, target=target, vocab_size=vocab_size, max_rows=max_rows
            )
            heads = Heads(MedusaTap(config.layer.hidden, dtype, kernels.device, max_tokens), parts)
        target.tap = heads.tap
        return heads


def open_head(
    folder: Path, kind: str, target: ModelConfig, settings: EngineSettings, return_attention_scores: bool = False
) -> HeadSource:
    """Reads a head's config.json, which is the only file that it needs, and refuses settings that rule the head out."""
    config = read_head_config(folder, kind, target)
    if settings.tensor_parallel > 1:
        raise StartupError("a trained head cannot be combined with tensor parallelism; use one rank, or a draft model")
    if isinstance(config, EagleConfig):
        if return_attention_scores or settings.eviction:
            raise StartupError("an EAGLE-3 head cannot be combined with eviction; turn that off, or use another draft")
        if settings.host_bytes and settings.host_offload_dtype != KvDtype.AUTO:
            raise StartupError("an EAGLE-3 head cannot be combined with a host tier's own dtype; set that to auto")
    return HeadSource(folder, config)
