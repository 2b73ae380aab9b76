"""Chooses the sequences to preempt: first the tenant that gives way, and then the caller within it."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain

from specfleet_engine.scheduling.admission import Shortfall
from specfleet_engine.scheduling.caller import Caller, pages_freed, pages_held
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.scheduling.tenant_share import TenantShare

_Victims = Iterator[tuple[Sequence, int]]
"""Sequences in the order in which they give way, with the pages that each frees."""


class Displacement:
    """Compares holdings by their dominant share: of the places in the batch or of the pages, whichever is larger."""

    def __init__(self, places: int, pages: int, tenants: Collection[TenantShare]) -> None:
        """`tenants` is a live view."""
        self._places = places
        self._pages = pages
        self._tenants = tenants

    def victim(self) -> Sequence:
        """The sequence to preempt when the running ones have outgrown the pool.

        It is of the tenant that holds most, among those of the worst priority. Among its requests of the worst
        priority, it is an extra choice of the caller that holds most, or else the youngest.
        """
        running = [tenant for tenant in self._tenants if tenant.running]
        tenant = max(running, key=lambda each: (each.priority, each.running > 1, each.pages()))
        worst = max(caller.priority for caller in tenant.running_callers)
        callers = [caller for caller in tenant.running_callers if caller.priority == worst]
        several = [caller for caller in callers if len(caller.running) > 1]
        if several:
            return max(several, key=lambda caller: pages_held(caller.running)).youngest_first()[0]
        singles = {sequence: caller.youth(sequence) for caller in callers for sequence in caller.running}
        return max(singles, key=singles.__getitem__)

    def victims_for(
        self, newcomer: Sequence, caller: Caller, tenant: TenantShare, shortfall: Shortfall
    ) -> list[Sequence]:
        """The sequences to preempt so that the newcomer fits. It is empty if fairness allows too few.

        Each victim also ends the need for its block of headroom.
        """
        victims = []
        freed_pages = 0
        candidates = chain(self._of_other_tenants(newcomer, tenant), self._of_other_callers(newcomer, caller, tenant))
        for victim, pages in candidates:
            victims.append(victim)
            freed_pages += pages + victim.kv.groups
            if len(victims) >= shortfall.places and freed_pages >= shortfall.pages:
                return victims
        return []

    def _of_other_tenants(self, newcomer: Sequence, tenant: TenantShare) -> _Victims:
        """A worse priority gives up everything.

        A tenant of the same priority keeps one sequence. Its others give way to a tenant that has none, and to one
        whose share would not pass its own.
        """
        rivals = {
            rival: (_in_order_of_loss(rival), rival.pages())
            for rival in self._tenants
            if rival is not tenant and rival.priority >= tenant.priority and rival.running > _kept(rival, tenant)
        }
        if not rivals:
            return
        new_share = self._share(tenant.running + 1, tenant.pages() + newcomer.kv.pages_needed(len(newcomer.tokens)))
        released = Counter[int]()
        while rivals:
            rival = max(rivals, key=lambda each: (each.priority, self._share(len(rivals[each][0]), rivals[each][1])))
            (victim, *others), pages = rivals.pop(rival)
            pages -= len(victim.kv.pages)
            entitled = rival.priority > tenant.priority or not tenant.running
            if not entitled and self._share(len(others), pages) < new_share:
                return
            yield victim, pages_freed(victim, released)
            released.update(victim.kv.pages)
            if len(others) > _kept(rival, tenant):
                rivals[rival] = (others, pages)

    def _of_other_callers(self, newcomer: Sequence, caller: Caller, tenant: TenantShare) -> _Victims:
        """Within the newcomer's tenant, the largest caller is first.

        A caller always keeps one sequence. Its others give way to a better priority, to a caller that has none, and to
        one whose share would stay below its own.
        """
        rivals = {
            rival: (rival.youngest_first(), pages_held(rival.running))
            for rival in tenant.running_callers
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
        return max(places / self._places, pages / self._pages)


def _kept(rival: TenantShare, tenant: TenantShare) -> int:
    """How many sequences the rival keeps, whatever the tenant needs."""
    return int(rival.priority == tenant.priority)


def _in_order_of_loss(tenant: TenantShare) -> list[Sequence]:
    """Its running sequences: the worst priority first, then the callers with several, then the youngest."""
    ranks = {
        sequence: (caller.priority, len(caller.running) > 1, caller.youth(sequence))
        for caller in tenant.running_callers
        for sequence in caller.running
    }
    return sorted(ranks, key=ranks.__getitem__, reverse=True)
