"""Runs a model's forward pass as CUDA graphs, one for each padded shape. All are captured at start."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch

from specfleet_engine.kernels.cuda import attention, matmul
from specfleet_engine.kernels.cuda.attention_scores import CudaScoreBuffers
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.cuda.layout import GraphShape, encode_batch, max_metadata_length
from specfleet_engine.kernels.cuda.ops import CudaOps
from specfleet_engine.kernels.cuda.pages import PageViews
from specfleet_engine.kernels.cuda.row_adapters import RowAdapters
from specfleet_engine.kernels.cuda.transfer import UploadBuffer
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, ForwardBatch, dummy_batch
from specfleet_engine.kernels.interface import AttentionScores, Forward, KvCache
from specfleet_engine.kernels.kv_layout import MAX_GROUPS

_GRAPH_ROWS = (1, 4, 8, 16, 24, 32, 48, 64, *range(96, 256, 32), *range(256, 1024, 64), *range(1024, 1 << 16, 128))
"""The row counts that get a graph. A batch is padded to the next one."""
_MAX_NARROW_TILING_ROWS = 512
"""Larger passes are mostly prompts, so they get only the widest tiling."""


class CudaProgram:
    """Implements `Compiled` by replaying CUDA graphs.

    The LM head stays out of the graphs, since it takes only the rows that get logits.
    """

    def __init__(
        self,
        device_info: DeviceInfo,
        forward: Forward,
        cache: KvCache,
        max_tokens: int,
        before_pass: Callable[[], None] = lambda: None,
        *,
        max_sequences: int | None,
        max_scored_rows: int,
    ) -> None:
        self._device_info = device_info
        self._forward = forward
        self._pages = PageViews.of(cache)
        self._before_pass = before_pass
        self._graph_rows = [*_GRAPH_ROWS[: bisect_left(_GRAPH_ROWS, max_tokens)], max_tokens]
        self._tilings = attention.tilings(device_info, cache)
        self._groups = len(cache.groups)
        table_pages = -(-(len(cache.rope) + MAX_TREE_NODES) // cache.page_tokens) * self._groups
        # A shared page is in many page tables, so the size of the pool does not bound this.
        all_table_pages = min(max_tokens, max_sequences or max_tokens) * table_pages + max_tokens + MAX_GROUPS
        partial_rows = self._tilings[0].partial_rows(max_tokens)
        self._upload = UploadBuffer(device_info, max_metadata_length(max_tokens, all_table_pages, partial_rows))
        self._encoded = np.empty(len(self._upload.buffer), np.int64)
        self._score_buffers = CudaScoreBuffers(device_info, cache, max_tokens)
        self._adapters = RowAdapters(device_info, max_tokens)
        self._shape = self._shape_for(1, 1)
        self._scored_rows = 0
        self._max_scored_rows = max_scored_rows
        self.stage(dummy_batch(0))
        output = forward(self._ops(self._shape))
        assert output.x is not None and output.matrix and not len(output.values), "a model must end in a product"
        self._head = output.matrix
        self._hidden = output.x.new_zeros(max_tokens, output.x.shape[1])
        logit_rows = self._padded(min(max_tokens, max_scored_rows))
        self._logits = device_info.empty(1, logit_rows, len(self._head.weight))  # this rank's shard of the vocabulary
        self._full_logits = self._logits
        self._process_group = output.process_group
        if output.process_group:
            self._gathered = device_info.empty(output.process_group.size * logit_rows, len(self._head.weight))
            self._full_logits = torch.empty_like(self._gathered).view(1, logit_rows, -1)
        self.shapes = sorted(
            {self._shape_for(rows, tiling.rows) for rows in self._graph_rows for tiling in self._tilings}
        )
        if cache.return_attention_scores:  # separate graphs, so that passes without scores pay nothing
            self.shapes = sorted(
                [*self.shapes, *(shape._replace(return_attention_scores=True) for shape in self.shapes)]
            )
        largest_first = self.shapes[::-1]
        self._upload(
            encode_batch(dummy_batch(0), largest_first[0], 1)
        )  # all padding, which suits the smaller shapes too
        replays = device_info.capture(self.run_graph_body, largest_first, self._upload.buffer, self._process_group)
        self._replays = dict(zip(largest_first, replays, strict=True))
        if device_info.device.type == "cuda":
            for rows in self._graph_rows[: self._graph_rows.index(logit_rows) + 1]:
                self.compute_logits(rows)  # compiles its kernel

    def __call__(self, forward_batch: ForwardBatch) -> torch.Tensor:
        self.stage(forward_batch)
        return self.run()

    @property
    def attention_scores(self) -> list[AttentionScores]:
        return self._score_buffers.read()

    def stage(self, forward_batch: ForwardBatch) -> torch.Tensor:
        """Picks the graph for a batch and uploads its metadata. Returns the metadata on the GPU."""
        observed = self._score_buffers.start(forward_batch)
        self._shape = self._shape_for(len(forward_batch.tokens), max(forward_batch.sizes.tolist(), default=0), observed)
        self._scored_rows = len(forward_batch.sampling)
        assert self._scored_rows <= self._max_scored_rows
        self._adapters.stage(forward_batch)
        cache = self._pages.cache
        metadata = encode_batch(
            forward_batch, self._shape, cache.page_tokens, cache.window, groups=self._groups, out=self._encoded
        )
        return self._upload(metadata)

    def run(self) -> torch.Tensor:
        """Runs the staged batch and returns its logits, without waiting for the GPU."""
        self._before_pass()
        self._replays[self._shape]()
        if self._scored_rows:
            self.compute_logits(self._padded(self._scored_rows))
        return self._full_logits[0, : self._scored_rows]

    def run_graph_body(self, shape: GraphShape) -> None:
        """Launches what a graph captures: the whole model but its LM head."""
        hidden = self._forward(self._ops(shape)).x
        assert hidden is not None
        self._hidden[: shape.rows] = hidden

    def compute_logits(self, rows: int) -> None:
        """Applies the LM head to the first `rows` hidden states, and gathers the other ranks' logits."""
        matmul.multiply(self._device_info, self._hidden[:rows], self._head, self._logits[:, :rows])
        process_group = self._process_group
        if process_group:
            parts = self._gathered[: process_group.size * rows]
            process_group.all_gather(self._logits[0, :rows], parts)
            self._full_logits[0, :rows].view(rows, process_group.size, -1).copy_(
                parts.view(process_group.size, rows, -1).transpose(0, 1)
            )

    def _ops(self, shape: GraphShape) -> CudaOps:
        return CudaOps(
            self._device_info,
            self._pages,
            self._upload.buffer,
            shape,
            attention_scores=self._score_buffers,
            adapters=self._adapters,
        )

    def _padded(self, rows: int) -> int:
        return self._graph_rows[bisect_left(self._graph_rows, rows)]

    def _shape_for(self, tokens: int, longest_slice: int, return_attention_scores: bool = False) -> GraphShape:
        rows = self._padded(tokens)
        tiling = attention.choose_tiling(
            self._tilings, rows if rows > _MAX_NARROW_TILING_ROWS else min(longest_slice, rows)
        )
        return GraphShape(rows, tiling, return_attention_scores)
