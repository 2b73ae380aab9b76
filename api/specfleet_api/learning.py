"""What a trainer Job tells the operator: one of these reports, as JSON, in its termination message."""

from dataclasses import dataclass

VERSION_LIMIT = 1_000_000
"""No learned version has a higher number."""


@dataclass(frozen=True)
class RoundReport:
    """The result of `specfleet learn`. Acceptance is measured on held-out replies, in the format that is served."""

    trained_tokens: int
    held_out_tokens: int
    acceptance_before: float
    acceptance_after: float
    margin: float
    """Two standard errors of the change in acceptance."""

    @property
    def wins(self) -> bool:
        """Whether the new draft is better than the one it was tuned from, beyond the noise."""
        return self.acceptance_after - self.acceptance_before > self.margin


@dataclass(frozen=True)
class StoreReport:
    """What a store holds for one target and one base draft, after `specfleet sync-store`."""

    promoted: int
    """The version that is named as promoted. 0 is the base draft."""
    versions: tuple[int, ...]
    new_tokens: int
    """The reply tokens in samples that are newer than every version."""
