"""Says where a decoder layer's matrices lie in a checkpoint, and which part of each one rank holds."""

from itertools import accumulate
from typing import NamedTuple

from specfleet_engine.models.config import MLP_NAMES, ModelConfig


class Projection(NamedTuple):
    """A matrix with the hidden size on one side. The ranks split its other side, which is called its width here."""

    module: str
    width: int
    shard_width: int
    shard_start: int
    axis: int = 0
    """0 if the outputs are split (column parallel), and 1 if the inputs are (row parallel)."""
    fused: tuple[int, int] | None = None
    """Set if the module holds other projections too: this one's first output, and the outputs of all."""

    def module_shape(self, hidden: int) -> tuple[int, int]:
        """Returns the (outputs, inputs) of the whole module."""
        return (hidden, self.width) if self.axis else (self.fused[1] if self.fused else self.width, hidden)

    @property
    def outputs_in_module(self) -> slice:
        return slice(self.fused[0], self.fused[0] + self.width) if self.fused else slice(None)


class Projections:
    """Lists the projections that make up each of a layer's four matrices, for one rank."""

    def __init__(self, config: ModelConfig, rank: int = 0, ranks: int = 1) -> None:
        self._full = config
        self._shard = config.shard(ranks)
        self._rank = rank

    def qkv(self, attention: str) -> list[Projection]:
        full = self._full
        shard = self._shard
        kv_width = full.kv_heads * full.head_dim
        kv_shard_width = shard.kv_heads * full.head_dim
        # With more ranks than KV heads, neighbouring ranks hold the same one.
        kv_start = self._rank * full.kv_heads // (shard.ranks * shard.kv_heads) * kv_shard_width
        parts = [
            self.split(f"{attention}.q_proj", full.heads * full.head_dim, shard.heads * full.head_dim),
            Projection(f"{attention}.k_proj", kv_width, kv_shard_width, kv_start),
            Projection(f"{attention}.v_proj", kv_width, kv_shard_width, kv_start),
        ]
        return self._fuse(parts, f"{attention}.qkv_proj")

    def attention_output(self, attention: str) -> Projection:
        head_dim = self._full.head_dim
        return self.split(f"{attention}.o_proj", self._full.heads * head_dim, self._shard.heads * head_dim, axis=1)

    def dense_mlp(self, mlp: str) -> tuple[list[Projection], Projection]:
        """Returns the gate and up projections, and the down projection."""
        gate_up, down = self._mlp(mlp, MLP_NAMES, self._full.intermediate, self._shard.intermediate)
        return self._fuse(gate_up, f"{mlp}.gate_up_proj"), down

    def expert(self, mixture: str, index: int) -> tuple[list[Projection], Projection]:
        """The same for one expert."""
        experts = self._full.experts
        assert experts and self._shard.experts
        module = f"{mixture}.experts.{index}"
        return self._mlp(module, experts.matrix_names, experts.intermediate, self._shard.experts.intermediate)

    def split(self, module: str, width: int, shard_width: int, axis: int = 0) -> Projection:
        """Describes a module of which each rank holds the next `shard_width` rows or columns."""
        return Projection(module, width, shard_width, self._rank * shard_width, axis)

    def _mlp(
        self, module: str, names: tuple[str, str, str], width: int, shard_width: int
    ) -> tuple[list[Projection], Projection]:
        gate, up, down = names
        gate_up = [self.split(f"{module}.{name}", width, shard_width) for name in (gate, up)]
        return gate_up, self.split(f"{module}.{down}", width, shard_width, axis=1)

    def _fuse(self, parts: list[Projection], module: str) -> list[Projection]:
        if not self._full.fused_projections:
            return parts
        *starts, total = accumulate((part.width for part in parts), initial=0)
        return [part._replace(module=module, fused=(start, total)) for part, start in zip(parts, starts, strict=True)]
