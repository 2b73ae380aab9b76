"""What the trained heads have in common: a pass that takes a hidden state with each token."""

from abc import ABC, abstractmethod

import torch

from specfleet_engine.kernels.interface import Ops, Rows
from specfleet_engine.models.config import ModelConfig

_UNKNOWN_LOGIT = -1e4
"""The logit of a token outside the head's vocabulary. It is finite, since a grammar may allow no other token."""
_ROW_MULTIPLE = 64
"""A row of logits is padded to a multiple of this, because the CPU samples from whole, aligned vectors."""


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
