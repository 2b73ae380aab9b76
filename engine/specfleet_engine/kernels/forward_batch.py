"""A pass as plain data: all that a back end, or another rank, needs to run it."""

from collections.abc import Iterator
from typing import NamedTuple

MAX_TREE_NODES = 63
"""A node's ancestors are the bits of one signed 64-bit integer."""


class SamplingMetadata(NamedTuple):
    """How to pick a token from one row of logits."""

    temperature: float
    top_p: float
    top_k: int
    key: int
    """The 64 bits that the noise is made from."""


GREEDY = SamplingMetadata(0, 1, 0, 0)
EVERY_STAGE = SamplingMetadata(1, 0.5, 2, 0)
"""Drawn once at start, so that no request waits for a kernel to be compiled."""


class SequenceSlice(NamedTuple):
    """One sequence's tokens in a pass. They take consecutive slots from `start`."""

    pages: list[int]
    start: int
    tokens: list[int]
    positions: list[int]
    context_len: int
    """A token in a slot below this sees every slot up to its own. Later slots hold tree nodes."""
    masks: list[int]
    """For each tree node in the span: it sees the trunk, and slot `context_len + i` for each bit i."""
    sampling_metadata: list[SamplingMetadata]
    """For the span's last tokens, which are the only ones that get logits."""
    observed_tokens: int = 0
    """How many of its last tokens have their attention tallied: none, or all its tree nodes and some of the trunk."""

    @property
    def tally_shape(self) -> tuple[int, int]:
        """A row for the trunk and one for each tree node, and a column for each slot."""
        end = self.start + len(self.tokens)
        return 1 + max(0, end - max(self.context_len, self.start)), end

    def tally_rows(self) -> list[int]:
        """For each watched token, the row of the tally that it adds to."""
        rows = self.tally_shape[0]
        assert rows <= self.observed_tokens <= len(self.tokens)
        return [0] * (self.observed_tokens - rows) + list(range(rows))

    def rows(self) -> Iterator[tuple[int, int, int, int, int]]:
        """For each token: itself, its position, its slot, how many leading slots it sees, and its mask."""
        masks = iter(self.masks)
        for slot, (token, position) in enumerate(zip(self.tokens, self.positions, strict=True), self.start):
            if slot < self.context_len:
                yield token, position, slot, slot + 1, 0
            else:
                yield token, position, slot, self.context_len, next(masks)


ForwardBatch = list[SequenceSlice]


class TopK(NamedTuple):
    """A row's best tokens after noise, best first. The first is the draw."""

    tokens: list[int]
    probabilities: list[float]
    """The softmax of the noisy scores: a draft's confidence that the target will draw the same token."""


class Branch(NamedTuple):
    """A row of a tree that the back end grew by itself. The first two fields mean nothing at a root."""

    parent: int
    """Its parent's place among the sequence's rows in the level before."""
    rank: int
    """Which of its parent's choices it is."""
    choices: TopK


def dummy_batch(tokens: int, vocabulary: int = 1, page: int = 0) -> ForwardBatch:
    """A pass to time or measure: short sequences that all write on one page, which nobody else may hold.

    Its tokens are spread over the vocabulary, since equal ones would all take the same experts.
    """
    ids = [index * 7919 % vocabulary for index in range(tokens)]
    parts = [ids[start : start + 8] for start in range(0, tokens, 8)]
    return [SequenceSlice([page], 0, part, [0] * len(part), len(part), [], [GREEDY] * len(part)) for part in parts]


def scored_rows(forward_batch: ForwardBatch) -> list[int]:
    """Which of the pass's tokens get logits."""
    rows: list[int] = []
    end = 0
    for seq_slice in forward_batch:
        end += len(seq_slice.tokens)
        rows += range(end - len(seq_slice.sampling_metadata), end)
    return rows
