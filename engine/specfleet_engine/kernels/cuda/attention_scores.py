"""Accumulates the attention scores of observed tokens.

A softmax weight is known only once all of a row's keys have been read. So this kernel runs after attention, and reads
the keys again.
"""

import math
from itertools import accumulate

import torch
import triton
import triton.language as tl

from specfleet_engine.kernels.cuda.attention import apply_mask, exponent_scale
from specfleet_engine.kernels.cuda.device_info import DeviceInfo, launch_dependents, wait_for_previous
from specfleet_engine.kernels.cuda.kv_formats import padded_range, read_heads
from specfleet_engine.kernels.cuda.layout import HEADER, ITEM, MASK, ROW, VISIBLE_LEN, GraphShape
from specfleet_engine.kernels.cuda.pages import PageViews, load_pages
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, ForwardBatch
from specfleet_engine.kernels.interface import AttentionScores, KvCache


class CudaScoreBuffers:
    """The attention scores of one pass.

    The observed slices' scores lie end to end in `sums`, which has room for a full row for every token.
    """

    def __init__(self, device_info: DeviceInfo, cache: KvCache, max_tokens: int) -> None:
        self._device_info = device_info
        max_slots = len(cache.rope) + MAX_TREE_NODES
        self.sums = device_info.empty(max_tokens * max_slots if cache.return_attention_scores else 0)
        self._shapes: list[tuple[int, int]] = []
        self._offsets = [0]
        self._host_scores: list[AttentionScores] | None = []

    def start(self, forward_batch: ForwardBatch) -> bool:
        """Zeroes the scores of a new batch. Returns whether it has any observed token."""
        slices = () if forward_batch.observed_tokens is None else forward_batch
        self._shapes = [seq_slice.attention_scores_shape for seq_slice in slices if seq_slice.observed_tokens]
        self._host_scores = []
        if self._shapes:
            self._offsets = [0, *accumulate(map(math.prod, self._shapes))]
            self._host_scores = None
            assert self._offsets[-1] <= len(self.sums), "observed tokens need return_attention_scores, and room"
            self.sums[: self._offsets[-1]].zero_()
        return bool(self._shapes)

    def read(self) -> list[AttentionScores]:
        """Returns the last pass's scores. If it had any, the first call waits for the GPU."""
        if self._host_scores is None:
            flat = self.sums[: self._offsets[-1]].to("cpu", copy=True).numpy()
            ranges = zip(self._offsets, self._offsets[1:], self._shapes, strict=False)
            self._host_scores = [flat[start:end].reshape(shape) for start, end, shape in ranges]
        return self._host_scores

    def add(
        self,
        metadata: torch.Tensor,
        pages: PageViews,
        layer: int,
        queries: torch.Tensor,
        log_sums: torch.Tensor,
        shape: GraphShape,
    ) -> None:
        """Adds one layer's weights. `log_sums` comes from `attention.attend` on the same batch."""
        device_info = self._device_info
        cache = pages.cache
        tiling = shape.tiling
        targets = metadata[HEADER.value + shape.rows * ROW.value :]
        device_info.launch(
            _accumulate_scores,
            (cache.kv_heads, tiling.blocks(shape.rows)),
            metadata,
            targets,
            queries,
            log_sums,
            self.sums,
            **pages.arguments(layer),
            SCALE=exponent_scale(cache),
            MEAN_FACTOR=1 / (cache.layers * cache.heads),
            LANES=tiling.lanes,
            KEYS=tiling.keys,
            HAS_FP8=device_info.capability >= 89,
            num_warps=tiling.warps,
        )


@triton.jit(do_not_specialize=["table_offset"])
def _accumulate_scores(
    metadata: tl.tensor,
    targets: tl.tensor,
    queries: tl.tensor,
    log_sums: tl.tensor,
    sums: tl.tensor,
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
    MEAN_FACTOR: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    HAS_FP8: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Adds each observed row's softmax weights to its target. The grid is (KV head, item), as in attention."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    MODEL: tl.constexpr = queries.dtype.element_ty
    DTYPE: tl.constexpr = MODEL if KIND == "auto" or MODEL.is_fp32() else tl.float16
    launch_dependents(OVERLAP)
    wait_for_previous(OVERLAP)
    kv_head = tl.program_id(0)
    lane = tl.arange(0, LANES)
    dim, in_head = padded_range(DIM, PADDED)
    for index in range(tl.program_id(1), tl.load(metadata).to(tl.int32), tl.num_programs(1)):
        item = metadata + tl.load(metadata + 1) + index * ITEM
        row = tl.load(item).to(tl.int32) + lane // GROUP
        target = tl.load(targets + row, lane // GROUP < tl.load(item + 1), -1)
        live = target >= 0
        at = row * HEADS + kv_head * GROUP + lane % GROUP
        # Context tokens all have the lowest target. They are summed in the block, which saves atomic additions.
        lowest = tl.min(tl.where(live, target, 1 << 62), 0)
        table = metadata + tl.load(item + 2)
        start = tl.load(item + 3).to(tl.int32)
        end = tl.where(lowest < 1 << 62, tl.load(item + 4).to(tl.int32), start)
        visible_len = tl.load(metadata + row * ROW + VISIBLE_LEN, live, 0).to(tl.int32)
        mask = tl.load(metadata + row * ROW + MASK, live, 0)
        q = tl.load(queries + at[:, None] * DIM + dim, live[:, None] & in_head, 0.0).to(DTYPE)
        log_sum = tl.load(log_sums + at, live, 0.0)
        for first in range(start, end, KEYS):
            key = first + tl.arange(0, KEYS)
            page = load_pages(table, key // PAGE_TOKENS, key < end, table_offset, TABLE_STRIDE)
            head_index = kv_head * PAGE_TOKENS + key % PAGE_TOKENS
            head_data = data + page * DATA_PAGE + head_index * WIDTH
            head_scales = scales + page * SCALE_PAGE + head_index * GROUPS
            k = read_heads(head_data, head_scales, key < end, KIND, DIM, PADDED, GROUPS, HAS_FP8, DTYPE)
            scores = apply_mask(tl.dot(q, tl.trans(k), input_precision="ieee"), key, visible_len, mask)
            weights = tl.exp2(scores * SCALE - log_sum[:, None]) * MEAN_FACTOR  # [lanes, keys]
            context_weights = tl.sum(tl.where((target == lowest)[:, None], weights, 0.0), 0)
            tl.atomic_add(sums + lowest + key, context_weights, key < end, sem="relaxed")
            tl.atomic_add(
                sums + target[:, None] + key, weights, (target > lowest)[:, None] & (key < end), sem="relaxed"
            )
