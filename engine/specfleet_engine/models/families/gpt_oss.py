"""gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases and a clamped activation."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from specfleet_engine.kernels.interface import Activation
from specfleet_engine.kernels.quantised import Weight, stacked, take_rows, take_shard
from specfleet_engine.models.config import Experts, ModelConfig
from specfleet_engine.models.families.base import Family, window_by_layer_types, with_attention_bias
from specfleet_engine.models.layers import DenseMlp, Layer, LayerLoader, RoutedMlp
from specfleet_engine.models.llama import Llama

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
        down_bias = self.floats(f"{module}.experts.down_proj_bias", experts.count, hidden)
        mixture = self.mixture(mlps, experts)._replace(
            router_bias=self.floats(f"{module}.router.bias", experts.count),
            gate_up_bias=torch.cat([self._bias_shard(gate_up_bias[:, outputs]) for outputs in _GATE_AND_UP], dim=1),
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
    def _width(self) -> int:
        """An expert's width on one rank."""
        assert self._shard.experts
        return self._shard.experts.intermediate

    def _matrix_shard(self, weight: Weight, axis: int) -> Weight:
        return take_shard(weight, axis, self._rank * self._width, self._width) if self._shard.ranks > 1 else weight

    def _bias_shard(self, biases: torch.Tensor) -> torch.Tensor:
        padded = functional.pad(biases, (0, self._shard.ranks * self._width - biases.shape[1]))
        return padded.narrow(1, self._rank * self._width, self._width)


class GptOss(Llama):
    loader_class = _Loader


def _read_experts(hf_config: Any) -> Experts:
    return Experts(
        count=hf_config.num_local_experts,
        chosen=hf_config.num_experts_per_tok,
        intermediate=hf_config.intermediate_size,
        normalised=True,
        layers=tuple(range(hf_config.num_hidden_layers)),
    )


def _read_rest(config: ModelConfig, hf_config: Any) -> ModelConfig:
    slope = float(getattr(hf_config, "swiglu_alpha", 1.702))
    limit = float(getattr(hf_config, "swiglu_limit", 7.0))
    if not (math.isfinite(slope) and limit > 0):
        raise ValueError(f"swiglu_alpha cannot be {slope} with a swiglu_limit of {limit}")
    # The published config.json names no dtype, and the weights beside the experts are bfloat16.
    dtype = config.dtype if hf_config.dtype else torch.bfloat16
    activation = Activation(slope, limit=limit, up_offset=1.0)
    return replace(with_attention_bias(config, hf_config), activation=activation, dtype=dtype)


GPT_OSS = Family(
    model_type="gpt_oss",
    model_class=GptOss,
    required_fields={"hidden_act": "silu"},
    read_windows=window_by_layer_types,
    read_experts=_read_experts,
    read_rest=_read_rest,
)
