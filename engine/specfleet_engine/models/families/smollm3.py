"""SmolLM3: Llama in which some layers, usually every fourth, have no position embedding."""

from typing import Any

from specfleet_engine.models.families.base import Family, window_by_layer_types
from specfleet_engine.models.rope import Rope, read_rope


def _read_ropes(hf_config: Any) -> list[Rope]:
    rope = read_rope(hf_config)
    # Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE.
    has_rope = [hf_config.no_rope_layers[layer] for layer in range(hf_config.num_hidden_layers)]
    return [rope if rotates else rope.without_rotation() for rotates in has_rope]


SMOLLM3 = Family(model_type="smollm3", read_windows=window_by_layer_types, read_ropes=_read_ropes)
