"""Mixtral: Mistral with a mixture of experts in every layer."""

from dataclasses import replace
from typing import Any

from specfleet_engine.models.config import Experts
from specfleet_engine.models.families.base import Family, experts_in_every_layer, window_in_every_layer


def _read_experts(hf_config: Any) -> Experts:
    return replace(experts_in_every_layer(hf_config), module_name="block_sparse_moe", matrix_names=("w1", "w3", "w2"))


MIXTRAL = Family(
    model_type="mixtral",
    read_windows=window_in_every_layer,
    read_experts=_read_experts,
    eviction_cuts_to_window=True,
)
