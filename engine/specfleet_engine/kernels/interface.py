"""The protocols that a back end implements. A model is written once, against `Ops`, and runs on every back end."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.forward_batch import BeamSearch, Branches, Choices, ForwardBatch
from specfleet_engine.kernels.kv_formats import HeadFormat
from specfleet_engine.kernels.kv_layout import KvLayout
from specfleet_engine.kernels.quantised import Weight
from specfleet_engine.util.arrays import Ints

BLOCK_TOKENS = 16
"""Every model's page holds a multiple of this many tokens."""

Rows = TypeVar("Rows")
"""A back end's activations: one row for each token."""
Matrix = Any
"""A back end's packed weights."""
AttentionScores = NDArray[np.float32]
"""[1 + tree nodes, slots]: the softmax weight on each slot of a sequence, averaged over layers and query heads.

Row 0 is the sum over the observed context tokens, and each tree node has a row of its own. Each token adds 1 in all.
"""


def gpu_scored_rows(max_sequences: int) -> int:
    """The most rows of a pass that get logits on a GPU, where each takes about half a megabyte for good.

    Beyond about 512 rows a pass is compute-bound, so more drafts would not pay.
    """
    return max(512, 3 * max_sequences)


class LayerAttention(NamedTuple):
    """What differs between the attention of one model's layers."""

    window: int | None = None
    """The sliding window: how many positions a token attends to, its own included. With a window, each context
    token's slot must equal its position."""
    rope_table: int = 0
    """An index into the second dimension of `KvCache.rope`."""


@dataclass(frozen=True, eq=False)
class KvCache:
    """One model's view of the KV pool. Each back end chooses the layout inside a page.

    A page holds one of its `groups`, so `offsets` and `page_shape` describe a page only if asked of that group.
    """

    memory: torch.Tensor  # [pages, page_bytes] of uint8
    rope: torch.Tensor  # [positions, tables, 2, rotary_dim / 2] of float32: cosines, sines
    dtype: torch.dtype
    page_tokens: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    kv_dtype: KvDtype = KvDtype.AUTO
    full_layers: frozenset[int] = frozenset()
    """The layers that stay in `dtype`, whatever `kv_dtype` is."""
    return_attention_scores: bool = False
    """Whether a `SequenceSlice` may have `observed_tokens`."""
    attention: tuple[LayerAttention, ...] = ()
    """One for each layer. If it is empty, all have the defaults."""
    chosen_layout: KvLayout | None = None
    """Without one, each page holds every layer, and none is given back."""

    def __post_init__(self) -> None:
        assert not (any(layer.window for layer in self.attention) and self.return_attention_scores), (
            "attention scores serve eviction, which moves tokens to other slots"
        )

    def attention_of(self, layer: int) -> LayerAttention:
        return self.attention[layer] if self.attention else LayerAttention()

    @cached_property
    def window(self) -> int | None:
        """How far back any layer looks, or None if one attends to the whole context."""
        windows = [layer.window or 0 for layer in self.attention]
        return max(windows) if windows and all(windows) else None

    @cached_property
    def layout(self) -> KvLayout:
        return self.chosen_layout or KvLayout.single([end - start for start, end in pairwise(self.offsets)])

    @property
    def groups(self) -> tuple["KvCache", ...]:
        """A cache of each group's layers alone. Its page table is `pages[group :: len(groups)]`."""
        return self._groups if len(self.layout.groups) > 1 else (self,)

    @cached_property
    def _groups(self) -> tuple["KvCache", ...]:
        return tuple(
            replace(
                self,
                layers=len(layers),
                full_layers=frozenset(index for index, layer in enumerate(layers) if layer in self.full_layers),
                attention=tuple(map(self.attention_of, layers)),
                chosen_layout=None,
            )
            for layers in self.layout.groups
        )

    @property
    def kv_bytes(self) -> int:
        """How much of a page keys and values may take. A trained head's hidden states lie behind that."""
        return self.page_tokens * (self.layout.token_bytes - self.layout.state_bytes)

    @property
    def rotary_dim(self) -> int:
        """How many of a head's first dimensions RoPE turns."""
        return 2 * self.rope.shape[-1]

    @property
    def page_shape(self) -> tuple[int, int, int, int, int]:
        """The shape of a page's contents. In the third dimension, keys come before values."""
        return self.page_tokens, self.layers, 2, self.kv_heads, self.head_dim

    @cached_property
    def head(self) -> HeadFormat:
        """The format of a head in the layers that are not `full_layers`."""
        return HeadFormat(self.kv_dtype, self.dtype, self.head_dim)

    @cached_property
    def formats(self) -> list[HeadFormat]:
        """The format of a head in each layer."""
        return self.head.by_layer(self.layers, self.full_layers)

    @cached_property
    def offsets(self) -> list[int]:
        """Where each layer starts among one token's bytes. A last entry gives their total."""
        return [0, *accumulate(2 * self.kv_heads * head.size_bytes for head in self.formats)]


class Activation(NamedTuple):
    """A gated MLP's activation: `g * sigmoid(slope * g + cubic * g**3) * (u + up_offset)`.

    Here g = min(gate, limit), and u is the up projection clamped to the limit on both sides. The defaults give SiLU.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0


SILU = Activation()
GELU_TANH = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
"""GELU's tanh approximation, since (1 + tanh(z)) / 2 = sigmoid(2z)."""


class Lora(NamedTuple):
    """Every adapter's low-rank update to one matrix, in the model's dtype. Slot 0 stands for no adapter.

    A fused matrix has up to three parts, such as queries, keys and values, and each part has an update of its own. Past
    a slot's rank, `a` and `b` hold zeros. The contents may change between passes.
    """

    a: torch.Tensor  # [slots, parts, max_rank, inputs], from slot 1
    b: torch.Tensor  # [slots, max_rank, outputs]
    ranks: torch.Tensor  # [slots, parts] of int64
    widths: tuple[int, ...]
    """The outputs of each part."""


class Mixture(NamedTuple):
    """The experts of one mixture-of-experts layer. The matrices come from `Kernels.stack`."""

    gate_up: Matrix
    down: Matrix
    experts: int
    chosen: int
    """How many experts each token is routed to."""
    normalised: bool
    """Whether the chosen experts' weights are rescaled to sum to 1."""
    activation: Activation = SILU
    router_bias: torch.Tensor | None = None  # [experts] of float32
    gate_up_bias: torch.Tensor | None = None  # [experts, 2 * intermediate] of float32: the gate's, then the rest
    down_bias: torch.Tensor | None = None  # [experts, hidden] of float32


class ProcessGroup(Protocol):
    """The tensor-parallel ranks that share a model. Each must make the same calls in the same order."""

    rank: int
    size: int

    def all_reduce(self, x: torch.Tensor) -> None:
        """Replaces `x` with its sum over the ranks."""

    def all_gather(self, x: torch.Tensor, into: torch.Tensor) -> None:
        """All-gather: fills `into` with every rank's `x`, concatenated along the first dimension."""


class Ops(Protocol[Rows]):
    """The operations of one forward pass. An instance is bound to its batch and its KV cache."""

    def embed(self, table: torch.Tensor) -> Rows:
        """Looks up each token of the batch in `table`, which is [vocabulary, hidden]."""

    def norm(self, x: Rows, weight: torch.Tensor, epsilon: float) -> Rows:
        """RMSNorm, with a float32 weight."""

    def linear(self, x: Rows, matrix: Matrix, add_to: Rows | None = None, lora: Lora | None = None) -> Rows:
        """`x @ matrix.T`, plus each row's adapter's update, plus the residual `add_to`, which may be overwritten."""

    def swiglu(self, x: Rows, matrix: Matrix, activation: Activation = SILU, lora: Lora | None = None) -> Rows:
        """`activation(gate(x), up(x))`, for a matrix that was packed as gated."""

    def attend(
        self, qkv: Rows, layer: int, bias: torch.Tensor | None = None, sinks: torch.Tensor | None = None
    ) -> Rows:
        """Applies RoPE, writes keys and values to their slots, and attends under the batch's masks.

        `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim], and may be overwritten. A float32 `bias` is added to it
        first. `sinks` is [heads] of float32: the score of one more key, whose value is zero.
        """

    def add_bias(self, residual: Rows, bias: torch.Tensor) -> Rows:
        """Adds a float32 bias to a residual or a product, which may be overwritten."""

    def add_normed(self, x: Rows, weight: torch.Tensor, epsilon: float, add_to: Rows) -> Rows:
        """`add_to + norm(x)`, for a product or an all-reduce. `x` and `add_to` may be overwritten."""

    def norm_qk(
        self, qkv: Rows, weight: torch.Tensor, epsilon: float, process_group: ProcessGroup | None = None
    ) -> Rows:
        """One RMSNorm over all query heads and one over all key heads, those of the other ranks included.

        `weight` is [(heads + kv_heads) * head_dim] of float32.
        """

    def store_kv(self, qkv: Rows, layer: int, bias: torch.Tensor | None = None) -> None:
        """Writes keys and values as `attend` does, and attends to nothing."""

    def select_logit_rows(self, x: Rows) -> Rows:
        """Keeps only the rows that get logits. From here on, a `Lora` applies to such rows alone."""

    def norm_heads(self, qkv: Rows, weights: torch.Tensor, epsilon: float) -> Rows:
        """RMSNorm on each query and key head, with float32 weights of [heads + kv_heads, head_dim]."""

    def fused_moe(self, x: Rows, scores: Rows, mixture: Mixture, add_to: Rows | None = None) -> Rows:
        """Runs each row through its best-scored experts, and weights their outputs by the softmax of `scores`.

        An expert's weights are read once for all the rows that chose it.
        """

    def all_reduce(self, x: Rows, process_group: ProcessGroup, add_to: Rows | None = None) -> Rows:
        """The sum of every rank's `x`, plus the residual `add_to`."""

    def all_gather(self, x: Rows, process_group: ProcessGroup) -> Rows:
        """Every rank's logits, concatenated along the vocabulary."""

    def load(self, source: torch.Tensor) -> Rows:
        """Reads one row for each token from the first rows of `source`, as they are when the pass gets here."""

    def save(self, x: Rows, into: torch.Tensor) -> None:
        """Copies `x` to the first rows of `into`. A residual must have passed `norm` since it was last added to."""

    def add_activated(self, x: Rows, bias: torch.Tensor, add_to: Rows) -> Rows:
        """`add_to + silu(x + bias)`, for a product and a float32 bias. `add_to` may be overwritten."""


class Forward(Protocol):
    """A model's forward pass, which returns its logits."""

    def __call__(self, ops: Ops[Rows]) -> Rows: ...


class Compiled(Protocol):
    """A model bound to its KV cache and ready to run. A call's results are valid until the next call."""

    @property
    def attention_scores(self) -> list[AttentionScores]:
        """One entry for each slice of the last batch that had `observed_tokens`."""

    def __call__(self, forward_batch: ForwardBatch) -> torch.Tensor:
        """Runs a forward pass, and returns the logits: [scored rows, vocabulary or more]."""


class ModelBackend(Protocol):
    """The part of a back end that runs a loaded model."""

    prefill_tokens: int
    """The best size of a prefill chunk. A longer one would run no faster, and would delay the running requests."""
    max_scored_rows: int
    """The most rows of a pass that may get logits."""

    def compile(self, forward: Forward, cache: KvCache, max_tokens: int) -> Compiled:
        """Prepares a model for batches of up to `max_tokens` tokens."""

    def sample(self, logits: torch.Tensor, sampling: Ints, vocabulary: int, width: int) -> Callable[[], Choices]:
        """Starts to find each row's best `width` tokens below `vocabulary`, after noise.

        `sampling` is as in a `ForwardBatch`. The function that it returns waits for the device, and gives the result.
        Logits on a CPU may be overwritten.
        """

    def move(self, cache: KvCache, pages: Sequence[int], moves: list[tuple[int, int]]) -> None:
        """Copies the KV of each (source, destination) slot of the page table `pages`, in order.

        A page may be listed twice, but no move may read what another move of the call wrote. The copies may be deferred
        until the next pass or `flush`. Calls take effect in their order.
        """

    def flush(self) -> None:
        """Carries out the deferred moves, so that a cache's memory can be copied."""


class Kernels(ModelBackend, Protocol):
    """A whole back end: it also allocates memory, packs weights and copies pages."""

    name: str
    device: torch.device
    fast_int8: bool
    """Whether int8 weights are multiplied faster than 16-bit ones."""
    asynchronous: bool
    """Whether a pass runs on a device, while the host goes on."""
    cheap_top_k: bool
    """Whether `sample` finds a row's best eight tokens in about the time of one, and breaks ties as it does for one."""

    def allocate(self, size_bytes: int) -> torch.Tensor: ...

    def pack(self, weight: Weight, *, int8: bool, gated: bool = False) -> Matrix:
        """Converts a weight of [outputs, inputs] to the back end's layout.

        A gated weight has the gate's outputs first, then the up projection's. With `int8`, a weight that is not yet
        quantised is rounded to int8.
        """

    def stack(self, matrices: list[Matrix]) -> Matrix:
        """Combines packed matrices of one shape, one for each expert, for `Ops.fused_moe`."""

    def read_page(self, cache: KvCache, page: int) -> torch.Tensor:
        """Returns a copy of a group's page, as `cache.page_shape` of `cache.dtype`. Unwritten slots hold anything."""

    def write_page(self, cache: KvCache, page: int, values: torch.Tensor) -> None:
        """The inverse of `read_page`. A quantised layer is quantised anew."""


@runtime_checkable
class DeviceDrafter(Protocol):
    """A back end that drafts a whole tree on its device, so that the host waits once and not at every level."""

    def grow(
        self,
        logits: Callable[[ForwardBatch], torch.Tensor],
        roots: ForwardBatch,
        search: BeamSearch,
        vocabulary: int,
        width: int,
    ) -> Branches:
        """Runs the compiled model `logits` on the roots, which sample once for each sequence, and then on each level.

        The beam is at most `width`. A level's rows are the children of the previous level whose paths are likeliest.
        """
