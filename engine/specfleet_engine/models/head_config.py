"""The shapes of the trained heads, and the sizes that follow from them."""

from dataclasses import dataclass

import torch

from specfleet_engine.models.config import ModelConfig, bytes_per_weight


@dataclass(frozen=True)
class Fusion:
    """How several of the target's hidden states become one state for each token."""

    taps: tuple[int, ...]
    """The target's layers whose inputs are read."""
    target_hidden: int
    norm_each: bool = False
    """Whether each tapped state has an RMSNorm of its own before the projection (`fc_norm`)."""
    norm_all: bool = False
    """Whether the concatenated states have one RMSNorm before the projection (`norm_before_fc`)."""

    @property
    def width(self) -> int:
        return len(self.taps) * self.target_hidden


@dataclass(frozen=True)
class FusedHeadConfig:
    """What EAGLE-3 and DFlash share: decoder layers that read a fused state of the target for every known token."""

    layer: ModelConfig
    """The decoder layers. The vocabulary is the head's own, which may be a part of the target's."""
    tokens: int
    """The rows of the embedding table."""
    fusion: Fusion

    def matrix_bytes(self, dtype: torch.dtype, int8: bool) -> int:
        """Returns the bytes that one pass reads."""
        return self.layer.matrix_bytes(dtype, int8)

    def weight_bytes(self, dtype: torch.dtype, int8: bool) -> int:
        """Returns the memory of all its weights, if it shares none with the target."""
        fusion_bytes = self.fusion.width * self.layer.hidden * dtype.itemsize
        return self.matrix_bytes(dtype, int8) + fusion_bytes + self.table_bytes(dtype)

    def table_bytes(self, dtype: torch.dtype) -> int:
        return self.tokens * self.layer.hidden * dtype.itemsize

    def state_bytes(self, dtype: torch.dtype) -> int:
        """Returns the size of the hidden state that each token keeps in the target's pages, beside its KV."""
        return self.layer.hidden * dtype.itemsize

    @property
    def qkv_weights(self) -> int:
        """The weights of one layer's QKV projection, for inputs of the hidden size."""
        layer = self.layer
        return (layer.heads + 2 * layer.kv_heads) * layer.head_dim * layer.hidden


@dataclass(frozen=True)
class EagleConfig(FusedHeadConfig):
    """The shape of an EAGLE-3 or EAGLE 3.1 head."""

    normed_residual: bool
    """Whether the residual connection starts after the hidden state's norm."""
    normed_output: bool
    """Whether a drafted token takes its parent's state after the final norm (`norm_output`), or else before it."""

    def matrix_bytes(self, dtype: torch.dtype, int8: bool) -> int:
        """Returns the bytes that one pass reads. The first QKV projection has twice the inputs of a Llama layer's."""
        extra_bytes = self.qkv_weights * bytes_per_weight(self.layer.storage, dtype, int8)
        return super().matrix_bytes(dtype, int8) + int(extra_bytes)


@dataclass(frozen=True)
class DFlashConfig(FusedHeadConfig):
    """The shape of a DFlash draft. Its block is the last known token, called the anchor, and then mask tokens."""

    block_size: int
    mask_token: int
    causal: bool
    """Whether a token of the block attends only to those before it, or else to the whole block."""
    first_predicting: int
    """The index in the block of the token whose logits give the first draft token: 1, or 0 for the anchor."""

    @property
    def max_depth(self) -> int:
        return self.block_size - self.first_predicting

    @property
    def context_share(self) -> float:
        """The work for a known token over that for a token of the block. It takes only the QKV projections."""
        return self.layer.layers * self.qkv_weights / self.layer.matrix_weights


@dataclass(frozen=True)
class MedusaConfig:
    """The shape of a set of Medusa heads."""

    layer: ModelConfig
    """Only its vocabulary and its hidden size mean anything, because these heads have no attention."""
    heads: int
    blocks: int
    """The residual blocks in each head."""

    def matrix_bytes(self, dtype: torch.dtype, int8: bool) -> int:
        """Returns the bytes that one pass of one head reads."""
        layer = self.layer
        block_bytes = layer.hidden * layer.hidden * bytes_per_weight(layer.storage, dtype, int8)
        return int(self.blocks * block_bytes) + lm_head_bytes(layer, dtype, int8)

    def weight_bytes(self, dtype: torch.dtype, int8: bool) -> int:
        """Returns the memory of all heads, if each has its own LM head."""
        return self.heads * self.matrix_bytes(dtype, int8)

    def state_bytes(self, dtype: torch.dtype) -> int:
        """Returns 0, because Medusa keeps no hidden states in the target's pages."""
        return 0


HeadConfig = EagleConfig | DFlashConfig | MedusaConfig


def lm_head_bytes(layer: ModelConfig, dtype: torch.dtype, int8: bool) -> int:
    """Returns the memory of a head's matrix for logits."""
    return layer.vocabulary * layer.hidden * (1 if int8 else dtype.itemsize)
