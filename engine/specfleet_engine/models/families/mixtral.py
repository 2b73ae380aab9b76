"""Mixtral: Mistral with a mixture of experts in every layer."""

from typing import Any

from specfleet_engine.models.config import Experts
from specfleet_engine.models.families.base import Family, window_in_every_layer
from specfleet_engine.models.llama import Llama


def _read_experts(hf_config: Any) -> Experts:
    return Experts(
        count=hf_config.num_local_experts,
        chosen=hf_config.num_experts_per_tok,
        intermediate=hf_config.intermediate_size,
        normalised=True,
        layers=tuple(range(hf_config.num_hidden_layers)),
        module_name="block_sparse_moe",
        matrix_names=("w1", "w3", "w2"),
    )


MIXTRAL = Family(
    model_type="mixtral",
    model_class=Llama,
    read_windows=window_in_every_layer,
    read_experts=_read_experts,
    eviction_cuts_to_window=True,
)
