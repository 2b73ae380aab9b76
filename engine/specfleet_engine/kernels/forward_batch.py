"""The input and output of a forward pass as plain data, which is all that a back end or another rank needs.

A slot is a token's index in its sequence's KV cache. It differs from the token's position, which RoPE uses, for the
nodes of a draft tree and after eviction.
"""

import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain, starmap
from typing import NamedTuple

import numpy as np

from specfleet_engine.kernels.kv_layout import MAX_GROUPS
from specfleet_engine.util.arrays import Floats, Ints, expand_runs, ints

MAX_TREE_NODES = 63
"""The most draft tokens in a tree: a node's attention mask must fit one signed 64-bit integer."""

_DUMMY_SEQUENCE_TOKENS = 8
_DUMMY_TOKEN_STRIDE = 7919
"""A prime, so that its multiples spread over any vocabulary."""


class SamplingMetadata(NamedTuple):
    """How to sample a token from one row of logits."""

    temperature: float
    top_p: float
    top_k: int
    key: int
    """The 64 bits that seed the Gumbel noise; see `sampling.noise_key`."""


GREEDY = SamplingMetadata(0, 1, 0, 0)
WARMUP_SAMPLING = SamplingMetadata(1, 0.5, 2, 0)
"""Uses temperature, top_p and top_k. It is sampled once at start, so that no request waits for a kernel to compile."""
_SAMPLING_STRUCT = struct.Struct("<ddqQ")
SAMPLING_FIELDS = len(SamplingMetadata._fields)
KEY_FIELD = SamplingMetadata._fields.index("key")


def pack_sampling(rows: Iterable[SamplingMetadata]) -> Ints:
    """Returns [rows, SAMPLING_FIELDS]: the bits of each field, as the back ends read them."""
    return np.frombuffer(b"".join(starmap(_SAMPLING_STRUCT.pack, rows)), np.int64).reshape(-1, SAMPLING_FIELDS)


def unpack_sampling(sampling: Ints) -> list[SamplingMetadata]:
    return list(starmap(SamplingMetadata, _SAMPLING_STRUCT.iter_unpack(sampling.tobytes())))


class SequenceSlice(NamedTuple):
    """One sequence's tokens in a forward pass. They take consecutive slots from `start`."""

    pages: Sequence[int]
    """The sequence's page table, as `KvLayout` describes it."""
    start: int
    tokens: list[int]
    positions: list[int]
    context_len: int
    """The slots below this are the context, where attention is causal. Later slots hold the nodes of a draft tree."""
    masks: list[int]
    """One for each tree node in the slice. The node attends to the context, and to slot `context_len + i` if bit i is
    set. A mask may name later slots of the slice if all its nodes have that mask, which is non-causal attention."""
    sampling_metadata: list[SamplingMetadata]
    """One for each of the slice's last tokens. Only these tokens get logits."""
    observed_tokens: int = 0
    """The observation window: how many of the slice's last tokens return their attention scores. It is 0, or else
    covers every tree node and at least one context token."""
    adapter: int = 0
    """The slot of the sequence's LoRA adapter, or 0 for none."""

    @property
    def attention_scores_shape(self) -> tuple[int, int]:
        """[1 + tree nodes, slots]: one row for the context tokens, and one for each tree node."""
        end = self.start + len(self.tokens)
        return 1 + max(0, end - max(self.context_len, self.start)), end

    def attention_scores_rows(self) -> list[int]:
        """For each observed token, the row of the attention scores that it adds to."""
        rows = self.attention_scores_shape[0]
        assert rows <= self.observed_tokens <= len(self.tokens)
        return [0] * (self.observed_tokens - rows) + list(range(rows))

    def row_masks(self) -> list[int]:
        """A mask for every token. It is 0 in the context."""
        context_rows = min(max(0, self.context_len - self.start), len(self.tokens))
        return [0] * context_rows + self.masks[: len(self.tokens) - context_rows]


@dataclass(eq=False)
class ForwardBatch:
    """The input of one forward pass: its `SequenceSlice`s, as arrays. A row is one token."""

    pages: Ints
    """The page tables, end to end."""
    tables: Ints  # [slices]: where each one's page table begins in `pages`
    starts: Ints  # [slices]
    sizes: Ints  # [slices]: how many rows each has
    context_lens: Ints  # [slices]
    scored: Ints  # [slices]: how many of its last rows get logits
    tokens: Ints  # [rows]
    positions: Ints  # [rows]
    masks: Ints  # [rows]: 0 in the context
    sampling: Ints  # [scored rows, SAMPLING_FIELDS]
    observed_tokens: Ints | None = None  # [slices], or None if all are 0
    adapters: Ints | None = None  # [slices]: each one's LoRA slot, 0 for none; None if all are 0

    @classmethod
    def of(cls, slices: Sequence[SequenceSlice]) -> "ForwardBatch":
        pages, tables = join_tables([array("q", each.pages) for each in slices])
        observed_tokens = ints(each.observed_tokens for each in slices)
        adapters = ints(each.adapter for each in slices)
        return cls(
            pages=pages,
            tables=tables,
            starts=ints(each.start for each in slices),
            sizes=ints(len(each.tokens) for each in slices),
            context_lens=ints(each.context_len for each in slices),
            scored=ints(len(each.sampling_metadata) for each in slices),
            tokens=ints(chain.from_iterable(each.tokens for each in slices)),
            positions=ints(chain.from_iterable(each.positions for each in slices)),
            masks=ints(chain.from_iterable(each.row_masks() for each in slices)),
            sampling=pack_sampling(row for each in slices for row in each.sampling_metadata),
            observed_tokens=observed_tokens if observed_tokens.any() else None,
            adapters=adapters if adapters.any() else None,
        )

    def __iter__(self) -> Iterator[SequenceSlice]:
        """Yields the slices, for code whose speed does not matter."""
        table_ends = [*self.tables[1:], len(self.pages)]
        scored_ends = self.scored.cumsum()
        for index, end in enumerate(self.sizes.cumsum()):
            first = end - self.sizes[index]
            start = self.starts.item(index)
            context_len = self.context_lens.item(index)
            yield SequenceSlice(
                pages=self.pages[self.tables[index] : table_ends[index]].tolist(),
                start=start,
                tokens=self.tokens[first:end].tolist(),
                positions=self.positions[first:end].tolist(),
                context_len=context_len,
                masks=self.masks[first + max(0, context_len - start) : end].tolist(),
                sampling_metadata=unpack_sampling(
                    self.sampling[scored_ends[index] - self.scored[index] : scored_ends[index]]
                ),
                observed_tokens=0 if self.observed_tokens is None else self.observed_tokens.item(index),
                adapter=0 if self.adapters is None else self.adapters.item(index),
            )

    def __reduce__(self) -> tuple[object, ...]:
        return unpack_arrays, (ForwardBatch, *_pack_arrays(getattr(self, each.name) for each in fields(self)))

    @cached_property
    def owners(self) -> Ints:
        """Each row's slice."""
        return np.arange(len(self.sizes)).repeat(self.sizes)

    @cached_property
    def offsets(self) -> Ints:
        """Each row's index in its slice."""
        return expand_runs(self.sizes)[1]

    def slots(self) -> Ints:
        """Each row's slot."""
        return self.starts[self.owners] + self.offsets

    def visible_lens(self, slots: Ints) -> Ints:
        """A row attends to this many first slots, and to slot `visible_len + i` for each bit i of its mask."""
        return np.minimum(slots + 1, self.context_lens[self.owners])

    def scored_rows(self) -> Ints:
        """The rows that get logits."""
        if len(self.sampling) == len(self.tokens):
            return np.arange(len(self.tokens))
        return (self.offsets >= (self.sizes - self.scored)[self.owners]).nonzero()[0]

    def tiles(self, tile_rows: int) -> tuple[Ints, Ints]:
        """Cuts each slice into tiles of up to `tile_rows`. Returns their first rows, and their sizes."""
        firsts = (self.offsets % tile_rows == 0).nonzero()[0]
        return firsts, np.minimum(self.sizes[self.owners[firsts]] - self.offsets[firsts], tile_rows)


def join_tables(page_tables: list["array[int]"]) -> tuple[Ints, Ints]:
    """Returns a batch's `pages` and `tables`."""
    lengths = ints(list(map(len, page_tables)))
    return np.frombuffer(b"".join(page_tables), np.int64), lengths.cumsum() - lengths


@dataclass(eq=False, slots=True)
class BeamSearch:
    """The levels that a `DeviceDrafter` runs below the roots of its trees.

    Each level holds the first so many sequences, with the same number of rows for each.
    """

    sequences: Ints  # [levels]
    sampling: Ints  # [levels, all sequences, beam, SAMPLING_FIELDS]

    @property
    def beam(self) -> int:
        return int(self.sampling.shape[2])

    def levels(self, roots: ForwardBatch) -> Iterator[ForwardBatch]:
        """Yields each level's pass, whose tokens and masks the device fills in. Each slice of `roots` ends in one."""
        beam = self.beam
        positions = roots.positions[roots.sizes.cumsum() - 1].repeat(beam)
        sizes = np.full(len(roots.sizes), beam)
        blank = np.zeros_like(positions)
        for level, count in enumerate(self.sequences.tolist()):
            rows = count * beam
            yield ForwardBatch(
                pages=roots.pages[: roots.tables[count]] if count < len(roots.tables) else roots.pages,
                tables=roots.tables[:count],
                starts=roots.context_lens[:count] + level * beam,
                sizes=sizes[:count],
                context_lens=roots.context_lens[:count],
                scored=sizes[:count],
                tokens=blank[:rows],
                positions=positions[:rows] + (level + 1),
                masks=blank[:rows],
                sampling=self.sampling[level, :count].reshape(rows, SAMPLING_FIELDS),
            )

    def __reduce__(self) -> tuple[object, ...]:
        return unpack_arrays, (BeamSearch, *_pack_arrays((self.sequences, self.sampling)))


_PackedArray = tuple[bytes, tuple[int, ...]] | None


def _pack_arrays(arrays: Iterable[Ints | None]) -> list[_PackedArray]:
    """Turns arrays into plain values, so that a rank unpickles none of NumPy's classes."""
    return [None if each is None else (each.tobytes(), each.shape) for each in arrays]


def unpack_arrays(kind: type, *packed: _PackedArray) -> object:
    return kind(*(each and np.frombuffer(each[0], np.int64).reshape(each[1]) for each in packed))


class TopK(NamedTuple):
    """The best tokens of one row of logits after noise is added, best first. The first is the sampled token."""

    tokens: list[int]
    probabilities: list[float]
    """The softmax of the noisy scores: a draft's confidence that the target will sample the same token.

    They are all 0 exactly if a logit is NaN or positive infinity, and the tokens then mean nothing.
    """


class Choices(NamedTuple):
    """The `TopK` of every scored row, as arrays of [rows, width]."""

    tokens: Ints
    probabilities: Floats

    @classmethod
    def of(cls, rows: Sequence[TopK]) -> "Choices":
        return cls(
            np.array([row.tokens for row in rows], np.int64), np.array([row.probabilities for row in rows], np.float64)
        )

    def rows(self) -> list[TopK]:
        return list(map(TopK, self.tokens.tolist(), self.probabilities.tolist()))


class Branches(NamedTuple):
    """The rows that a `DeviceDrafter` ran: the roots, then level by level. Roots have no `parents` and `ranks`."""

    parents: Ints
    """The index of each one's parent among its sequence's rows in the previous level."""
    ranks: Ints
    """The index of its token in its parent's `choices`."""
    choices: Choices


def dummy_batch(tokens: int, vocabulary: int = 1, page: int = 0) -> ForwardBatch:
    """Builds a batch for profiling: short sequences that all write to `page`, which no request may hold.

    Its tokens are spread over the vocabulary, since equal tokens would all be routed to the same experts.
    """
    ids = [index * _DUMMY_TOKEN_STRIDE % vocabulary for index in range(tokens)]
    size = _DUMMY_SEQUENCE_TOKENS
    sequences = [ids[start : start + size] for start in range(0, tokens, size)]
    slices = [
        SequenceSlice(
            pages=[page] * MAX_GROUPS,
            start=0,
            tokens=sequence,
            positions=[0] * len(sequence),
            context_len=len(sequence),
            masks=[],
            sampling_metadata=[GREEDY] * len(sequence),
        )
        for sequence in sequences
    ]
    return ForwardBatch.of(slices)
