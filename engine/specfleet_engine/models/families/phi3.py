"""Phi-3 and Phi-4: Llama with fused projections in its files. Some have LongRoPE, or turn only a part of each head."""

from typing import Any

from specfleet_engine.models.families.base import Family, window_in_every_layer
from specfleet_engine.models.rope import Rope, read_rope


def _read_ropes(hf_config: Any) -> list[Rope]:
    rope = read_rope(hf_config, rotary_share=hf_config.rope_parameters["partial_rotary_factor"])
    return [rope] * int(hf_config.num_hidden_layers)


PHI3 = Family(
    model_type="phi3",
    read_windows=window_in_every_layer,
    read_ropes=_read_ropes,
    fused_projections=True,
)
