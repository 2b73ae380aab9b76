"""Shares the target's LoRA slots between adapters, when there are more of those than slots."""

from collections import Counter
from itertools import chain
from operator import attrgetter

from specfleet_engine.executor.adapter_ranks import AdapterRanks
from specfleet_engine.scheduling.scheduler import Scheduler
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.util.stats import Stats
from specfleet_store.tenants import Tenant


class AdapterSlots:
    """Keeps a sequence from the scheduler until its adapter is in a slot, which then stays until the sequence ends.

    An adapter takes the least recently used slot that no sequence holds. If there is none, it claims the slot in which
    the fewest may stay. Sequences behind it in line then wait too if they need that slot, so that it does fall free.
    Holders of a worse priority that do not decode go back in line, since the scheduler might never get to them. So
    do all holders whose tenants have a worse priority.

    A tenant can starve its own holders with more urgent requests, which must not keep a slot from a peer. So while a
    peer is in line, those that are queued go back in line, and those that have begun on a prompt get to finish it.
    """

    def __init__(self, scheduler: Scheduler, ranks: AdapterRanks | None, stats: Stats) -> None:
        """`ranks` is None if the target has no slots."""
        self._scheduler = scheduler
        self._ranks = ranks
        self._stats = stats
        self._digests = dict.fromkeys(range(1, ranks.lora.slots + 1) if ranks else (), "")
        """What each slot holds, the least recently used first."""
        self.waiting: dict[Sequence, None] = {}
        self._set_aside: set[Sequence] = set()
        """Those in line that lost a slot because their tenants starve them. While that lasts they claim none, or two
        of them would take a slot from each other in every step."""

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self._stats.waiting_for_slot = len(self.waiting)

    def discard(self, request_id: str) -> Sequence | None:
        """Takes a request out of the line, and returns its sequence if it was there."""
        sequence = next((each for each in self.waiting if each.id == request_id), None)
        if sequence:
            del self.waiting[sequence]
            self._set_aside.discard(sequence)
            self._stats.waiting_for_slot = len(self.waiting)
        return sequence

    def admit(self) -> None:
        """Passes on each waiting sequence that can have its slot. No pass may be running."""
        if not self.waiting:
            return
        holders = Counter(sequence.adapter_slot for sequence in self._scheduler.sequences.values())
        claims: dict[str, int] = {}
        outranked = self._outranked_by_own_tenant()
        self._set_aside &= outranked
        starved = self._with_a_peer_in_line(outranked.intersection(self._scheduler.sequences.values()))
        queued = starved.intersection(self._scheduler.waiting)
        for sequence in self._in_line():
            slot = self._take_slot(sequence, holders, claims, queued)
            if slot:
                del self.waiting[sequence]
                self._set_aside.discard(sequence)
                holders[slot] += 1
                sequence.adapter_slot = slot
                self._scheduler.add(sequence)
        for sequence in starved - queued:
            sequence.is_awaited |= sequence.adapter_slot in claims.values()
        self._stats.waiting_for_slot = len(self.waiting)

    def _outranked_by_own_tenant(self) -> set[Sequence]:
        """The sequences with an adapter whose prompts come after a more urgent one of their own tenant."""
        prompts = [each for each in chain(self._scheduler.sequences.values(), self.waiting) if not each.decoding]
        best: dict[Tenant, int] = {}
        for sequence in prompts:
            best[sequence.tenant] = min(sequence.priority, best.get(sequence.tenant, sequence.priority))
        return {each for each in prompts if each.adapter and each.priority > best[each.tenant]}

    def _with_a_peer_in_line(self, holders: set[Sequence]) -> set[Sequence]:
        """Those of the holders for which another tenant of the same priority is in line."""
        in_line = {sequence.tenant for sequence in self.waiting}
        per_priority = Counter(tenant.priority for tenant in in_line)
        return {each for each in holders if per_priority[each.tenant.priority] > (each.tenant in in_line)}

    def _in_line(self) -> list[Sequence]:
        """Orders the waiting sequences by their tenants' priorities, and then by arrival.

        A request's own priority only holds back others of its tenant, so that it passes no other tenant's.
        """
        arrivals = {sequence: index for index, sequence in enumerate(self.waiting)}
        latest: dict[Tenant, int] = {}
        ranks = {}
        for sequence in sorted(self.waiting, key=attrgetter("priority")):
            tenant = sequence.tenant
            latest[tenant] = max(latest.get(tenant, 0), arrivals[sequence])
            ranks[sequence] = (tenant.priority, latest[tenant])
        return sorted(ranks, key=ranks.__getitem__)

    def _take_slot(
        self, sequence: Sequence, holders: Counter[int], claims: dict[str, int], starved: set[Sequence]
    ) -> int | None:
        """Returns the slot that now holds the sequence's adapter, or None if it must wait.

        `claims` is by digest. `starved` are the queued holders that their own tenants keep from running.
        """
        adapter = sequence.adapter
        assert adapter
        unclaimed = [slot for slot in self._digests if slot not in claims.values()]
        if adapter.digest in claims or not unclaimed:
            return None
        slot = next((slot for slot in unclaimed if self._digests[slot] == adapter.digest), None)
        slot = slot or next((slot for slot in unclaimed if not holders[slot]), None)
        if slot is None:
            if sequence in self._set_aside:
                return None
            scheduled = self._scheduler.sequences.values()
            staying = Counter(each.adapter_slot for each in scheduled if not _gives_way(each, sequence, starved))
            slot = min(unclaimed, key=lambda slot: (staying[slot], holders[slot], slot))
            holders[slot] -= self._send_back(slot, sequence, starved)
            if holders[slot]:
                claims[adapter.digest] = slot
                return None
        if self._digests.pop(slot) != adapter.digest:
            assert self._ranks
            self._ranks.fill(slot, adapter)
        self._digests[slot] = adapter.digest
        return slot

    def _send_back(self, slot: int, newcomer: Sequence, starved: set[Sequence]) -> int:
        """Takes from the scheduler the slot's holders that must give way to the newcomer, and counts them."""
        outranked = [
            each
            for each in self._scheduler.sequences.values()
            if each.adapter_slot == slot and _gives_way(each, newcomer, starved)
        ]
        for sequence in outranked:
            self._scheduler.remove(sequence)
            self.waiting[sequence] = None
        self._set_aside.update(starved.intersection(outranked))
        return len(outranked)


def _gives_way(holder: Sequence, newcomer: Sequence, starved: set[Sequence]) -> bool:
    if holder in starved:
        return holder.tenant.priority >= newcomer.tenant.priority
    if holder.tenant == newcomer.tenant:
        return holder.priority > newcomer.priority and not holder.decoding
    return holder.tenant.priority > newcomer.tenant.priority
