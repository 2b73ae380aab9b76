"""Implements `Ops` as kernel launches.

Nothing here reads from the GPU, or depends on more of the batch than its shape, so a CUDA graph can capture it all.
"""

from dataclasses import dataclass

import torch
from torch.nn import functional

from specfleet_engine.kernels.cuda import attention, matmul, moe, pages, rowwise
from specfleet_engine.kernels.cuda.attention_scores import CudaScoreBuffers
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.cuda.layout import SELECTED, TOKEN, GraphShape
from specfleet_engine.kernels.cuda.lora import add_update
from specfleet_engine.kernels.cuda.row_adapters import RowAdapters
from specfleet_engine.kernels.interface import SILU, Activation, Lora, Mixture, ProcessGroup
from specfleet_engine.kernels.qk_norm import norm_qk_in_place
from specfleet_engine.kernels.quantised import Compact

_MAX_FLOAT32_REDUCE_ROWS = 64
"""An all-reduce of up to this many rows is bound by latency. A larger one halves its bytes, in the model's dtype."""


@dataclass
class LazyRows:
    """Activations that equal `values` plus a pending term, which is `x @ matrix.T` or the sum of `parts`.

    The pending term is left to the kernel that consumes it, which fuses the addition. Empty `values` stand for zero.
    """

    values: torch.Tensor
    x: torch.Tensor | None = None
    matrix: Compact | None = None
    parts: torch.Tensor | None = None
    process_group: ProcessGroup | None = None
    """Set if the columns are sharded: the ranks that hold the others."""


@dataclass
class CudaOps:
    """The operations of one pass over the batch that `metadata` describes."""

    device_info: DeviceInfo
    pages: pages.PageViews
    metadata: torch.Tensor
    shape: GraphShape
    attention_scores: CudaScoreBuffers
    adapters: RowAdapters
    _rows_selected: bool = False

    def embed(self, table: torch.Tensor) -> LazyRows:
        return LazyRows(
            rowwise.gather(self.device_info, self.metadata, field=TOKEN.value, source=table, rows=self.shape.rows)
        )

    def norm(self, x: LazyRows, weight: torch.Tensor, epsilon: float) -> LazyRows:
        return LazyRows(rowwise.add_norm(self.device_info, x.values, self._take_pending(x), weight, epsilon=epsilon))

    def linear(
        self, x: LazyRows, matrix: Compact, add_to: LazyRows | None = None, lora: Lora | None = None
    ) -> LazyRows:
        residual = _materialised(add_to) if add_to else x.values[:0]
        if lora:
            return LazyRows(residual, parts=self._multiply_adapted(_materialised(x), matrix, lora))
        return LazyRows(residual, _materialised(x), matrix)

    def swiglu(self, x: LazyRows, matrix: Compact, activation: Activation = SILU, lora: Lora | None = None) -> LazyRows:
        if lora:
            parts = self._multiply_adapted(_materialised(x), matrix, lora)
            return LazyRows(rowwise.activate_parts(self.device_info, parts, x.values.dtype, activation))
        return LazyRows(matmul.swiglu(self.device_info, _materialised(x), matrix, activation))

    def add_bias(self, residual: LazyRows, bias: torch.Tensor) -> LazyRows:
        if not len(residual.values):
            parts = self._take_product(residual)
            parts[0] += bias
            return LazyRows(residual.values, parts=parts)
        residual.values += bias
        return residual

    def add_normed(self, x: LazyRows, weight: torch.Tensor, epsilon: float, add_to: LazyRows) -> LazyRows:
        rowwise.add_normed(self.device_info, _materialised(add_to), self._take_product(x), weight, epsilon=epsilon)
        return add_to

    def norm_qk(
        self, qkv: LazyRows, weight: torch.Tensor, epsilon: float, process_group: ProcessGroup | None = None
    ) -> LazyRows:
        cache = self.pages.cache
        parts = self._take_product(qkv)
        if process_group:
            normed = parts.sum(0)
            norm_qk_in_place(normed, weight, epsilon, cache, process_group)
        else:
            normed = rowwise.norm_qk(self.device_info, parts, weight, epsilon, query_width=cache.heads * cache.head_dim)
        return LazyRows(qkv.values, parts=normed[None])

    def attend(
        self, qkv: LazyRows, layer: int, bias: torch.Tensor | None = None, sinks: torch.Tensor | None = None
    ) -> LazyRows:
        queries = self._store(qkv, layer, bias)
        log_sums = (
            self.device_info.empty(len(queries), self.pages.cache.heads) if self.shape.return_attention_scores else None
        )
        output = attention.attend(
            self.device_info,
            self.metadata,
            self.pages,
            layer,
            queries=queries,
            tiling=self.shape.tiling,
            log_sums=log_sums,
            sinks=sinks,
        )
        if log_sums is not None:
            self.attention_scores.add(
                self.metadata, self.pages, layer, queries=queries, log_sums=log_sums, shape=self.shape
            )
        return LazyRows(output)

    def store_kv(self, qkv: LazyRows, layer: int, bias: torch.Tensor | None = None) -> None:
        self._store(qkv, layer, bias)

    def select_logit_rows(self, x: LazyRows) -> LazyRows:
        """Puts the scored rows first, and pads them to the graph's rows."""
        self._rows_selected = True
        return LazyRows(
            rowwise.gather(
                self.device_info,
                self.metadata,
                field=SELECTED.value,
                source=_materialised(x),
                rows=self.shape.rows,
            )
        )

    def norm_heads(self, qkv: LazyRows, weights: torch.Tensor, epsilon: float) -> LazyRows:
        return LazyRows(
            qkv.values, parts=rowwise.norm_heads(self.device_info, self._take_product(qkv), weights, epsilon)[None]
        )

    def fused_moe(self, x: LazyRows, scores: LazyRows, mixture: Mixture, add_to: LazyRows | None = None) -> LazyRows:
        assert scores.x is not None and scores.matrix and not len(scores.values), "it must be a product"
        whole = self.device_info.empty(1, len(scores.x), len(scores.matrix.weight))  # so that it is not split
        (router_logits,) = matmul.multiply(self.device_info, scores.x, scores.matrix, whole)
        parts = moe.fused_moe(self.device_info, self.metadata, _materialised(x), router_logits, mixture=mixture)
        return LazyRows(_materialised(add_to) if add_to else x.values[:0], parts=parts)

    def all_reduce(self, x: LazyRows, process_group: ProcessGroup, add_to: LazyRows | None = None) -> LazyRows:
        parts = self._take_product(x)
        residual = _materialised(add_to) if add_to else x.values
        total = parts if len(parts) == 1 else parts.sum(0, keepdim=True)
        total = total.to(residual.dtype) if self.shape.rows > _MAX_FLOAT32_REDUCE_ROWS else total
        process_group.all_reduce(total)
        return LazyRows(residual, parts=total)

    def all_gather(self, x: LazyRows, process_group: ProcessGroup) -> LazyRows:
        """Only marks the rows as sharded. `CudaProgram` gathers them, outside the graph."""
        return LazyRows(x.values, x.x, x.matrix, process_group=process_group)

    def load(self, source: torch.Tensor) -> LazyRows:
        return LazyRows(source[: self.shape.rows].clone())

    def save(self, x: LazyRows, into: torch.Tensor) -> None:
        into[: self.shape.rows] = _materialised(x) if len(x.values) else self._take_product(x).sum(0)

    def add_activated(self, x: LazyRows, bias: torch.Tensor, add_to: LazyRows) -> LazyRows:
        return LazyRows(_materialised(add_to).add_(functional.silu(self._take_product(x).sum(0) + bias)))

    def _store(self, qkv: LazyRows, layer: int, bias: torch.Tensor | None) -> torch.Tensor:
        """Writes the keys and values, and returns the queries after RoPE."""
        parts = self._take_pending(qkv)
        parts = qkv.values[None] if parts is None else parts
        return pages.store(self.device_info, self.metadata, self.pages, layer, qkv=parts, bias=bias)

    def _multiply_adapted(self, x: torch.Tensor, matrix: Compact, lora: Lora) -> torch.Tensor:
        """Returns the partial sums of a product, with each row's adapter's update in the first."""
        parts = matmul.multiply(self.device_info, x, matrix)
        add_update(self.device_info, x, lora, self.adapters.of_rows(self._rows_selected), product=parts[0])
        return parts

    def _take_pending(self, rows: LazyRows) -> torch.Tensor | None:
        """Computes the pending term, if any, as [parts, rows, width], and removes it from `rows`."""
        x = rows.x
        matrix = rows.matrix
        parts = rows.parts
        rows.x = None
        rows.matrix = None
        rows.parts = None
        if x is None or matrix is None:
            return parts
        return matmul.multiply(self.device_info, x, matrix)

    def _take_product(self, rows: LazyRows) -> torch.Tensor:
        parts = self._take_pending(rows)
        assert parts is not None and not len(rows.values), "it must be a product and nothing more"
        return parts


def _materialised(rows: LazyRows) -> torch.Tensor:
    """The values of rows that have no pending term."""
    assert rows.matrix is None and rows.parts is None, "only norm and attend can add up a product"
    return rows.values
