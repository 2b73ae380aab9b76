"""A trained head's files, opened and checked against the target and the settings before any weight is read."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from specfleet_api.settings import DraftQuantization, EngineSettings, KvDtype, StartupError
from specfleet_engine.checkpoint.head_weights import HeadWeights
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.interface import Forward, Kernels, Matrix
from specfleet_engine.loader.source import ModelSource, quantise
from specfleet_engine.models import medusa
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.dflash import DFlash
from specfleet_engine.models.eagle import Eagle
from specfleet_engine.models.fusion import FusingTap
from specfleet_engine.models.head import HeadTarget, has_own_lm_head, has_own_table
from specfleet_engine.models.head_config import DFlashConfig, EagleConfig, HeadConfig, MedusaConfig, lm_head_bytes
from specfleet_engine.models.head_readers import read_head_config
from specfleet_engine.models.layers import LayerLoader
from specfleet_engine.models.llama import Llama
from specfleet_engine.models.medusa import MedusaHead, MedusaTap

_MAX_PASS_TOKENS = 256
"""The most tokens in one pass of a head. It is small, because on a GPU each token takes a row of logits."""


class Heads(NamedTuple):
    """A loaded trained head, with the tap that feeds it from the target's pass."""

    tap: FusingTap | MedusaTap
    parts: list[Eagle] | list[DFlash] | list[MedusaHead]
    """One EAGLE-3 head, one DFlash draft, or Medusa's heads in their order."""

    @property
    def forwards(self) -> list[Forward]:
        """Every pass that will be compiled."""
        return [*self.parts, *(part.context for part in self.parts if isinstance(part, DFlash))]

    @property
    def max_rows(self) -> int:
        return len(self.parts[0].inputs)


@dataclass
class HeadSource:
    """A trained head that is not yet loaded.

    Under tensor parallelism only the leader loads it, since every rank has the target's whole hidden states. The other
    ranks read its config.json alone, to cut their pools into pages of as many tokens as the leader's.
    """

    folder: Path
    config: HeadConfig
    target_ranks: int = 1
    is_local: bool = True
    """Whether this rank loads it."""
    int8: bool = False

    def quantise(self, quantization: DraftQuantization, fast_int8: bool) -> None:
        """Chooses how `attach` will quantise the weights."""
        layer, self.int8 = quantise(self.config.layer, quantization, fast_int8)
        self.config = replace(self.config, layer=layer)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """Returns the memory that it will take on this rank. The tensors' names show which matrices it shares."""
        if not self.is_local:
            return 0
        config = self.config
        weights = HeadWeights(self.folder, dtype)
        shared_bytes = self._shared_lm_heads(weights) * lm_head_bytes(config.layer, dtype, self.int8)
        if not (isinstance(config, MedusaConfig) or has_own_table(config, weights)):
            shared_bytes += config.table_bytes(dtype)
        return config.weight_bytes(dtype, self.int8) - shared_bytes

    def attach(self, model: Llama, source: ModelSource, kernels: Kernels, dtype: torch.dtype, max_tokens: int) -> Heads:
        """Loads the head and taps the target, `model`. Its passes that are compiled later save their hidden states."""

        def lm_head() -> Matrix:
            return model.head if self.target_ranks == 1 else _whole_lm_head(source, kernels, dtype, self.int8)

        config = self.config
        weights = HeadWeights(self.folder, dtype)
        target = HeadTarget(model.table, lm_head, source.tokenizer.size)
        max_rows = min(max_tokens, _MAX_PASS_TOKENS)
        if isinstance(config, EagleConfig):
            eagle = Eagle(config, weights, kernels, int8=self.int8, target=target, max_rows=max_rows)
            heads = Heads(FusingTap(config, weights, kernels, max_tokens), [eagle])
        elif isinstance(config, DFlashConfig):
            dflash = DFlash(config, weights, kernels, int8=self.int8, target=target, max_rows=max_rows)
            heads = Heads(FusingTap(config, weights, kernels, max_tokens), [dflash])
        else:
            parts = medusa.load_heads(config, weights, kernels, int8=self.int8, target=target, max_rows=max_rows)
            heads = Heads(MedusaTap(config.layer.hidden, dtype, kernels.device, max_tokens), parts)
        model.tap = heads.tap
        return heads

    def _shared_lm_heads(self, weights: HeadWeights) -> int:
        """Counts the matrices for logits that take no memory, since they are another head's or the target's."""
        config = self.config
        target_is_whole = self.target_ranks == 1
        if isinstance(config, MedusaConfig):
            names = {names.lm_head for names in medusa.find_names(config, weights)}
            return config.heads - len(names - {None} if target_is_whole else names)
        return int(target_is_whole and not has_own_lm_head(config, weights))


def open_head(
    folder: Path, kind: str, target: ModelConfig, settings: EngineSettings, return_attention_scores: bool = False
) -> HeadSource:
    """Reads a head's config.json, which is the only file that it needs, and refuses settings that rule the head out."""
    config = read_head_config(folder, kind, target)
    if not isinstance(config, MedusaConfig):
        name = "an EAGLE-3 head" if isinstance(config, EagleConfig) else "a DFlash draft"
        if return_attention_scores or settings.eviction:
            raise StartupError(f"{name} cannot be combined with eviction; turn that off, or use another draft")
        if settings.host_bytes and settings.host_offload_dtype != KvDtype.AUTO:
            raise StartupError(f"{name} cannot be combined with a host tier's own dtype; set that to auto")
    return HeadSource(folder, config, target_ranks=settings.tensor_parallel)


def _whole_lm_head(target: ModelSource, kernels: Kernels, dtype: torch.dtype, int8: bool) -> Matrix:
    """Reads a sharded target's matrix for logits again, with every rank's part."""
    config = target.full_config
    loader = LayerLoader(config, Weights(target.folder, dtype), kernels, int8=int8)
    module = "model.embed_tokens" if config.tied else "lm_head"
    return kernels.pack(loader.matrix(module, config.vocabulary, config.vocabulary), int8=int8)
