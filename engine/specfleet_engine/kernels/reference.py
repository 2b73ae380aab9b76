"""The back end in plain PyTorch. It runs on any device, and is the oracle for the others."""

import torch
from torch.nn import functional

from specfleet_engine.kernels.forward_batch import (
    MAX_TREE_NODES,
    ForwardBatch,
    SamplingMetadata,
    SequenceSlice,
    TopK,
    scored_rows,
)
from specfleet_engine.kernels.interface import AttentionScores, Forward, KvCache, Mixture, ProcessGroup
from specfleet_engine.kernels.kv_formats import HeadFormat
from specfleet_engine.kernels.quantised import Compact, Weight, compact
from specfleet_engine.kernels.sampling import sample_rows


def _pages(cache: KvCache) -> torch.Tensor:
    """[pages, page_tokens, bytes]"""
    return cache.memory[:, : cache.page_tokens * cache.offsets[-1]].view(-1, cache.page_tokens, cache.offsets[-1])


def _layer(cache: KvCache, layer: int) -> torch.Tensor:
    """[pages, page_tokens, 2, kv_heads, bytes]"""
    heads = _pages(cache)[..., cache.offsets[layer] : cache.offsets[layer + 1]]
    return torch.unflatten(heads, 2, (2, cache.kv_heads, -1))


def _locate(cache: KvCache, pages: list[int], slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(pages, device=slots.device)[slots // cache.page_tokens], slots % cache.page_tokens


class _Sight:
    """Where one span's keys are, and which of them each of its tokens sees."""

    def __init__(self, seq_slice: SequenceSlice, cache: KvCache) -> None:
        slots = torch.arange(seq_slice.start + len(seq_slice.tokens), device=cache.memory.device)
        self.pages, self.offsets = _locate(cache, seq_slice.pages, slots)
        rows = torch.tensor(list(seq_slice.rows()), device=slots.device)
        past_seen = slots - rows[:, 3, None]  # [tokens, slots]
        self.visible = (past_seen < 0) | ((rows[:, 4, None] >> past_seen.clamp(0, MAX_TREE_NODES)) & 1).bool()
        if cache.window:  # the keys that a token sees are its path, so counting them gives their positions
            self.visible &= self.visible.cumsum(1) - 1 > rows[:, 1, None] - cache.window
        self.observed_tokens = torch.zeros(seq_slice.observed_tokens, len(slots), device=slots.device)

    def watch(self, queries: torch.Tensor, keys: torch.Tensor) -> None:
        """Adds one layer's weights. `queries` is [tokens, heads, head_dim] and `keys` [kv_heads, slots, head_dim]."""
        count, grouped = len(self.observed_tokens), queries.float().unflatten(1, (len(keys), -1))
        scores = torch.einsum("tkgd,ksd->kgts", grouped[-count:], keys.float()) / keys.shape[2] ** 0.5
        self.observed_tokens += scores.masked_fill(~self.visible[-count:], -torch.inf).softmax(3).mean((0, 1))


class _Pass:
    def __init__(self, forward_batch: ForwardBatch, cache: KvCache) -> None:
        self.forward_batch, self.cache = forward_batch, cache
        self.sights = [_Sight(seq_slice, cache) for seq_slice in forward_batch]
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
        cache, pages, head = self.cache, _layer(self.cache, layer), self.cache.formats[layer]
        dtype, qkv = qkv.dtype, qkv if bias is None else qkv + bias
        q, k, v = qkv.unflatten(1, (-1, cache.head_dim)).split([cache.heads, cache.kv_heads, cache.kv_heads], dim=1)
        q = self._rotate(q, head).to(dtype)
        kv = torch.stack([self._rotate(k, head), v.float()], dim=1)  # [tokens, 2, kv_heads, head_dim]
        counts, mixed = [len(seq_slice.tokens) for seq_slice in self.forward_batch], []
        for seq_slice, sight, queries, new in zip(
            self.forward_batch, self.sights, q.split(counts), kv.split(counts), strict=True
        ):
            pages[sight.pages[seq_slice.start :], sight.offsets[seq_slice.start :]] = head.pack(new)
            keys, values = head.unpack(pages[sight.pages, sight.offsets]).permute(1, 2, 0, 3)[:, None]
            if seq_slice.observed_tokens:
                sight.watch(queries, keys[0])
            heads = functional.scaled_dot_product_attention(
                queries.transpose(0, 1)[None], keys, values, attn_mask=sight.visible, enable_gqa=True
            )
            mixed.append(heads[0].transpose(0, 1).flatten(1))
        return torch.cat(mixed)

    def select_logit_rows(self, x: torch.Tensor) -> torch.Tensor:
        return x[scored_rows(self.forward_batch)]

    def norm_heads(self, qkv: torch.Tensor, weights: torch.Tensor, epsilon: float) -> torch.Tensor:
        heads = qkv[:, : weights.numel()].unflatten(1, weights.shape)
        heads.copy_(functional.rms_norm(heads.float(), weights.shape[1:], eps=epsilon) * weights)
        return qkv

    def fused_moe(
        self, x: torch.Tensor, scores: torch.Tensor, mixture: Mixture, add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        weights, picks = scores.float().softmax(1).topk(mixture.chosen)
        if mixture.normalised:
            weights /= weights.sum(1, keepdim=True)
        y = torch.zeros_like(x, dtype=torch.float32)
        for expert in picks.unique().tolist():
            rows, places = torch.where(picks == expert)
            output = self.linear(self.swiglu(x[rows], mixture.gate_up[expert]), mixture.down[expert])
            y[rows] += weights[rows, places, None] * output
        return (y if add_to is None else add_to + y).to(x.dtype)

    def all_reduce(self, x: torch.Tensor, process_group: ProcessGroup, add_to: torch.Tensor) -> torch.Tensor:
        process_group.all_reduce(total := x.float())
        return (add_to + total).to(x.dtype)

    def all_gather(self, x: torch.Tensor, process_group: ProcessGroup) -> torch.Tensor:
        process_group.gather(
            x.float(), parts := x.new_empty(process_group.size * len(x), x.shape[1], dtype=torch.float32)
        )
        return torch.cat(parts.tensor_split(process_group.size), dim=1)

    def load(self, source: torch.Tensor) -> torch.Tensor:
        return source[: len(self.cos)]

    def save(self, x: torch.Tensor, into: torch.Tensor) -> None:
        into[: len(x)] = x

    def add_activated(self, x: torch.Tensor, bias: torch.Tensor, add_to: torch.Tensor) -> torch.Tensor:
        return (add_to + functional.silu(x + bias)).to(x.dtype)

    def _rotate(self, x: torch.Tensor, head: HeadFormat) -> torch.Tensor:
        a, b = x.float().chunk(2, dim=2)
        return head.spread(torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], dim=2))


class _Program:
    def __init__(self, forward: Forward, cache: KvCache) -> None:
        self._forward, self._cache = forward, cache
        self.attention_scores: list[AttentionScores] = []

    def __call__(self, forward_batch: ForwardBatch) -> torch.Tensor:
        assert self._cache.return_attention_scores or not any(
            seq_slice.observed_tokens for seq_slice in forward_batch
        ), "only a tallied cache can be watched"
        step = _Pass(forward_batch, self._cache)
        logits, self.attention_scores = self._forward(step), []
        for seq_slice, sight in zip(forward_batch, step.sights, strict=True):
            if seq_slice.observed_tokens:
                rows, weights = torch.tensor(seq_slice.tally_rows()), sight.observed_tokens.cpu() / self._cache.layers
                self.attention_scores.append(torch.zeros(seq_slice.tally_shape).index_add_(0, rows, weights).numpy())
        return logits


class ReferenceKernels:
    name = "reference"
    fast_int8 = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.prefill_tokens = 512 if device.type == "cpu" else 2048

    def allocate(self, size_bytes: int) -> torch.Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, device=self.device)

    def pack(self, weight: Weight, *, int8: bool, gated: bool = False) -> Compact:
        return compact(weight, self.device, int8)

    def stack(self, matrices: list[Compact]) -> list[Compact]:
        return matrices

    def compile(self, forward: Forward, cache: KvCache, max_tokens: int) -> _Program:
        return _Program(forward, cache)

    def sample(
        self, logits: torch.Tensor, sampling_metadata: list[SamplingMetadata], vocabulary: int, width: int
    ) -> list[TopK]:
        return sample_rows(logits, sampling_metadata, vocabulary, width)

    def move(self, cache: KvCache, pages: list[int], moves: list[tuple[int, int]]) -> None:
        old, new = torch.tensor(moves, dtype=torch.int64, device=self.device).view(-1, 2).T
        memory = _pages(cache)
        memory[_locate(cache, pages, new)] = memory[_locate(cache, pages, old)]

    def flush(self) -> None:
        pass

    def read_page(self, cache: KvCache, page: int) -> torch.Tensor:
        return torch.stack([head.unpack(_layer(cache, layer)[page]) for layer, head in enumerate(cache.formats)], 1)

    def write_page(self, cache: KvCache, page: int, values: torch.Tensor) -> None:
        for layer, head in enumerate(cache.formats):
            _layer(cache, layer)[page] = head.pack(values[:, layer])
