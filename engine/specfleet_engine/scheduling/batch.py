"""The data that passes from one stage of a step to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from specfleet_api.generation import Chunk
from specfleet_engine.kernels.interface import AttentionScores
from specfleet_engine.scheduling.draft_tree import AcceptedPath, DraftTree
from specfleet_engine.scheduling.sequence import Sequence

DraftTrees = Mapping[Sequence, DraftTree]
StepOutputs = Mapping[Sequence, Chunk]
"""The new tokens of each sequence that made any."""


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


@dataclass(frozen=True)
class Proposal:
    """The drafts that are worth verifying, before the scheduler has found KV slots for them."""

    trees: DraftTrees = field(default_factory=dict)
    nodes: list[tuple[Sequence, int]] = field(default_factory=list)
    """The nodes to verify, best first. A parent comes before its children."""


@dataclass(frozen=True)
class VerifyResult:
    """What the target's pass found. `trees` and `paths` have every scheduled sequence."""

    trees: DraftTrees
    paths: Mapping[Sequence, AcceptedPath]
    attention_scores: Mapping[Sequence, AttentionScores]
    """For the batch's observed sequences. They are valid until the target's next pass."""
