"""The layout of keys and values in a page, and the kernels that write and move them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.cuda.device_info import DeviceInfo, launch_dependents, load_sum, wait_for_previous
from specfleet_engine.kernels.cuda.kv_formats import padded_range, write_head
from specfleet_engine.kernels.cuda.layout import POOL_SLOT, POSITION, ROW
from specfleet_engine.kernels.interface import KvCache

_MOVE_BLOCK_PLANES = 16
"""The planes that one block moves. A plane is the keys, or the values, of one KV head in one layer."""


class GroupViews(NamedTuple):
    """Typed views of one group's memory, each [pages, layers, 2, kv_heads, page_tokens, width].

    Without quantisation, `scales` is never read.
    """

    cache: KvCache
    data: torch.Tensor
    scales: torch.Tensor
    full: torch.Tensor
    """The layers that a quantised cache keeps in the model's dtype. `data` and `scales` leave them out."""

    @classmethod
    def of(cls, cache: KvCache) -> "GroupViews":
        head = cache.head
        layers = cache.formats.count(cache.head)
        start = 0

        def take(layers: int, width_bytes: int, dtype: torch.dtype) -> torch.Tensor:
            nonlocal start
            shape = torch.Size((layers, 2, cache.kv_heads, cache.page_tokens, width_bytes // dtype.itemsize))
            first = start
            start += shape.numel() * dtype.itemsize
            return torch.unflatten(cache.memory[:, first:start].view(dtype), 1, shape)

        data_type = {KvDtype.AUTO: cache.dtype, KvDtype.INT8: torch.int8}.get(head.kind, torch.uint8)
        data = take(layers, head.data_bytes, data_type)
        scale_type = torch.uint8 if head.kind == KvDtype.FP4 else torch.float32
        scales = take(layers, head.size_bytes - head.data_bytes, scale_type) if head.groups else data
        return cls(cache, data, scales, take(cache.layers - layers, cache.head_dim * cache.dtype.itemsize, cache.dtype))

    @property
    def head_parts(self) -> list[torch.Tensor]:
        """The views that together hold a head in the format `cache.head`."""
        return [self.data, self.scales] if self.cache.head.groups else [self.data]

    def read(self, page: int) -> torch.Tensor:
        """Implements `Kernels.read_page`."""
        packed = torch.cat([part[page].view(torch.uint8) for part in self.head_parts], dim=-1)
        quantised = iter(self.cache.head.unpack(packed) if len(packed) else ())
        full = iter(self.full[page])
        layers = [next(quantised if head == self.cache.head else full) for head in self.cache.formats]
        return torch.stack([layer.permute(2, 0, 1, 3) for layer in layers], dim=1)

    def write(self, page: int, values: torch.Tensor) -> None:
        """Implements `Kernels.write_page`."""
        cache = self.cache
        layers = list(zip(values.permute(1, 2, 3, 0, 4), cache.formats, strict=True))
        full = [layer for layer, head in layers if head != cache.head]
        if full:
            self.full[page] = torch.stack(full)
        quantised = [layer for layer, head in layers if head == cache.head]
        if quantised:
            packed = cache.head.pack(torch.stack(quantised)).tensor_split([cache.head.data_bytes], dim=-1)
            for part, codes in zip(self.head_parts, packed, strict=False):
                part[page].view(torch.uint8).copy_(codes)

    def arguments(self, layer: int) -> dict[str, object]:
        """The keyword arguments with which a kernel finds one layer's heads."""
        cache = self.cache
        head = self.cache.formats[layer]
        data = self.data if head == cache.head else self.full
        scales = self.scales if head == cache.head else self.full
        index = cache.formats[:layer].count(head)
        return {
            "data": data[:, index],
            "scales": scales[:, index],
            "DATA_PAGE": data.stride(0),
            "SCALE_PAGE": scales.stride(0),
            "WIDTH": data.shape[-1],
            "GROUPS": head.groups,
            "KIND": str(head.kind),
            "PAGE_TOKENS": cache.page_tokens,
            "HEADS": cache.heads,
            "KV_HEADS": cache.kv_heads,
            "DIM": cache.head_dim,
            "PADDED": triton.next_power_of_2(cache.head_dim),
        }


class PageViews(NamedTuple):
    """Typed views of a cache's memory, for each of its groups of layers."""

    cache: KvCache
    groups: tuple[GroupViews, ...]

    @classmethod
    def of(cls, cache: KvCache) -> "PageViews":
        return cls(cache, tuple(map(GroupViews.of, cache.groups)))

    def arguments(self, layer: int) -> dict[str, object]:
        """The keyword arguments with which a kernel finds one layer's pages in a page table, and its heads in those."""
        group, index = self.cache.layout.place(layer)
        return self.groups[group].arguments(index) | {"table_offset": group, "TABLE_STRIDE": len(self.groups)}


@triton.jit
def load_pages(
    table: tl.tensor, block: tl.tensor, live: tl.tensor, offset: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    """Loads a group's page of each block from a page table."""
    if STRIDE > 1:
        table += offset
    return tl.load(table + block * STRIDE, live, 0)


def store(
    device_info: DeviceInfo,
    metadata: torch.Tensor,
    pages: PageViews,
    layer: int,
    qkv: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Applies RoPE, writes keys and values to their slots, and returns the queries as [rows, heads * head_dim].

    `qkv` is the partial sums of the projection: [parts, rows, (heads + 2 * kv_heads) * head_dim].
    """
    cache = pages.cache
    (parts, rows, _) = qkv.shape
    queries = device_info.empty(rows, cache.heads * cache.head_dim, dtype=cache.dtype)
    lanes = triton.next_power_of_2(cache.heads // cache.kv_heads)
    sizes = {"PARTS": parts, "LANES": lanes, "MAX_VALUE": cache.formats[layer].max_value, **pages.arguments(layer)}
    rope = cache.rope[:, cache.attention_of(layer).rope_table]
    sizes |= {"ROTARY": cache.rotary_dim, "ROPE_STRIDE": rope.stride(0)}
    grid = (rows, cache.kv_heads)
    device_info.launch(_store, grid, metadata, qkv, qkv.stride(0), bias, rope, queries, num_warps=2, **sizes)
    return queries


@triton.jit
def _hadamard(x: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Implements `HeadFormat.hadamard` on [rows, padded head_dim]."""
    SIZE: tl.constexpr = DIM & (0 - DIM)  # the largest power of two that divides it
    BLOCKS: tl.constexpr = x.shape[0] * x.shape[1] // SIZE
    blocks = tl.reshape(x, (BLOCKS, SIZE))
    for stage in tl.static_range(8):
        if 1 << stage < SIZE:
            even, odd = tl.split(tl.reshape(blocks, (BLOCKS, SIZE // 2, 2)))
            blocks = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (BLOCKS, SIZE))
            blocks *= 0.7071067811865476
    return tl.reshape(blocks, x.shape)


@triton.jit
def _load_projection(
    qkv: tl.tensor, bias: tl.tensor, column: tl.tensor, live: tl.tensor, stride: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    x = load_sum(qkv + column, live, stride, PARTS)
    if bias is not None:
        x += tl.load(bias + column, live, 0.0)
    return x


@triton.jit(do_not_specialize=["table_offset"])
def _store(
    metadata: tl.tensor,
    qkv: tl.tensor,
    part_stride: tl.tensor,
    bias: tl.tensor,
    rope: tl.tensor,
    queries: tl.tensor,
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
    ROTARY: tl.constexpr,
    ROPE_STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    LANES: tl.constexpr,
    MAX_VALUE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (row, KV head). A lane is one of the query heads that share the KV head."""
    launch_dependents(OVERLAP)
    row = tl.program_id(0)
    head = tl.program_id(1)
    dim, in_head = padded_range(DIM, PADDED)
    pool_slot = tl.load(metadata + row * ROW + POOL_SLOT)
    page = pool_slot // PAGE_TOKENS
    if TABLE_STRIDE > 1:
        page = tl.load(metadata + page + table_offset, pool_slot >= 0, 0)
    angles = rope + tl.load(metadata + row * ROW + POSITION) * ROPE_STRIDE + dim % (ROTARY // 2)
    _, turned = padded_range(ROTARY, PADDED)
    cos = tl.load(angles, turned, 1.0)
    sin = tl.load(angles + ROTARY // 2, turned, 0.0) * tl.where(dim < ROTARY // 2, -1.0, 1.0)
    partner = (dim + ROTARY // 2) % ROTARY
    wait_for_previous(OVERLAP)
    if pool_slot >= 0:
        lane = tl.arange(0, LANES)[:, None]
        first = (head * (HEADS // KV_HEADS) + lane) * DIM
        live = (lane < HEADS // KV_HEADS) & in_head
        qkv += row * (HEADS + 2 * KV_HEADS) * DIM
        q = _load_projection(qkv, bias, first + dim, live, part_stride, PARTS) * cos
        q += _load_projection(qkv, bias, first + partner, live, part_stride, PARTS) * sin
        key = (HEADS + head) * DIM
        k = _load_projection(qkv, bias, key + dim, in_head, part_stride, PARTS) * cos
        k += _load_projection(qkv, bias, key + partner, in_head, part_stride, PARTS) * sin
        v = _load_projection(qkv, bias, key + KV_HEADS * DIM + dim, in_head, part_stride, PARTS)
        if KIND == "fp4":
            q = _hadamard(q, DIM)
            k = tl.reshape(_hadamard(k[None, :], DIM), (PADDED,))
        tl.store(queries + row * HEADS * DIM + first + dim, q, live)
        head_index = head * PAGE_TOKENS + pool_slot % PAGE_TOKENS
        data += page * DATA_PAGE + head_index * WIDTH
        scales += page * SCALE_PAGE + head_index * GROUPS
        VALUES: tl.constexpr = KV_HEADS * PAGE_TOKENS
        write_head(k, data, scales, KIND, DIM, GROUPS, MAX_VALUE)
        write_head(v, data + VALUES * WIDTH, scales + VALUES * GROUPS, KIND, DIM, GROUPS, MAX_VALUE)


def move_slots(device_info: DeviceInfo, pages: GroupViews, moves: torch.Tensor, sequences: int) -> None:
    """Copies KV between pool slots, with the sequences in parallel.

    `moves` holds `sequences + 1` offsets into itself, which delimit each sequence's (source, destination) pairs.
    """
    for stored in filter(torch.numel, (*pages.head_parts, pages.full)):
        planes = stored.shape[1:4].numel()
        (page_tokens, width) = stored.shape[4:]
        grid = (sequences, triton.cdiv(planes, _MOVE_BLOCK_PLANES))
        device_info.launch(
            _move_slots,
            grid,
            moves,
            stored,
            PAGE=stored.stride(0),
            PLANES=planes,
            PAGE_TOKENS=page_tokens,
            WIDTH=width,
            PADDED=triton.next_power_of_2(width),
            BLOCK=_MOVE_BLOCK_PLANES,
        )


@triton.jit
def _move_slots(
    moves: tl.tensor,
    stored: tl.tensor,
    PAGE: tl.constexpr,
    PLANES: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copies one sequence's slots in order, since a move may fill the slot that an earlier one has left."""
    plane = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column, in_head = padded_range(WIDTH, PADDED)
    live = (plane < PLANES) & in_head
    stored += plane * PAGE_TOKENS * WIDTH + column
    for at in range(tl.load(moves + tl.program_id(0)), tl.load(moves + tl.program_id(0) + 1), 2):
        source = tl.load(moves + at)
        destination = tl.load(moves + at + 1)
        x = tl.load(stored + source // PAGE_TOKENS * PAGE + source % PAGE_TOKENS * WIDTH, live)
        tl.store(stored + destination // PAGE_TOKENS * PAGE + destination % PAGE_TOKENS * WIDTH, x, live)
