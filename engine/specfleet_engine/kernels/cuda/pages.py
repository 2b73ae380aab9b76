"""How keys and values lie in a page, and the kernels that put them there."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.cuda.device_info import DeviceInfo, start_next, summed, wait
from specfleet_engine.kernels.cuda.kv_formats import write_head
from specfleet_engine.kernels.cuda.layout import CELL, POSITION, ROW
from specfleet_engine.kernels.interface import KvCache

_MOVED_PLANES = 16


class Pages(NamedTuple):
    """Each is [pages, layers, 2, kv_heads, page_tokens, width]. Without quantisation, `scales` goes unread."""

    cache: KvCache
    data: torch.Tensor
    scales: torch.Tensor
    full: torch.Tensor
    """The layers that a quantised cache keeps in the model's dtype. The other two leave them out."""

    @classmethod
    def of(cls, cache: KvCache) -> "Pages":
        head, layers, start = cache.head, cache.formats.count(cache.head), 0

        def take(layers: int, width_bytes: int, dtype: torch.dtype) -> torch.Tensor:
            nonlocal start
            shape = torch.Size((layers, 2, cache.kv_heads, cache.page_tokens, width_bytes // dtype.itemsize))
            first, start = start, start + shape.numel() * dtype.itemsize
            return torch.unflatten(cache.memory[:, first:start].view(dtype), 1, shape)

        data_type = {KvDtype.AUTO: cache.dtype, KvDtype.INT8: torch.int8}.get(head.kind, torch.uint8)
        data = take(layers, head.data_bytes, data_type)
        scale_type = torch.uint8 if head.kind == KvDtype.FP4 else torch.float32
        scales = take(layers, head.size_bytes - head.data_bytes, scale_type) if head.groups else data
        return cls(cache, data, scales, take(cache.layers - layers, cache.head_dim * cache.dtype.itemsize, cache.dtype))

    @property
    def coded(self) -> list[torch.Tensor]:
        """The parts of a head in `cache.head`'s format."""
        return [self.data, self.scales] if self.cache.head.groups else [self.data]

    def read(self, page: int) -> torch.Tensor:
        """See `Kernels.read_page`."""
        packed = torch.cat([part[page].view(torch.uint8) for part in self.coded], dim=-1)
        coded, full = iter(self.cache.head.unpack(packed) if len(packed) else ()), iter(self.full[page])
        layers = [next(coded if head == self.cache.head else full) for head in self.cache.formats]
        return torch.stack([layer.permute(2, 0, 1, 3) for layer in layers], dim=1)

    def write(self, page: int, values: torch.Tensor) -> None:
        cache = self.cache
        layers = list(zip(values.permute(1, 2, 3, 0, 4), cache.formats, strict=True))
        if full := [layer for layer, head in layers if head != cache.head]:
            self.full[page] = torch.stack(full)
        if coded := [layer for layer, head in layers if head == cache.head]:
            packed = cache.head.pack(torch.stack(coded)).tensor_split([cache.head.data_bytes], dim=-1)
            for part, codes in zip(self.coded, packed, strict=False):
                part[page].view(torch.uint8).copy_(codes)

    def arguments(self, layer: int) -> dict[str, object]:
        """What a kernel needs to find one layer's heads."""
        cache, head = self.cache, self.cache.formats[layer]
        data, scales = (self.data, self.scales) if head == cache.head else (self.full, self.full)
        place = cache.formats[:layer].count(head)
        return {
            "data": data[:, place],
            "scales": scales[:, place],
            "DATA_PAGE": data.stride(0),
            "SCALE_PAGE": scales.stride(0),
            "WIDTH": data.shape[-1],
            "GROUPS": head.groups,
            "KIND": str(head.kind),
            "PAGE_TOKENS": cache.page_tokens,
            "HEADS": cache.heads,
            "KV_HEADS": cache.kv_heads,
            "DIM": cache.head_dim,
        }


def store(
    device_info: DeviceInfo,
    forward_batch: torch.Tensor,
    pages: Pages,
    layer: int,
    qkv: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Rotates queries and keys, and writes keys and values. `qkv` is [parts, rows, width]. Gives the queries."""
    cache, (parts, rows, _) = pages.cache, qkv.shape
    queries = device_info.empty(rows, cache.heads * cache.head_dim, dtype=cache.dtype)
    lanes = triton.next_power_of_2(cache.heads // cache.kv_heads)
    sizes = {"PARTS": parts, "LANES": lanes, "TOP": cache.formats[layer].top, **pages.arguments(layer)}
    grid = (rows, cache.kv_heads)
    device_info.launch(_store, grid, forward_batch, qkv, qkv.stride(0), bias, cache.rope, queries, num_warps=2, **sizes)
    return queries


@triton.jit
def _spread(x: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """`HeadFormat.spread`"""
    for stage in tl.static_range(8):
        if 1 << stage < DIM:
            even, odd = tl.split(tl.reshape(x, (ROWS, DIM // 2, 2)))
            x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (ROWS, DIM)) * 0.7071067811865476
    return x


@triton.jit
def _biased(
    qkv: tl.tensor, bias: tl.tensor, column: tl.tensor, live: tl.tensor, stride: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    x = summed(qkv + column, live, stride, PARTS)
    if bias is not None:
        x += tl.load(bias + column, live, 0.0)
    return x


@triton.jit
def _store(
    forward_batch: tl.tensor,
    qkv: tl.tensor,
    part_stride: tl.tensor,
    bias: tl.tensor,
    rope: tl.tensor,
    queries: tl.tensor,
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
    PARTS: tl.constexpr,
    LANES: tl.constexpr,
    TOP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    row, head, dim = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM)
    cell = tl.load(forward_batch + row * ROW + CELL)
    angles = rope + tl.load(forward_batch + row * ROW + POSITION) * DIM + dim % (DIM // 2)
    cos, sin = tl.load(angles), tl.load(angles + DIM // 2) * tl.where(dim < DIM // 2, -1.0, 1.0)
    partner = (dim + DIM // 2) % DIM
    wait(OVERLAP)
    if cell >= 0:
        lane = tl.arange(0, LANES)[:, None]
        first, live = (head * (HEADS // KV_HEADS) + lane) * DIM, lane < HEADS // KV_HEADS
        qkv += row * (HEADS + 2 * KV_HEADS) * DIM
        q = _biased(qkv, bias, first + dim, live, part_stride, PARTS) * cos
        q += _biased(qkv, bias, first + partner, live, part_stride, PARTS) * sin
        key = (HEADS + head) * DIM
        k = _biased(qkv, bias, key + dim, dim < DIM, part_stride, PARTS) * cos
        k += _biased(qkv, bias, key + partner, dim < DIM, part_stride, PARTS) * sin
        v = _biased(qkv, bias, key + KV_HEADS * DIM + dim, dim < DIM, part_stride, PARTS)
        if KIND == "fp4":
            q, k = _spread(q, LANES, DIM), tl.reshape(_spread(k[None, :], 1, DIM), (DIM,))
        tl.store(queries + row * HEADS * DIM + first + dim, q, live)
        page, place = cell // PAGE_TOKENS, head * PAGE_TOKENS + cell % PAGE_TOKENS
        data += page * DATA_PAGE + place * WIDTH
        scales += page * SCALE_PAGE + place * GROUPS
        VALUES: tl.constexpr = KV_HEADS * PAGE_TOKENS
        write_head(k, data, scales, KIND, GROUPS, TOP)
        write_head(v, data + VALUES * WIDTH, scales + VALUES * GROUPS, KIND, GROUPS, TOP)


def compact(device_info: DeviceInfo, pages: Pages, moves: torch.Tensor, sequences: int) -> None:
    """`moves` starts with where each sequence's (from, to) cells begin, and where the last one's end."""
    for stored in filter(torch.numel, (*pages.coded, pages.full)):
        planes, (page_tokens, width) = stored.shape[1:4].numel(), stored.shape[4:]
        grid = (sequences, triton.cdiv(planes, _MOVED_PLANES))
        device_info.launch(_compact, grid, moves, stored, stored.stride(0), planes, page_tokens, width, _MOVED_PLANES)


@triton.jit
def _compact(
    moves: tl.tensor,
    stored: tl.tensor,
    PAGE: tl.constexpr,
    PLANES: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """In order, since one move may fill the slot that an earlier one has left."""
    plane = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    stored += plane * PAGE_TOKENS * WIDTH + tl.arange(0, WIDTH)
    for at in range(tl.load(moves + tl.program_id(0)), tl.load(moves + tl.program_id(0) + 1), 2):
        old, new = tl.load(moves + at), tl.load(moves + at + 1)
        x = tl.load(stored + old // PAGE_TOKENS * PAGE + old % PAGE_TOKENS * WIDTH, plane < PLANES)
        tl.store(stored + new // PAGE_TOKENS * PAGE + new % PAGE_TOKENS * WIDTH, x, plane < PLANES)
