"""The Llama forward pass."""

from typing import NamedTuple

import torch

from specfleet_engine.kernels.interface import Kernels, Matrix, Ops, Rows
from specfleet_engine.models.checkpoint import Weights
from specfleet_engine.models.config import ModelConfig


class Layer(NamedTuple):
    attention_norm: torch.Tensor
    qkv: Matrix
    output: Matrix
    mlp_norm: torch.Tensor
    gate_up: Matrix
    down: Matrix


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels, int8: bool = False) -> None:
        hidden, inner = config.hidden, config.intermediate
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

        def norm(name: str) -> torch.Tensor:
            return weights.read(f"{name}.weight", hidden).to(kernels.device, torch.float32)

        def fuse(prefix: str, inputs: int, gated: bool = False, **outputs: int) -> Matrix:
            parts = [weights.read(f"{prefix}.{name}_proj.weight", size, inputs) for name, size in outputs.items()]
            return kernels.pack(torch.cat(parts), int8=int8, gated=gated)

        self.config = config
        self.matrix_bytes = config.matrix_weights * (1 if int8 else weights.dtype.itemsize)
        self.table = weights.read("model.embed_tokens.weight", config.vocabulary, hidden).to(kernels.device)
        self.head = kernels.pack(
            self.table if config.tied else weights.read("lm_head.weight", config.vocabulary, hidden), int8=int8
        )
        self.final_norm = norm("model.norm")
        self.layers = [
            Layer(
                attention_norm=norm(f"{layer}.input_layernorm"),
                qkv=fuse(f"{layer}.self_attn", hidden, q=queries, k=keys, v=keys),
                output=fuse(f"{layer}.self_attn", queries, o=hidden),
                mlp_norm=norm(f"{layer}.post_attention_layernorm"),
                gate_up=fuse(f"{layer}.mlp", hidden, gated=True, gate=inner, up=inner),
                down=fuse(f"{layer}.mlp", inner, down=hidden),
            )
            for layer in (f"model.layers.{index}" for index in range(config.layers))
        ]

    def __call__(self, ops: Ops[Rows]) -> Rows:
        epsilon = self.config.epsilon
        x = ops.embed(self.table)  # [tokens, hidden]
        for index, layer in enumerate(self.layers):
            mixed = ops.attend(ops.linear(ops.norm(x, layer.attention_norm, epsilon), layer.qkv), index)
            if layer is self.layers[-1]:  # the other tokens were needed only for their keys and values
                x, mixed = ops.select(x), ops.select(mixed)
            x = ops.linear(mixed, layer.output, add_to=x)
            x = ops.linear(ops.gated(ops.norm(x, layer.mlp_norm, epsilon), layer.gate_up), layer.down, add_to=x)
        return ops.linear(ops.norm(x, self.final_norm, epsilon), self.head)  # [scored, vocabulary]
