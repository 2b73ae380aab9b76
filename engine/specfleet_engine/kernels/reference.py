"""The back end in plain PyTorch. It runs on any device, and is the oracle for the others."""

import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, Choices, ForwardBatch, SequenceSlice
from specfleet_engine.kernels.interface import AttentionScores, Forward, KvCache, Mixture, ProcessGroup
from specfleet_engine.kernels.kv_formats import HeadFormat
from specfleet_engine.kernels.quantised import Compact, Weight, to_compact
from specfleet_engine.kernels.sampling import sample_rows
from specfleet_engine.util.arrays import Ints


def _pages(cache: KvCache) -> torch.Tensor:
    """Views the pool as [pages, page_tokens, token_bytes]."""
    return cache.memory[:, : cache.page_tokens * cache.offsets[-1]].view(-1, cache.page_tokens, cache.offsets[-1])


def _layer(cache: KvCache, layer: int) -> torch.Tensor:
    """Views one layer of the pool as [pages, page_tokens, 2, kv_heads, head_bytes]."""
    heads = _pages(cache)[..., cache.offsets[layer] : cache.offsets[layer + 1]]
    return torch.unflatten(heads, 2, (2, cache.kv_heads, -1))


def _locate(cache: KvCache, pages: Sequence[int], slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The page of each slot, and its offset in that page."""
    return torch.tensor(pages, device=slots.device)[slots // cache.page_tokens], slots % cache.page_tokens


class _AttentionView:
    """Where one slice's keys lie in the pool, and which of them each of its tokens attends to."""

    def __init__(self, seq_slice: SequenceSlice, cache: KvCache) -> None:
        slots = torch.arange(seq_slice.start + len(seq_slice.tokens), device=cache.memory.device)
        self.pages, self.offsets = _locate(cache, seq_slice.pages, slots)
        positions, masks = torch.tensor([seq_slice.positions, seq_slice.row_masks()], device=slots.device)[:, :, None]
        visible_len = (slots[seq_slice.start :, None] + 1).clamp_max(seq_slice.context_len)  # [tokens, 1]
        tree_index = slots - visible_len  # [tokens, slots]
        self.visible = (tree_index < 0) | ((masks >> tree_index.clamp(0, MAX_TREE_NODES)) & 1).bool()
        if cache.window:
            # The keys that a token attends to are its own path, so counting them gives their positions.
            self.visible &= self.visible.cumsum(1) - 1 > positions - cache.window
        self.scores = torch.zeros(seq_slice.observed_tokens, len(slots), device=slots.device)

    def add_attention_scores(self, queries: torch.Tensor, keys: torch.Tensor) -> None:
        """Adds one layer's softmax weights, averaged over heads, to `scores`, which is [observed tokens, slots].

        `queries` is [tokens, heads, head_dim], and `keys` is [kv_heads, slots, head_dim].
        """
        count = len(self.scores)
        grouped = queries.float().unflatten(1, (len(keys), -1))
        scores = torch.einsum("tkgd,ksd->kgts", grouped[-count:], keys.float()) / keys.shape[2] ** 0.5
        self.scores += scores.masked_fill(~self.visible[-count:], -torch.inf).softmax(3).mean((0, 1))


class _ReferenceOps:
    """Implements `Ops` for one batch by running each operation at once. Rows are [tokens, width]."""

    def __init__(self, forward_batch: ForwardBatch, cache: KvCache) -> None:
        self.forward_batch = forward_batch
        self.cache = cache
        self.views = [_AttentionView(seq_slice, cache) for seq_slice in forward_batch]
        rope = cache.rope[[position for seq_slice in forward_batch for position in seq_slice.positions]]
        self.cos, self.sin = rope[:, None].unbind(2)  # [tokens, 1, head_dim / 2]

    def embed(self, table: torch.Tensor) -> torch.Tensor:
        return table[[token for seq_slice in self.forward_batch for token in seq_slice.tokens]]

    def norm(self, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        return functional.rms_norm(x.float(), weight.shape, weight, epsilon).to(x.dtype)

    def linear(self, x: torch.Tensor, matrix: Compact, add_to: torch.Tensor | None = None) -> torch.Tensor:
        y = functional.linear(x, matrix.values().to(x.dtype))
        return y if add_to is None else add_to + y

    def swiglu(self, x: torch.Tensor, matrix: Compact) -> torch.Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=1)
        return functional.silu(gate) * up

    def attend(self, qkv: torch.Tensor, layer: int, bias: torch.Tensor | None = None) -> torch.Tensor:
        cache = self.cache
        pages = _layer(self.cache, layer)
        head = self.cache.formats[layer]
        dtype = qkv.dtype
        qkv = qkv if bias is None else qkv + bias
        q, k, v = qkv.unflatten(1, (-1, cache.head_dim)).split([cache.heads, cache.kv_heads, cache.kv_heads], dim=1)
        q = self._rotate(q, head).to(dtype)
        kv = torch.stack([self._rotate(k, head), v.float()], dim=1)  # [tokens, 2, kv_heads, head_dim]
        counts = [len(seq_slice.tokens) for seq_slice in self.forward_batch]
        outputs = []
        for seq_slice, view, queries, new in zip(
            self.forward_batch, self.views, q.split(counts), kv.split(counts), strict=True
        ):
            pages[view.pages[seq_slice.start :], view.offsets[seq_slice.start :]] = head.pack(new)
            keys, values = head.unpack(pages[view.pages, view.offsets]).permute(1, 2, 0, 3)[:, None]
            if seq_slice.observed_tokens:
                view.add_attention_scores(queries, keys[0])
            heads = functional.scaled_dot_product_attention(
                queries.transpose(0, 1)[None], keys, values, attn_mask=view.visible, enable_gqa=True
            )
            outputs.append(heads[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def select_logit_rows(self, x: torch.Tensor) -> torch.Tensor:
        return x[self.forward_batch.scored_rows().tolist()]

    def norm_heads(self, qkv: torch.Tensor, weights: torch.Tensor, epsilon: float) -> torch.Tensor:
        heads = qkv[:, : weights.numel()].unflatten(1, weights.shape)
        heads.copy_(functional.rms_norm(heads.float(), weights.shape[1:], eps=epsilon) * weights)
        return qkv

    def fused_moe(
        self, x: torch.Tensor, scores: torch.Tensor, mixture: Mixture, add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        weights, expert_ids = scores.float().softmax(1).topk(mixture.chosen)
        if mixture.normalised:
            weights /= weights.sum(1, keepdim=True)
        y = torch.zeros_like(x, dtype=torch.float32)
        for expert in expert_ids.unique().tolist():
            rows, places = torch.where(expert_ids == expert)
            output = self.linear(self.swiglu(x[rows], mixture.gate_up[expert]), mixture.down[expert])
            y[rows] += weights[rows, places, None] * output
        return (y if add_to is None else add_to + y).to(x.dtype)

    def all_reduce(self, x: torch.Tensor, process_group: ProcessGroup, add_to: torch.Tensor) -> torch.Tensor:
        total = x.float()
        process_group.all_reduce(total)
        return (add_to + total).to(x.dtype)

    def all_gather(self, x: torch.Tensor, process_group: ProcessGroup) -> torch.Tensor:
        parts = x.new_empty(process_group.size * len(x), x.shape[1], dtype=torch.float32)
        process_group.all_gather(x.float(), parts)
        return torch.cat(parts.tensor_split(process_group.size), dim=1)

    def load(self, source: torch.Tensor) -> torch.Tensor:
        return source[: len(self.cos)]

    def save(self, x: torch.Tensor, into: torch.Tensor) -> None:
        into[: len(x)] = x

    def add_activated(self, x: torch.Tensor, bias: torch.Tensor, add_to: torch.Tensor) -> torch.Tensor:
        return (add_to + functional.silu(x + bias)).to(x.dtype)

    def _rotate(self, x: torch.Tensor, head: HeadFormat) -> torch.Tensor:
        """Applies RoPE, and then the format's Hadamard rotation, to [tokens, heads, head_dim]."""
        a, b = x.float().chunk(2, dim=2)
        return head.hadamard(torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], dim=2))


class _ReferenceProgram:
    """Implements `Compiled` by calling the model anew for each batch."""

    def __init__(self, forward: Forward, cache: KvCache) -> None:
        self._forward = forward
        self._cache = cache
        self.attention_scores: list[AttentionScores] = []

    def __call__(self, forward_batch: ForwardBatch) -> torch.Tensor:
        observed = forward_batch.observed_tokens is not None
        assert self._cache.return_attention_scores or not observed, "observed tokens need return_attention_scores"
        ops = _ReferenceOps(forward_batch, self._cache)
        logits = self._forward(ops)
        self.attention_scores = []
        for seq_slice, view in zip(forward_batch, ops.views, strict=True):
            if seq_slice.observed_tokens:
                rows = torch.tensor(seq_slice.attention_scores_rows())
                weights = view.scores.cpu() / self._cache.layers
                self.attention_scores.append(
                    torch.zeros(seq_slice.attention_scores_shape).index_add_(0, rows, weights).numpy()
                )
        return logits


class ReferenceKernels:
    """Implements `Kernels` in plain PyTorch."""

    name = "reference"
    fast_int8 = False
    max_scored_rows = sys.maxsize
    asynchronous = False
    cheap_top_k = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.prefill_tokens = 512 if device.type == "cpu" else 2048

    def allocate(self, size_bytes: int) -> torch.Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, device=self.device)

    def pack(self, weight: Weight, *, int8: bool, gated: bool = False) -> Compact:
        return to_compact(weight, self.device, int8)

    def stack(self, matrices: list[Compact]) -> list[Compact]:
        return matrices

    def compile(self, forward: Forward, cache: KvCache, max_tokens: int) -> _ReferenceProgram:
        return _ReferenceProgram(forward, cache)

    def sample(self, logits: torch.Tensor, sampling: Ints, vocabulary: int, width: int) -> Callable[[], Choices]:
        return partial(sample_rows, logits, sampling, vocabulary, width)

    def move(self, cache: KvCache, pages: Sequence[int], moves: list[tuple[int, int]]) -> None:
        sources, destinations = torch.tensor(moves, dtype=torch.int64, device=self.device).view(-1, 2).T
        memory = _pages(cache)
        memory[_locate(cache, pages, destinations)] = memory[_locate(cache, pages, sources)]

    def flush(self) -> None:
        pass

    def read_page(self, cache: KvCache, page: int) -> torch.Tensor:
        return torch.stack([head.unpack(_layer(cache, layer)[page]) for layer, head in enumerate(cache.formats)], 1)

    def write_page(self, cache: KvCache, page: int, values: torch.Tensor) -> None:
        for layer, head in enumerate(cache.formats):
            _layer(cache, layer)[page] = head.pack(values[:, layer])
