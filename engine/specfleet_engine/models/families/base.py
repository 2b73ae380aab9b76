"""What a model family declares, and the config readers that several families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from specfleet_engine.checkpoint.unsupported import UnsupportedModel
from specfleet_engine.models.config import Experts, ModelConfig
from specfleet_engine.models.layers import LayerLoader
from specfleet_engine.models.llama import Llama
from specfleet_engine.models.rope import Rope, read_rope

Windows = list[int | None]
"""Each layer's sliding window, in tokens."""


def same_rope(hf_config: Any) -> list[Rope]:
    """Reads the RoPE of a model that has the same in every layer."""
    return [read_rope(hf_config)] * int(hf_config.num_hidden_layers)


def no_windows(hf_config: Any) -> Windows:
    return [None] * int(hf_config.num_hidden_layers)


def window_in_every_layer(hf_config: Any) -> Windows:
    """Reads `sliding_window`. A window as long as the model's context never slides, and so counts as none."""
    window: int | None = hf_config.sliding_window
    if not window or window >= hf_config.max_position_embeddings:
        return no_windows(hf_config)
    return [window] * int(hf_config.num_hidden_layers)


def window_by_layer_types(hf_config: Any) -> Windows:
    """Reads `sliding_window` for a family in which `layer_types` says which layers use it."""
    windows = window_in_every_layer(hf_config)
    kinds = getattr(hf_config, "layer_types", None) or ["sliding_attention"] * len(windows)
    unknown = [kind for kind in kinds if kind not in ("sliding_attention", "full_attention")]
    if unknown:
        raise UnsupportedModel(f"layers of the type {unknown[0]!r:.80} are not supported")
    return [window if kind == "sliding_attention" else None for window, kind in zip(windows, kinds, strict=True)]


def experts_in_every_layer(hf_config: Any) -> Experts:
    """Reads the experts of a model that has no dense MLP, and whose routing weights add up to 1."""
    return Experts(
        count=hf_config.num_local_experts,
        chosen=hf_config.num_experts_per_tok,
        intermediate=hf_config.intermediate_size,
        normalised=True,
        layers=tuple(range(hf_config.num_hidden_layers)),
    )


def with_attention_bias(config: ModelConfig, hf_config: Any) -> ModelConfig:
    """Reads `attention_bias`, which gives all four of attention's projections a bias."""
    return replace(config, qkv_bias=hf_config.attention_bias, output_bias=hf_config.attention_bias)


@dataclass(frozen=True)
class Family:
    """One `model_type`: how to read its configuration, which weights it has, and which class runs it.

    The readers take the configuration object of transformers, and raise `UnsupportedModel` or `ValueError`.
    """

    model_type: str
    model_class: type[Llama] = Llama
    """Runs the forward pass."""
    loader_class: type[LayerLoader] = LayerLoader
    """Reads the layers' weights."""
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16)
    """Those in which its activations do not overflow. The first stands in if config.json names none of them."""
    required_fields: Mapping[str, object] = field(
        default_factory=lambda: {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
    )
    """Fields of config.json that must be absent or have this value."""
    read_windows: Callable[[Any], Windows] = no_windows
    read_ropes: Callable[[Any], list[Rope]] = same_rope
    read_experts: Callable[[Any], Experts] | None = None
    """Reads the shape and the weight names of the mixture-of-experts layers."""
    read_rest: Callable[[ModelConfig, Any], ModelConfig] | None = None
    """Adds to the configuration what only this family has."""
    fused_projections: bool = False
    """Whether the checkpoint has `qkv_proj` and `gate_up_proj` in place of five matrices."""
    qkv_bias: bool = False
    """Whether `q_proj`, `k_proj` and `v_proj` have a `bias`."""
    qk_norm: bool = False
    """Whether attention has `q_norm` and `k_norm`, an RMS norm over each query and key head."""
    eviction_cuts_to_window: bool = False
    """Whether KV eviction lowers the default maximum length to the sliding window, instead of being refused."""
