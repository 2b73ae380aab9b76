"""What a source of drafts implements."""

from dataclasses import dataclass
from typing import Protocol

from specfleet_engine.sequence import Sequence
from specfleet_engine.speculation.tree import Path, Tree


@dataclass(eq=False)
class Draft:
    """One decoding sequence's tree while it grows."""

    sequence: Sequence
    tree: Tree
    room: int
    """The most draft nodes that the step's token budget and the pool allow."""


class Proposer(Protocol):
    def propose(self, drafts: list[Draft]) -> None:
        """Adds nodes to the trees. A proposer may be wrong in any way without changing the output."""

    def accept(self, sequence: Sequence, path: Path) -> None:
        """Learns what verification found. The sequence already holds the new tokens."""

    def forget(self, sequence: Sequence) -> None: ...
