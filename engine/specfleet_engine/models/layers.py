"""Loads a model's decoder layers from a checkpoint, and has a back end pack their matrices."""

from typing import NamedTuple

import torch

from specfleet_engine.checkpoint.quantization.storage import AT_LOAD
from specfleet_engine.checkpoint.unsupported import UnsupportedModel
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.interface import Kernels, Matrix, Mixture
from specfleet_engine.kernels.quantised import Quantised, Weight, stacked, take_rows, take_shard
from specfleet_engine.models.config import Experts, ModelConfig
from specfleet_engine.models.lora import LayerLora
from specfleet_engine.models.projections import Projection, Projections


class Norms(NamedTuple):
    """The weights of the RMS norms around attention, or around an MLP. Each is [hidden]."""

    before: torch.Tensor | None
    after: torch.Tensor | None = None
    """Applies to the output, before it is added to the residual."""


class DenseMlp(NamedTuple):
    gate_up: Matrix
    down: Matrix


class RoutedMlp(NamedTuple):
    """A mixture of experts."""

    router: Matrix
    mixture: Mixture


class Layer(NamedTuple):
    """One rank's weights of a decoder layer."""

    attention_norms: Norms
    qkv: Matrix
    output: Matrix
    mlp_norms: Norms
    mlp: DenseMlp | RoutedMlp
    head_norms: torch.Tensor | None = None  # [heads + kv_heads, head_dim]
    qk_norm: torch.Tensor | None = None  # [(heads + kv_heads) * head_dim]: norms over all heads at once
    qkv_bias: torch.Tensor | None = None  # [(heads + 2 * kv_heads) * head_dim]
    output_bias: torch.Tensor | None = None  # [hidden]
    sinks: torch.Tensor | None = None  # [heads]
    lora: LayerLora = LayerLora()


class LayerLoader:
    """Reads one rank's shard of the weights, under Llama's names. A family whose layers differ overrides a method.

    `Weights` hashes tensors into the fingerprint as they are read, so the order of the reads must not change.
    """

    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, *, int8: bool, rank: int = 0, ranks: int = 1
    ) -> None:
        self.projections = Projections(config, rank, ranks)
        self._full = config
        self._shard = config.shard(ranks)
        self._weights = weights
        self._kernels = kernels
        self._int8 = int8
        self._rank = rank

    def layer(self, index: int) -> Layer:
        config = self._full
        name = f"model.layers.{index}"
        attention = f"{name}.self_attn"
        return Layer(
            attention_norms=self.attention_norms(name),
            qkv=self.qkv(attention),
            output=self.attention_output(attention),
            mlp_norms=self.mlp_norms(name),
            mlp=self._mlp(name, index),
            head_norms=self.head_norms(attention) if config.qk_norm else None,
            qkv_bias=self.qkv_bias(attention) if config.qkv_bias else None,
            output_bias=self.floats(f"{attention}.o_proj.bias", config.hidden) if config.output_bias else None,
        )

    def attention_norms(self, layer: str) -> Norms:
        return Norms(self.norm(f"{layer}.input_layernorm", self._full.hidden))

    def mlp_norms(self, layer: str) -> Norms:
        return Norms(self.norm(f"{layer}.post_attention_layernorm", self._full.hidden))

    def norm(self, module: str, size: int) -> torch.Tensor:
        return self.floats(f"{module}.weight", size)

    def floats(self, name: str, *shape: int) -> torch.Tensor:
        """Reads a small tensor, which every back end takes in float32."""
        return self._weights.read(name, *shape).to(self._kernels.device, torch.float32)

    def qkv(self, attention: str) -> Matrix:
        """Reads the query, key and value projections of an attention module as one fused matrix."""
        return self.pack(self._read_stacked(self.projections.qkv(attention)))

    def attention_output(self, attention: str) -> Matrix:
        return self.pack(self.read(self.projections.attention_output(attention)))

    def head_norms(self, attention: str) -> torch.Tensor:
        """Reads the norm of each query and key head, as [heads + kv_heads, head_dim]."""
        query_norm = self.norm(f"{attention}.q_norm", self._full.head_dim) * self._full.query_scale
        key_norm = self.norm(f"{attention}.k_norm", self._full.head_dim)
        return torch.stack([query_norm] * self._shard.heads + [key_norm] * self._shard.kv_heads)

    def qkv_bias(self, attention: str) -> torch.Tensor:
        parts = self.projections.qkv(attention)
        return torch.cat([self.shard_of(f"{part.module}.bias", part) for part in parts])

    def shard_of(self, name: str, projection: Projection) -> torch.Tensor:
        """Reads this rank's part of a vector that has a value for each output of a projection."""
        return self.floats(name, projection.width).narrow(0, projection.shard_start, projection.shard_width)

    def dense_mlp(self, module: str) -> DenseMlp:
        return self._read_mlp(*self.projections.dense_mlp(module))

    def routed_mlp(self, module: str, experts: Experts) -> RoutedMlp:
        router_weight = self._weights.read(f"{module}.gate.weight", experts.count, self._full.hidden)
        router = self._kernels.pack(router_weight, int8=False)
        mlps = [self._read_mlp(*self.projections.expert(module, expert)) for expert in range(experts.count)]
        return RoutedMlp(router, self.mixture(mlps, experts))

    def mixture(self, mlps: list[DenseMlp], experts: Experts) -> Mixture:
        return Mixture(
            gate_up=self._kernels.stack([mlp.gate_up for mlp in mlps]),
            down=self._kernels.stack([mlp.down for mlp in mlps]),
            experts=experts.count,
            chosen=experts.chosen,
            normalised=experts.normalised,
            activation=self._full.activation,
        )

    def matrix(self, module: str, full_size: int, shard_size: int, *, axis: int = 0) -> Weight:
        """Reads this rank's shard of a matrix whose other side is the hidden size. See `Projection`."""
        return self.read(self.projections.split(module, full_size, shard_size, axis))

    def read(self, projection: Projection) -> Weight:
        """Reads this rank's shard of a projection that has a module to itself."""
        module, _, size, start, axis, _ = projection
        shape = projection.module_shape(self._full.hidden)
        quantised = self._read_quantised(module, shape)
        if quantised:
            return self._take_part(quantised, projection)
        if self._shard.ranks > 1:
            return self._weights.read_part(f"{module}.weight", shape, axis=axis, start=start, size=size)
        return self._weights.read(f"{module}.weight", *shape)

    def pack(self, weight: Weight, gated: bool = False) -> Matrix:
        """Converts a layer's matrix to the back end's layout, after quantising it if the settings ask for that."""
        if isinstance(weight, Quantised):
            if weight.order is not None and self._full.experts:
                raise UnsupportedModel(
                    "weights in activation order (desc_act) are not supported in a model with experts"
                )
        elif self._full.storage and not self._full.comes_quantised:
            _, quantise = AT_LOAD[self._full.storage.method]
            weight = quantise(weight.to(self._kernels.device))
        return self._kernels.pack(weight, int8=self._int8, gated=gated)

    def _mlp(self, layer: str, index: int) -> DenseMlp | RoutedMlp:
        experts = self._full.experts
        if experts and index in experts.layers:
            return self.routed_mlp(f"{layer}.{experts.module_name}", experts)
        return self.dense_mlp(f"{layer}.mlp")

    def _read_mlp(self, gate_up: list[Projection], down: Projection) -> DenseMlp:
        packed_gate_up = self.pack(self._read_stacked(gate_up), gated=True)
        return DenseMlp(packed_gate_up, self.pack(self.read(down)))

    def _read_stacked(self, parts: list[Projection]) -> Weight:
        """Reads this rank's shards of several projections as one matrix. A module that holds them all is read once."""
        if not parts[0].fused:
            return stacked([self.read(part) for part in parts])
        module = parts[0].module
        shape = parts[0].module_shape(self._full.hidden)
        whole = self._read_quantised(module, shape) or self._weights.read(f"{module}.weight", *shape)
        return stacked([self._take_part(take_rows(whole, part.outputs_in_module), part) for part in parts])

    def _read_quantised(self, module: str, shape: tuple[int, int]) -> Quantised | None:
        return self._weights.read_quantised(module, *shape) if self._full.comes_quantised else None

    def _take_part(self, weight: Weight, projection: Projection) -> Weight:
        """Returns this rank's shard of a whole projection."""
        if self._shard.ranks == 1:
            return weight
        return take_shard(weight, projection.axis, projection.shard_start, projection.shard_width)
