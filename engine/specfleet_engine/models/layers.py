"""Loads a model's decoder layers from a checkpoint, and has a back end pack their matrices."""

from typing import NamedTuple

import torch

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.quantization.storage import AT_LOAD
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.interface import Kernels, Matrix
from specfleet_engine.kernels.quantised import Quantised, Weight, stacked
from specfleet_engine.models.config import MLP_NAMES, Experts, ModelConfig


class Layer(NamedTuple):
    """One rank's weights of a decoder layer."""

    attention_norm: torch.Tensor
    qkv: Matrix
    output: Matrix
    mlp_norm: torch.Tensor
    gate_up: Matrix
    down: Matrix
    head_norms: torch.Tensor | None = None  # [heads + kv_heads, head_dim]
    router: Matrix | None = None
    """With a router, `gate_up` and `down` are stacks with one matrix for each expert."""
    qkv_bias: torch.Tensor | None = None  # [(heads + 2 * kv_heads) * head_dim]


class _Projection(NamedTuple):
    """Which outputs of a query, key or value projection one rank holds."""

    module: str
    full_size: int
    shard_size: int
    shard_index: int


class LayerLoader:
    """Reads one rank's shard of the weights, under the names that published checkpoints give them.

    `Weights` hashes tensors into the fingerprint as they are read, so the order of the reads must not change.
    """

    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, *, int8: bool, rank: int = 0, ranks: int = 1
    ) -> None:
        self._full = config
        self._shard = config.shard(ranks)
        self._weights = weights
        self._kernels = kernels
        self._int8 = int8
        self._rank = rank

    def norm(self, module: str, size: int) -> torch.Tensor:
        return self._weights.read(f"{module}.weight", size).to(self._kernels.device, torch.float32)

    def matrix(
        self, module: str, full_size: int, shard_size: int, *, axis: int = 0, shard_index: int | None = None
    ) -> Weight:
        """Reads one shard of a matrix whose other side is the hidden size.

        Axis 0 splits the outputs (column parallel), and axis 1 the inputs (row parallel). By default the shard's
        index is the rank.
        """
        shape = (self._full.hidden, full_size) if axis else (full_size, self._full.hidden)
        start = shard_size * (self._rank if shard_index is None else shard_index)
        is_split = self._shard.ranks > 1
        quantised = self._weights.read_quantised(module, *shape) if self._full.comes_quantised else None
        if quantised:
            return quantised.part(axis, start, shard_size) if is_split else quantised
        if is_split:
            return self._weights.read_part(f"{module}.weight", shape, axis=axis, start=start, size=shard_size)
        return self._weights.read(f"{module}.weight", *shape)

    def pack(self, weight: Weight, gated: bool = False) -> Matrix:
        """Converts a layer's matrix to the back end's layout, after quantising it if the settings ask for that."""
        if isinstance(weight, Quantised):
            if weight.order is not None and self._full.experts:
                raise StartupError("weights in activation order (desc_act) are not supported in a model with experts")
        elif self._full.storage and not self._full.comes_quantised:
            _, quantise = AT_LOAD[self._full.storage.method]
            weight = quantise(weight.to(self._kernels.device))
        return self._kernels.pack(weight, int8=self._int8, gated=gated)

    def layer(self, index: int) -> Layer:
        config = self._full
        name = f"model.layers.{index}"
        attention_norm = self.norm(f"{name}.input_layernorm", config.hidden)
        qkv = self.qkv(f"{name}.self_attn")
        output = self.attention_output(f"{name}.self_attn")
        mlp_norm = self.norm(f"{name}.post_attention_layernorm", config.hidden)
        if config.experts and index in config.experts.layers:
            router, gate_up, down = self._mixture(f"{name}.{config.experts.module_name}", config.experts)
        else:
            router = None
            gate_up, down = self.dense_mlp(f"{name}.mlp")
        return Layer(
            attention_norm=attention_norm,
            qkv=qkv,
            output=output,
            mlp_norm=mlp_norm,
            gate_up=gate_up,
            down=down,
            head_norms=self._head_norms(f"{name}.self_attn") if config.qk_norm else None,
            router=router,
            qkv_bias=self._qkv_bias(f"{name}.self_attn") if config.qkv_bias else None,
        )

    def qkv(self, attention: str) -> Matrix:
        """Reads the query, key and value projections of an attention module as one fused matrix."""
        parts = [
            self.matrix(module, full_size, shard_size, shard_index=shard_index)
            for module, full_size, shard_size, shard_index in self._projections(attention)
        ]
        return self.pack(stacked(parts))

    def attention_output(self, attention: str) -> Matrix:
        queries = self._projections(attention)[0]
        return self.pack(self.matrix(f"{attention}.o_proj", queries.full_size, queries.shard_size, axis=1))

    def dense_mlp(self, module: str) -> tuple[Matrix, Matrix]:
        """Reads the fused gate and up matrix, and the down matrix."""
        return self._mlp(module, MLP_NAMES, self._full.intermediate, self._shard.intermediate)

    def _projections(self, attention: str) -> list[_Projection]:
        full = self._full
        shard = self._shard
        kv_size = full.kv_heads * full.head_dim
        kv_shard_size = shard.kv_heads * full.head_dim
        # With more ranks than KV heads, neighbouring ranks hold the same one.
        kv_index = self._rank * full.kv_heads // (shard.ranks * shard.kv_heads)
        return [
            _Projection(f"{attention}.q_proj", full.heads * full.head_dim, shard.heads * full.head_dim, self._rank),
            _Projection(f"{attention}.k_proj", kv_size, kv_shard_size, kv_index),
            _Projection(f"{attention}.v_proj", kv_size, kv_shard_size, kv_index),
        ]

    def _head_norms(self, attention: str) -> torch.Tensor:
        query_norm = self.norm(f"{attention}.q_norm", self._full.head_dim)
        key_norm = self.norm(f"{attention}.k_norm", self._full.head_dim)
        return torch.stack([query_norm] * self._shard.heads + [key_norm] * self._shard.kv_heads)

    def _qkv_bias(self, attention: str) -> torch.Tensor:
        biases = [
            self._weights.read(f"{module}.bias", full_size).narrow(0, shard_size * shard_index, shard_size)
            for module, full_size, shard_size, shard_index in self._projections(attention)
        ]
        return torch.cat(biases).to(self._kernels.device, torch.float32)

    def _mixture(self, module: str, experts: Experts) -> tuple[Matrix, Matrix, Matrix]:
        """Reads the router, the stack of gate and up matrices, and the stack of down matrices."""
        assert self._shard.experts
        shard_size = self._shard.experts.intermediate
        router_weight = self._weights.read(f"{module}.gate.weight", experts.count, self._full.hidden)
        router = self._kernels.pack(router_weight, int8=False)
        mlps = [
            self._mlp(f"{module}.experts.{expert}", experts.matrix_names, experts.intermediate, shard_size)
            for expert in range(experts.count)
        ]
        gate_ups = self._kernels.stack([gate_up for gate_up, _ in mlps])
        downs = self._kernels.stack([down for _, down in mlps])
        return router, gate_ups, downs

    def _mlp(self, module: str, names: tuple[str, str, str], full_size: int, shard_size: int) -> tuple[Matrix, Matrix]:
        gate, up, down = names
        gate_up = stacked([self.matrix(f"{module}.{name}", full_size, shard_size) for name in (gate, up)])
        packed_gate_up = self.pack(gate_up, gated=True)
        return packed_gate_up, self.pack(self.matrix(f"{module}.{down}", full_size, shard_size, axis=1))
