"""Lays out a model's KV in the pool's pages."""

from dataclasses import replace

import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.interface import KvCache
from specfleet_engine.kernels.kv_layout import KvLayout
from specfleet_engine.kv.budget import PoolSize
from specfleet_engine.loader.source import ModelSource
from specfleet_engine.models.kv_sizes import kv_cache, kv_layout
from specfleet_engine.util.stats import Stats


def source_layout(
    source: ModelSource, dtype: torch.dtype, kv_dtype: KvDtype, *, max_len: int, state_bytes: int = 0
) -> KvLayout:
    """Returns how one rank's shard divides its layers among pages. See `kv_layout`."""
    return kv_layout(source.config, dtype, kv_dtype, source.full_layers, max_len=max_len, state_bytes=state_bytes)


def view_pool(
    source: ModelSource, memory: torch.Tensor, dtype: torch.dtype, kv_dtype: KvDtype, *, layout: KvLayout, max_len: int
) -> KvCache:
    """Returns the model's view of the pool's `memory`, for sequences as long as both it and `max_len` allow."""
    cache = kv_cache(
        source.config,
        memory,
        dtype,
        page_tokens=PoolSize(*memory.shape).page_tokens(layout.token_bytes),
        positions=min(max_len, source.config.max_positions),
        kv_dtype=kv_dtype,
        full_layers=source.full_layers,
        return_attention_scores=source.return_attention_scores,
    )
    return replace(cache, chosen_layout=layout)


def pool_stats(target: KvCache) -> Stats:
    """Returns an engine's statistics at its start, with the size of its pool."""
    pages = len(target.memory)
    blocks = -(-len(target.rope) // target.page_tokens)
    longest_pages = target.layout.sequence_pages(len(target.rope), target.page_tokens)
    return Stats(
        kv_pages=pages,
        kv_page_tokens=target.page_tokens,
        kv_groups=len(target.groups),
        kv_tokens=pages * blocks // longest_pages * target.page_tokens,
    )
