"""Mistral: Llama with an optional sliding window."""

from specfleet_engine.models.families.base import Family, window_by_layer_types
from specfleet_engine.models.llama import Llama

MISTRAL = Family(model_type="mistral", model_class=Llama, read_windows=window_by_layer_types)
