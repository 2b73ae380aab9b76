"""Paged attention under tree masks, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, ForwardBatch, SequenceSlice
from specfleet_engine.kernels.interface import KvCache


def view_pages(cache: KvCache) -> torch.Tensor:
    """Views the pool as [pages, page_tokens, token_bytes]."""
    return cache.memory[:, : cache.page_tokens * cache.offsets[-1]].view(-1, cache.page_tokens, cache.offsets[-1])


def view_layer(cache: KvCache, layer: int) -> torch.Tensor:
    """Views one layer of the pool as [pages, page_tokens, 2, kv_heads, head_bytes]."""
    heads = view_pages(cache)[..., cache.offsets[layer] : cache.offsets[layer + 1]]
    return torch.unflatten(heads, 2, (2, cache.kv_heads, -1))


def locate(cache: KvCache, pages: Sequence[int], slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The page of each slot, and its offset in that page."""
    return torch.tensor(pages, device=slots.device)[slots // cache.page_tokens], slots % cache.page_tokens


class _AttentionView:
    """Where one slice's keys lie in the pool, and which of them each of its tokens attends to."""

    def __init__(self, seq_slice: SequenceSlice, cache: KvCache) -> None:
        slots = torch.arange(seq_slice.start + len(seq_slice.tokens), device=cache.memory.device)
        groups = len(cache.groups)
        self.places = [locate(cache, seq_slice.pages[group::groups], slots) for group in range(groups)]
        """For each group of layers, the page of each slot and its offset in that."""
        positions, masks = torch.tensor([seq_slice.positions, seq_slice.row_masks()], device=slots.device)[:, :, None]
        visible_len = (slots[seq_slice.start :, None] + 1).clamp_max(seq_slice.context_len)  # [tokens, 1]
        tree_index = slots - visible_len  # [tokens, slots]
        self.visible: torch.Tensor = (tree_index < 0) | ((masks >> tree_index.clamp(0, MAX_TREE_NODES)) & 1).bool()
        self._positions: torch.Tensor = positions
        self.scores = torch.zeros(seq_slice.observed_tokens, len(slots), device=slots.device)

    def visible_within(self, window: int | None) -> torch.Tensor:
        """[tokens, slots]: the keys that each token attends to in a layer with this sliding window."""
        if not window:
            return self.visible
        # The keys that a token attends to are its own path, so counting them gives their positions.
        return self.visible & (self.visible.cumsum(1) - 1 > self._positions - window)

    def add_attention_scores(self, queries: torch.Tensor, keys: torch.Tensor, sinks: torch.Tensor | None) -> None:
        """Adds one layer's softmax weights, averaged over heads, to `scores`, which is [observed tokens, slots].

        `queries` is [tokens, heads, head_dim], and `keys` is [kv_heads, slots, head_dim].
        """
        count = len(self.scores)
        grouped = queries.float().unflatten(1, (len(keys), -1))
        scores = torch.einsum("tkgd,ksd->kgts", grouped[-count:], keys.float()) / keys.shape[2] ** 0.5
        scores = scores.masked_fill(~self.visible[-count:], -torch.inf)
        log_sums = scores.logsumexp(3, keepdim=True)
        if sinks is not None:
            log_sums = log_sums.logaddexp(sinks.view(len(keys), -1, 1, 1))
        self.scores += (scores - log_sums).exp().mean((0, 1))


def _rotate(x: torch.Tensor, rope: torch.Tensor) -> torch.Tensor:
    """Applies RoPE of [tokens, 2, rotary_dim / 2] to [tokens, heads, head_dim]."""
    cos, sin = rope[:, None].unbind(2)
    half = rope.shape[-1]
    a, b, rest = x.float().tensor_split([half, 2 * half], dim=2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2)


def _attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor, sinks: torch.Tensor | None
) -> torch.Tensor:
    """Returns [heads, tokens, head_dim], like `queries`. Keys and values are [kv_heads, slots, head_dim]."""
    mask = visible
    if sinks is not None:  # A sink is a key and a value of zeros, whose score comes from the mask.
        keys = functional.pad(keys, (0, 0, 0, 1))
        values = functional.pad(values, (0, 0, 0, 1))
        key_mask = torch.where(visible, 0.0, -torch.inf).expand(len(sinks), -1, -1)
        mask = torch.cat([key_mask, sinks[:, None, None].expand(-1, len(visible), 1)], dim=2).to(queries.dtype)
    return functional.scaled_dot_product_attention(queries[None], keys[None], values[None], mask, enable_gqa=True)[0]


class ReferenceAttention:
    """Implements `Ops.attend` for one batch."""

    def __init__(self, forward_batch: ForwardBatch, cache: KvCache) -> None:
        self._slices = list(forward_batch)
        self._cache = cache
        self._rope = cache.rope[forward_batch.positions.tolist()]  # [tokens, tables, 2, rotary_dim / 2]
        self.views = [_AttentionView(seq_slice, cache) for seq_slice in self._slices]

    def __call__(
        self, qkv: torch.Tensor, layer: int, bias: torch.Tensor | None, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        cache = self._cache
        group, index = cache.layout.place(layer)
        memory = view_layer(cache.groups[group], index)
        head = cache.formats[layer]
        window, rope_table = cache.attention_of(layer)
        rope = self._rope[:, rope_table]
        dtype = qkv.dtype
        qkv = qkv if bias is None else qkv + bias
        q, k, v = qkv.unflatten(1, (-1, cache.head_dim)).split([cache.heads, cache.kv_heads, cache.kv_heads], dim=1)
        q = head.hadamard(_rotate(q, rope)).to(dtype)
        kv = torch.stack([head.hadamard(_rotate(k, rope)), v.float()], dim=1)  # [tokens, 2, kv_heads, head_dim]
        counts = [len(seq_slice.tokens) for seq_slice in self._slices]
        outputs = []
        for seq_slice, view, queries, new in zip(
            self._slices, self.views, q.split(counts), kv.split(counts), strict=True
        ):
            pages, offsets = view.places[group]
            memory[pages[seq_slice.start :], offsets[seq_slice.start :]] = head.pack(new)
            visible = view.visible_within(window)
            # A page behind the window may have been given back. Even with a weight of 0, a NaN in it would spread.
            read = visible.any(0) if window else slice(None)
            keys, values = head.unpack(memory[pages[read], offsets[read]]).permute(1, 2, 0, 3)
            if seq_slice.observed_tokens:
                view.add_attention_scores(queries, keys, sinks)
            heads = _attend(queries.transpose(0, 1), keys, values, visible[:, read], sinks)
            outputs.append(heads.transpose(0, 1).flatten(1))
        return torch.cat(outputs)
