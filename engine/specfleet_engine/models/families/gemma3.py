"""Gemma 3's text model: norms on both sides of each block, GELU, and sliding layers that have a RoPE of their own."""

import math
from dataclasses import replace
from typing import Any

import torch

from specfleet_engine.kernels.interface import GELU_TANH
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.families.base import Family, window_by_layer_types
from specfleet_engine.models.layers import LayerLoader, Norms
from specfleet_engine.models.llama import Llama
from specfleet_engine.models.rope import Rope, read_rope


class _Loader(LayerLoader):
    def attention_norms(self, layer: str) -> Norms:
        return self._norms(f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm")

    def mlp_norms(self, layer: str) -> Norms:
        return self._norms(f"{layer}.pre_feedforward_layernorm", f"{layer}.post_feedforward_layernorm")

    def norm(self, module: str, size: int) -> torch.Tensor:
        return self._weights.read_offset_norm(f"{module}.weight", size).to(self._kernels.device)

    def _norms(self, before: str, after: str) -> Norms:
        return Norms(self.norm(before, self._full.hidden), self.norm(after, self._full.hidden))


class Gemma3(Llama):
    def scale_embeddings(self, table: torch.Tensor) -> torch.Tensor:
        return table * torch.tensor(math.sqrt(self.config.hidden), dtype=table.dtype)  # rounded as in training


def _read_ropes(hf_config: Any) -> list[Rope]:
    ropes = {kind: read_rope(hf_config, kind) for kind in set(hf_config.layer_types)}
    return [ropes[kind] for kind in hf_config.layer_types]


def _read_rest(config: ModelConfig, hf_config: Any) -> ModelConfig:
    query_scale = math.sqrt(config.head_dim / hf_config.query_pre_attn_scalar)
    return replace(config, activation=GELU_TANH, query_scale=query_scale)


GEMMA3_TEXT = Family(
    model_type="gemma3_text",
    model_class=Gemma3,
    loader_class=_Loader,
    dtypes=(torch.bfloat16, torch.float32),
    required_fields={
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    read_windows=window_by_layer_types,
    read_ropes=_read_ropes,
    read_rest=_read_rest,
    qk_norm=True,
)
GEMMA3 = replace(GEMMA3_TEXT, model_type="gemma3")
"""The multimodal checkpoints, whose text model is described by `text_config`. Their vision tower is not read."""
