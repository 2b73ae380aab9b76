"""The back end in plain PyTorch. It runs on any device, and is the oracle for the others."""

import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch

from specfleet_engine.kernels.forward_batch import Choices, ForwardBatch
from specfleet_engine.kernels.interface import AttentionScores, Forward, KvCache
from specfleet_engine.kernels.quantised import Compact, Weight, to_compact
from specfleet_engine.kernels.reference_attention import locate, view_layer, view_pages
from specfleet_engine.kernels.reference_ops import ReferenceOps
from specfleet_engine.kernels.sampling import sample_rows
from specfleet_engine.util.arrays import Ints


class _ReferenceProgram:
    """Implements `Compiled` by calling the model anew for each batch."""

    def __init__(self, forward: Forward, cache: KvCache) -> None:
        self._forward = forward
        self._cache = cache
        self.attention_scores: list[AttentionScores] = []

    def __call__(self, forward_batch: ForwardBatch) -> torch.Tensor:
        observed = forward_batch.observed_tokens is not None
        assert self._cache.return_attention_scores or not observed, "observed tokens need return_attention_scores"
        ops = ReferenceOps(forward_batch, self._cache)
        logits = self._forward(ops)
        self.attention_scores = []
        for seq_slice, view in zip(forward_batch, ops.attention.views, strict=True):
            if seq_slice.observed_tokens:
                rows = torch.tensor(seq_slice.attention_scores_rows())
                weights = view.scores.cpu() / self._cache.layers
                self.attention_scores.append(
                    torch.zeros(seq_slice.attention_scores_shape).index_add_(0, rows, weights).numpy()
                )
        return logits


class ReferenceKernels:
    """Implements `Kernels` in plain PyTorch."""

    name = "reference"
    fast_int8 = False
    max_scored_rows = sys.maxsize
    asynchronous = False
    cheap_top_k = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.prefill_tokens = 512 if device.type == "cpu" else 2048

    def allocate(self, size_bytes: int) -> torch.Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, device=self.device)

    def pack(self, weight: Weight, *, int8: bool, gated: bool = False) -> Compact:
        return to_compact(weight, self.device, int8)

    def stack(self, matrices: list[Compact]) -> list[Compact]:
        return matrices

    def compile(self, forward: Forward, cache: KvCache, max_tokens: int) -> _ReferenceProgram:
        return _ReferenceProgram(forward, cache)

    def sample(self, logits: torch.Tensor, sampling: Ints, vocabulary: int, width: int) -> Callable[[], Choices]:
        return partial(sample_rows, logits, sampling, vocabulary, width)

    def move(self, cache: KvCache, pages: Sequence[int], moves: list[tuple[int, int]]) -> None:
        sources, destinations = torch.tensor(moves, dtype=torch.int64, device=self.device).view(-1, 2).T
        for index, group in enumerate(cache.groups):
            table = pages[index :: len(cache.groups)]
            memory = view_pages(group)
            memory[locate(group, table, destinations)] = memory[locate(group, table, sources)]

    def flush(self) -> None:
        pass

    def read_page(self, cache: KvCache, page: int) -> torch.Tensor:
        return torch.stack([head.unpack(view_layer(cache, layer)[page]) for layer, head in enumerate(cache.formats)], 1)

    def write_page(self, cache: KvCache, page: int, values: torch.Tensor) -> None:
        for layer, head in enumerate(cache.formats):
            view_layer(cache, layer)[page] = head.pack(values[:, layer])
