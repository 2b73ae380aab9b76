"""One model's pass as CUDA graphs, one for each padded shape. All are captured at start."""

import weakref
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch

from specfleet_engine.kernels.cuda import attention, matmul
from specfleet_engine.kernels.cuda.attention_scores import Tallies
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.cuda.layout import Shape, capacity, lay_out
from specfleet_engine.kernels.cuda.ops import Pass
from specfleet_engine.kernels.cuda.pages import Pages
from specfleet_engine.kernels.cuda.transfer import Upload
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, ForwardBatch
from specfleet_engine.kernels.interface import AttentionScores, Forward, KvCache

_ROWS = (1, 4, 8, 16, 24, 32, 48, 64, *range(96, 256, 32), *range(256, 1024, 64), *range(1024, 1 << 16, 128))
_NARROW_ROWS = 512
"""Larger passes are mostly prompts, so they get only the widest tiling."""


class Program:
    """The last product, which gives the logits, stays out of the graphs: it takes only the rows that are scored."""

    def __init__(
        self,
        device_info: DeviceInfo,
        forward: Forward,
        cache: KvCache,
        max_tokens: int,
        before: Callable[[], None] = lambda: None,
        max_sequences: int | None = None,
    ) -> None:
        self._chip, self._forward, self._pages, self._before = device_info, forward, Pages.of(cache), before
        self._rows = [*_ROWS[: bisect_left(_ROWS, max_tokens)], max_tokens]
        self._tilings = attention.tilings(device_info, cache)
        table = -(-(len(cache.rope) + MAX_TREE_NODES) // cache.page_tokens)
        tables = min(max_tokens, max_sequences or max_tokens) * table + max_tokens  # a shared page is in many tables
        self._upload = Upload(device_info, capacity(max_tokens, tables, max(tiling.items for tiling in self._tilings)))
        self._tallies = Tallies(device_info, cache, max_tokens)
        self._shape, self._scored = self._fit(1, 1), 0
        self.stage([])
        last = forward(Pass(device_info, self._pages, self._upload.words, self._shape, self._tallies))
        assert last.x is not None and last.matrix and not len(last.values), "a model must end in a product"
        self._head, self._hidden = last.matrix, last.x.new_zeros(max_tokens, last.x.shape[1])
        self._logits = self._joined = device_info.empty(1, max_tokens, len(self._head.weight))
        self._peers = last.process_group
        if last.process_group:
            self._gathered = device_info.empty(last.process_group.size * max_tokens, len(self._head.weight))
            self._joined = torch.empty_like(self._gathered).view(1, max_tokens, -1)
        self.shapes = sorted({self._fit(rows, tiling.rows) for rows in self._rows for tiling in self._tilings})
        if cache.return_attention_scores:  # graphs of their own, so that other passes pay nothing
            self.shapes = sorted([*self.shapes, *(shape._replace(observed_tokens=True) for shape in self.shapes)])
        self._replays = {shape: partial(self.region, shape) for shape in self.shapes}
        if device_info.device.type == "cuda":
            self._capture()

    def __call__(self, forward_batch: ForwardBatch) -> torch.Tensor:
        self.stage(forward_batch)
        logits = self.run()
        if not len(logits) and logits.is_cuda:  # no draw will wait for this pass, and the next would be timed with it
            torch.cuda.current_stream().synchronize()
        return logits

    @property
    def attention_scores(self) -> list[AttentionScores]:
        return self._tallies.read()

    def stage(self, forward_batch: ForwardBatch) -> torch.Tensor:
        """Sends the plan, and gives its words on the GPU."""
        sizes = [len(seq_slice.tokens) for seq_slice in forward_batch]
        self._shape = self._fit(sum(sizes), max(sizes, default=0), self._tallies.start(forward_batch))
        self._scored = sum(len(seq_slice.sampling_metadata) for seq_slice in forward_batch)
        return self._upload(
            lay_out(forward_batch, self._shape, self._pages.cache.page_tokens, self._pages.cache.window)
        )

    def run(self) -> torch.Tensor:
        self._before()
        self._replays[self._shape]()
        if self._scored:
            self.score(self._rows[bisect_left(self._rows, self._scored)])
        return self._joined[0, : self._scored]

    def region(self, shape: Shape) -> None:
        """What a graph holds."""
        hidden = self._forward(Pass(self._chip, self._pages, self._upload.words, shape, self._tallies)).x
        assert hidden is not None
        self._hidden[: shape.rows] = hidden

    def score(self, rows: int) -> None:
        matmul.multiply(self._chip, self._hidden[:rows], self._head, self._logits[:, :rows])
        if process_group := self._peers:
            parts = self._gathered[: process_group.size * rows]
            process_group.gather(self._logits[0, :rows], parts)
            self._joined[0, :rows].view(rows, process_group.size, -1).copy_(
                parts.view(process_group.size, rows, -1).transpose(0, 1)
            )

    def _fit(self, tokens: int, longest: int, observed_tokens: bool = False) -> Shape:
        rows = self._rows[bisect_left(self._rows, tokens)]
        tiling = attention.fitting(self._tilings, rows if rows > _NARROW_ROWS else min(longest, rows))
        return Shape(rows, tiling, observed_tokens)

    def _capture(self) -> None:
        """Largest first, so that smaller graphs use the same memory. A first run compiles the kernels."""
        stream, memory = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        graphs: list[torch.cuda.CUDAGraph] = []
        if self._peers:
            weakref.finalize(self, _release, graphs, self._peers)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for shape in reversed(self.shapes):
                self._upload(lay_out([], shape, 1))
                self.region(shape)
                graphs.append(graph := torch.cuda.CUDAGraph())
                graph.capture_begin(memory, capture_error_mode="thread_local")
                try:
                    self.region(shape)
                finally:
                    graph.capture_end()
                self._replays[shape] = partial(graph.replay)
        torch.cuda.current_stream().wait_stream(stream)
        for rows in self._rows:
            self.score(rows)
        torch.cuda.empty_cache()


def _release(graphs: list[torch.cuda.CUDAGraph], _peers: object) -> None:
    """The peers outlive this call. NCCL hangs if its group is destroyed while a graph holds one of its exchanges."""
    for graph in graphs:
        graph.reset()
