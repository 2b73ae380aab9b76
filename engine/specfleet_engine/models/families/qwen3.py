"""Qwen3: Llama with a norm over each query and key head, and an optional sliding window."""

from specfleet_engine.models.families.base import Family, window_by_layer_types

QWEN3 = Family(model_type="qwen3", read_windows=window_by_layer_types, qk_norm=True)
