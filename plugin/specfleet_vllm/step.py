"""What the scheduler knows of a step's requests, and what it tells the workers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from specfleet_vllm.acceptance import Record

PLAN_ATTRIBUTE = "specfleet_plan"
"""The attribute of vLLM's `SchedulerOutput` that carries a `DraftPlan` to the workers."""
CHECK_REQUEST_PREFIX = "specfleet-check-"
"""Starts the ids of the requests that score the target. They say nothing of the traffic, so nothing is learned."""


@dataclass
class RequestState:
    """One request, from its admission to its end or its preemption."""

    id: str
    max_tokens: int
    block_hashes: Sequence[bytes]
    """vLLM's own growing list, with a hash for each full block. It is empty without prefix caching."""
    cached_tokens: int
    """The tokens that it found in the prefix cache."""
    prefill_tokens: int
    """The rest of its prompt."""

    # These describe the step that is being planned.
    computed_tokens: int = 0
    """The tokens that the target has certainly computed before this step."""
    unconfirmed_tokens: int = 0
    """The most that it may have computed beyond those, in steps whose output has not come back yet."""
    new_tokens: int = 0
    """The tokens of this step's pass, drafts included."""
    output_tokens: int = 0
    samples: bool = False
    """Whether this step gives it a token, so that a draft can follow."""

    acceptance: Record = field(default_factory=Record)
    drafted_tokens: int | None = None
    """The tokens that the draft model has computed. None if it is level with the target."""
    recorded_blocks: int = 0

    @property
    def lag_tokens(self) -> int:
        """The tokens that the draft model must compute before it can draft for this request."""
        if self.drafted_tokens is None:
            return 0
        return self.computed_tokens + self.unconfirmed_tokens - self.drafted_tokens


@dataclass(frozen=True)
class DraftPlan:
    """What the draft model does after the target's pass."""

    run: bool = True
    catch_up: dict[str, range] = field(default_factory=dict)
    """For every request of the step, or for none: the positions to compute in a pass of their own first."""
