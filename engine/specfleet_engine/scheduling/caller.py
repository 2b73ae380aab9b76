"""The unit of fairness: the sequences of one API request, whatever its number of prompts and choices."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from specfleet_engine.kernels.kv_layout import NO_PAGE
from specfleet_engine.kv.pool import count_pages
from specfleet_engine.sampling.time_budget import TimeBudget
from specfleet_engine.scheduling.sequence import Sequence


@dataclass(eq=False)
class Caller:
    """One caller's sequences, and its place in line. Tickets are numbers that grow with time."""

    priority: int
    arrival_ticket: int
    ticket: int
    """Its place in line. It goes to the back each time that one of its prompts has been computed."""
    host_time: TimeBudget
    running: dict[Sequence, int] = field(default_factory=dict)
    """With the ticket on which each was admitted. The one that has gone longest without a step is first."""
    waiting: dict[Sequence, int] = field(default_factory=dict)
    """With the tokens that each is expected to compute before it decodes."""

    def prefilling(self) -> list[Sequence]:
        return [sequence for sequence in self.running if not sequence.decoding]

    def prefill_tokens(self) -> int:
        """The tokens that all its prompts have yet to compute."""
        return sum(self.waiting.values()) + sum(sequence.pending for sequence in self.prefilling())

    def youngest_first(self) -> list[Sequence]:
        return sorted(self.running, key=self.youth, reverse=True)

    def youth(self, sequence: Sequence) -> tuple[int, int]:
        """Larger for a sequence that was admitted on a later ticket, and among those for one with less to lose."""
        return self.running[sequence], -sequence.kv.computed


def pages_held(sequences: Iterable[Sequence]) -> int:
    """Counts a page once, however many of the sequences share it."""
    return count_pages(sequence.kv for sequence in sequences)


def pages_freed(sequence: Sequence, released: Counter[int]) -> int:
    """The pages that preempting the sequence would free, after others have `released` pages so many times each."""
    references = sequence.kv.pool.references
    return sum(references(page) == released.get(page, 0) + 1 for page in sequence.kv.pages if page != NO_PAGE)
