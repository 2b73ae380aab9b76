"""A model's shape, and the sizes that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.quantization.storage import AT_LOAD, Storage
from specfleet_engine.kernels.interface import SILU, Activation
from specfleet_engine.models.rope import Rope

MLP_NAMES = ("gate_proj", "up_proj", "down_proj")
"""What checkpoints call the gate, up and down matrices of a dense MLP."""
_SHARD_MULTIPLE = 32
"""A shard's width is padded with zeros to a multiple of this, which suits every back end."""


class AttentionSpec(NamedTuple):
    """How one layer attends, and so which keys its cache must keep."""

    window: int | None
    """The sliding window: how many positions a token attends to, its own included."""
    rope: Rope


class LongRope(NamedTuple):
    """The RoPE that a model with LongRoPE takes for a context beyond the length that it was first trained at."""

    rope: Rope
    max_positions: int


@dataclass(frozen=True)
class Experts:
    """The shape of a model's mixture-of-experts layers. Its repr is part of the fingerprint, and must not change."""

    count: int
    chosen: int
    """How many experts the router picks for each token."""
    intermediate: int
    normalised: bool
    """Whether the chosen experts' routing weights are scaled to add up to 1."""
    layers: tuple[int, ...]
    """The indexes of the layers that have experts. The others have a dense MLP."""
    module_name: str = field(default="mlp", repr=False)
    """What the checkpoint calls a layer's mixture."""
    matrix_names: tuple[str, str, str] = field(default=MLP_NAMES, repr=False)
    """What the checkpoint calls an expert's gate, up and down matrices."""

    def __post_init__(self) -> None:
        if not 1 <= self.chosen <= self.count or self.intermediate < 1:
            raise ValueError(f"a token cannot take {self.chosen} of {self.count} experts of width {self.intermediate}")


@dataclass(frozen=True)
class ModelConfig:
    """The shape of a decoder-only model, or of one rank's shard of it.

    The repr is hashed into the fingerprint, which must not change between releases. So the fields that it shows keep
    their names and their order, and any new field takes `repr=False`.
    """

    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    """The constant that RMS norms add to the mean square."""
    max_positions: int
    tied: bool
    """Whether the LM head is the embedding table."""
    dtype: torch.dtype
    frequencies: tuple[float, ...]
    """RoPE's inverse frequencies in the first layer. See `attention`."""
    end_tokens: tuple[int, ...]
    """The EOS token ids in config.json and generation_config.json."""
    family: str = field(default="llama", repr=False)
    """The `model_type`, which is a key of `registry.FAMILIES`."""
    experts: Experts | None = field(default=None, repr=False)
    ranks: int = field(default=1, repr=False)
    """The tensor-parallel size. Above 1, the heads and the intermediate widths are those of one rank's shard."""
    window: int | None = field(default=None, repr=False)
    """The sliding window of the layers that have one. See `attention`."""
    layer_attention: tuple[AttentionSpec, ...] = field(default=(), repr=False)
    """Each layer's attention. It is empty if `window` and `frequencies` say all of it, for every layer."""
    long_rope: LongRope | None = field(default=None, repr=False)
    activation: Activation = field(default=SILU, repr=False)
    query_scale: float = field(default=1.0, repr=False)
    """What multiplies the attention scores, besides 1 / sqrt(head_dim). It needs `qk_norm`."""
    output_bias: bool = field(default=False, repr=False)
    """Whether `o_proj` has a bias."""
    storage: Storage | None = field(default=None, repr=False)
    """How the layers' matrices are quantised, if they are. Where a checkpoint mixes kinds, that of most weights."""
    shares: tuple[tuple[Storage | None, float], ...] = field(default=(), repr=False)
    """In a checkpoint that comes quantised, the fraction of the layers' weights that is of each kind."""
    head_storage: Storage | None = field(default=None, repr=False)
    """How the LM head is quantised in the checkpoint, if it is."""
    # `Family` explains these, which are copied from it.
    fused_projections: bool = field(default=False, repr=False)
    qkv_bias: bool = field(default=False, repr=False)
    qk_norm: bool = field(default=False, repr=False)
    eviction_cuts_to_window: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is int and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")

    @property
    def identity(self) -> object:
        """What the fingerprint takes from the configuration."""
        # Turning eviction on must not change the fingerprint, even where it shortens the model.
        config = self.within_window() if self.eviction_cuts_to_window else self
        extras: list[object] = [config.experts, config.window, config.storage, config.layer_attention]
        if config.activation != SILU or config.query_scale != 1:
            extras += [config.activation, config.query_scale]
        extras = [extra for extra in extras if extra]
        return (config, *extras) if extras else config

    @property
    def comes_quantised(self) -> bool:
        """Whether the checkpoint itself is quantised, as opposed to being quantised while it loads."""
        return self.storage is not None and self.storage.method not in AT_LOAD

    @property
    def storages(self) -> list[Storage]:
        """Every kind of quantised matrix in the model."""
        return [kind for kind in (self.storage, self.head_storage, *dict(self.shares)) if kind]

    @property
    def attention(self) -> tuple[AttentionSpec, ...]:
        """Each layer's attention."""
        return self.layer_attention or (AttentionSpec(self.window, Rope(self.frequencies)),) * self.layers

    def with_attention(self, specs: Sequence[AttentionSpec]) -> "ModelConfig":
        """Returns the same model with this attention in each layer."""
        window = next((spec.window for spec in specs if spec.window), None)
        frequencies = specs[0].rope.frequencies
        is_uniform = set(specs) == {AttentionSpec(window, Rope(frequencies))}
        return replace(self, window=window, frequencies=frequencies, layer_attention=() if is_uniform else tuple(specs))

    def extended_to(self, max_len: int | None) -> "ModelConfig":
        """Returns the model as it runs with this maximum length, which chooses between LongRoPE's two sets of factors.

        All sequences then use one set, so that no token's KV depends on how long its sequence becomes.
        """
        if not self.long_rope or (max_len or 0) <= self.max_positions:
            return self
        rope, max_positions = self.long_rope
        extended = replace(self, max_positions=max_positions, long_rope=None)
        return extended.with_attention([spec._replace(rope=rope) for spec in self.attention])

    def within_window(self) -> "ModelConfig":
        """Returns the same model, cut to the length up to which its window does not slide."""
        if not self.window:
            return self
        cut = replace(self, max_positions=min(self.window, self.max_positions), long_rope=None)
        return cut.with_attention([spec._replace(window=None) for spec in self.attention])

    @property
    def splits(self) -> list[int]:
        """The tensor-parallel sizes that divide the heads. With more ranks than KV heads, KV heads are replicated."""
        if any(kind.ordered for kind in self.storages):
            return [1]
        sizes = (size for size in range(1, self.heads + 1) if self.heads % size == 0)
        return [size for size in sizes if self.kv_heads % size == 0 or size % self.kv_heads == 0]

    def shard(self, ranks: int) -> "ModelConfig":
        """Returns the shape of one rank's part of the model."""
        if ranks == 1:
            return self
        if any(kind.ordered for kind in self.storages):
            raise StartupError("weights in activation order (desc_act) cannot be split for tensor parallelism")
        if ranks not in self.splits:
            raise StartupError(
                f"a tensor-parallel size of {ranks} does not divide the model's {self.heads} query heads and"
                f" {self.kv_heads} KV heads; the sizes that would are {', '.join(map(str, self.splits))}"
            )
        experts = self.experts
        if experts:
            experts = replace(experts, intermediate=_shard_width(experts.intermediate, ranks))
        return replace(
            self,
            heads=self.heads // ranks,
            kv_heads=max(1, self.kv_heads // ranks),
            intermediate=_shard_width(self.intermediate, ranks),
            experts=experts,
            ranks=ranks,
        )

    @property
    def logits(self) -> int:
        """How many tokens of the vocabulary one rank computes logits for."""
        return self.vocabulary if self.ranks == 1 else _shard_width(self.vocabulary, self.ranks)

    @property
    def matrix_weights(self) -> int:
        """The active parameters: how many weights each token is multiplied by."""
        return self._count_weights(self.experts.chosen if self.experts else 0)

    def weight_bytes(self, dtype: torch.dtype, int8: bool) -> int:
        """Returns the memory of the packed matrices and the embedding table, which is a copy even when it is tied."""
        matrix_bytes = self._count_bytes(self.experts.count if self.experts else 0, dtype, int8)
        return matrix_bytes + self.vocabulary * self.hidden * dtype.itemsize

    def matrix_bytes(self, dtype: torch.dtype, int8: bool) -> int:
        """Returns the memory of the active parameters, which is what a pass over one token reads."""
        return self._count_bytes(self.experts.chosen if self.experts else 0, dtype, int8)

    def _count_bytes(self, experts_per_layer: int, dtype: torch.dtype, int8: bool) -> int:
        head_weights = self.hidden * self.logits
        layer_weights = self._count_weights(experts_per_layer) - head_weights
        shares = self.shares or [(self.storage, 1)]
        mean_bytes = sum(bytes_per_weight(storage, dtype, int8) * share for storage, share in shares)
        return round(head_weights * bytes_per_weight(self.head_storage, dtype, int8) + layer_weights * mean_bytes)

    def _count_weights(self, experts_per_layer: int) -> int:
        # One side of every matrix is the hidden size, so this adds up the other sides.
        attention_rows = 2 * (self.heads + self.kv_heads) * self.head_dim
        dense_rows = 3 * self.intermediate
        rows = self.layers * (attention_rows + dense_rows) + self.logits
        if self.experts:
            router_rows = self.experts.count
            expert_rows = 3 * experts_per_layer * self.experts.intermediate
            rows += len(self.experts.layers) * (router_rows + expert_rows - dense_rows)
        return self.hidden * rows


def bytes_per_weight(storage: Storage | None, dtype: torch.dtype, int8: bool) -> float:
    """Returns the memory of one weight. `int8` applies to a matrix that has no `storage` of its own."""
    if storage:
        return storage.bytes_each
    return 1 if int8 else dtype.itemsize


def _shard_width(width: int, ranks: int) -> int:
    """Returns width / ranks, rounded up to a multiple of `_SHARD_MULTIPLE`."""
    return -(-width // (ranks * _SHARD_MULTIPLE)) * _SHARD_MULTIPLE
