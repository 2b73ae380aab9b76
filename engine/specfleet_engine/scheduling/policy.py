"""The scheduling policy: who is admitted next, how a step's tokens are shared, and who is preempted.

It is fair between callers, and strict between priorities. It moves no page: the scheduler does what it chooses.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count, groupby
from operator import attrgetter

from specfleet_engine.sampling.time_budget import TimeBudget, refill
from specfleet_engine.scheduling.admission import Admissions, Admit, Shortfall
from specfleet_engine.scheduling.caller import Caller, pages_freed, pages_held
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.scheduling.step_plan import StepPlan

_FIRST_COME_SHARE = 0.25
"""This share of a step's prefill goes by place in line, so that nobody starves. The rest goes to the shortest."""
_SHARED_DECODE_SHARE = 0.125
"""While others run, one caller's choices decode at most this share of a step's work, and take turns beyond it."""


class FairPolicy:
    """Shares steps, places in the batch and KV pages between callers. The scheduler tells it of every change."""

    def __init__(
        self,
        *,
        places: int,
        pages: int,
        timer: Callable[[], float] = time.thread_time,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`places` is the most sequences that run at once. `timer` and `clock` are for each caller's `TimeBudget`."""
        self.places = places
        self._pages = pages
        self._timer = timer
        self._clock = clock
        self._tickets = count()
        self._callers: dict[tuple[str, int], Caller] = {}
        self._running_callers: dict[Caller, None] = {}

    def caller_of(self, sequence: Sequence) -> Caller:
        return self._callers[_caller_key(sequence)]

    @property
    def waiting_callers(self) -> int:
        """How many callers have nothing running."""
        return len(self._callers) - len(self._running_callers)

    def on_added(self, sequence: Sequence, uncached_tokens: int) -> None:
        if _caller_key(sequence) not in self._callers:
            ticket = next(self._tickets)
            host_time = TimeBudget(self._timer, self._clock)
            self._callers[_caller_key(sequence)] = Caller(sequence.priority, ticket, ticket, host_time)
        caller = self.caller_of(sequence)
        caller.waiting[sequence] = uncached_tokens
        for part in (sequence.grammar, sequence.logprobs):
            if part:
                part.budget = caller.host_time

    def on_admitted(self, sequence: Sequence) -> None:
        caller = self.caller_of(sequence)
        del caller.waiting[sequence]
        caller.running[sequence] = caller.ticket
        self._running_callers[caller] = None

    def on_prefilled(self, sequence: Sequence) -> None:
        self.caller_of(sequence).ticket = next(self._tickets)

    def on_preempted(self, sequence: Sequence, uncached_tokens: int) -> None:
        caller = self._release(sequence)
        caller.waiting = {sequence: uncached_tokens} | caller.waiting
        if not caller.running:  # a reply that has stalled goes before those that came after it
            caller.ticket = caller.arrival_ticket

    def on_removed(self, sequence: Sequence) -> None:
        caller = self._release(sequence)
        caller.waiting.pop(sequence, None)
        if not (caller.running or caller.waiting):
            del self._callers[_caller_key(sequence)]

    def on_step(self, step_s: float) -> None:
        """`step_s` includes `fill`, which computes masks."""
        refill([caller.host_time for caller in self._running_callers], step_s)

    def fill(self, plan: StepPlan, admit: Admit) -> None:
        """Shares out the next step, admitting sequences while it has room for their prompts."""
        running = self._running_callers
        alone = len(self._callers) == 1
        if alone or all(caller.host_time.exhausted for caller in running):
            for caller in running:
                caller.host_time.forgive()
        max_work = plan.work.step_work * (1 if len(running) == 1 else _SHARED_DECODE_SHARE)
        prefilling = set()
        for caller in running:
            if len(caller.running) == 1:  # the usual case, in which there are no turns to take
                (sequence,) = caller.running
                if not sequence.decoding:
                    prefilling.add(caller)
                elif not caller.host_time.exhausted:
                    plan.add_decode(sequence)
                continue
            # Where `max_tokens` is small, one caller's choices would leave no token for a newcomer's prompt.
            _fill_decodes(plan, caller, max_work, max_tokens=plan.spare_tokens if alone else plan.spare_tokens // 2 + 1)
            if caller.prefilling():
                prefilling.add(caller)
        self._fill_prefills(
            plan, admit, [each for each in self._callers.values() if each.waiting or each in prefilling]
        )

    def victim(self) -> Sequence:
        """The sequence to preempt when the running ones have outgrown the pool.

        Among those of the worst priority, it is an extra choice of the caller that holds most, or else the youngest.
        """
        worst = max(caller.priority for caller in self._running_callers)
        callers = [caller for caller in self._running_callers if caller.priority == worst]
        several = [caller for caller in callers if len(caller.running) > 1]
        if several:
            return max(several, key=lambda caller: pages_held(caller.running)).youngest_first()[0]
        singles = [sequence for caller in callers for sequence in caller.running]
        return max(singles, key=lambda sequence: self.caller_of(sequence).youth(sequence))

    def victims_for(self, newcomer: Sequence, shortfall: Shortfall) -> list[Sequence]:
        """The sequences to preempt so that the newcomer fits. It is empty if fairness allows too few.

        Each victim also ends the need for its block of headroom.
        """
        victims = []
        freed_pages = 0
        for victim, pages in self._displaceable(newcomer):
            victims.append(victim)
            freed_pages += pages + victim.kv.groups
            if len(victims) >= shortfall.places and freed_pages >= shortfall.pages:
                return victims
        return []

    def _displaceable(self, newcomer: Sequence) -> Iterator[tuple[Sequence, int]]:
        """Yields the sequences that must give way to the newcomer and the pages that each frees, largest caller first.

        A caller always keeps one sequence. Its others give way to a better priority, to a caller that has none, and to
        one whose share would stay below its own.
        """
        caller = self.caller_of(newcomer)
        rivals = {
            rival: (rival.youngest_first(), pages_held(rival.running))
            for rival in self._running_callers
            if len(rival.running) > 1 and rival is not caller and rival.priority >= caller.priority
        }
        if not rivals:
            return
        new_pages = newcomer.kv.pages_needed(caller.waiting[newcomer])
        new_share = self._share(len(caller.running) + 1, pages_held(caller.running) + new_pages)
        released = Counter[int]()
        while rivals:
            rival = max(rivals, key=lambda each: (each.priority, self._share(len(rivals[each][0]), rivals[each][1])))
            (victim, *others), pages = rivals.pop(rival)
            freed = pages_freed(victim, released)
            entitled = rival.priority > caller.priority or not caller.running
            if not entitled and self._share(len(others), pages - freed) <= new_share:
                return
            yield victim, freed
            released.update(victim.kv.pages)
            if len(others) > 1:
                rivals[rival] = (others, pages - freed)

    def _share(self, places: int, pages: int) -> float:
        """The dominant share: of whichever resource is the scarcer for this holding."""
        return max(places / self.places, pages / self._pages)

    def _fill_prefills(self, plan: StepPlan, admit: Admit, in_line: list[Caller]) -> None:
        in_line.sort(key=attrgetter("priority", "ticket"))
        admissions = Admissions(plan, admit, self._running_callers)
        for _, group in groupby(in_line, attrgetter("priority")):
            callers = list(group)
            admissions.fill(callers, _FIRST_COME_SHARE)
            eligible = [caller for caller in callers if caller.running or not admissions.closed]
            admissions.fill(sorted(eligible, key=Caller.prefill_tokens), share=1)
            admissions.closed |= any(caller.waiting for caller in callers)  # a worse priority never passes a better one

    def _release(self, sequence: Sequence) -> Caller:
        caller = self.caller_of(sequence)
        caller.running.pop(sequence, None)
        if not caller.running:
            self._running_callers.pop(caller, None)
        return caller


def _caller_key(sequence: Sequence) -> tuple[str, int]:
    return sequence.caller, sequence.priority


def _fill_decodes(plan: StepPlan, caller: Caller, max_work: float, max_tokens: int) -> None:
    """Adds the caller's decoding sequences, each in its turn."""
    work = 0.0
    for sequence in [sequence for sequence in caller.running if sequence.decoding][:max_tokens]:
        if work >= max_work or caller.host_time.exhausted:
            return
        plan.add_decode(sequence)
        work += plan.work.decode_work(plan.work.context(sequence.kv.computed))
        caller.running[sequence] = caller.running.pop(sequence)
