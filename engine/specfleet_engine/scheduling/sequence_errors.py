"""Where the error goes if the work on one sequence raises."""

from specfleet_engine.scheduling.sequence import Sequence


class SequenceErrors:
    """Raises each error again, unless a caller of the step has chosen to collect them."""

    def __init__(self) -> None:
        self.collecting = False
        self.collected: dict[Sequence, Exception] = {}

    def report(self, sequence: Sequence, error: Exception) -> None:
        if not self.collecting:
            raise error
        self.collected.setdefault(sequence, error)
