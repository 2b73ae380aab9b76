"""Llama. As in transformers, it attends to the whole context even if its config.json has a `sliding_window`."""

from specfleet_engine.models.families.base import Family
from specfleet_engine.models.llama import Llama

LLAMA = Family(model_type="llama", model_class=Llama)
