"""`Ops` as kernel launches. Nothing here reads the GPU or depends on more of the plan than its shape."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from specfleet_engine.kernels.cuda import attention, matmul, moe, pages, rowwise
from specfleet_engine.kernels.cuda.attention_scores import Tallies
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.cuda.layout import SELECTED, TOKEN, Shape
from specfleet_engine.kernels.cuda.matmul import Matrix
from specfleet_engine.kernels.interface import Mixture, ProcessGroup

_EXACT_ROWS = 64
"""Up to here an exchange is bound by latency. A larger one is sent in the model's dtype, to halve its bytes."""


@dataclass
class Rows:
    """`values`, plus `x @ matrix.T` or the sum of `parts`. A product waits until a kernel needs it."""

    values: torch.Tensor
    x: torch.Tensor | None = None
    matrix: Matrix | None = None
    parts: torch.Tensor | None = None
    process_group: ProcessGroup | None = None
    """Those that hold the other columns."""


@dataclass
class Pass:
    device_info: DeviceInfo
    pages: pages.Pages
    forward_batch: torch.Tensor
    shape: Shape
    attention_scores: Tallies

    def embed(self, table: torch.Tensor) -> Rows:
        return Rows(rowwise.gather(self.device_info, self.forward_batch, TOKEN.value, table, self.shape.rows))

    def norm(self, x: Rows, weight: torch.Tensor, epsilon: float) -> Rows:
        return Rows(rowwise.add_norm(self.device_info, x.values, self._product(x), weight, epsilon))

    def linear(self, x: Rows, matrix: Matrix, add_to: Rows | None = None) -> Rows:
        return Rows(_settled(add_to) if add_to else x.values[:0], _settled(x), matrix)

    def swiglu(self, x: Rows, matrix: Matrix) -> Rows:
        return Rows(matmul.swiglu(self.device_info, _settled(x), matrix))

    def attend(self, qkv: Rows, layer: int, bias: torch.Tensor | None = None) -> Rows:
        parts = self._product(qkv)
        parts = qkv.values[None] if parts is None else parts
        queries = pages.store(self.device_info, self.forward_batch, self.pages, layer, parts, bias)
        logs = self.device_info.empty(len(queries), self.pages.cache.heads) if self.shape.observed_tokens else None
        mixed = attention.attend(
            self.device_info, self.forward_batch, self.pages, layer, queries, self.shape.tiling, logs
        )
        if logs is not None:
            self.attention_scores.add(self.forward_batch, self.pages, layer, queries, logs, self.shape)
        return Rows(mixed)

    def select_logit_rows(self, x: Rows) -> Rows:
        """The scored rows come first, and the shape's other rows pad them."""
        return Rows(rowwise.gather(self.device_info, self.forward_batch, SELECTED.value, _settled(x), self.shape.rows))

    def norm_heads(self, qkv: Rows, weights: torch.Tensor, epsilon: float) -> Rows:
        return Rows(qkv.values, parts=rowwise.norm_heads(self.device_info, self._parts(qkv), weights, epsilon)[None])

    def fused_moe(self, x: Rows, scores: Rows, mixture: Mixture, add_to: Rows | None = None) -> Rows:
        (routed,) = self._parts(scores)
        parts = moe.fused_moe(self.device_info, self.forward_batch, _settled(x), routed, mixture)
        return Rows(_settled(add_to) if add_to else x.values[:0], parts=parts)

    def all_reduce(self, x: Rows, process_group: ProcessGroup, add_to: Rows) -> Rows:
        parts, residual = self._parts(x), _settled(add_to)
        total = parts if len(parts) == 1 else parts.sum(0, keepdim=True)
        total = total.to(residual.dtype) if len(residual) > _EXACT_ROWS else total
        process_group.all_reduce(total)
        return Rows(residual, parts=total)

    def all_gather(self, x: Rows, process_group: ProcessGroup) -> Rows:
        """`Program` does it, outside the graph."""
        return Rows(x.values, x.x, x.matrix, process_group=process_group)

    def load(self, source: torch.Tensor) -> Rows:
        return Rows(source[: self.shape.rows].clone())

    def save(self, x: Rows, into: torch.Tensor) -> None:
        into[: self.shape.rows] = _settled(x) if len(x.values) else self._parts(x).sum(0)

    def add_activated(self, x: Rows, bias: torch.Tensor, add_to: Rows) -> Rows:
        return Rows(_settled(add_to).add_(functional.silu(self._parts(x).sum(0) + bias)))

    def _product(self, rows: Rows) -> torch.Tensor | None:
        x, matrix, parts = rows.x, rows.matrix, rows.parts
        rows.x = rows.matrix = rows.parts = None
        return parts if x is None or matrix is None else matmul.multiply(self.device_info, x, matrix)

    def _parts(self, rows: Rows) -> torch.Tensor:
        parts = self._product(rows)
        assert parts is not None and not len(rows.values), "it must be a product and nothing more"
        return parts


def _settled(rows: Rows) -> torch.Tensor:
    assert rows.matrix is None and rows.parts is None, "only norm and attend can add up a product"
    return rows.values
