"""The data that passes from one stage of a step to the next. An array has an entry for each scheduled sequence."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from specfleet_api.generation import Logprob
from specfleet_engine.executor.cost_model import LayerWindows
from specfleet_engine.kernels.forward_batch import KEY_FIELD, SAMPLING_FIELDS
from specfleet_engine.kernels.interface import AttentionScores
from specfleet_engine.scheduling.draft_forest import DraftForest
from specfleet_engine.scheduling.draft_trees import AcceptedPaths, DraftTrees
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.util.arrays import Ints, ints


class BatchState:
    """The scheduled sequences as they stood when the step began, in arrays."""

    def __init__(self, scheduled_tokens: Mapping[Sequence, int]) -> None:
        self.sequences = list(scheduled_tokens)
        values: list[int] = []
        adapted = False
        for sequence, count in scheduled_tokens.items():
            if sequence.adapter_slot:
                adapted = True
            table = sequence.kv
            tokens = sequence.tokens
            end = table.computed + table.dropped + count
            limit = sequence.max_len if sequence.may_speculate else 0
            values += (count, table.computed, end, tokens[end - 1], len(tokens), sequence.prompt_tokens, limit)
        counts, computed, ends, root_tokens, lengths, prompt_tokens, limits = ints(values).reshape(-1, 7).T.copy()
        self.counts: Ints = counts
        """How many of its known tokens each computes."""
        self.computed: Ints = computed
        """The slots that it has computed before."""
        self.slots: Ints = computed + counts
        """The slots that it has computed afterwards, without drafts."""
        self.root_tokens: Ints = root_tokens
        """The last token that it computes, which is the root of its tree."""
        self.root_positions: Ints = ends - 1
        self.output_tokens: Ints = lengths - prompt_tokens
        self.samples = ends == lengths
        """Whether it reaches its last known token, and so makes a new one."""
        self.decoding = self.samples & (counts == 1) & (self.output_tokens > 0)
        self.max_depths: Ints = np.maximum(limits - lengths - 1, 0) * self.decoding
        """The deepest draft that it may have."""
        self.speculates = self.decoding & (limits > 0)
        self.adapters = ints(sequence.adapter_slot for sequence in self.sequences) if adapted else None
        """Its LoRA slot, as in a `ForwardBatch`."""
        self.known_tokens = int(counts.sum())
        self.prefilling = not self.decoding.all()

    def sampling(self, owners: Ints, depths: Ints, hash_ahead: bool = False) -> Ints:
        """How to sample after a node of each of these sequences and depths, as in a `ForwardBatch`.

        `hash_ahead` also has the sequences hash the keys that the next step's draft is likely to need.
        """
        settings = b"".join([sequence.packed_sampling for sequence in self.sequences])
        rows: Ints = np.frombuffer(settings, np.int64).reshape(-1, SAMPLING_FIELDS).take(owners, axis=0)
        if rows[..., 0].any():  # a temperature, and so noise
            levels = (int(depths.max()) + 1) * (2 if hash_ahead else 1)
            no_keys = np.zeros(levels, np.int64).tobytes()
            packed = b"".join([no_keys if each.greedy else each.noise_keys(levels) for each in self.sequences])
            keys = np.frombuffer(packed, np.int64)
            rows[..., KEY_FIELD] = keys[owners * levels + depths]
        return rows


@dataclass(frozen=True)
class Batch:
    """The work that the scheduler has chosen for one step."""

    scheduled_tokens: Mapping[Sequence, int]
    """How many of its known tokens each sequence computes: one to decode, or a chunk of its prompt."""
    spare_tokens: int
    """What is left of the step's token budget for drafts."""
    deferred: tuple[Sequence, ...]
    """Decoding sequences that skip this pass, while a draft worker drafts for them."""
    observed_tokens: Mapping[Sequence, int]
    """How many of each sequence's last scheduled tokens the eviction policy needs attention scores for, if any."""
    started_at: float
    spare_work: float | None = None
    """If the step must stay short: what is left of it, in the units of `WorkModel`."""

    @cached_property
    def state(self) -> BatchState:
        return BatchState(self.scheduled_tokens)

    def deferred_keys(self, windows: LayerWindows) -> int:
        """How many keys a pass would read for the deferred sequences."""
        return sum([windows.attended(sequence.slots) for sequence in self.deferred])


class Proposal(NamedTuple):
    """The drafts that are worth verifying, before the scheduler has found KV slots for them."""

    forest: DraftForest
    nodes: Ints
    """The nodes to verify, best first. A parent comes before its children."""


class VerifyResult(NamedTuple):
    """What the target's pass found."""

    trees: DraftTrees
    paths: AcceptedPaths
    logprobs: Mapping[Sequence, tuple[Logprob, ...]]
    """For the paths of the sequences that ask for them."""
    attention_scores: Mapping[Sequence, AttentionScores]
    """For the batch's observed sequences. They are valid until the target's next pass."""


class StepOutputs(NamedTuple):
    """What a step has added to the replies."""

    sequences: list[Sequence]
    """Those that made any token."""
    emitted: Ints
    """The new tokens of each sequence. One that finishes may not take all of its path."""
    started: list[Sequence]
    """Those that made their first token."""
    finished: list[Sequence]
