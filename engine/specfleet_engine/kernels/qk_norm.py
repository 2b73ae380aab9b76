"""The norm over whole query and key projections in plain PyTorch, which every back end uses when they are sharded."""

import torch

from specfleet_engine.kernels.interface import KvCache, ProcessGroup


def norm_qk_in_place(
    qkv: torch.Tensor, weight: torch.Tensor, epsilon: float, cache: KvCache, process_group: ProcessGroup | None
) -> None:
    """Implements `Ops.norm_qk` on [tokens, (heads + 2 * kv_heads) * head_dim]."""
    widths = [cache.heads * cache.head_dim, cache.kv_heads * cache.head_dim]
    parts = qkv[:, : len(weight)].split(widths, dim=1)
    mean_squares = torch.stack([part.float().square().mean(1, keepdim=True) for part in parts])  # [2, tokens, 1]
    if process_group:
        # Shards are equally wide, and each KV head is on equally many ranks, so the mean of their means is the whole's.
        process_group.all_reduce(mean_squares)
        mean_squares /= process_group.size
    for part, mean_square, gain in zip(parts, mean_squares, weight.split(widths), strict=True):
        part.copy_(part * (mean_square + epsilon).rsqrt() * gain)
