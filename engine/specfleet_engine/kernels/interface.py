"""What a back end implements. A model is written once, against `Ops`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.forward_batch import Branch, ForwardBatch, SamplingMetadata, TopK
from specfleet_engine.kernels.kv_formats import HeadFormat
from specfleet_engine.kernels.quantised import Weight

BLOCK_TOKENS = 16
"""Every model's page holds a multiple of this many tokens."""

Rows = TypeVar("Rows")
"""A back end's activations: one row for each token."""
Matrix = Any
"""A back end's packed weights."""
AttentionScores = NDArray[np.float32]
"""[1 + tree nodes, slots]: the softmax weight on each of a span's slots, averaged over layers and query heads.

Row 0 is the sum over the watched trunk tokens, and each tree node has its own row. So each token adds 1 in all.
"""


@dataclass(frozen=True, eq=False)
class KvCache:
    """One model's view of the pool. How a page is laid out inside is the back end's business."""

    memory: torch.Tensor  # [pages, page_bytes] of uint8
    rope: torch.Tensor  # [positions, 2, head_dim / 2] of float32: cosines, sines
    dtype: torch.dtype
    page_tokens: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    kv_dtype: KvDtype = KvDtype.AUTO
    full_layers: frozenset[int] = frozenset()
    """These keep `dtype`, whatever `kv_dtype` is."""
    return_attention_scores: bool = False
    """Whether a span may be watched."""
    window: int | None = None
    """A token sees only so many positions, its own included. Each trunk token must then be in its position's slot."""

    def __post_init__(self) -> None:
        assert not (self.window and self.return_attention_scores), (
            "tallies serve eviction, which moves tokens to other slots"
        )

    @property
    def page_shape(self) -> tuple[int, int, int, int, int]:
        """Of a page's values: keys come before values in the third dimension."""
        return self.page_tokens, self.layers, 2, self.kv_heads, self.head_dim

    @cached_property
    def head(self) -> HeadFormat:
        return HeadFormat(self.kv_dtype, self.dtype, self.head_dim)

    @cached_property
    def formats(self) -> list[HeadFormat]:
        """For each layer."""
        return self.head.by_layer(self.layers, self.full_layers)

    @cached_property
    def offsets(self) -> list[int]:
        """Of one token's bytes, how many come before each layer, and then how many there are."""
        return [0, *accumulate(2 * self.kv_heads * head.size_bytes for head in self.formats)]


class Mixture(NamedTuple):
    """A layer's experts. The matrices come from `Kernels.stack`."""

    gate_up: Matrix
    down: Matrix
    experts: int
    chosen: int
    normalised: bool


class ProcessGroup(Protocol):
    """The ranks that share a model. Each must make the same calls in the same order."""

    rank: int
    size: int

    def all_reduce(self, x: torch.Tensor) -> None:
        """Replaces `x` with its sum over the ranks."""

    def gather(self, x: torch.Tensor, into: torch.Tensor) -> None:
        """Lays the ranks' `x` end to end along the first dimension."""


class Ops(Protocol[Rows]):
    """The operations of one pass, which know its plan and its cache."""

    def embed(self, table: torch.Tensor) -> Rows: ...

    def norm(self, x: Rows, weight: torch.Tensor, epsilon: float) -> Rows:
        """RMSNorm, with a float32 weight."""

    def linear(self, x: Rows, matrix: Matrix, add_to: Rows | None = None) -> Rows:
        """`add_to` is a residual, and may be overwritten."""

    def swiglu(self, x: Rows, matrix: Matrix) -> Rows:
        """`silu(gate(x)) * up(x)`, for a matrix that was packed as gated."""

    def attend(self, qkv: Rows, layer: int, bias: torch.Tensor | None = None) -> Rows:
        """Rotates queries and keys, writes keys and values to their slots, and attends under the plan's masks.

        A float32 `bias` is first added to each row of `qkv`, which may be overwritten.
        """

    def select_logit_rows(self, x: Rows) -> Rows:
        """The rows that get logits."""

    def norm_heads(self, qkv: Rows, weights: torch.Tensor, epsilon: float) -> Rows:
        """RMSNorm on each query and key head, with float32 weights of [heads + kv_heads, head_dim]."""

    def fused_moe(self, x: Rows, scores: Rows, mixture: Mixture, add_to: Rows | None = None) -> Rows:
        """Each row through its best-scored experts, weighted by the scores' softmax. An expert is read once for all."""

    def all_reduce(self, x: Rows, process_group: ProcessGroup, add_to: Rows) -> Rows:
        """The sum of every rank's `x`, and the residual."""

    def all_gather(self, x: Rows, process_group: ProcessGroup) -> Rows:
        """Every rank's logits, side by side."""

    def load(self, source: torch.Tensor) -> Rows:
        """A row for each token, from what the top of `source` holds when the pass gets here."""

    def save(self, x: Rows, into: torch.Tensor) -> None:
        """Copies the rows to the top of `into`. A residual must have been through `norm` since it was added to."""

    def add_activated(self, x: Rows, bias: torch.Tensor, add_to: Rows) -> Rows:
        """`add_to + silu(x + bias)`, for a product and a float32 bias. `add_to` may be overwritten."""


class Forward(Protocol):
    def __call__(self, ops: Ops[Rows]) -> Rows: ...


class Compiled(Protocol):
    """A model over its cache. What a call gives lasts until the next."""

    @property
    def attention_scores(self) -> list[AttentionScores]:
        """For each watched span of the last plan."""

    def __call__(self, forward_batch: ForwardBatch) -> torch.Tensor:
        """The logits, [scored, vocabulary or more]."""


class ModelBackend(Protocol):
    """The part of a back end that a loaded model needs."""

    prefill_tokens: int
    """A longer stretch of prompt in one pass would run no faster, and would hold up the running requests."""

    def compile(self, forward: Forward, cache: KvCache, max_tokens: int) -> Compiled: ...

    def sample(
        self, logits: torch.Tensor, sampling_metadata: list[SamplingMetadata], vocabulary: int, width: int
    ) -> list[TopK]:
        """The best `width` tokens below `vocabulary` in each row. May overwrite the logits."""

    def move(self, cache: KvCache, pages: list[int], moves: list[tuple[int, int]]) -> None:
        """Copies each (from, to) slot, in order. A page may be listed twice, but no move may read what another wrote.

        It may be put off until the next pass or `flush`. Calls take effect in their order.
        """

    def flush(self) -> None:
        """Does the moves that were put off, so that a cache's memory can be copied."""


class Kernels(ModelBackend, Protocol):
    name: str
    device: torch.device
    fast_int8: bool

    def allocate(self, size_bytes: int) -> torch.Tensor: ...

    def pack(self, weight: Weight, *, int8: bool, gated: bool = False) -> Matrix:
        """`weight` is [outputs, inputs]. A gated one has the gate's outputs, then the up projection's.

        With `int8`, one that is not quantised yet becomes so.
        """

    def stack(self, matrices: list[Matrix]) -> Matrix:
        """Packed matrices of one shape, one for each expert."""

    def read_page(self, cache: KvCache, page: int) -> torch.Tensor:
        """A copy as [page_tokens, layers, 2, kv_heads, head_dim] of `cache.dtype`. Unwritten slots give anything."""

    def write_page(self, cache: KvCache, page: int, values: torch.Tensor) -> None:
        """The inverse of `read_page`. A quantised layer is quantised anew."""


@runtime_checkable
class DeviceDrafter(Protocol):
    """A back end that the host should seldom wait for. It drafts level after level by itself."""

    def grow(
        self, logits: Callable[[ForwardBatch], torch.Tensor], levels: list[ForwardBatch], vocabulary: int, width: int
    ) -> list[Branch]:
        """Runs the levels on what `compile` gave, and returns every drawn row, in order.

        The first level draws once for each sequence. Each later one holds the first few of those sequences, with the
        same number of rows for each, at most `width`. Their tokens and masks are left to the back end, which takes the
        children of the level before whose paths are likeliest.
        """
