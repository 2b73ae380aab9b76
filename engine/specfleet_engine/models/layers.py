"""Reads a model's layers, and has a back end pack them."""

from typing import NamedTuple

import torch

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.quantization.storage import AT_LOAD
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.interface import Kernels, Matrix, ProcessGroup
from specfleet_engine.kernels.quantised import Quantised, Weight, stacked
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.hf_config import MLP_NAMES, expert_names


class Layer(NamedTuple):
    attention_norm: torch.Tensor
    qkv: Matrix
    output: Matrix
    mlp_norm: torch.Tensor
    gate_up: Matrix
    down: Matrix
    head_norms: torch.Tensor | None = None
    router: Matrix | None = None
    """With one, `gate_up` and `down` are stacks of experts."""
    qkv_bias: torch.Tensor | None = None


class Reader:
    """Reads one rank's weights under the names that published checkpoints give them."""

    def __init__(
        self,
        whole: ModelConfig,
        own: ModelConfig,
        weights: Weights,
        kernels: Kernels,
        int8: bool,
        process_group: ProcessGroup | None,
    ) -> None:
        self._whole, self._own, self._weights, self._kernels, self._int8 = whole, own, weights, kernels, int8
        self._rank = process_group.rank if process_group else 0

    def norm(self, name: str, size: int) -> torch.Tensor:
        return self._weights.read(f"{name}.weight", size).to(self._kernels.device, torch.float32)

    def part(self, name: str, whole: int, own: int, axis: int = 0, place: int | None = None) -> Weight:
        """`own` of a matrix's `whole` outputs, or with the axis 1, of its inputs."""
        shape = (self._whole.hidden, whole) if axis else (whole, self._whole.hidden)
        start = own * (self._rank if place is None else place)
        if self._whole.comes_quantised and (coded := self._weights.read_quantised(name, *shape)):
            return coded if self._own.ranks == 1 else coded.part(axis, start, own)
        if self._own.ranks == 1:
            return self._weights.read(f"{name}.weight", *shape)
        return self._weights.read_part(f"{name}.weight", shape, axis, start, own)

    def pack(self, weight: Weight, gated: bool = False) -> Matrix:
        """A matrix of a layer."""
        if isinstance(weight, Quantised):
            if weight.order is not None and self._whole.experts:
                raise StartupError("weights in activation order (desc_act) are not supported in a model with experts")
        elif self._whole.storage and not self._whole.comes_quantised:
            weight = AT_LOAD[self._whole.storage.method][1](weight.to(self._kernels.device))
        return self._kernels.pack(weight, int8=self._int8, gated=gated)

    def layer(self, index: int) -> Layer:
        whole, own, name = self._whole, self._own, f"model.layers.{index}"
        queries = whole.heads * whole.head_dim, own.heads * own.head_dim
        keys = whole.kv_heads * whole.head_dim, own.kv_heads * own.head_dim
        place = self._rank * whole.kv_heads // (own.ranks * own.kv_heads)
        attention_norm = self.norm(f"{name}.input_layernorm", whole.hidden)
        parts = [self.part(f"{name}.self_attn.q_proj", *queries)]
        parts += [self.part(f"{name}.self_attn.{kind}_proj", *keys, place=place) for kind in "kv"]
        qkv = self.pack(stacked(parts))
        output = self.pack(self.part(f"{name}.self_attn.o_proj", *queries, axis=1))
        mlp_norm = self.norm(f"{name}.post_attention_layernorm", whole.hidden)
        router, head_norms, bias = None, None, None
        if whole.experts and own.experts and index in whole.experts.layers:
            block, names = expert_names(whole)
            count, widths = whole.experts.count, (whole.experts.intermediate, own.experts.intermediate)
            router = self._kernels.pack(
                self._weights.read(f"{name}.{block}.gate.weight", count, whole.hidden), int8=False
            )
            experts = [self._mlp(f"{name}.{block}.experts.{expert}", names, *widths) for expert in range(count)]
            gate_up, down = (self._kernels.stack(list(matrices)) for matrices in zip(*experts, strict=True))
        else:
            gate_up, down = self.mlp(f"{name}.mlp")
        if whole.family.startswith("qwen3"):
            query, key = (self.norm(f"{name}.self_attn.{kind}_norm", whole.head_dim) for kind in "qk")
            head_norms = torch.stack([query] * own.heads + [key] * own.kv_heads)
        if whole.family == "qwen2":
            biases = [self._bias(f"{name}.self_attn.q_proj", *queries, self._rank)]
            biases += [self._bias(f"{name}.self_attn.{kind}_proj", *keys, place) for kind in "kv"]
            bias = torch.cat(biases).to(self._kernels.device, torch.float32)
        return Layer(attention_norm, qkv, output, mlp_norm, gate_up, down, head_norms, router, bias)

    def mlp(self, name: str) -> tuple[Matrix, Matrix]:
        """A dense one."""
        return self._mlp(name, MLP_NAMES, self._whole.intermediate, self._own.intermediate)

    def _bias(self, name: str, whole: int, own: int, place: int) -> torch.Tensor:
        return self._weights.read(f"{name}.bias", whole).narrow(0, own * place, own)

    def _mlp(self, prefix: str, names: tuple[str, str, str], whole: int, own: int) -> tuple[Matrix, Matrix]:
        gate_up = stacked([self.part(f"{prefix}.{name}", whole, own) for name in names[:2]])
        return self.pack(gate_up, gated=True), self.pack(self.part(f"{prefix}.{names[2]}", whole, own, axis=1))
