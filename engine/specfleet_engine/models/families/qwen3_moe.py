"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers."""

from typing import Any

from specfleet_engine.models.config import Experts
from specfleet_engine.models.families.base import Family, window_in_every_layer


def _read_experts(hf_config: Any) -> Experts:
    layers = tuple(
        index
        for index in range(hf_config.num_hidden_layers)
        if index not in hf_config.mlp_only_layers and (index + 1) % hf_config.decoder_sparse_step == 0
    )
    return Experts(
        count=hf_config.num_experts,
        chosen=hf_config.num_experts_per_tok,
        intermediate=hf_config.moe_intermediate_size,
        normalised=hf_config.norm_topk_prob,
        layers=layers,
    )


QWEN3_MOE = Family(
    model_type="qwen3_moe",
    read_windows=window_in_every_layer,
    read_experts=_read_experts,
    qk_norm=True,
)
