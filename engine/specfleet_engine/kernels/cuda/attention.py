"""Paged attention under tree masks, for decoding, verification and prefill alike."""

import math

import torch
import triton
import triton.language as tl

from specfleet_engine.kernels.cuda.device_info import DeviceInfo, start_next, wait
from specfleet_engine.kernels.cuda.kv_formats import read_heads
from specfleet_engine.kernels.cuda.layout import ITEM, MASK, MERGE, MOST_SPLITS, POSITION, ROW, SEEN, Tiling
from specfleet_engine.kernels.cuda.pages import Pages
from specfleet_engine.kernels.interface import KvCache

_TUNED = {16: (64, 2, 4, 5), 64: (64, 2, 4, 5), 128: (64, 1, 8, 5)}
"""For each number of lanes: keys at a time, blocks for each processor, warps and stages."""
_MERGING_ROWS = 128


def tilings(device_info: DeviceInfo, cache: KvCache) -> list[Tiling]:
    """Narrowest first. Products in float32 do not use tensor cores, and have no use for wide tiles."""
    found: list[Tiling] = []
    group = cache.heads // cache.kv_heads
    for lanes, (keys, blocks, warps, stages) in _TUNED.items():
        head_bytes = cache.head_dim * cache.dtype.itemsize
        while keys > 16 and (lanes + 2 * keys * (stages // 2 + 1)) * head_bytes > device_info.shared_bytes:
            keys //= 2
        if lanes >= group and not (found and (cache.dtype == torch.float32 or lanes * cache.head_dim > 1 << 14)):
            items = max(1, blocks * device_info.processors // cache.kv_heads)
            found.append(Tiling(lanes, lanes // group, keys, items, warps, stages))
    return found


def fitting(tilings: list[Tiling], rows: int) -> Tiling:
    """The narrowest that reads a span's keys only once, or else the widest."""
    return next((tiling for tiling in tilings if tiling.rows >= rows), tilings[-1])


def exponent_scale(cache: KvCache) -> float:
    """Two to the power of a product times this is its weight, before the softmax divides."""
    return math.log2(math.e) / math.sqrt(cache.head_dim)


def attend(
    device_info: DeviceInfo,
    forward_batch: torch.Tensor,
    pages: Pages,
    layer: int,
    queries: torch.Tensor,
    tiling: Tiling,
    logs: torch.Tensor | None = None,
) -> torch.Tensor:
    """`logs`, [rows, heads], takes the base 2 logarithm of each softmax's divisor."""
    cache, rows, mixed = pages.cache, len(queries), torch.empty_like(queries)
    partial_rows = tiling.items * min(rows, tiling.rows)
    partials, sums = (
        device_info.empty(partial_rows, cache.heads, cache.head_dim),
        device_info.empty(partial_rows, cache.heads),
    )
    device_info.launch(
        _attend,
        (cache.kv_heads, tiling.blocks(rows)),
        *(forward_batch, queries, mixed, partials, sums, logs),
        **pages.arguments(layer),
        SCALE=exponent_scale(cache),
        WINDOW=cache.window or 0,
        LANES=tiling.lanes,
        KEYS=tiling.keys,
        HAS_FP8=device_info.capability >= 89,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    grid, splits = (cache.heads, min(rows, _MERGING_ROWS)), min(triton.next_power_of_2(tiling.items), MOST_SPLITS.value)
    device_info.launch(_merge, grid, forward_batch, mixed, partials, sums, logs, cache.heads, cache.head_dim, splits)
    return mixed


@triton.jit
def hide(scores: tl.tensor, key: tl.tensor, seen: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Minus infinity wherever a lane does not see a key."""
    past = key - seen[:, None]
    in_tree = (mask[:, None] >> tl.minimum(tl.maximum(past, 0), 63)) & 1
    return tl.where((past < 0) | (in_tree != 0), scores, -float("inf"))


@triton.jit
def _slide(position: tl.tensor, seen: tl.tensor, mask: tl.tensor, WINDOW: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's first trunk slot, and its mask without the ancestors that are behind its window."""
    oldest = position + 1 - WINDOW
    if WINDOW < 64:  # no tree is deeper
        for dropped in range(tl.max(oldest - seen, 0)):
            mask = tl.where(seen + dropped < oldest, mask & (mask - 1), mask)
    return tl.minimum(oldest, seen), mask


@triton.jit
def _attend(
    forward_batch: tl.tensor,
    queries: tl.tensor,
    mixed: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    logs: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    DATA_PAGE: tl.constexpr,
    SCALE_PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    KIND: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    HAS_FP8: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    VALUES: tl.constexpr = KV_HEADS * PAGE_TOKENS
    MODEL: tl.constexpr = queries.dtype.element_ty
    DTYPE: tl.constexpr = MODEL if KIND == "auto" or MODEL.is_fp32() else tl.float16
    start_next(OVERLAP)
    kv_head, lane, dim = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, DIM)
    head = kv_head * GROUP + lane % GROUP
    for index in range(tl.program_id(1), tl.load(forward_batch).to(tl.int32), tl.num_programs(1)):
        item = forward_batch + tl.load(forward_batch + 1) + index * ITEM
        row, live = tl.load(item).to(tl.int32) + lane // GROUP, lane // GROUP < tl.load(item + 1)
        table, start = forward_batch + tl.load(item + 2), tl.load(item + 3).to(tl.int32)
        end, clear, partial = tl.load(item + 4).to(tl.int32), tl.load(item + 5).to(tl.int32), tl.load(item + 6)
        seen, mask = (
            tl.load(forward_batch + row * ROW + SEEN, live, 0).to(tl.int32),
            tl.load(forward_batch + row * ROW + MASK, live, 0),
        )
        if WINDOW > 0:
            oldest, mask = _slide(
                tl.load(forward_batch + row * ROW + POSITION, live, 0).to(tl.int32), seen, mask, WINDOW
            )
        wait(OVERLAP)
        q = tl.load(queries + (row * HEADS + head)[:, None] * DIM + dim, live[:, None], 0.0).to(DTYPE)
        top, total = tl.full((LANES,), -1e30, tl.float32), tl.zeros((LANES,), tl.float32)
        mix = tl.zeros((LANES, DIM), tl.float32)
        for first in range(start, end, KEYS):
            key = first + tl.arange(0, KEYS)
            page = tl.load(table + key // PAGE_TOKENS, key < end, 0)
            place = kv_head * PAGE_TOKENS + key % PAGE_TOKENS
            datum, scale = data + page * DATA_PAGE + place * WIDTH, scales + page * SCALE_PAGE + place * GROUPS
            k = read_heads(datum, scale, key < end, KIND, DIM, GROUPS, HAS_FP8, DTYPE)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")  # [lanes, keys]
            if first + KEYS > clear:
                scores = hide(scores, key, seen, mask)
            if WINDOW > 0:
                scores = tl.where(key >= oldest[:, None], scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
            weights, fade = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
            v = read_heads(
                datum + VALUES * WIDTH, scale + VALUES * GROUPS, key < end, KIND, DIM, GROUPS, HAS_FP8, DTYPE
            )
            mix = tl.dot(weights.to(DTYPE), v, mix * fade[:, None], input_precision="ieee")
            top, total = new_top, total * fade + tl.sum(weights, 1)
        total = tl.maximum(total, 1e-30)  # a row may see none of an item's keys
        mix /= total[:, None]
        if partial < 0:
            tl.store(mixed + (row * HEADS + head)[:, None] * DIM + dim, mix, live[:, None])
            if logs is not None:
                tl.store(logs + row * HEADS + head, top + tl.log2(total), live)
        else:
            at = (partial + lane // GROUP) * HEADS + head
            tl.store(partials + at[:, None] * DIM + dim, mix, live[:, None])
            tl.store(sums + at, top + tl.log2(total), live)


@triton.jit
def _merge(
    forward_batch: tl.tensor,
    mixed: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    logs: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    head, split, dim = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, DIM)
    for index in range(tl.program_id(1), tl.load(forward_batch + 2).to(tl.int32), tl.num_programs(1)):
        merge = forward_batch + tl.load(forward_batch + 3) + index * MERGE
        row, live = tl.load(merge), split < tl.load(merge + 3)
        at = (tl.load(merge + 1) + split * tl.load(merge + 2)) * HEADS + head
        wait(OVERLAP)
        part_logs = tl.load(sums + at, live, -float("inf"))
        parts = tl.load(partials + at[:, None] * DIM + dim, live[:, None], 0.0)
        top = tl.max(part_logs, 0)
        weights = tl.exp2(part_logs - top)
        if logs is not None:
            tl.store(logs + row * HEADS + head, top + tl.log2(tl.sum(weights, 0)))
        tl.store(mixed + (row * HEADS + head) * DIM + dim, tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0))
    wait(OVERLAP)  # with nothing to merge, the next kernel still must not overtake attention
