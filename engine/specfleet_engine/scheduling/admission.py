"""Gives out one step's prefill, and admits waiting sequences as it goes."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from specfleet_engine.scheduling.caller import Caller, pages_held
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.scheduling.step_plan import StepPlan


class Shortfall(NamedTuple):
    """What a sequence lacks for its admission. It lacks nothing if it only waits for a sibling's prompt."""

    places: int = 0
    pages: int = 0

    def __bool__(self) -> bool:
        return self.places > 0 or self.pages > 0


Admit = Callable[[Sequence], Shortfall]
"""Starts a waiting sequence if it can, and tells the policy so through `on_admitted`."""


class _Demand(NamedTuple):
    """How many sequences a caller has running, and the length of the next that it wants admitted."""

    running: int
    tokens: int

    @classmethod
    def of(cls, caller: Caller) -> "_Demand":
        return cls(len(caller.running), len(next(iter(caller.waiting)).tokens))

    def has_better_chance(self, refused: "_Demand") -> bool:
        """An attempt looks at every page in use. This rule keeps a step to a few, however long the queue is."""
        return self.running < refused.running or 2 * self.tokens <= refused.tokens


class Admissions:
    """Gives a step's prefill to one tenant's callers in order, and decides who may pass one that does not fit."""

    def __init__(self, plan: StepPlan, admit: Admit, running_callers: Collection[Caller]) -> None:
        self._plan = plan
        self._admit = admit
        self._running_callers = running_callers
        self._refused: set[Caller] = set()
        self.is_starved = False
        """Whether a caller was refused while nothing of its tenant ran."""
        self.closed = False
        """Whether nobody else is admitted in this step. Prompts that have begun still go on."""

    def fill_awaited(self, callers: list[Caller]) -> None:
        """Goes on with the prompts that hold an adapter's slot for which another tenant waits."""
        for caller in callers:
            for sequence in caller.running:
                if sequence.is_awaited and not sequence.decoding:
                    self._prefill(caller, sequence, share=1)

    def fill(self, callers: list[Caller], share: float) -> None:
        """Serves the callers in order, until prompts have taken this share of the step's prefill."""
        refusals: list[_Demand] = []
        for caller in callers:
            if self.closed and not caller.running:
                continue
            if not self._plan.has_prefill_room(share):
                return
            for sequence in caller.prefilling():
                self._prefill(caller, sequence, share)
            if self.closed or not caller.waiting or caller in self._refused:
                continue
            if all(map(_Demand.of(caller).has_better_chance, refusals)):
                shortfall = self._admit_waiting(caller, share)
                if shortfall:
                    self._refused.add(caller)
                    self.is_starved = not self._running_callers
                    refusals.append(_Demand.of(caller))
                    self.closed = not caller.running and self._is_kept_out_by_later_arrivals(caller, shortfall)

    def _admit_waiting(self, caller: Caller, share: float) -> Shortfall:
        if not caller.running:  # it earns nothing while it runs nothing, so a debt would never end
            caller.host_time.forgive()
        for sequence in list(caller.waiting):
            if not self._may_prefill(caller, sequence, share):
                break
            shortfall = self._admit(sequence)
            if shortfall:
                return shortfall
            if sequence in caller.running:
                self._prefill(caller, sequence, share)
        return Shortfall()

    def _prefill(self, caller: Caller, sequence: Sequence, share: float) -> None:
        if self._may_prefill(caller, sequence, share):
            self._plan.add_prefill(sequence, share)

    def _may_prefill(self, caller: Caller, sequence: Sequence, share: float) -> bool:
        plan = self._plan
        return plan.has_prefill_room(share) and plan.has_logits_for(sequence, share) and not caller.host_time.exhausted

    def _is_kept_out_by_later_arrivals(self, caller: Caller, shortfall: Shortfall) -> bool:
        """Whether it would fit but for those that were behind it in line. Until then, passing it costs it nothing."""
        if shortfall.places > 0:
            return True
        later = [
            sequence
            for other in self._running_callers
            for sequence, ticket in other.running.items()
            if ticket > caller.ticket
        ]
        return pages_held(later) + sum(sequence.kv.groups for sequence in later) >= shortfall.pages
