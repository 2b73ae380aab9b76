"""Fits the settings to a model's config, for an engine and for its plan alike."""

import torch

from specfleet_api.settings import Dtype, EngineSettings, StartupError
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.registry import check_dtype


def dtype_for(settings: EngineSettings, config: ModelConfig) -> torch.dtype:
    """Returns the dtype in which the model will run, or refuses the one in the settings."""
    dtype: torch.dtype = config.dtype if settings.dtype == Dtype.AUTO else getattr(torch, settings.dtype)
    check_dtype(config, dtype)
    return dtype


def evictable(settings: EngineSettings, target: ModelConfig) -> ModelConfig:
    """Returns the target as it can run under KV eviction, or refuses it.

    Eviction moves tokens to other slots, where a sliding window could not find them. So the window must never slide.
    """
    if target.eviction_cuts_to_window and not settings.max_model_len:
        return target.within_window()
    max_len = settings.max_model_len or target.max_positions
    if target.window and max_len > target.window:
        raise StartupError(
            f"eviction cannot be combined with the target's sliding window of {target.window} tokens; turn eviction"
            f" off, or lower the maximum model length from {max_len} to {target.window}"
        )
    return target


def full_layers(settings: EngineSettings, config: ModelConfig) -> frozenset[int]:
    """Returns the layers whose KV stays in full precision. In the settings, a negative index counts from the last."""
    for layer in settings.full_layers:
        if not -config.layers <= layer < config.layers:
            raise StartupError(
                f"layer {layer} cannot stay in full precision: the target's are 0 to {config.layers - 1}"
            )
    return frozenset(layer % config.layers for layer in settings.full_layers)
