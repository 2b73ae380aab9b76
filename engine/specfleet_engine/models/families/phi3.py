"""Phi-3 and Phi-4: Llama with fused projections in its files. Some have LongRoPE, or turn only a part of each head."""

from specfleet_engine.models.families.base import Family, window_in_every_layer
from specfleet_engine.models.llama import Llama

PHI3 = Family(model_type="phi3", model_class=Llama, read_windows=window_in_every_layer, fused_projections=True)
