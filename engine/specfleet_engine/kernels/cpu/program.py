"""Records a model's operations once, so that C can run a whole forward pass with no Python in between.

A pass returns to Python only for a callback, which exchanges rows between ranks or between a target and its draft head.
"""

import ctypes
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from specfleet_engine.kernels.cpu import library
from specfleet_engine.kernels.cpu.attention_scores import CpuScoreBuffers
from specfleet_engine.kernels.cpu.library import FORMATS, KV_FORMATS, Op, OpKind
from specfleet_engine.kernels.cpu.memory import allocate
from specfleet_engine.kernels.cpu.packing import Packed
from specfleet_engine.kernels.forward_batch import ForwardBatch
from specfleet_engine.kernels.interface import AttentionScores, Forward, KvCache, Mixture, ProcessGroup

_TILE_QUERIES = 48
"""The size of an attention tile, in query heads times tokens. A tile reads its KV head once."""
_OVERREAD_ROWS = 16
"""Spare rows at the end of each buffer, since AMX reads whole tiles of rows."""
_layer_caches: "weakref.WeakKeyDictionary[KvCache, ctypes.Array[library.LayerCache]]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Buffer:
    """The memory of one activation."""

    memory: torch.Tensor  # [max_tokens, width] of float32
    scored: bool
    """Whether it holds only the rows that get logits."""

    @property
    def width(self) -> int:
        return self.memory.shape[1]


def layer_caches(cache: KvCache) -> "ctypes.Array[library.LayerCache]":
    """Returns the C description of each layer of a cache. The array lives as long as the cache."""
    if cache not in _layer_caches:
        assert cache.page_tokens * cache.offsets[-1] <= cache.memory.shape[1]  # C checks no bounds
        layers = (library.LayerCache * cache.layers)()
        for layer, head in enumerate(cache.formats):
            layers[layer] = library.LayerCache(
                memory=cache.memory.data_ptr() + cache.page_tokens * cache.offsets[layer],
                rope=cache.rope.data_ptr(),
                page_bytes=cache.memory.stride(0),
                page_tokens=cache.page_tokens,
                heads=cache.heads,
                kv_heads=cache.kv_heads,
                head_dim=cache.head_dim,
                head_bytes=head.size_bytes,
                format=KV_FORMATS.get(head.kind, FORMATS[cache.dtype]),
                window=cache.window or 0,
            )
        _layer_caches[cache] = layers
    return _layer_caches[cache]


def address(values: "array[int] | array[float]") -> int:
    return values.buffer_info()[0]


class _Recorder:
    """Implements `Ops` by appending each operation to a list. It owns all the memory that they point to."""

    def __init__(self, cache: KvCache, max_tokens: int, staged_floats: Callable[[int, int], int]) -> None:
        self.ops: list[Op] = []
        self._cache = cache
        self._max_tokens = max_tokens
        self._staged_floats = staged_floats
        self._free_buffers: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._keep_alive: list[object] = []
        self._routed_rows: torch.Tensor | None = None
        self.callbacks: list[tuple[int, Callable[[int, int], None]]] = []
        """Pairs of an index in `ops` and a function to call there, with the number of rows and of scored rows."""

    def embed(self, table: torch.Tensor) -> Buffer:
        y = self._buffer(table.shape[1], scored=False)
        return self._record(OpKind.EMBED, y, y, table, format=FORMATS[table.dtype])

    def norm(self, x: Buffer, weight: torch.Tensor, epsilon: float) -> Buffer:
        return self._record(OpKind.NORM, x, self._buffer(x.width, x.scored), weight, epsilon=epsilon)

    def linear(self, x: Buffer, matrix: Packed, add_to: Buffer | None = None) -> Buffer:
        if add_to:
            return self._multiply(OpKind.LINEAR_ADD, x, matrix, add_to)
        return self._multiply(OpKind.LINEAR, x, matrix, self._buffer(matrix.outputs, x.scored))

    def swiglu(self, x: Buffer, matrix: Packed) -> Buffer:
        return self._multiply(OpKind.LINEAR_GATE, x, matrix, self._buffer(matrix.outputs // 2, x.scored))

    def attend(self, qkv: Buffer, layer: int, bias: torch.Tensor | None = None) -> Buffer:
        if bias is not None:
            self._record(OpKind.ADD_BIAS, qkv, qkv, bias, y_width=len(bias))  # the rows may be padded
        y = self._buffer(self._cache.heads * self._cache.head_dim, scored=False)
        for kind in (OpKind.STORE_KV, OpKind.ATTEND):
            self._record(kind, qkv, y, extra=ctypes.addressof(layer_caches(self._cache)[layer]))
        return y

    def select_logit_rows(self, x: Buffer) -> Buffer:
        return self._record(OpKind.SELECT, x, self._buffer(x.width, scored=True))

    def norm_heads(self, qkv: Buffer, weights: torch.Tensor, epsilon: float) -> Buffer:
        sizes = ctypes.addressof(layer_caches(self._cache))
        return self._record(OpKind.NORM_HEADS, qkv, qkv, weights, epsilon=epsilon, extra=sizes)

    def fused_moe(self, x: Buffer, scores: Buffer, mixture: Mixture, add_to: Buffer | None = None) -> Buffer:
        """Records every expert. One that no row is routed to does no work, and its weights are not read."""
        if self._routed_rows is None:
            self._routed_rows = allocate(mixture.experts * self._max_tokens * library.EXPERT_ROW_BYTES)
        lists = self._routed_rows.view(mixture.experts, -1)
        all_expert_rows = (library.ExpertRows * mixture.experts)(
            *(library.ExpertRows(0, routed.data_ptr()) for routed in lists)
        )
        routing = torch.tensor([mixture.experts, mixture.chosen, mixture.normalised])  # a `Routing` of csrc/ops.h
        self._keep_alive.append(all_expert_rows)
        self._record(OpKind.ROUTE, scores, scores, routing, extra=ctypes.addressof(all_expert_rows))
        y = self._record(OpKind.CLEAR, x, self._buffer(x.width, x.scored)) if add_to is None else add_to
        inner = self._buffer(mixture.down[0].inputs, x.scored)
        for expert_rows, gate_up, down in zip(
            map(ctypes.addressof, all_expert_rows), mixture.gate_up, mixture.down, strict=True
        ):
            self._multiply(OpKind.LINEAR_GATE, x, gate_up, inner, expert_rows=expert_rows, stage=OpKind.STAGE_EXPERT)
            self._multiply(OpKind.LINEAR_ADD, inner, down, y, expert_rows=expert_rows)
        return y

    def all_reduce(self, x: Buffer, process_group: ProcessGroup, add_to: Buffer) -> Buffer:
        # The callback must not hold `x` itself, or its buffer could not be reused.
        part = x.memory
        total = add_to.memory
        scored_only = x.scored

        def callback(rows: int, scored: int) -> None:
            rows = scored if scored_only else rows
            process_group.all_reduce(part[:rows])
            total[:rows] += part[:rows]

        self.callbacks.append((len(self.ops), callback))
        return add_to

    def all_gather(self, x: Buffer, process_group: ProcessGroup) -> Buffer:
        y = self._buffer(process_group.size * x.width, scored=True)
        spare = self._buffer(process_group.size * x.width, scored=True)

        def callback(_: int, rows: int) -> None:
            parts = spare.memory[:rows].view(process_group.size, rows, x.width)
            process_group.all_gather(x.memory[:rows], parts.flatten(0, 1))
            y.memory[:rows].view(rows, process_group.size, x.width).copy_(parts.transpose(0, 1))

        self.callbacks.append((len(self.ops), callback))
        return y

    def load(self, source: torch.Tensor) -> Buffer:
        y = self._buffer(source.shape[1], scored=False)
        self._record_callback(torch.Tensor.copy_, False, y.memory, source)
        return y

    def save(self, x: Buffer, into: torch.Tensor) -> None:
        self._record_callback(torch.Tensor.copy_, x.scored, into, x.memory[:, : into.shape[1]])

    def add_activated(self, x: Buffer, bias: torch.Tensor, add_to: Buffer) -> Buffer:
        product = x.memory[:, : len(bias)]
        self._record_callback(lambda y, part: y.add_(functional.silu(part + bias)), x.scored, add_to.memory, product)
        return add_to

    def _record_callback(
        self, work: Callable[[torch.Tensor, torch.Tensor], object], scored_only: bool, y: torch.Tensor, x: torch.Tensor
    ) -> None:
        """Has the pass call `work(y, x)` in Python at this point, on the rows that are in use."""

        def callback(rows: int, scored: int) -> None:
            rows = scored if scored_only else rows
            work(y[:rows], x[:rows])

        self.callbacks.append((len(self.ops), callback))

    def _multiply(
        self, kind: OpKind, x: Buffer, matrix: Packed, y: Buffer, expert_rows: int = 0, stage: OpKind = OpKind.STAGE
    ) -> Buffer:
        """Records a matrix product: `stage` converts `x` to the form that the matrix needs, and `kind` multiplies."""
        staged = self._buffer(self._staged_floats(matrix.format, matrix.inputs), x.scored)
        self._record(stage, x, staged, matrix.order, format=matrix.format, expert_rows=expert_rows)
        self._keep_alive.append(matrix)
        return self._record(
            kind,
            staged,
            y,
            matrix.words,
            format=matrix.format,
            expert_rows=expert_rows,
            x_width=matrix.inputs,
            extra=matrix.extra,
        )

    def _record(
        self, kind: OpKind, x: Buffer, y: Buffer, weight: torch.Tensor | None = None, **fields: float
    ) -> Buffer:
        """Appends an operation from `x` to `y`, and returns `y`. `fields` set or override fields of the `Op`."""
        pointers = {"x": x.memory, "y": y.memory} | ({} if weight is None else {"weight": weight})
        self._keep_alive += pointers.values()
        sizes = {"kind": kind, "scored": y.scored, "x_width": x.width, "y_width": y.width}
        self.ops.append(Op(**sizes | {name: tensor.data_ptr() for name, tensor in pointers.items()} | fields))
        return y

    def _buffer(self, width: int, scored: bool) -> Buffer:
        """Returns a buffer. Its memory is reused once the model's code has dropped it, as an allocator would do."""
        free = self._free_buffers[width]
        size_bytes = 4 * (self._max_tokens + _OVERREAD_ROWS) * width
        memory = free.pop() if free else allocate(size_bytes).view(torch.float32)
        buffer = Buffer(memory.view(-1, width)[: self._max_tokens], scored)
        weakref.finalize(buffer, free.append, memory)
        return buffer


class CpuProgram:
    """Implements `Compiled` by replaying the recorded operations in C."""

    def __init__(
        self,
        forward: Forward,
        cache: KvCache,
        max_tokens: int,
        staged_floats: Callable[[int, int], int],
        run: Callable[["ctypes.Array[Op]", library.CBatch], None],
    ) -> None:
        self._recorder = _Recorder(cache, max_tokens, staged_floats)
        self._logits = forward(self._recorder).memory
        ops = self._recorder.ops
        self._segments = []  # runs of operations, each with the callback that follows it
        start = 0
        for end, callback in [*self._recorder.callbacks, (len(ops), lambda rows, scored: None)]:
            self._segments.append(((Op * (end - start))(*ops[start:end]), callback))
            start = end
        self._tile_rows = max(1, _TILE_QUERIES * cache.kv_heads // cache.heads)
        self._cache = cache
        self._run = run
        self.attention_scores: list[AttentionScores] = []

    def __call__(self, forward_batch: ForwardBatch) -> torch.Tensor:
        count = len(forward_batch.tokens)
        slots = forward_batch.slots()
        tables = forward_batch.tables[forward_batch.owners]
        # C checks no bounds.
        assert count <= len(self._logits)
        table_ends = np.append(forward_batch.tables[1:], len(forward_batch.pages))
        assert (tables + slots // self._cache.page_tokens < table_ends[forward_batch.owners]).all()
        visible_lens = forward_batch.visible_lens(slots)
        columns = (forward_batch.tokens, forward_batch.positions, slots, visible_lens, forward_batch.masks, tables)
        rows = np.array(columns).T.copy()
        tiles = np.array(forward_batch.tiles(self._tile_rows)).T.copy()
        scored = forward_batch.scored_rows()
        batch = library.CBatch(
            row_count=count,
            scored_count=len(scored),
            tile_count=len(tiles),
            rows=rows.ctypes.data,
            scored=scored.ctypes.data,
            pages=forward_batch.pages.ctypes.data,
            tiles=tiles.ctypes.data,
        )
        score_buffers = None
        if forward_batch.observed_tokens is not None:
            score_buffers = CpuScoreBuffers(forward_batch, self._cache, self._tile_rows)
            batch.score_targets = address(score_buffers.targets)
        for ops, callback in self._segments:
            if len(ops):
                self._run(ops, batch)
            callback(count, len(scored))
        self.attention_scores = score_buffers.read() if score_buffers else []
        return self._logits[: len(scored)]
