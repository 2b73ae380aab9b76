"""Llama. As in transformers, it attends to the whole context even if its config.json has a `sliding_window`."""

from specfleet_engine.models.families.base import Family, with_attention_bias

LLAMA = Family(
    model_type="llama",
    required_fields={"hidden_act": "silu", "mlp_bias": False},
    read_rest=with_attention_bias,
)
