"""Adds up the attention of watched tokens.

A weight is known only once all of a row's keys have been seen. So this follows attention, and reads the keys again.
"""

import math
from itertools import accumulate

import torch
import triton
import triton.language as tl

from specfleet_engine.kernels.cuda.attention import exponent_scale, hide
from specfleet_engine.kernels.cuda.device_info import DeviceInfo, start_next, wait
from specfleet_engine.kernels.cuda.kv_formats import read_heads
from specfleet_engine.kernels.cuda.layout import HEADER, ITEM, MASK, ROW, SEEN, Shape
from specfleet_engine.kernels.cuda.pages import Pages
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, ForwardBatch
from specfleet_engine.kernels.interface import AttentionScores, KvCache


class Tallies:
    """The watched spans' tallies lie end to end in `sums`, which has room for every token to have a full row."""

    def __init__(self, device_info: DeviceInfo, cache: KvCache, max_tokens: int) -> None:
        self._chip = device_info
        self.sums = device_info.empty(
            max_tokens * (len(cache.rope) + MAX_TREE_NODES) if cache.return_attention_scores else 0
        )
        self._shapes: list[tuple[int, int]] = []
        self._ends = [0]
        self._read: list[AttentionScores] | None = []

    def start(self, forward_batch: ForwardBatch) -> bool:
        """Clears room for a pass. Gives whether it is watched."""
        self._shapes, self._read = (
            [seq_slice.tally_shape for seq_slice in forward_batch if seq_slice.observed_tokens],
            [],
        )
        if self._shapes:
            self._ends, self._read = [0, *accumulate(map(math.prod, self._shapes))], None
            assert self._ends[-1] <= len(self.sums), "only a tallied cache can be watched, and only up to its length"
            self.sums[: self._ends[-1]].zero_()
        return bool(self._shapes)

    def read(self) -> list[AttentionScores]:
        """The first call after a watched pass waits for the GPU."""
        if self._read is None:
            flat = self.sums[: self._ends[-1]].to("cpu", copy=True).numpy()
            places = zip(self._ends, self._ends[1:], self._shapes, strict=False)
            self._read = [flat[start:end].reshape(shape) for start, end, shape in places]
        return self._read

    def add(
        self,
        forward_batch: torch.Tensor,
        pages: Pages,
        layer: int,
        queries: torch.Tensor,
        logs: torch.Tensor,
        shape: Shape,
    ) -> None:
        """`logs` is what attention gave for the same plan."""
        device_info, cache, tiling = self._chip, pages.cache, shape.tiling
        device_info.launch(
            _tally,
            (cache.kv_heads, tiling.blocks(shape.rows)),
            *(forward_batch, forward_batch[HEADER.value + shape.rows * ROW.value :], queries, logs, self.sums),
            **pages.arguments(layer),
            SCALE=exponent_scale(cache),
            SHARE=1 / (cache.layers * cache.heads),
            LANES=tiling.lanes,
            KEYS=tiling.keys,
            HAS_FP8=device_info.capability >= 89,
            num_warps=tiling.warps,
        )


@triton.jit
def _tally(
    forward_batch: tl.tensor,
    targets: tl.tensor,
    queries: tl.tensor,
    logs: tl.tensor,
    sums: tl.tensor,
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
    SHARE: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    HAS_FP8: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    MODEL: tl.constexpr = queries.dtype.element_ty
    DTYPE: tl.constexpr = MODEL if KIND == "auto" or MODEL.is_fp32() else tl.float16
    start_next(OVERLAP)
    wait(OVERLAP)
    kv_head, lane, dim = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, DIM)
    for index in range(tl.program_id(1), tl.load(forward_batch).to(tl.int32), tl.num_programs(1)):
        item = forward_batch + tl.load(forward_batch + 1) + index * ITEM
        row = tl.load(item).to(tl.int32) + lane // GROUP
        target = tl.load(targets + row, lane // GROUP < tl.load(item + 1), -1)
        live, at = target >= 0, row * HEADS + kv_head * GROUP + lane % GROUP
        lowest = tl.min(tl.where(live, target, 1 << 62), 0)  # trunk tokens share it, and are added up here
        table, start = forward_batch + tl.load(item + 2), tl.load(item + 3).to(tl.int32)
        end = tl.where(lowest < 1 << 62, tl.load(item + 4).to(tl.int32), start)
        seen, mask = (
            tl.load(forward_batch + row * ROW + SEEN, live, 0).to(tl.int32),
            tl.load(forward_batch + row * ROW + MASK, live, 0),
        )
        q = tl.load(queries + at[:, None] * DIM + dim, live[:, None], 0.0).to(DTYPE)
        log = tl.load(logs + at, live, 0.0)
        for first in range(start, end, KEYS):
            key = first + tl.arange(0, KEYS)
            page = tl.load(table + key // PAGE_TOKENS, key < end, 0)
            place = kv_head * PAGE_TOKENS + key % PAGE_TOKENS
            datum, scale = data + page * DATA_PAGE + place * WIDTH, scales + page * SCALE_PAGE + place * GROUPS
            k = read_heads(datum, scale, key < end, KIND, DIM, GROUPS, HAS_FP8, DTYPE)
            scores = hide(tl.dot(q, tl.trans(k), input_precision="ieee"), key, seen, mask)
            weights = tl.exp2(scores * SCALE - log[:, None]) * SHARE  # [lanes, keys]
            together = tl.sum(tl.where((target == lowest)[:, None], weights, 0.0), 0)
            tl.atomic_add(sums + lowest + key, together, key < end, sem="relaxed")
            tl.atomic_add(
                sums + target[:, None] + key, weights, (target > lowest)[:, None] & (key < end), sem="relaxed"
            )
