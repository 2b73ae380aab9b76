"""Records a model's operations once, so that C can run a whole forward pass with no Python in between."""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.nn import functional

from specfleet_engine.kernels.cpu import library
from specfleet_engine.kernels.cpu.layer_cache import layer_caches
from specfleet_engine.kernels.cpu.library import FORMATS, Op, OpKind
from specfleet_engine.kernels.cpu.memory import allocate
from specfleet_engine.kernels.cpu.packing import Packed
from specfleet_engine.kernels.interface import SILU, Activation, KvCache, Lora, Mixture, ProcessGroup
from specfleet_engine.kernels.qk_norm import norm_qk_in_place

_OVERREAD_ROWS = 16
"""Spare rows at the end of each buffer, since AMX reads whole tiles of rows."""


@dataclass(eq=False)
class Buffer:
    """The memory of one activation."""

    memory: torch.Tensor  # [max_tokens, width] of float32
    scored: bool
    """Whether it holds only the rows that get logits."""

    @property
    def width(self) -> int:
        return self.memory.shape[1]


class Recorder:
    """Implements `Ops` by appending each operation to a list. It owns all the memory that they point to."""

    def __init__(self, cache: KvCache, max_tokens: int, staged_floats: Callable[[int, int], int]) -> None:
        self.ops: list[Op] = []
        self._cache = cache
        self._max_tokens = max_tokens
        self._staged_floats = staged_floats
        self._free_buffers: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._keep_alive: list[object] = []
        self._routed_rows: torch.Tensor | None = None
        self.lora_slots = 0
        self.callbacks: list[tuple[int, Callable[[int, int], None]]] = []
        """Pairs of an index in `ops` and a function to call there, with the number of rows and of scored rows."""

    def embed(self, table: torch.Tensor) -> Buffer:
        y = self._buffer(table.shape[1], scored=False)
        return self._record(OpKind.EMBED, y, y, table, format=FORMATS[table.dtype])

    def norm(self, x: Buffer, weight: torch.Tensor, epsilon: float) -> Buffer:
        return self._record(OpKind.NORM, x, self._buffer(x.width, x.scored), weight, epsilon=epsilon)

    def linear(self, x: Buffer, matrix: Packed, add_to: Buffer | None = None, lora: Lora | None = None) -> Buffer:
        update = self._lora_update(x, lora, matrix.outputs)
        if add_to:
            return self._multiply(OpKind.LINEAR_ADD, x, matrix, add_to, update=update)
        return self._multiply(OpKind.LINEAR, x, matrix, self._buffer(matrix.outputs, x.scored), update=update)

    def swiglu(self, x: Buffer, matrix: Packed, activation: Activation = SILU, lora: Lora | None = None) -> Buffer:
        update = self._lora_update(x, lora, matrix.outputs)
        y = self._buffer(matrix.outputs // 2, x.scored)
        return self._multiply(OpKind.LINEAR_GATE, x, matrix, y, update=update, activation=activation)

    def attend(
        self, qkv: Buffer, layer: int, bias: torch.Tensor | None = None, sinks: torch.Tensor | None = None
    ) -> Buffer:
        self.store_kv(qkv, layer, bias)
        y = self._buffer(self._cache.heads * self._cache.head_dim, scored=False)
        return self._record(OpKind.ATTEND, qkv, y, sinks, extra=ctypes.addressof(layer_caches(self._cache)[layer]))

    def store_kv(self, qkv: Buffer, layer: int, bias: torch.Tensor | None = None) -> None:
        if bias is not None:
            self.add_bias(qkv, bias)
        self._record(OpKind.STORE_KV, qkv, qkv, extra=ctypes.addressof(layer_caches(self._cache)[layer]))

    def add_bias(self, residual: Buffer, bias: torch.Tensor) -> Buffer:
        padded = allocate(4 * residual.width).view(torch.float32).zero_()  # as the rows may be
        padded[: len(bias)] = bias
        return self._record(OpKind.ADD_BIAS, residual, residual, padded)

    def add_normed(self, x: Buffer, weight: torch.Tensor, epsilon: float, add_to: Buffer) -> Buffer:
        return self._record(OpKind.ADD_NORMED, x, add_to, weight, epsilon=epsilon)

    def norm_qk(
        self, qkv: Buffer, weight: torch.Tensor, epsilon: float, process_group: ProcessGroup | None = None
    ) -> Buffer:
        cache = self._cache
        if process_group is None:
            sizes = ctypes.addressof(layer_caches(cache))
            return self._record(OpKind.NORM_QK, qkv, qkv, weight, epsilon=epsilon, extra=sizes)
        self._record_callback(
            lambda rows, _: norm_qk_in_place(rows, weight, epsilon, cache, process_group), False, qkv.memory, qkv.memory
        )
        return qkv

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
        if mixture.router_bias is not None:
            self.add_bias(scores, mixture.router_bias)
        self._record(OpKind.ROUTE, scores, scores, routing, extra=ctypes.addressof(all_expert_rows))
        y = self._record(OpKind.CLEAR, x, self._buffer(x.width, x.scored)) if add_to is None else add_to
        inner = self._buffer(mixture.down[0].inputs, x.scored)
        for expert, expert_rows in enumerate(map(ctypes.addressof, all_expert_rows)):
            self._multiply(
                OpKind.LINEAR_GATE,
                x,
                mixture.gate_up[expert],
                inner,
                expert_rows=expert_rows,
                stage=OpKind.STAGE_EXPERT,
                bias=None if mixture.gate_up_bias is None else mixture.gate_up_bias[expert],
                activation=mixture.activation,
            )
            down_bias = None if mixture.down_bias is None else mixture.down_bias[expert]
            self._multiply(OpKind.LINEAR_ADD, inner, mixture.down[expert], y, expert_rows=expert_rows, bias=down_bias)
        return y

    def all_reduce(self, x: Buffer, process_group: ProcessGroup, add_to: Buffer | None = None) -> Buffer:
        # The callback must not hold `x` itself, or its buffer could not be reused.
        part = x.memory
        total = add_to.memory if add_to else None
        scored_only = x.scored

        def callback(rows: int, scored: int) -> None:
            rows = scored if scored_only else rows
            process_group.all_reduce(part[:rows])
            if total is not None:
                total[:rows] += part[:rows]

        self.callbacks.append((len(self.ops), callback))
        return add_to or x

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

    def _lora_update(self, x: Buffer, lora: Lora | None, outputs: int) -> Buffer | None:
        """Records what each row's adapter adds to a product of `x`."""
        if lora is None:
            return None
        self.lora_slots, parts, max_rank, _ = lora.a.shape
        starts = (0, *accumulate(lora.widths))
        described = library.CLora(lora.a.data_ptr(), lora.b.data_ptr(), lora.ranks.data_ptr(), parts, max_rank, starts)
        self._keep_alive += (lora, described)
        update = self._buffer(outputs, x.scored)
        return self._record(OpKind.LORA, x, update, format=FORMATS[lora.a.dtype], extra=ctypes.addressof(described))

    def _multiply(
        self,
        kind: OpKind,
        x: Buffer,
        matrix: Packed,
        y: Buffer,
        *,
        expert_rows: int = 0,
        stage: OpKind = OpKind.STAGE,
        bias: torch.Tensor | None = None,
        update: Buffer | None = None,
        activation: Activation = SILU,
    ) -> Buffer:
        """Records a matrix product: `stage` converts `x` to the form that the matrix needs, and `kind` multiplies."""
        staged = self._buffer(self._staged_floats(matrix.format, matrix.inputs), x.scored)
        self._record(stage, x, staged, matrix.order, format=matrix.format, expert_rows=expert_rows)
        c_activation = library.CActivation(*activation)
        self._keep_alive += (matrix, bias, c_activation)
        return self._record(
            kind,
            staged,
            y,
            matrix.words,
            format=matrix.format,
            expert_rows=expert_rows,
            x_width=matrix.inputs,
            extra=matrix.extra,
            bias=0 if bias is None else bias.data_ptr(),
            update=update.memory.data_ptr() if update else 0,
            activation=0 if activation == SILU else ctypes.addressof(c_activation),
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
