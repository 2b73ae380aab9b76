"""What a model's keys and values take, and its view of the KV pool."""

import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.interface import KvCache, LayerAttention
from specfleet_engine.kernels.kv_formats import HeadFormat
from specfleet_engine.kernels.kv_layout import KvLayout
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.rope import rope_tables


def kv_token_bytes(
    config: ModelConfig, dtype: torch.dtype, kv_dtype: KvDtype = KvDtype.AUTO, full_layers: frozenset[int] = frozenset()
) -> int:
    """Returns the size of one token's keys and values in all layers. The `full_layers` are not quantised."""
    return sum(_layer_bytes(config, dtype, kv_dtype, full_layers))


def kv_layout(
    config: ModelConfig,
    dtype: torch.dtype,
    kv_dtype: KvDtype = KvDtype.AUTO,
    full_layers: frozenset[int] = frozenset(),
    *,
    max_len: int,
    state_bytes: int = 0,
) -> KvLayout:
    """Returns how the model's layers share pages. `state_bytes` is what a trained head keeps of each token."""
    windows = [spec.window for spec in config.attention]
    layer_bytes = _layer_bytes(config, dtype, kv_dtype, full_layers)
    return KvLayout.choose(windows, layer_bytes, min(max_len, config.max_positions), state_bytes)


def kv_cache(
    config: ModelConfig,
    memory: torch.Tensor,
    dtype: torch.dtype,
    page_tokens: int,
    positions: int,
    kv_dtype: KvDtype = KvDtype.AUTO,
    full_layers: frozenset[int] = frozenset(),
    return_attention_scores: bool = False,
) -> KvCache:
    """Returns the model's view of the pool's `memory`, [pages, page_bytes], for up to `positions` tokens."""
    ropes = list(dict.fromkeys(spec.rope for spec in config.attention))
    attention = tuple(
        LayerAttention(window if window and window < positions else None, ropes.index(rope))
        for window, rope in config.attention
    )
    return KvCache(
        memory=memory,
        rope=rope_tables(ropes, positions).to(memory.device),
        dtype=dtype,
        page_tokens=page_tokens,
        layers=config.layers,
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        kv_dtype=kv_dtype,
        full_layers=full_layers,
        return_attention_scores=return_attention_scores,
        attention=attention,
    )


def _layer_bytes(config: ModelConfig, dtype: torch.dtype, kv_dtype: KvDtype, full_layers: frozenset[int]) -> list[int]:
    formats = HeadFormat(kv_dtype, dtype, config.head_dim).by_layer(config.layers, full_layers)
    return [2 * config.kv_heads * head.size_bytes for head in formats]
