"""What a model family declares, and the config readers that several families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from specfleet_engine.models.config import Experts
from specfleet_engine.models.llama import Llama


@dataclass(frozen=True)
class Family:
    """One `model_type`: how to read its configuration, which weights it has, and which class runs it.

    The readers take the configuration object of transformers, and raise `ValueError` for what is not supported.
    """

    model_type: str
    model_class: type[Llama]
    """Loads the weights and runs the forward pass."""
    required_fields: Mapping[str, object] = field(
        default_factory=lambda: {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
    )
    """Fields of config.json that must be absent or have this value."""
    read_window: Callable[[Any], int | None] | None = None
    """Reads the sliding window, in tokens."""
    read_experts: Callable[[Any], Experts] | None = None
    """Reads the shape and the weight names of the mixture-of-experts layers."""
    qkv_bias: bool = False
    """Whether `q_proj`, `k_proj` and `v_proj` have a `bias`."""
    qk_norm: bool = False
    """Whether attention has `q_norm` and `k_norm`, an RMS norm over each query and key head."""
    eviction_cuts_to_window: bool = False
    """Whether KV eviction lowers the default maximum length to the sliding window, instead of being refused."""


def window_in_every_layer(hf_config: Any) -> int | None:
    """Reads `sliding_window`. A window as long as the model's context never slides, and so counts as none."""
    window: int | None = hf_config.sliding_window
    if not window or window >= hf_config.max_position_embeddings:
        return None
    return window


def window_by_layer_types(hf_config: Any) -> int | None:
    """Reads `sliding_window` for a family in which `layer_types` says which layers use it."""
    window = window_in_every_layer(hf_config)
    if window is None:
        return None
    kinds = set(getattr(hf_config, "layer_types", None) or ["sliding_attention"])
    if kinds not in ({"sliding_attention"}, {"full_attention"}):
        raise ValueError(
            f"its layers have {' and '.join(sorted(kinds))}; a sliding window is supported in every layer or in none"
        )
    return window if "sliding_attention" in kinds else None
