"""A model's shape, and the sizes that follow from it."""

from dataclasses import dataclass, field, replace

import torch

from specfleet_api.settings import KvDtype, StartupError
from specfleet_engine.checkpoint.quantization.storage import AT_LOAD, Storage
from specfleet_engine.kernels.interface import KvCache
from specfleet_engine.kernels.kv_formats import HeadFormat

_SHARD_MULTIPLE = 32
"""A shard's width is padded with zeros to this, which suits every back end."""


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    """For each token."""
    intermediate: int
    normalised: bool
    """Whether the chosen experts' weights are scaled to add up to 1."""
    layers: tuple[int, ...]
    """The other layers are dense."""

    def __post_init__(self) -> None:
        if not 1 <= self.chosen <= self.count or self.intermediate < 1:
            raise ValueError(f"a token cannot take {self.chosen} of {self.count} experts of width {self.intermediate}")


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    max_positions: int
    tied: bool
    dtype: torch.dtype
    frequencies: tuple[float, ...]
    """RoPE's angle for each position, for each pair of dimensions."""
    end_tokens: tuple[int, ...]
    # The repr goes into the fingerprint, which must not change between releases.
    family: str = field(default="llama", repr=False)
    experts: Experts | None = field(default=None, repr=False)
    ranks: int = field(default=1, repr=False)
    """With more than one, the heads and the intermediate widths are those of one rank's shard."""
    window: int | None = field(default=None, repr=False)
    """The positions that a token attends to in every layer, its own included."""
    storage: Storage | None = field(default=None, repr=False)
    """Of the layers' matrices, if they are quantised. Where a checkpoint mixes kinds, that of most weights."""
    shares: tuple[tuple[Storage | None, float], ...] = field(default=(), repr=False)
    """In a checkpoint that comes quantised, the share of the layers' weights that is of each kind."""
    head_storage: Storage | None = field(default=None, repr=False)
    """Of the matrix for logits, if it comes quantised."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is int and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")

    @property
    def identity(self) -> object:
        """What the fingerprint takes from the configuration."""
        own = self.within_window() if self.family == "mixtral" else self  # eviction cuts a Mixtral to its window
        extras = [extra for extra in (own.experts, own.window, own.storage) if extra]
        return (own, *extras) if extras else own

    @property
    def comes_quantised(self) -> bool:
        return self.storage is not None and self.storage.method not in AT_LOAD

    @property
    def storages(self) -> list[Storage]:
        """Every kind of quantised matrix in it."""
        return [kind for kind in (self.storage, self.head_storage, *dict(self.shares)) if kind]

    def within_window(self) -> "ModelConfig":
        """The same model, cut to the length up to which it attends to everything."""
        return replace(self, max_positions=self.window, window=None) if self.window else self

    @property
    def splits(self) -> list[int]:
        """The numbers of ranks that can share the heads. With more ranks than KV heads, several hold the same one."""
        if any(kind.ordered for kind in self.storages):
            return [1]
        sizes = (size for size in range(1, self.heads + 1) if self.heads % size == 0)
        return [size for size in sizes if self.kv_heads % size == 0 or size % self.kv_heads == 0]

    def shard(self, ranks: int) -> "ModelConfig":
        if ranks == 1:
            return self
        if any(kind.ordered for kind in self.storages):
            raise StartupError("weights in activation order (desc_act) cannot be split for tensor parallelism")
        if ranks not in self.splits:
            raise StartupError(
                f"a tensor-parallel size of {ranks} does not divide the model's {self.heads} query heads and"
                f" {self.kv_heads} KV heads; the sizes that would are {', '.join(map(str, self.splits))}"
            )
        return replace(
            self,
            heads=self.heads // ranks,
            kv_heads=max(1, self.kv_heads // ranks),
            intermediate=_share(self.intermediate, ranks),
            experts=self.experts and replace(self.experts, intermediate=_share(self.experts.intermediate, ranks)),
            ranks=ranks,
        )

    @property
    def logits(self) -> int:
        """The tokens that one rank scores."""
        return self.vocabulary if self.ranks == 1 else _share(self.vocabulary, self.ranks)

    @property
    def matrix_weights(self) -> int:
        """The weights that every token is multiplied by."""
        return self._weights(self.experts.chosen if self.experts else 0)

    def weight_bytes(self, dtype: torch.dtype, int8: bool) -> int:
        """Packed matrices, and the embedding table, which stays beside them even when it is tied."""
        matrices = self._bytes(self.experts.count if self.experts else 0, dtype, int8)
        return matrices + self.vocabulary * self.hidden * dtype.itemsize

    def matrix_bytes(self, dtype: torch.dtype, int8: bool) -> int:
        """Of `matrix_weights`."""
        return self._bytes(self.experts.chosen if self.experts else 0, dtype, int8)

    def _bytes(self, experts: int, dtype: torch.dtype, int8: bool) -> int:
        def each(kind: Storage | None) -> float:
            return kind.bytes_each if kind else 1 if int8 else dtype.itemsize

        head = self.hidden * self.logits
        in_layers = sum(each(kind) * share for kind, share in self.shares or [(self.storage, 1)])
        return round(head * each(self.head_storage) + (self._weights(experts) - head) * in_layers)

    def _weights(self, experts: int) -> int:
        rows = self.layers * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate) + self.logits
        if mixture := self.experts:
            rows += len(mixture.layers) * (mixture.count + 3 * (experts * mixture.intermediate - self.intermediate))
        return self.hidden * rows

    def token_bytes(
        self, dtype: torch.dtype, kv_dtype: KvDtype = KvDtype.AUTO, full_layers: frozenset[int] = frozenset()
    ) -> int:
        """KV for one token."""
        formats = HeadFormat(kv_dtype, dtype, self.head_dim).by_layer(self.layers, full_layers)
        return 2 * self.kv_heads * sum(head.size_bytes for head in formats)

    def rope(self, positions: int) -> torch.Tensor:
        """[positions, 2, head_dim / 2]: cosines, sines."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), torch.tensor(self.frequencies))
        return torch.stack([angles.cos(), angles.sin()], dim=1)

    def cache(
        self,
        memory: torch.Tensor,
        dtype: torch.dtype,
        page_tokens: int,
        positions: int,
        kv_dtype: KvDtype = KvDtype.AUTO,
        full_layers: frozenset[int] = frozenset(),
        return_attention_scores: bool = False,
    ) -> KvCache:
        rope = self.rope(positions).to(memory.device)
        sizes = (page_tokens, self.layers, self.heads, self.kv_heads, self.head_dim)
        window = self.window if self.window and self.window < positions else None
        return KvCache(memory, rope, dtype, *sizes, kv_dtype, full_layers, return_attention_scores, window)


def _share(width: int, ranks: int) -> int:
    return -(-width // (ranks * _SHARD_MULTIPLE)) * _SHARD_MULTIPLE
