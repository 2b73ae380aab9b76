"""Paged attention against the memory's bandwidth, and against PyTorch's on keys that lie in one piece."""

import random
import warnings
from contextlib import suppress
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.timing import Bench, heading, replayed, show
from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.cuda import attention
from specfleet_engine.kernels.cuda.layout import Shape, Tiling, lay_out
from specfleet_engine.kernels.cuda.pages import Pages
from specfleet_engine.kernels.forward_batch import SequenceSlice
from specfleet_engine.kernels.interface import BLOCK_TOKENS
from specfleet_engine.models.config import ModelConfig

_DENSE_LAYERS = 8
"""Enough that none is still in the L2 cache when its turn comes again."""


class Case(NamedTuple):
    sequences: int
    keys: int
    rows: int = 1
    """Of each sequence's keys, those that are queries too: a root with its tree, or a whole prompt."""

    def __str__(self) -> str:
        work = "prompt" if self.rows == self.keys else f"{self.rows - 1} nodes" if self.rows > 1 else "decoding"
        return f"{self.sequences} x {self.keys:,}, {work}"

    def span(self, pages: list[int]) -> SequenceSlice:
        start = self.keys - self.rows
        context_len = self.keys if self.rows == self.keys else start + 1
        masks = [1 << node | 1 for node in range(self.keys - context_len)]
        return SequenceSlice(pages, start, [0] * self.rows, [0] * self.rows, context_len, masks, [])


def fill(bench: Bench, config: ModelConfig, kind: KvDtype, tokens: int) -> Pages:
    memory = bench.device_info.empty(
        -(-tokens // BLOCK_TOKENS), BLOCK_TOKENS * config.token_bytes(bench.dtype, kind), dtype=torch.uint8
    )
    pages = Pages.of(config.cache(memory, bench.dtype, BLOCK_TOKENS, 1, kind))
    head = pages.cache.head
    packed = head.pack(torch.randn(*pages.data.shape[1:-1], config.head_dim, device=bench.device_info.device))
    pages.data.view(torch.uint8).copy_(packed[..., : head.data_bytes])
    if head.groups:
        pages.scales.view(torch.uint8).copy_(packed[..., head.data_bytes :])
    return pages


def ours(bench: Bench, pages: Pages, case: Case, tiling: Tiling | None = None) -> float:
    """Seconds for a layer, with the merge, over a pass through all layers and shuffled pages."""
    device_info, cache, each = bench.device_info, pages.cache, -(-case.keys // BLOCK_TOKENS)
    order = random.Random(0).sample(range(case.sequences * each), case.sequences * each)
    plan = [case.span(order[first : first + each]) for first in range(0, len(order), each)]
    shape = Shape(
        case.sequences * case.rows, tiling or attention.fitting(attention.tilings(device_info, cache), case.rows)
    )
    words = torch.tensor(lay_out(plan, shape, BLOCK_TOKENS), device=device_info.device)
    queries = device_info.empty(shape.rows, cache.heads * cache.head_dim, dtype=cache.dtype).normal_()

    def work() -> None:
        for layer in range(cache.layers):
            attention.attend(device_info, words, pages, layer, queries, shape.tiling)

    return replayed(work, device_info.device) / cache.layers


def pytorch(bench: Bench, config: ModelConfig, case: Case) -> float:
    """The fastest of its fused kernels that takes the case. A tree is timed without its mask, which favours PyTorch."""
    device_info, prompt, group = bench.device_info, case.rows == case.keys, config.heads // config.kv_heads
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
            times.append(replayed(work, device_info.device) / _DENSE_LAYERS)
    return min(times)


def report(bench: Bench, config: ModelConfig, cases: list[Case]) -> None:
    columns = [f"{'16 bits' if kind == KvDtype.AUTO else kind}" for kind in KvDtype]
    heading("Attention: microseconds for a layer, and the share of bandwidth", "Sequences x keys", "PyTorch", *columns)
    room = 1 << 30 if bench.dry else torch.cuda.mem_get_info()[0] * 3 // 4
    cases = [case for case in cases if case.sequences * case.keys * config.token_bytes(bench.dtype) < room]
    rows = [[str(case), f"{1e6 * pytorch(bench, config, case):.1f}"] for case in cases]
    for kind in KvDtype:
        pages = fill(bench, config, kind, max(case.sequences * (case.keys + BLOCK_TOKENS) for case in cases))
        for case, row in zip(cases, rows, strict=True):
            seconds = ours(bench, pages, case)
            size_bytes = case.sequences * case.keys * config.token_bytes(bench.dtype, kind) // config.layers
            row.append(f"{1e6 * seconds:.1f}" + (f" ({bench.share(size_bytes, seconds)})" * (case.rows < case.keys)))
        del pages
    for row in rows:
        show(*row)
