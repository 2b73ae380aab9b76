"""Attention over a pack, for transformers. It skips the pairs of nodes that belong to different examples.

On a CPU, attention over all pairs would take as long as the rest of a layer.
"""

from typing import Any, NamedTuple

import torch
from torch.nn import functional
from transformers import AttentionInterface

from specfleet_engine.learning.batches import Pack

IMPLEMENTATION = "specfleet_blocks"
"""A model that is loaded with this `attn_implementation` takes `layer_blocks` in place of a mask."""
_CPU_BLOCK_NODES = 64


class Blocks(NamedTuple):
    """Runs of neighbouring nodes, each with the nodes that any of them attends to."""

    keys: torch.Tensor  # [the sum of the blocks' keys]: each block's keys in turn
    masks: list[torch.Tensor]  # for each block, [queries, keys] of bool

    @classmethod
    def of(cls, pack: Pack, window: int | None) -> "Blocks":
        visible = pack.visible
        if window:
            visible = visible & (pack.positions[:, None] - pack.positions < window)
        rows = visible.split(_CPU_BLOCK_NODES) if visible.is_cpu else [visible]
        keys = [block.any(0).nonzero()[:, 0] for block in rows]
        return cls(torch.cat(keys), [block[:, own] for block, own in zip(rows, keys, strict=True)])


def _attend(
    module: Any,
    query: torch.Tensor,  # [1, heads, nodes, head_dim]
    key: torch.Tensor,  # [1, kv_heads, nodes, head_dim]
    value: torch.Tensor,
    _mask: None,
    *,
    layer_blocks: list[Blocks],
    scaling: float,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    blocks = layer_blocks[module.layer_idx]
    query_counts, key_counts = zip(*(mask.shape for mask in blocks.masks), strict=True)
    parts = zip(
        query.float().split(query_counts, dim=2),
        key.float().index_select(2, blocks.keys).split(key_counts, dim=2),
        value.float().index_select(2, blocks.keys).split(key_counts, dim=2),
        blocks.masks,
        strict=True,
    )
    with torch.autocast("cpu", enabled=False):  # A CPU's kernel is no faster in bfloat16.
        outputs = [functional.scaled_dot_product_attention(*part, scale=scaling, enable_gqa=True) for part in parts]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None  # [1, nodes, heads, head_dim]


AttentionInterface.register(IMPLEMENTATION, _attend)
