"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and an optional sliding window."""

from specfleet_engine.models.families.base import Family, window_by_layer_types

QWEN2 = Family(
    model_type="qwen2",
    # `attention_bias` is left out, because the family has its biases whatever that field says.
    required_fields={"hidden_act": "silu", "mlp_bias": False},
    read_windows=window_by_layer_types,
    qkv_bias=True,
)
