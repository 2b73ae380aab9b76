"""gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases and a clamped activation."""

import math
from dataclasses import replace
from typing import Any

import torch

from specfleet_engine.kernels.interface import Activation
from specfleet_engine.kernels.quantised import Weight, stacked, take_plain_shard, take_rows, take_shard
from specfleet_engine.models.config import Experts, ModelConfig
from specfleet_engine.models.families.base import (
    Family,
    experts_in_every_layer,
    window_by_layer_types,
    with_attention_bias,
)
from specfleet_engine.models.layers import DenseMlp, Layer, LayerLoader, RoutedMlp

_GATE_AND_UP = (slice(0, None, 2), slice(1, None, 2))
"""The checkpoint interleaves the outputs of the gate and up projections."""


class _Loader(LayerLoader):
    def layer(self, index: int) -> Layer:
        sinks = self.floats(f"model.layers.{index}.self_attn.sinks", self._full.heads)
        return super().layer(index)._replace(sinks=sinks.split(self._shard.heads)[self._rank].clone())

    def routed_mlp(self, module: str, experts: Experts) -> RoutedMlp:
        hidden = self._full.hidden
        router = self._kernels.pack(self._weights.read(f"{module}.router.weight", experts.count, hidden), int8=False)
        mlps = [self._expert(module, experts, expert) for expert in range(experts.count)]
        gate_up_bias = self.floats(f"{module}.experts.gate_up_proj_bias", experts.count, 2 * experts.intermediate)
        bias_shards = [take_plain_shard(gate_up_bias[:, outputs], 1, *self._span) for outputs in _GATE_AND_UP]
        down_bias = self.floats(f"{module}.experts.down_proj_bias", experts.count, hidden)
        mixture = self.mixture(mlps, experts)._replace(
            router_bias=self.floats(f"{module}.router.bias", experts.count),
            gate_up_bias=torch.cat(bias_shards, dim=1),
            down_bias=down_bias if self._rank == 0 else None,  # The ranks' outputs are added up.
        )
        return RoutedMlp(router, mixture)

    def _expert(self, module: str, experts: Experts, expert: int) -> DenseMlp:
        def read(name: str, outputs: int, inputs: int) -> Weight:
            stack = f"{module}.experts.{name}"
            return self._weights.read_expert(stack, expert, experts=experts.count, outputs=outputs, inputs=inputs)

        interleaved = read("gate_up_proj", 2 * experts.intermediate, self._full.hidden)
        gate_up = stacked([self._matrix_shard(take_rows(interleaved, outputs), 0) for outputs in _GATE_AND_UP])
        down = self._matrix_shard(read("down_proj", self._full.hidden, experts.intermediate), 1)
        return DenseMlp(self.pack(gate_up, gated=True), self.pack(down))

    @property
    def _span(self) -> tuple[int, int]:
        """The start and the size of this rank's part of an expert's width."""
        assert self._shard.experts
        width = self._shard.experts.intermediate
        return self._rank * width, width

    def _matrix_shard(self, weight: Weight, axis: int) -> Weight:
        return take_shard(weight, axis, *self._span) if self._shard.ranks > 1 else weight


def _read_rest(config: ModelConfig, hf_config: Any) -> ModelConfig:
    slope = float(getattr(hf_config, "swiglu_alpha", 1.702))
    limit = float(getattr(hf_config, "swiglu_limit", 7.0))
    if not (math.isfinite(slope) and limit > 0):
        raise ValueError(f"swiglu_alpha cannot be {slope} with a swiglu_limit of {limit}")
    activation = Activation(slope, limit=limit, up_offset=1.0)
    return replace(with_attention_bias(config, hf_config), activation=activation)


GPT_OSS = Family(
    model_type="gpt_oss",
    loader_class=_Loader,
    # The published config.json names no dtype, and the weights beside the experts are bfloat16.
    dtypes=(torch.bfloat16, torch.float16, torch.float32),
    required_fields={"hidden_act": "silu"},
    read_windows=window_by_layer_types,
    read_experts=experts_in_every_layer,
    read_rest=_read_rest,
)
