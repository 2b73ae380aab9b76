"""Records a model's operations once, so that C can run the whole pass with no Python in between.

It comes back to Python only where rows are exchanged: between ranks, or between a target and its trained head.
"""

import ctypes
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from specfleet_engine.kernels.cpu import library
from specfleet_engine.kernels.cpu.attention_scores import Watch
from specfleet_engine.kernels.cpu.library import FORMATS, KV_FORMATS, Kind, Op
from specfleet_engine.kernels.cpu.packing import Packed
from specfleet_engine.kernels.forward_batch import ForwardBatch, scored_rows
from specfleet_engine.kernels.interface import AttentionScores, Forward, KvCache, Mixture, ProcessGroup

_TILE_QUERIES = 48
"""Query heads times tokens that share one reading of a KV head."""
_OVERREAD_ROWS = 16
"""AMX reads whole tiles of rows."""
_described: "weakref.WeakKeyDictionary[KvCache, ctypes.Array[library.Cache]]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Buffer:
    memory: torch.Tensor  # [max_tokens, width] of float32
    scored: bool

    @property
    def width(self) -> int:
        return self.memory.shape[1]


def describe(cache: KvCache) -> "ctypes.Array[library.Cache]":
    """One for each layer. They last as long as the cache."""
    if cache not in _described:
        assert cache.page_tokens * cache.offsets[-1] <= cache.memory.shape[1]  # C checks no bounds
        sizes = (cache.memory.stride(0), cache.page_tokens, cache.heads, cache.kv_heads, cache.head_dim)
        layers = _described[cache] = (library.Cache * cache.layers)()
        for layer, head in enumerate(cache.formats):
            start = cache.memory.data_ptr() + cache.page_tokens * cache.offsets[layer]
            form = KV_FORMATS.get(head.kind, FORMATS[cache.dtype])
            layers[layer] = library.Cache(
                start, cache.rope.data_ptr(), *sizes, head.size_bytes, form, cache.window or 0
            )
    return _described[cache]


def address(values: "array[int] | array[float]") -> int:
    return values.buffer_info()[0]


class _Recorder:
    """Implements `Ops` by writing down what to do."""

    def __init__(self, cache: KvCache, max_tokens: int, staged_floats: Callable[[int, int], int]) -> None:
        self.ops: list[Op] = []
        self._cache, self._max_tokens, self._staged_floats = cache, max_tokens, staged_floats
        self._unused: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._pointed_at: list[object] = []
        self._members: torch.Tensor | None = None
        self.exchanges: list[tuple[int, Callable[[int, int], None]]] = []
        """After so many operations, a function of the pass's rows and its scored rows."""

    def embed(self, table: torch.Tensor) -> Buffer:
        y = self._buffer(table.shape[1], scored=False)
        return self._record(Kind.EMBED, y, y, table, format=FORMATS[table.dtype])

    def norm(self, x: Buffer, weight: torch.Tensor, epsilon: float) -> Buffer:
        return self._record(Kind.NORM, x, self._buffer(x.width, x.scored), weight, epsilon=epsilon)

    def linear(self, x: Buffer, matrix: Packed, add_to: Buffer | None = None) -> Buffer:
        if add_to:
            return self._multiply(Kind.LINEAR_ADD, x, matrix, add_to)
        return self._multiply(Kind.LINEAR, x, matrix, self._buffer(matrix.outputs, x.scored))

    def swiglu(self, x: Buffer, matrix: Packed) -> Buffer:
        return self._multiply(Kind.LINEAR_GATE, x, matrix, self._buffer(matrix.outputs // 2, x.scored))

    def attend(self, qkv: Buffer, layer: int, bias: torch.Tensor | None = None) -> Buffer:
        if bias is not None:
            self._record(Kind.ADD_BIAS, qkv, qkv, bias, y_width=len(bias))  # a product may have padding after it
        y = self._buffer(self._cache.heads * self._cache.head_dim, scored=False)
        for kind in (Kind.STORE_KV, Kind.ATTEND):
            self._record(kind, qkv, y, extra=ctypes.addressof(describe(self._cache)[layer]))
        return y

    def select_logit_rows(self, x: Buffer) -> Buffer:
        return self._record(Kind.SELECT, x, self._buffer(x.width, scored=True))

    def norm_heads(self, qkv: Buffer, weights: torch.Tensor, epsilon: float) -> Buffer:
        sizes = ctypes.addressof(describe(self._cache))
        return self._record(Kind.NORM_HEADS, qkv, qkv, weights, epsilon=epsilon, extra=sizes)

    def fused_moe(self, x: Buffer, scores: Buffer, mixture: Mixture, add_to: Buffer | None = None) -> Buffer:
        """Every expert is recorded. One that no row has chosen has no work, and its weights are not read."""
        if self._members is None:
            self._members = library.allocate(mixture.experts * self._max_tokens * library.MEMBER_BYTES)
        lists = self._members.view(mixture.experts, -1)
        shares = (library.Share * mixture.experts)(*(library.Share(0, members.data_ptr()) for members in lists))
        routing = torch.tensor([mixture.experts, mixture.chosen, mixture.normalised])  # a `Routing` of csrc/ops.h
        self._pointed_at.append(shares)
        self._record(Kind.ROUTE, scores, scores, routing, extra=ctypes.addressof(shares))
        y = add_to or self._record(Kind.CLEAR, x, self._buffer(x.width, x.scored))
        inner = self._buffer(mixture.down[0].inputs, x.scored)
        for share, gate_up, down in zip(map(ctypes.addressof, shares), mixture.gate_up, mixture.down, strict=True):
            self._multiply(Kind.LINEAR_GATE, x, gate_up, inner, share, Kind.STAGE_SHARE)
            self._multiply(Kind.LINEAR_ADD, inner, down, y, share)
        return y

    def all_reduce(self, x: Buffer, process_group: ProcessGroup, add_to: Buffer) -> Buffer:
        part, total, scored_only = x.memory, add_to.memory, x.scored  # holding `x` would keep it from being used again

        def exchange(rows: int, scored: int) -> None:
            rows = scored if scored_only else rows
            process_group.all_reduce(part[:rows])
            total[:rows] += part[:rows]

        self.exchanges.append((len(self.ops), exchange))
        return add_to

    def all_gather(self, x: Buffer, process_group: ProcessGroup) -> Buffer:
        y, spare = (self._buffer(process_group.size * x.width, scored=True) for _ in range(2))

        def exchange(_: int, rows: int) -> None:
            parts = spare.memory[:rows].view(process_group.size, rows, x.width)
            process_group.gather(x.memory[:rows], parts.flatten(0, 1))
            y.memory[:rows].view(rows, process_group.size, x.width).copy_(parts.transpose(0, 1))

        self.exchanges.append((len(self.ops), exchange))
        return y

    def load(self, source: torch.Tensor) -> Buffer:
        y = self._buffer(source.shape[1], scored=False)
        self._in_python(torch.Tensor.copy_, False, y.memory, source)
        return y

    def save(self, x: Buffer, into: torch.Tensor) -> None:
        self._in_python(torch.Tensor.copy_, x.scored, into, x.memory[:, : into.shape[1]])

    def add_activated(self, x: Buffer, bias: torch.Tensor, add_to: Buffer) -> Buffer:
        product = x.memory[:, : len(bias)]
        self._in_python(lambda y, part: y.add_(functional.silu(part + bias)), x.scored, add_to.memory, product)
        return add_to

    def _in_python(
        self, work: Callable[[torch.Tensor, torch.Tensor], object], scored_only: bool, y: torch.Tensor, x: torch.Tensor
    ) -> None:
        def exchange(rows: int, scored: int) -> None:
            rows = scored if scored_only else rows
            work(y[:rows], x[:rows])

        self.exchanges.append((len(self.ops), exchange))

    def _multiply(
        self, kind: Kind, x: Buffer, matrix: Packed, y: Buffer, share: int = 0, stage: Kind = Kind.STAGE
    ) -> Buffer:
        staged = self._buffer(self._staged_floats(matrix.format, matrix.inputs), x.scored)
        self._record(stage, x, staged, matrix.order, format=matrix.format, share=share)
        self._pointed_at.append(matrix)
        more = {"x_width": matrix.inputs, "extra": matrix.extra}
        return self._record(kind, staged, y, matrix.words, format=matrix.format, share=share, **more)

    def _record(self, kind: Kind, x: Buffer, y: Buffer, weight: torch.Tensor | None = None, **more: float) -> Buffer:
        pointers = {"x": x.memory, "y": y.memory} | ({} if weight is None else {"weight": weight})
        self._pointed_at += pointers.values()
        sizes = {"kind": kind, "scored": y.scored, "x_width": x.width, "y_width": y.width}
        self.ops.append(Op(**sizes | {name: tensor.data_ptr() for name, tensor in pointers.items()} | more))
        return y

    def _buffer(self, width: int, scored: bool) -> Buffer:
        """A buffer's memory is used again once the model's code has dropped it, as an allocator would do."""
        unused = self._unused[width]
        size_bytes = 4 * (self._max_tokens + _OVERREAD_ROWS) * width
        memory = unused.pop() if unused else library.allocate(size_bytes).view(torch.float32)
        buffer = Buffer(memory.view(-1, width)[: self._max_tokens], scored)
        weakref.finalize(buffer, unused.append, memory)
        return buffer


class Program:
    def __init__(
        self,
        forward: Forward,
        cache: KvCache,
        max_tokens: int,
        staged_floats: Callable[[int, int], int],
        run: Callable[["ctypes.Array[Op]", library.Pass], None],
    ) -> None:
        self._recorder = _Recorder(cache, max_tokens, staged_floats)  # it owns all that the operations point at
        self._logits = forward(self._recorder).memory
        ops, start, self._stretches = self._recorder.ops, 0, []
        for end, exchange in [*self._recorder.exchanges, (len(ops), lambda rows, scored: None)]:
            self._stretches.append(((Op * (end - start))(*ops[start:end]), exchange))
            start = end
        self._tile_rows = max(1, _TILE_QUERIES * cache.kv_heads // cache.heads)
        self._cache, self._run = cache, run
        self.attention_scores: list[AttentionScores] = []

    def __call__(self, forward_batch: ForwardBatch) -> torch.Tensor:
        rows, pages, tiles, scored = array("q"), array("q"), array("q"), array("q", scored_rows(forward_batch))
        count = 0
        for seq_slice in forward_batch:
            size = len(seq_slice.tokens)
            # C checks no bounds.
            assert seq_slice.start + size <= len(seq_slice.pages) * self._cache.page_tokens and count + size <= len(
                self._logits
            )
            for row in seq_slice.rows():
                rows.extend((*row, len(pages)))
            for first in range(0, size, self._tile_rows):
                tiles.extend((count + first, min(self._tile_rows, size - first)))
            pages.extend(seq_slice.pages)
            count += size
        watch = (
            Watch(forward_batch, self._cache, self._tile_rows)
            if any(seq_slice.observed_tokens for seq_slice in forward_batch)
            else None
        )
        arrays = (*map(address, (rows, scored, pages, tiles)), watch and address(watch.targets))
        step = library.Pass(count, len(scored), len(tiles) // 2, *arrays)
        for ops, exchange in self._stretches:
            if len(ops):
                self._run(ops, step)
            exchange(count, len(scored))
        self.attention_scores = watch.attention_scores() if watch else []
        return self._logits[: len(scored)]
