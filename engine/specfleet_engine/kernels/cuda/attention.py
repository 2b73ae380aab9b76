"""Paged attention under tree masks, for decoding, verification and prefill alike.

`_attend` runs an online softmax over each item's keys. `_merge` combines the rows whose keys were split among items.
"""

import math

import torch
import triton
import triton.language as tl

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.cuda.device_info import DeviceInfo, launch_dependents, wait_for_previous
from specfleet_engine.kernels.cuda.kv_formats import padded_range, read_heads
from specfleet_engine.kernels.cuda.layout import ITEM, MASK, MAX_SPLITS, MERGE, POSITION, ROW, VISIBLE_LEN, Tiling
from specfleet_engine.kernels.cuda.pages import PageViews, load_pages
from specfleet_engine.kernels.interface import KvCache

_TUNED_TILINGS = {16: (128, 4, 3), 64: (64, 4, 5), 128: (64, 8, 5)}
"""Maps a tile's lanes to (keys read at a time, warps, pipeline stages). They were tuned on an H100."""
_EIGHT_BIT_TILINGS = _TUNED_TILINGS | {16: (64, 4, 5)}
_MAX_MERGE_BLOCKS = 128
"""The most blocks of `_merge` for each head. A block takes several rows if there are more."""
_MAX_TILE_VALUES = 1 << 14
"""The limit on lanes * head_dim, for every tiling but the narrowest."""


def tilings(device_info: DeviceInfo, cache: KvCache) -> list[Tiling]:
    """The tilings that suit a model on this GPU, narrowest first.

    A float32 model gets only one, since its products do not use tensor cores and gain nothing from wide tiles.
    """
    usable: list[Tiling] = []
    group = cache.heads // cache.kv_heads
    padded_dim = triton.next_power_of_2(cache.head_dim)
    head_bytes = padded_dim * cache.dtype.itemsize
    splits = min(max(2, device_info.processors // cache.kv_heads), MAX_SPLITS.value)
    tuned = _EIGHT_BIT_TILINGS if cache.kv_dtype in (KvDtype.FP8, KvDtype.INT8) else _TUNED_TILINGS
    for lanes, (keys, warps, stages) in tuned.items():
        while keys > 16 and (lanes + 2 * keys * (stages // 2 + 1)) * head_bytes > device_info.shared_bytes:
            keys //= 2
        too_wide = cache.dtype == torch.float32 or lanes * padded_dim > _MAX_TILE_VALUES
        if lanes >= group and not (usable and too_wide):
            usable.append(Tiling(lanes, rows=lanes // group, keys=keys, splits=splits, warps=warps, stages=stages))
    return usable


def choose_tiling(tilings: list[Tiling], rows: int) -> Tiling:
    """The narrowest tiling that holds `rows` in one tile, and so reads their keys once; or else the widest."""
    return next((tiling for tiling in tilings if tiling.rows >= rows), tilings[-1])


def exponent_scale(cache: KvCache) -> float:
    """The scale for which exp2(q.k * scale) = exp(q.k / sqrt(head_dim))."""
    return math.log2(math.e) / math.sqrt(cache.head_dim)


def attend(
    device_info: DeviceInfo,
    metadata: torch.Tensor,
    pages: PageViews,
    layer: int,
    queries: torch.Tensor,
    tiling: Tiling,
    log_sums: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns one layer's attention output. Like `queries`, it is [rows, heads * head_dim].

    If given, `log_sums` of [rows, heads] receives the base 2 logarithm of each softmax's denominator.
    """
    cache = pages.cache
    rows = len(queries)
    output = torch.empty_like(queries)
    partial_rows = tiling.partial_rows(rows)
    partials = device_info.empty(partial_rows, cache.heads, cache.head_dim)
    partial_log_sums = device_info.empty(partial_rows, cache.heads)
    device_info.launch(
        _attend,
        (cache.kv_heads, tiling.blocks(rows)),
        metadata,
        queries,
        output,
        partials,
        partial_log_sums,
        log_sums,
        sinks,
        **pages.arguments(layer),
        SCALE=exponent_scale(cache),
        WINDOW=cache.attention_of(layer).window or 0,
        LANES=tiling.lanes,
        KEYS=tiling.keys,
        HAS_FP8=device_info.capability >= 89,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    grid = (cache.heads, min(rows, _MAX_MERGE_BLOCKS))
    splits = triton.next_power_of_2(tiling.splits)
    device_info.launch(
        _merge,
        grid,
        metadata,
        output,
        partials,
        partial_log_sums,
        log_sums,
        sinks,
        HEADS=cache.heads,
        DIM=cache.head_dim,
        PADDED=triton.next_power_of_2(cache.head_dim),
        SPLITS=splits,
        num_warps=1,
    )
    return output


@triton.jit
def apply_mask(scores: tl.tensor, key: tl.tensor, visible_len: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Sets `scores`, which is [lanes, keys], to minus infinity wherever a lane does not attend to a key."""
    tree_index = key - visible_len[:, None]
    in_tree = (mask[:, None] >> tl.minimum(tl.maximum(tree_index, 0), 63)) & 1
    return tl.where((tree_index < 0) | (in_tree != 0), scores, -float("inf"))


@triton.jit
def _apply_window(
    position: tl.tensor, visible_len: tl.tensor, mask: tl.tensor, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each lane's first context slot in the sliding window, and its mask less the ancestors outside it."""
    first_key = position + 1 - WINDOW
    if WINDOW < 64:  # a longer window holds every ancestor in any tree
        for dropped in range(tl.max(first_key - visible_len, 0)):
            mask = tl.where(visible_len + dropped < first_key, mask & (mask - 1), mask)
    return tl.minimum(first_key, visible_len), mask


@triton.jit
def _sink_weight(sink: tl.tensor, max_score: tl.tensor) -> tl.tensor:
    """A sink's term in a softmax's denominator. `max_score` is in base 2, and the bound keeps the term finite."""
    return tl.exp2(tl.minimum(tl.load(sink) * 1.4426950408889634 - max_score, 100.0))


@triton.jit(do_not_specialize=["table_offset"])
def _attend(
    metadata: tl.tensor,
    queries: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,
    partial_log_sums: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    table_offset: tl.tensor,
    TABLE_STRIDE: tl.constexpr,
    DATA_PAGE: tl.constexpr,
    SCALE_PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    KIND: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    HAS_FP8: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (KV head, item). A lane is one query head of one row."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    VALUES: tl.constexpr = KV_HEADS * PAGE_TOKENS
    MODEL: tl.constexpr = queries.dtype.element_ty
    DTYPE: tl.constexpr = MODEL if KIND == "auto" or MODEL.is_fp32() else tl.float16
    launch_dependents(OVERLAP)
    kv_head = tl.program_id(0)
    lane = tl.arange(0, LANES)
    dim, in_head = padded_range(DIM, PADDED)
    head = kv_head * GROUP + lane % GROUP
    for index in range(tl.program_id(1), tl.load(metadata).to(tl.int32), tl.num_programs(1)):
        item = metadata + tl.load(metadata + 1) + index * ITEM
        row = tl.load(item).to(tl.int32) + lane // GROUP
        live = lane // GROUP < tl.load(item + 1)
        table = metadata + tl.load(item + 2)
        start = tl.load(item + 3).to(tl.int32)
        end = tl.load(item + 4).to(tl.int32)
        first_masked = tl.load(item + 5).to(tl.int32)
        partial = tl.load(item + 6)
        visible_len = tl.load(metadata + row * ROW + VISIBLE_LEN, live, 0).to(tl.int32)
        mask = tl.load(metadata + row * ROW + MASK, live, 0)
        if WINDOW > 0:
            first_key, mask = _apply_window(
                tl.load(metadata + row * ROW + POSITION, live, 0).to(tl.int32), visible_len, mask, WINDOW
            )
            # Where other layers see the whole context, items begin at its start. This layer skips most of that.
            start = tl.maximum(start, tl.min(tl.where(live, first_key, end), 0))
        wait_for_previous(OVERLAP)
        q = tl.load(queries + (row * HEADS + head)[:, None] * DIM + dim, live[:, None] & in_head, 0.0).to(DTYPE)
        max_score = tl.full((LANES,), -1e30, tl.float32)
        total = tl.zeros((LANES,), tl.float32)
        accumulator = tl.zeros((LANES, PADDED), tl.float32)
        for first in range(start, end, KEYS):
            key = first + tl.arange(0, KEYS)
            page = load_pages(table, key // PAGE_TOKENS, key < end, table_offset, TABLE_STRIDE)
            head_index = kv_head * PAGE_TOKENS + key % PAGE_TOKENS
            head_data = data + page * DATA_PAGE + head_index * WIDTH
            head_scales = scales + page * SCALE_PAGE + head_index * GROUPS
            k = read_heads(head_data, head_scales, key < end, KIND, DIM, PADDED, GROUPS, HAS_FP8, DTYPE)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")  # [lanes, keys]
            if first + KEYS > first_masked:
                scores = apply_mask(scores, key, visible_len, mask)
            if WINDOW > 0:
                scores = tl.where(key >= first_key[:, None], scores, -float("inf"))
            new_max = tl.maximum(max_score, tl.max(scores, 1) * SCALE)
            weights = tl.exp2(scores * SCALE - new_max[:, None])
            rescale = tl.exp2(max_score - new_max)
            v = read_heads(
                head_data + VALUES * WIDTH,
                head_scales + VALUES * GROUPS,
                key < end,
                KIND,
                DIM,
                PADDED,
                GROUPS,
                HAS_FP8,
                DTYPE,
            )
            accumulator = tl.dot(weights.to(DTYPE), v, accumulator * rescale[:, None], input_precision="ieee")
            max_score = new_max
            total = total * rescale + tl.sum(weights, 1)
        if sinks is not None:  # `_merge` adds the sink of a row that is split
            total += tl.where(partial < 0, _sink_weight(sinks + head, max_score), 0.0)
        total = tl.maximum(total, 1e-30)  # a row may attend to none of an item's keys
        accumulator /= total[:, None]
        if partial < 0:
            tl.store(output + (row * HEADS + head)[:, None] * DIM + dim, accumulator, live[:, None] & in_head)
            if log_sums is not None:
                tl.store(log_sums + row * HEADS + head, max_score + tl.log2(total), live)
        else:
            at = (partial + lane // GROUP) * HEADS + head
            tl.store(partials + at[:, None] * DIM + dim, accumulator, live[:, None] & in_head)
            tl.store(partial_log_sums + at, max_score + tl.log2(total), live)


@triton.jit
def _merge(
    metadata: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,
    partial_log_sums: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Averages each split row's partial outputs, weighted by their softmax denominators. The grid is (head, merge)."""
    launch_dependents(OVERLAP)
    head = tl.program_id(0)
    split = tl.arange(0, SPLITS)
    dim, in_head = padded_range(DIM, PADDED)
    for index in range(tl.program_id(1), tl.load(metadata + 2).to(tl.int32), tl.num_programs(1)):
        merge = metadata + tl.load(metadata + 3) + index * MERGE
        row = tl.load(merge)
        live = split < tl.load(merge + 3)
        at = (tl.load(merge + 1) + split * tl.load(merge + 2)) * HEADS + head
        wait_for_previous(OVERLAP)
        split_log_sums = tl.load(partial_log_sums + at, live, -float("inf"))
        parts = tl.load(partials + at[:, None] * DIM + dim, live[:, None] & in_head, 0.0)
        max_score = tl.max(split_log_sums, 0)
        weights = tl.exp2(split_log_sums - max_score)
        total = tl.sum(weights, 0)
        if sinks is not None:
            total += _sink_weight(sinks + head, max_score)
        if log_sums is not None:
            tl.store(log_sums + row * HEADS + head, max_score + tl.log2(total))
        tl.store(output + (row * HEADS + head) * DIM + dim, tl.sum(parts * weights[:, None], 0) / total, in_head)
    wait_for_previous(OVERLAP)  # with nothing to merge, the next kernel still must not overtake attention
