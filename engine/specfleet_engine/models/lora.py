"""Holds LoRA adapters in slots of fixed memory, so that a model which is already compiled can take new ones."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from specfleet_api.settings import StartupError
from specfleet_engine.kernels.interface import Lora
from specfleet_engine.kernels.quantised import take_plain_shard
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.projections import Projection, Projections

_RANK_MULTIPLE = 16
"""The kernels take ranks in tiles of up to this many."""


class LoraMatrices(NamedTuple):
    """An adapter's update to one whole module, which is `b @ a`. The adapter's scaling is part of `b`."""

    a: torch.Tensor  # [rank, inputs]
    b: torch.Tensor  # [outputs, rank]


Adapter = dict[str, LoraMatrices]
"""Maps a module's name in the model's checkpoint to its update."""


class LayerLora(NamedTuple):
    """The updates to each matrix of a decoder layer. Experts have none."""

    qkv: Lora | None = None
    output: Lora | None = None
    gate_up: Lora | None = None
    down: Lora | None = None


def lora_bytes(config: ModelConfig, dtype: torch.dtype, slots: int, max_rank: int, ranks: int = 1) -> int:
    """Returns the memory that `LoraSlots` takes on each of `ranks` ranks."""
    matrices = (parts for layer in _layer_matrices(config, Projections(config, 0, ranks)) for parts in layer)
    widths = sum(config.hidden + part.shard_width for parts in matrices for part in parts)
    return slots * _padded(max_rank) * widths * dtype.itemsize


class LoraSlots:
    """One rank's part of up to `slots` adapters, numbered from 1. `config` is the whole model's.

    Where the ranks split a matrix's outputs, they split `b`, and where they split its inputs, `a`.
    """

    def __init__(
        self,
        config: ModelConfig,
        projections: Projections,
        dtype: torch.dtype,
        device: torch.device,
        *,
        slots: int,
        max_rank: int,
    ) -> None:
        self.slots = slots
        self.max_rank = max_rank
        self.layers: list[LayerLora] = []
        self._hidden = config.hidden
        self._dtype = dtype
        self._matrices: list[tuple[list[Projection], Lora]] = []
        for matrices in _layer_matrices(config, projections):
            loras = [self._allocate(parts, device) for parts in matrices]
            self.layers.append(LayerLora(*loras))
            self._matrices += zip(matrices, loras, strict=True)

    def check(self, adapter: Adapter) -> None:
        """Refuses an adapter that does not fit the model or a slot."""
        shapes = {part.module: part.module_shape(self._hidden) for parts, _ in self._matrices for part in parts}
        for module, (a, b) in adapter.items():
            if module not in shapes:
                raise StartupError(
                    f"the adapter changes {module:.200}, which is none of this model's attention or dense MLP matrices"
                )
            outputs, inputs = shapes[module]
            if a.shape[1:] != (inputs,) or b.shape != (outputs, len(a)):
                raise StartupError(
                    f"the adapter's matrices for {module} are {list(b.shape)} by {list(a.shape)}, but the model's is"
                    f" {[outputs, inputs]}, so it was trained for another model"
                )
            if len(a) > self.max_rank:
                raise StartupError(f"the adapter has rank {len(a)} in {module}, and the limit is {self.max_rank}")
            if not all(matrix.to(self._dtype).isfinite().all() for matrix in (a, b)):
                raise StartupError(f"the adapter has values in {module} that are not finite in {self._dtype}")

    def load(self, slot: int, adapter: Adapter) -> None:
        """Overwrites a slot with an adapter that has passed `check`. No pass may be running."""
        assert 1 <= slot <= self.slots
        for parts, lora in self._matrices:
            slot_a = lora.a[slot - 1].zero_()  # [parts, max_rank, inputs]
            slot_b = lora.b[slot - 1].zero_().split(list(lora.widths), dim=1)  # for each part, [max_rank, width]
            ranks = [len(adapter[part.module].a) if part.module in adapter else 0 for part in parts]
            lora.ranks[slot - 1] = torch.tensor(ranks)
            for part, rank, part_a, part_b in zip(parts, ranks, slot_a, slot_b, strict=True):
                if rank:
                    a, b = _shard(adapter[part.module], part)
                    part_a[:rank] = a
                    part_b[:rank] = b.T

    def _allocate(self, parts: list[Projection], device: torch.device) -> Lora:
        row_parallel = parts[0].axis == 1
        inputs = parts[0].shard_width if row_parallel else self._hidden
        widths = (self._hidden,) if row_parallel else tuple(part.shard_width for part in parts)
        max_rank = _padded(self.max_rank)
        return Lora(
            a=torch.zeros(self.slots, len(parts), max_rank, inputs, dtype=self._dtype, device=device),
            b=torch.zeros(self.slots, max_rank, sum(widths), dtype=self._dtype, device=device),
            ranks=torch.zeros(self.slots, len(parts), dtype=torch.int64, device=device),
            widths=widths,
        )


def _layer_matrices(config: ModelConfig, projections: Projections) -> Iterator[list[list[Projection]]]:
    """Yields, for each layer, the parts of its matrices in the order of `LayerLora`."""
    for index in range(config.layers):
        attention = f"model.layers.{index}.self_attn"
        matrices = [projections.qkv(attention), [projections.attention_output(attention)]]
        if not (config.experts and index in config.experts.layers):
            gate_up, down = projections.dense_mlp(f"model.layers.{index}.mlp")
            matrices += [gate_up, [down]]
        yield matrices


def _shard(matrices: LoraMatrices, part: Projection) -> LoraMatrices:
    whole = matrices.a if part.axis else matrices.b[part.outputs_in_module]
    shard = take_plain_shard(whole, part.axis, part.shard_start, part.shard_width)
    return matrices._replace(a=shard) if part.axis else matrices._replace(b=shard)


def _padded(rank: int) -> int:
    return -(-rank // _RANK_MULTIPLE) * _RANK_MULTIPLE
