"""What the trained heads have in common: a pass that takes a hidden state with each token."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch

from specfleet_engine.checkpoint.head_weights import HeadWeights
from specfleet_engine.kernels.interface import Kernels, Matrix, Ops, Rows
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.head_config import FusedHeadConfig

LM_HEAD = "lm_head.weight"
_EMBEDDINGS = "embed_tokens.weight"
_UNKNOWN_LOGIT = -1e4
"""The logit of a token outside the head's vocabulary. It is finite, since a grammar may allow no other token."""
_ROW_MULTIPLE = 64
"""A row of logits is padded to a multiple of this, because the CPU samples from whole, aligned vectors."""


class HeadTarget(NamedTuple):
    """What a head may use of its target."""

    table: torch.Tensor
    """The embedding table, [vocabulary, hidden]."""
    lm_head: Callable[[], Matrix]
    """Returns the whole matrix for logits. If the target has it sharded, each call loads a copy."""
    vocab_size: int
    """Only the ids below this have a token."""


class VocabularyMap:
    """Scatters a head's logits to the target's token ids, which the sampling noise and logits processors go by."""

    def __init__(self, target_ids: torch.Tensor, vocab_size: int, max_rows: int, device: torch.device) -> None:
        # Ids from `vocab_size` on have no token, so they all go to one spare column.
        self._target_ids = target_ids.clamp_max(vocab_size).to(device)
        self._logits = torch.empty(max_rows, (vocab_size // _ROW_MULTIPLE + 1) * _ROW_MULTIPLE, device=device)

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """Maps [rows, the head's vocabulary] to [rows, the target's]. The next call overwrites the result."""
        mapped = self._logits[: len(logits)].fill_(_UNKNOWN_LOGIT)
        return mapped.index_copy_(1, self._target_ids, logits[:, : len(self._target_ids)].float())


class Head(ABC):
    """A small trained network that drafts tokens from the target's hidden states."""

    def __init__(
        self, config: ModelConfig, matrix_bytes: int, inputs: torch.Tensor, vocabulary: VocabularyMap | None
    ) -> None:
        self.config = config
        self.matrix_bytes = matrix_bytes
        self.vocabulary = vocabulary
        """None if the head has the target's whole vocabulary."""
        self.inputs = inputs  # [max_rows, hidden]
        """The hidden state for each token. The caller fills it before each pass."""

    @abstractmethod
    def __call__(self, ops: Ops[Rows]) -> Rows: ...


def has_own_table(config: FusedHeadConfig, weights: HeadWeights) -> bool:
    """Returns False if the head shares the target's embedding table."""
    return _EMBEDDINGS in weights or config.layer.hidden != config.fusion.target_hidden


def load_table(config: FusedHeadConfig, weights: HeadWeights, target: HeadTarget) -> torch.Tensor:
    if not has_own_table(config, weights):
        return target.table
    return weights.read(_EMBEDDINGS, config.tokens, config.layer.hidden).to(target.table.device)


def has_own_lm_head(config: FusedHeadConfig, weights: HeadWeights) -> bool:
    """Returns False if the head uses the target's matrix for logits."""
    layer = config.layer
    return LM_HEAD in weights or (layer.vocabulary, layer.hidden) != (config.tokens, config.fusion.target_hidden)


def load_lm_head(
    config: FusedHeadConfig, weights: HeadWeights, kernels: Kernels, *, int8: bool, target: HeadTarget
) -> Matrix:
    if not has_own_lm_head(config, weights):
        return target.lm_head()
    return kernels.pack(weights.read(LM_HEAD, config.layer.vocabulary, config.layer.hidden), int8=int8)


def load_vocabulary(
    config: FusedHeadConfig, weights: HeadWeights, target: HeadTarget, max_rows: int
) -> VocabularyMap | None:
    """Reads `d2t`, if the head has only a part of the target's vocabulary."""
    if config.layer.vocabulary >= config.tokens:
        return None
    target_ids = weights.read_ids("d2t", config.layer.vocabulary, config.tokens, offsets=True)
    return VocabularyMap(target_ids, target.vocab_size, max_rows, target.table.device)
