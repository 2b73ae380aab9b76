"""Mistral: Llama with an optional sliding window."""

from specfleet_engine.models.families.base import Family, window_by_layer_types

MISTRAL = Family(model_type="mistral", read_windows=window_by_layer_types)
