"""What a source of drafts implements."""

from typing import Protocol

from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.sizing import Sizer


class Proposer(Protocol):
    def propose(self, sizer: Sizer) -> bool:
        """Adds nodes to `sizer.trees`, and says whether it did. Proposers take turns until none has more to add.

        A proposer may be wrong in any way without changing the output.
        """

    def accept(self, sequence: Sequence, tokens: list[int]) -> None:
        """Learns what the target drew in this step. The sequence already holds it."""

    def forget(self, sequence: Sequence) -> None: ...
