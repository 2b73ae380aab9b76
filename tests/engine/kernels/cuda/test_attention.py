"""RoPE, the KV write, attention and compaction, against dense arithmetic in float64."""

import random
from dataclasses import replace

import pytest
import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.cuda import attention, pages
from specfleet_engine.kernels.cuda.layout import GraphShape, Tiling, encode_batch
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, ForwardBatch, SequenceSlice
from specfleet_engine.kernels.interface import LayerAttention
from tests.engine.kernels.cuda.support import (
    DEVICE,
    DEVICE_INFO,
    DTYPES,
    ON_GPU,
    TOLERANCE,
    dirty_cache,
    error,
    normal,
    random_tree,
)
from tests.support.kernels import full_only

pytestmark = pytest.mark.slow

LAYER = 1


class TreeSequence:
    """A sequence with a cached prefix, new tokens, and a tree under the last of them."""

    def __init__(self, cache, free_pages, cached, new_tokens, nodes):
        self.cached = cached
        self.context_len = cached + new_tokens
        self.tree = random_tree(nodes, seed=cached)
        self.positions = [*range(self.context_len), *(self.context_len - 1 + depth for depth in self.tree.depths[1:])]
        self.pages = [free_pages.pop() for _ in range(0, len(self.positions), cache.page_tokens)]
        self.qkv = normal(len(self.positions), cache.heads + 2 * cache.kv_heads, cache.head_dim, seed=cached)
        self.qkv[:, cache.heads :, 3] *= 5

    def slice(self, start, end):
        masks = self.tree.attention_masks() if end > self.context_len else []
        return SequenceSlice(
            self.pages,
            start,
            tokens=[0] * (end - start),
            positions=self.positions[start:end],
            context_len=min(end, self.context_len),
            masks=masks,
            sampling_metadata=[],
        )

    def rotated(self, cache):
        q, k, v = self.qkv.double().split([cache.heads, cache.kv_heads, cache.kv_heads], dim=1)
        rotation = torch.complex(*cache.rope[self.positions, 0, :, None].double().unbind(1))
        q, k = (torch.complex(*x.chunk(2, dim=2)) * rotation for x in (q, k))
        return *(cache.head.hadamard(torch.cat([x.real, x.imag], 2)) for x in (q, k)), v

    def stored(self, paged):
        """[2, slots, kv_heads, head_dim], decoded from the pool's own bytes."""
        parts = paged.groups[0].head_parts
        packed = torch.cat([part[self.pages, LAYER].view(torch.uint8) for part in parts], dim=-1)
        heads = paged.cache.head._replace(dtype=torch.float32) if len(parts) > 1 else paged.cache.head
        return heads.unpack(packed.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : len(self.positions)]).double()

    def expected(self, paged):
        cache = paged.cache
        size = len(self.positions)
        visible = torch.ones(size, size, dtype=torch.bool).tril()
        visible[self.context_len :, self.context_len :] = False
        for node in range(1, self.tree.num_drafts + 1):
            visible[
                self.context_len - 1 + node, [self.context_len - 1 + step for step in self.tree.path_nodes(node)]
            ] = True
        if cache.window:
            positions = torch.tensor(self.positions)
            visible &= positions[:, None] - positions < cache.window
        k, v = self.stored(paged).repeat_interleave(cache.heads // cache.kv_heads, dim=2)
        scores = torch.einsum("qhd,khd->hqk", self.rotated(cache)[0][self.cached :], k) / cache.head_dim**0.5
        weights = scores.masked_fill(~visible[self.cached :].to(DEVICE), -torch.inf).softmax(2)
        return torch.einsum("hqk,khd->qhd", weights, v).flatten(1)


class Batch:
    """Sequences whose prefixes are in the cache. A size is (cached tokens, new tokens, tree nodes)."""

    def __init__(self, cache, sizes, device_info=DEVICE_INFO):
        self.device_info = device_info
        self.paged = pages.PageViews.of(cache)
        self.tilings = attention.tilings(device_info, cache)
        free = random.Random(0).sample(range(len(cache.memory)), len(cache.memory))
        self.sequences = [TreeSequence(cache, free, *size) for size in sizes]
        self.write(
            [(sequence, sequence.slice(0, sequence.cached)) for sequence in self.sequences if sequence.cached],
            self.tilings[0],
        )

    def write(self, slices, tiling):
        qkv = torch.cat(
            [sequence.qkv[seq_slice.start :][: len(seq_slice.tokens)] for sequence, seq_slice in slices]
        ).flatten(1)
        qkv = torch.cat([qkv, torch.full_like(qkv[:3], torch.nan)])  # padding
        values = encode_batch(
            ForwardBatch.of([seq_slice for _, seq_slice in slices]),
            GraphShape(len(qkv), tiling),
            self.paged.cache.page_tokens,
        )
        metadata = torch.tensor(values, device=DEVICE)
        return metadata, pages.store(self.device_info, metadata, self.paged, LAYER, torch.stack([qkv / 2, qkv / 2]))

    def error(self, tiling, corrupt=lambda seq_slice: seq_slice):
        """The worst error of `attend`."""
        output = self.attend(tiling, corrupt)
        return error(output, torch.cat([sequence.expected(self.paged) for sequence in self.sequences]))

    def attend(self, tiling, corrupt=lambda seq_slice: seq_slice):
        """Attends for the new tokens. `corrupt` alters each slice once it is written."""
        slices = [(sequence, sequence.slice(sequence.cached, len(sequence.positions))) for sequence in self.sequences]
        metadata, queries = self.write(slices, tiling)
        cache = self.paged.cache
        shape = GraphShape(len(queries), tiling)
        metadata = encode_batch(
            ForwardBatch.of([corrupt(seq_slice) for _, seq_slice in slices]), shape, cache.page_tokens, cache.window
        )
        output = attention.attend(
            self.device_info, torch.tensor(metadata, device=DEVICE), self.paged, LAYER, queries, tiling
        )
        return output[:-3]


RAGGED = [(150, 1, 9), (0, 19, 0), (31, 1, 0), (15, 2, 3)]
"""For each sequence: cached tokens, new tokens and tree nodes."""


@pytest.mark.parametrize(
    ("kind", "heads", "kv_heads", "dim", "page_tokens"),
    [
        (KvDtype.AUTO, 6, 2, 64, 48),
        full_only(KvDtype.FP8, 6, 2, 64, 48),
        full_only(KvDtype.INT8, 6, 2, 64, 48),
        full_only(KvDtype.FP4, 6, 2, 64, 48),
        full_only(KvDtype.AUTO, 4, 1, 128, 16),
        full_only(KvDtype.FP8, 4, 1, 128, 16),
        (KvDtype.INT8, 4, 1, 128, 16),
        (KvDtype.FP4, 4, 1, 128, 16),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_ragged_trees_over_shuffled_pages_match_dense_attention(kind, heads, kv_heads, dim, page_tokens, dtype):
    batch = Batch(dirty_cache(24, page_tokens, heads, kv_heads, dim, dtype, kind), RAGGED)
    for tiling in batch.tilings:
        assert batch.error(tiling._replace(splits=12, split_keys=128)) < 2 * TOLERANCE[dtype]
    for sequence in batch.sequences:
        head = batch.paged.cache.head
        stored = sequence.stored(batch.paged)
        defined = head.unpack(head.pack(torch.stack(sequence.rotated(batch.paged.cache)[1:])))
        assert ((stored - defined).abs() > TOLERANCE[dtype] * stored.abs() + 1e-4).float().mean() < 0.002


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_sequences_attention_is_the_same_to_the_bit_alone_and_in_a_batch(dtype):
    def attend(sizes):
        batch = Batch(dirty_cache(48, 16, 2, 1, 32, dtype), sizes)
        return batch.attend(batch.tilings[0]._replace(splits=8, keys=16, split_keys=32))

    assert torch.equal(attend([(150, 1, 2)]), attend([(150, 1, 2), (200, 1, 0), (140, 2, 0)])[:3])


def test_a_pass_with_more_partial_results_than_fit_is_still_right(monkeypatch):
    monkeypatch.setattr(Tiling, "partial_rows", lambda *_: 10)
    batch = Batch(dirty_cache(24, 16, 2, 1, 32, torch.float32), [(60, 1, 1), (70, 1, 3), (50, 1, 0)])
    assert batch.error(batch.tilings[0]._replace(splits=4, keys=16, split_keys=16)) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("kind", [KvDtype.AUTO, KvDtype.FP8])
def test_the_largest_tree_is_exact_in_float32(kind):
    batch = Batch(dirty_cache(8, 16, 2, 1, 16, torch.float32, kind), [(40, 1, MAX_TREE_NODES)])
    assert batch.error(batch.tilings[0]._replace(splits=64, keys=16, split_keys=16)) < TOLERANCE[torch.float32]


@pytest.mark.parametrize(("window", "kind"), [(3, KvDtype.AUTO), (70, KvDtype.FP8)])
def test_a_window_goes_by_position_and_pages_behind_it_are_not_read(window, kind):
    cache = replace(dirty_cache(24, 16, 2, 1, 32, torch.float32, kind), attention=(LayerAttention(window),) * 2)
    batch = Batch(cache, [(95, 1, 20), (0, 11, 0), (15, 2, 3)])

    def unmap(seq_slice):
        behind = max(0, seq_slice.start + 1 - window) // 16
        return seq_slice._replace(pages=[unused] * behind + seq_slice.pages[behind:])

    unused = min(set(range(24)).difference(*(sequence.pages for sequence in batch.sequences)))  # it reads as NaN
    for splits in (1, 24):
        assert (
            batch.error(batch.tilings[0]._replace(splits=splits, keys=16, split_keys=16), unmap)
            < TOLERANCE[torch.float32]
        )


@pytest.mark.parametrize("splits", [1, 12])
def test_the_comparison_notices_an_ignored_mask_or_page_table(splits):
    batch = Batch(dirty_cache(24, 16, 2, 1, 64, torch.float16), RAGGED)
    tiling = batch.tilings[0]._replace(splits=splits, split_keys=128)
    batch.paged.groups[0].data.nan_to_num_(0)
    assert batch.error(tiling) < 0.004
    assert (
        batch.error(tiling, lambda seq_slice: seq_slice._replace(context_len=seq_slice.start + len(seq_slice.tokens)))
        > 0.1
    )
    assert batch.error(tiling, lambda seq_slice: seq_slice._replace(pages=sorted(seq_slice.pages))) > 0.1


@pytest.mark.parametrize("kind", [KvDtype.FP8, KvDtype.FP4])
def test_fp8_reads_the_same_by_hand_and_by_instruction(kind):
    class Other(type(DEVICE_INFO)):
        def run(self, kernel, grid, args, constants):
            flipped = {"HAS_FP8": not constants["HAS_FP8"]} if "HAS_FP8" in constants else {}
            super().run(kernel, grid, args, constants | flipped)

    device_info = DEVICE_INFO if ON_GPU and DEVICE_INFO.capability < 89 else Other(**vars(DEVICE_INFO))
    batch = Batch(dirty_cache(24, 16, 2, 1, 64, torch.float16, kind), RAGGED[2:], device_info)
    assert batch.error(batch.tilings[0]) < 0.004


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KvDtype)
def test_long_contexts_in_a_pool_past_four_gibibytes(kind):
    cache = dirty_cache(4096, 16, 32, 8, 128, torch.bfloat16, kind, layers=64, positions=9000)
    batch = Batch(cache, [(8000, 1, 16), (700, 300, 0), *((size, 1, 0) for size in range(1, 900, 40))])
    for tiling in batch.tilings:
        assert batch.error(tiling) < 2 * TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("kind", KvDtype)
def test_compaction_moves_slots_in_order_and_nothing_else(kind):
    cache = dirty_cache(4, 16, 6, 3, 64, torch.float16, kind, layers=3)
    cache.memory.random_(generator=torch.Generator(DEVICE).manual_seed(0))
    expected = pages.GroupViews.of(replace(cache, memory=cache.memory.clone()))
    moves = [[(50, 47), (3, 50), (7, 3)], [(20, 17)]]
    for old, new in moves[0] + moves[1]:
        for stored in (expected.data, expected.scales)[: 1 + bool(cache.head.groups)]:
            stored.view(torch.uint8)[new // 16, ..., new % 16, :] = stored.view(torch.uint8)[
                old // 16, ..., old % 16, :
            ]
    values = [3, 9, 11, *(cell for sequence in moves for move in sequence for cell in move)]
    pages.move_slots(DEVICE_INFO, pages.GroupViews.of(cache), torch.tensor(values, device=DEVICE), 2)
    assert torch.equal(cache.memory, expected.cache.memory)
