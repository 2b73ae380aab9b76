"""Times paged attention against the memory's bandwidth, and against PyTorch's attention on contiguous keys."""

import random
import warnings
from contextlib import suppress
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.timing import Bench, graph_replay_s, heading, show
from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.cuda import attention
from specfleet_engine.kernels.cuda.layout import GraphShape, Tiling, encode_batch
from specfleet_engine.kernels.cuda.pages import PageViews
from specfleet_engine.kernels.forward_batch import ForwardBatch, SequenceSlice
from specfleet_engine.kernels.interface import BLOCK_TOKENS
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.kv_sizes import kv_cache, kv_token_bytes

_DENSE_LAYERS = 8
"""Enough that none is still in the L2 cache when its turn comes again."""


class Case(NamedTuple):
    """A batch to time: `sequences` sequences of `keys` tokens each."""

    sequences: int
    keys: int
    rows: int = 1
    """How many of each sequence's tokens are queries: a root with its draft tree, or the whole prompt."""

    def __str__(self) -> str:
        if self.rows == self.keys:
            work = "prompt"
        elif self.rows > 1:
            work = f"{self.rows - 1} nodes"
        else:
            work = "decoding"
        return f"{self.sequences} x {self.keys:,}, {work}"

    def slice(self, pages: list[int]) -> SequenceSlice:
        start = self.keys - self.rows
        context_len = self.keys if self.rows == self.keys else start + 1
        masks = [1 << node | 1 for node in range(self.keys - context_len)]
        return SequenceSlice(
            pages,
            start,
            tokens=[0] * self.rows,
            positions=[0] * self.rows,
            context_len=context_len,
            masks=masks,
            sampling_metadata=[],
        )


def random_cache(bench: Bench, config: ModelConfig, kind: KvDtype, tokens: int) -> PageViews:
    memory = bench.device_info.empty(
        -(-tokens // BLOCK_TOKENS), BLOCK_TOKENS * kv_token_bytes(config, bench.dtype, kind), dtype=torch.uint8
    )
    pages = PageViews.of(kv_cache(config, memory, bench.dtype, BLOCK_TOKENS, 1, kind))
    (views,) = pages.groups
    head = pages.cache.head
    packed = head.pack(torch.randn(*views.data.shape[1:-1], config.head_dim, device=bench.device_info.device))
    views.data.view(torch.uint8).copy_(packed[..., : head.data_bytes])
    if head.groups:
        views.scales.view(torch.uint8).copy_(packed[..., head.data_bytes :])
    return pages


def time_paged_attention(bench: Bench, pages: PageViews, case: Case, tiling: Tiling | None = None) -> float:
    """Seconds for one layer, the merge included, averaged over a pass through all layers on shuffled pages."""
    device_info = bench.device_info
    cache = pages.cache
    pages_per_sequence = -(-case.keys // BLOCK_TOKENS)
    order = random.Random(0).sample(range(case.sequences * pages_per_sequence), case.sequences * pages_per_sequence)
    batch = [
        case.slice(order[first : first + pages_per_sequence]) for first in range(0, len(order), pages_per_sequence)
    ]
    shape = GraphShape(
        case.sequences * case.rows, tiling or attention.choose_tiling(attention.tilings(device_info, cache), case.rows)
    )
    metadata = torch.tensor(encode_batch(ForwardBatch.of(batch), shape, BLOCK_TOKENS), device=device_info.device)
    queries = device_info.empty(shape.rows, cache.heads * cache.head_dim, dtype=cache.dtype).normal_()

    def work() -> None:
        for layer in range(cache.layers):
            attention.attend(device_info, metadata, pages, layer, queries=queries, tiling=shape.tiling)

    return graph_replay_s(work, device_info.device) / cache.layers


def time_pytorch_attention(bench: Bench, config: ModelConfig, case: Case) -> float:
    """Seconds for one layer in PyTorch's fastest fused kernel. A tree is timed with no mask, which favours PyTorch."""
    device_info = bench.device_info
    prompt = case.rows == case.keys
    group = config.heads // config.kv_heads
    shape = (config.heads, case.rows) if prompt else (config.kv_heads, group * case.rows)
    queries = device_info.empty(case.sequences, *shape, config.head_dim, dtype=bench.dtype).normal_()
    layers = device_info.empty(
        _DENSE_LAYERS, 2, case.sequences, config.kv_heads, case.keys, config.head_dim, dtype=bench.dtype
    )
    layers.normal_()

    def work() -> None:
        for keys, values in layers:
            functional.scaled_dot_product_attention(queries, keys, values, is_causal=prompt, enable_gqa=prompt)

    times = []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with suppress(RuntimeError), sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
            times.append(graph_replay_s(work, device_info.device) / _DENSE_LAYERS)
    return min(times)


def report(bench: Bench, config: ModelConfig, cases: list[Case]) -> None:
    columns = [f"{'16 bits' if kind == KvDtype.AUTO else kind}" for kind in KvDtype]
    heading("Attention: microseconds for a layer, and the share of bandwidth", "Sequences x keys", "PyTorch", *columns)
    room_bytes = 1 << 30 if bench.dry else torch.cuda.mem_get_info()[0] * 3 // 4
    cases = [case for case in cases if case.sequences * case.keys * kv_token_bytes(config, bench.dtype) < room_bytes]
    rows = [[str(case), f"{1e6 * time_pytorch_attention(bench, config, case):.1f}"] for case in cases]
    for kind in KvDtype:
        pages = random_cache(bench, config, kind, max(case.sequences * (case.keys + BLOCK_TOKENS) for case in cases))
        for case, row in zip(cases, rows, strict=True):
            seconds = time_paged_attention(bench, pages, case)
            size_bytes = case.sequences * case.keys * kv_token_bytes(config, bench.dtype, kind) // config.layers
            share = f" ({bench.bandwidth_share(size_bytes, seconds)})" if case.rows < case.keys else ""
            row.append(f"{1e6 * seconds:.1f}{share}")
        del pages
    for row in rows:
        show(*row)
