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
from specfleet_engine.models.eagle import Eagle, EagleTap, has_table
from specfleet_engine.models.head_config import EagleConfig, HeadConfig, read_head_config
from specfleet_engine.models.llama import Llama
from specfleet_engine.models.medusa import MedusaHead, MedusaTap

_PASS_TOKENS = 256
"""A head's passes are small, and on a GPU each row holds a row of logits."""


class Heads(NamedTuple):
    """One EAGLE-3 head, or Medusa's in their order."""

    tap: EagleTap | MedusaTap
    parts: list[Eagle] | list[MedusaHead]


@dataclass
class HeadSource:
    folder: Path
    config: HeadConfig
    int8: bool = False

    def quantise(self, wish: DraftQuantization, fast_int8: bool) -> None:
        layer, self.int8 = quantise(self.config.layer, wish, fast_int8)
        self.config = replace(self.config, layer=layer)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        config, weights = self.config, HeadWeights(self.folder, dtype)
        if isinstance(config, EagleConfig):
            shared = int(not has_table(config, weights))
        else:
            shared = config.heads - len({output for _, output in medusa.find_names(config, weights) if output})
        return config.weight_bytes(dtype, self.int8, shared)

    def attach(self, target: Llama, kernels: Kernels, dtype: torch.dtype, tokens: int, max_tokens: int) -> Heads:
        """Reads the weights. From now on, what is compiled of `target` leaves its hidden states for the head."""
        config, weights, rows = self.config, HeadWeights(self.folder, dtype), min(max_tokens, _PASS_TOKENS)
        if isinstance(config, EagleConfig):
            eagle = Eagle(config, weights, kernels, self.int8, target, tokens, rows)
            heads = Heads(EagleTap(config, weights, kernels, max_tokens), [eagle])
        else:
            parts = medusa.read_heads(config, weights, kernels, self.int8, target, tokens, rows)
            heads = Heads(MedusaTap(config.layer.hidden, dtype, kernels.device, max_tokens), parts)
        target.tap = heads.tap
        return heads


def open_head(
    folder: Path, kind: str, target: ModelConfig, settings: EngineSettings, return_attention_scores: bool = False
) -> HeadSource:
    """Needs only its config.json."""
    config = read_head_config(folder, kind, target)
    if settings.tensor_parallel > 1:
        raise StartupError("a trained head cannot be combined with tensor parallelism; use one rank, or a draft model")
    if isinstance(config, EagleConfig):
        if return_attention_scores or settings.eviction:
            raise StartupError("an EAGLE-3 head cannot be combined with eviction; turn that off, or use another draft")
        if settings.host_bytes and settings.host_offload_dtype != KvDtype.AUTO:
            raise StartupError("an EAGLE-3 head cannot be combined with a host tier's own dtype; set that to auto")
    return HeadSource(folder, config)
