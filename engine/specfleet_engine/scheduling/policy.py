"""The scheduling policy: who is admitted next, how a step's tokens are shared, and who is preempted.

It is fair between tenants and then between each tenant's callers, and at both levels strict between priorities. It
moves no page: the scheduler does what it chooses.
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import count, groupby
from operator import attrgetter

from specfleet_engine.sampling.time_budget import TimeBudget, refill
from specfleet_engine.scheduling.admission import Admissions, Admit, Shortfall
from specfleet_engine.scheduling.caller import Caller
from specfleet_engine.scheduling.displacement import Displacement
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.scheduling.step_limit import StepLimit
from specfleet_engine.scheduling.step_plan import StepPlan
from specfleet_engine.scheduling.tenant_share import TenantShare
from specfleet_store.tenants import Tenant

_FIRST_COME_SHARE = 0.25
"""This share of a step's prefill goes by place in line, so that nobody starves. The rest goes to the shortest."""
_SHARED_DECODE_SHARE = 0.125
"""While others run, one caller's choices decode at most this share of a step's work, and take turns beyond it."""
_PROMPTS_FIRST_TURNS = 4
"""In short steps, a tenant's prompts go before its replies in one turn of this many."""
_MAX_LAG_TOKENS = 512
"""A tenant is at most this far behind the most served of its priority, so it cannot save up."""


class FairPolicy:
    """Shares steps, places in the batch and KV pages. The scheduler tells it of every change."""

    def __init__(
        self,
        *,
        places: int,
        pages: int,
        step_limit: StepLimit,
        timer: Callable[[], float] = time.thread_time,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`places` is the most sequences that run at once. `timer` and `clock` are for each caller's `TimeBudget`."""
        self.places = places
        self._step_limit = step_limit
        self._timer = timer
        self._clock = clock
        self._tickets = count()
        self._steps = count(1)
        self._tenants: dict[Tenant, TenantShare] = {}
        self._displacement = Displacement(places, pages, self._tenants.values())

    def share_of(self, sequence: Sequence) -> TenantShare:
        return self._tenants[sequence.tenant]

    def caller_of(self, sequence: Sequence) -> Caller:
        return self.share_of(sequence).callers[_caller_key(sequence)]

    def on_added(self, sequence: Sequence, uncached_tokens: int) -> None:
        if sequence.tenant not in self._tenants:
            least_served = min(self._served_tokens(sequence.tenant.priority), default=0)
            self._tenants[sequence.tenant] = TenantShare(sequence.tenant, least_served)
        tenant = self.share_of(sequence)
        if _caller_key(sequence) not in tenant.callers:
            ticket = next(self._tickets)
            host_time = TimeBudget(self._timer, self._clock)
            tenant.callers[_caller_key(sequence)] = Caller(sequence.priority, ticket, ticket, host_time)
            self._step_limit.on_arrival(sequence.tenant, uncached_tokens)
        caller = self.caller_of(sequence)
        caller.waiting[sequence] = uncached_tokens
        tenant.waiting += 1
        for part in (sequence.grammar, sequence.logprobs):
            if part:
                part.budget = caller.host_time

    def on_admitted(self, sequence: Sequence) -> None:
        tenant = self.share_of(sequence)
        caller = self.caller_of(sequence)
        del caller.waiting[sequence]
        caller.running[sequence] = caller.ticket
        tenant.running_callers[caller] = None
        tenant.waiting -= 1
        tenant.running += 1

    def on_prefilled(self, sequence: Sequence) -> None:
        self.caller_of(sequence).ticket = next(self._tickets)

    def on_preempted(self, sequence: Sequence, uncached_tokens: int) -> None:
        caller = self._release(sequence)
        caller.waiting = {sequence: uncached_tokens} | caller.waiting
        self.share_of(sequence).waiting += 1
        if not caller.running:  # a reply that has stalled goes before those that came after it
            caller.ticket = caller.arrival_ticket

    def on_removed(self, sequence: Sequence) -> None:
        tenant = self.share_of(sequence)
        caller = self._release(sequence)
        if sequence in caller.waiting:
            del caller.waiting[sequence]
            tenant.waiting -= 1
        if not (caller.running or caller.waiting):
            del tenant.callers[_caller_key(sequence)]
        if not tenant.callers:
            del self._tenants[sequence.tenant]

    def on_step(self, step_s: float) -> None:
        """`step_s` includes `fill`, which computes masks."""
        refill([caller.host_time for caller in self._running_callers()], step_s)

    def victim(self) -> Sequence:
        """The sequence to preempt when the running ones have outgrown the pool."""
        return self._displacement.victim()

    def victims_for(self, newcomer: Sequence, shortfall: Shortfall) -> list[Sequence]:
        """The sequences to preempt so that the newcomer fits. It is empty if fairness allows too few."""
        return self._displacement.victims_for(newcomer, self.caller_of(newcomer), self.share_of(newcomer), shortfall)

    def fill(self, plan: StepPlan, admit: Admit) -> None:
        """Shares out the next step, admitting sequences while it has room for their prompts."""
        running = self._running_callers()
        if self._is_alone() or all(caller.host_time.exhausted for caller in running):
            for caller in running:
                caller.host_time.forgive()
        best_priority = self._step_limit.best_priority()
        in_turn = sorted(self._tenants.values(), key=attrgetter("priority", "served_tokens", "last_step"))
        closed = False
        for priority, group in groupby(in_turn, attrgetter("priority")):
            if plan.reads_prompt:  # a worse priority would delay its first token
                break
            peers = list(group)
            if priority > best_priority and not plan.is_short:
                tokens = self._step_limit.tokens(best_priority)
                plan.shorten(max(tokens - len(plan.tokens), (tokens + 1) // 2))
            self._fill_peers(plan, admit, peers, closed=closed)
            closed |= any(tenant.waiting for tenant in peers)
        if len(in_turn) > 1 or plan.is_short:
            self._charge(plan)

    def _fill_peers(self, plan: StepPlan, admit: Admit, peers: list[TenantShare], *, closed: bool) -> None:
        """Each tenant of one priority takes all that it can use, in its turn. `closed` keeps them from admitting."""
        prefilling = {tenant: self._fill_decodes(plan, tenant) for tenant in peers if not plan.is_short}
        for tenant in peers:
            if plan.is_short:
                prefilling[tenant] = {caller for caller in tenant.running_callers if caller.prefilling()}
            if plan.is_short and tenant.turns % _PROMPTS_FIRST_TURNS:
                _take_turns(plan, tenant)
            plan.begin_turn()
            may_admit = partial(self._admit_unless_owed, admit, peers) if len(peers) > 1 else admit
            admissions = Admissions(plan, may_admit, tenant.running_callers)
            admissions.closed = closed
            in_line = [each for each in tenant.callers.values() if each.waiting or each in prefilling[tenant]]
            _fill_prefills(admissions, in_line)
            closed |= admissions.is_starved  # or small requests of its peers would pass it for ever
            if plan.is_short:
                _take_turns(plan, tenant)

    def _fill_decodes(self, plan: StepPlan, tenant: TenantShare) -> set[Caller]:
        """Adds each of the tenant's callers that decodes. Returns those that have begun on a prompt."""
        alone = self._is_alone()
        runs_alone = sum(len(each.running_callers) for each in self._tenants.values()) == 1
        max_work = plan.work.step_work * (1 if runs_alone else _SHARED_DECODE_SHARE)
        prefilling = set()
        for caller in tenant.running_callers:
            if len(caller.running) == 1:  # the usual case, in which there are no turns to take
                (sequence,) = caller.running
                if not sequence.decoding:
                    prefilling.add(caller)
                elif not caller.host_time.exhausted:
                    plan.add_decode(sequence)
                continue
            # Where `max_tokens` is small, one caller's choices would leave no token for a newcomer's prompt.
            _fill_choices(plan, caller, max_work, max_tokens=plan.spare_tokens if alone else plan.spare_tokens // 2 + 1)
            if caller.prefilling():
                prefilling.add(caller)
        return prefilling

    def _admit_unless_owed(self, admit: Admit, peers: list[TenantShare], sequence: Sequence) -> Shortfall:
        """Leaves the last place to a waiting peer that holds fewer, which would only take it away again."""
        running = self.share_of(sequence).running
        is_last = sum(tenant.running for tenant in self._tenants.values()) == self.places - 1
        if is_last and any(peer.waiting and peer.running < running for peer in peers):
            return Shortfall(places=1)
        return admit(sequence)

    def _charge(self, plan: StepPlan) -> None:
        step = next(self._steps)
        for sequence, tokens in plan.tokens.items():
            tenant = self.share_of(sequence)
            tenant.served_tokens += tokens
            tenant.turns += tenant.last_step < step
            tenant.last_step = step
        most = {priority: max(self._served_tokens(priority)) for priority in {each.priority for each in self._tenants}}
        for tenant in self._tenants.values():
            tenant.served_tokens = max(tenant.served_tokens, most[tenant.priority] - _MAX_LAG_TOKENS)

    def _served_tokens(self, priority: int) -> list[int]:
        return [tenant.served_tokens for tenant in self._tenants.values() if tenant.priority == priority]

    def _is_alone(self) -> bool:
        return sum(len(tenant.callers) for tenant in self._tenants.values()) == 1

    def _running_callers(self) -> list[Caller]:
        return [caller for tenant in self._tenants.values() for caller in tenant.running_callers]

    def _release(self, sequence: Sequence) -> Caller:
        tenant = self.share_of(sequence)
        caller = self.caller_of(sequence)
        if sequence in caller.running:
            del caller.running[sequence]
            tenant.running -= 1
        if not caller.running:
            tenant.running_callers.pop(caller, None)
        return caller


def _caller_key(sequence: Sequence) -> tuple[str, int]:
    return sequence.caller, sequence.priority


def _fill_prefills(admissions: Admissions, in_line: list[Caller]) -> None:
    in_line.sort(key=attrgetter("priority", "ticket"))
    admissions.fill_awaited(in_line)
    for _, group in groupby(in_line, attrgetter("priority")):
        callers = list(group)
        admissions.fill(callers, _FIRST_COME_SHARE)
        eligible = [caller for caller in callers if caller.running or not admissions.closed]
        admissions.fill(sorted(eligible, key=Caller.prefill_tokens), share=1)
        admissions.closed |= any(caller.waiting for caller in callers)  # a worse priority never passes a better one


def _fill_choices(plan: StepPlan, caller: Caller, max_work: float, max_tokens: int) -> None:
    """Adds the caller's decoding sequences, each in its turn."""
    work = 0.0
    for sequence in [sequence for sequence in caller.running if sequence.decoding][:max_tokens]:
        if work >= max_work or caller.host_time.exhausted:
            return
        plan.add_decode(sequence)
        work += plan.work.decode_work(plan.work.context(sequence.kv.computed))
        caller.running[sequence] = caller.running.pop(sequence)


def _take_turns(plan: StepPlan, tenant: TenantShare) -> None:
    """Fills a short step with the tenant's decoding sequences, one of each caller at a time."""
    callers = list(tenant.running_callers)
    for caller in callers:  # it grows, by each caller that may have another
        if plan.work_left < 1 or not plan.spare_tokens:
            return
        sequence = next((each for each in caller.running if each.decoding and each not in plan.tokens), None)
        if sequence and not caller.host_time.exhausted:
            plan.add_decode(sequence)
            caller.running[sequence] = caller.running.pop(sequence)
            tenant.running_callers[caller] = tenant.running_callers.pop(caller)
            callers.append(caller)
