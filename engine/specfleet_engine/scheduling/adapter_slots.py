"""Shares the target's LoRA slots between adapters, when there are more of those than slots."""

from collections import Counter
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
    """

    def __init__(self, scheduler: Scheduler, ranks: AdapterRanks | None, stats: Stats) -> None:
        """`ranks` is None if the target has no slots."""
        self._scheduler = scheduler
        self._ranks = ranks
        self._stats = stats
        self._digests = dict.fromkeys(range(1, ranks.lora.slots + 1) if ranks else (), "")
        """What each slot holds, the least recently used first."""
        self.waiting: dict[Sequence, None] = {}

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self._stats.waiting_for_slot = len(self.waiting)

    def discard(self, request_id: str) -> Sequence | None:
        """Takes a request out of the line, and returns its sequence if it was there."""
        sequence = next((each for each in self.waiting if each.id == request_id), None)
        if sequence:
            del self.waiting[sequence]
            self._stats.waiting_for_slot = len(self.waiting)
        return sequence

    def admit(self) -> None:
        """Passes on each waiting sequence that can have its slot. No pass may be running."""
        if not self.waiting:
            return
        holders = Counter(sequence.adapter_slot for sequence in self._scheduler.sequences.values())
        claims: dict[str, int] = {}
        for sequence in self._in_line():
            slot = self._take_slot(sequence, holders, claims)
            if slot:
                del self.waiting[sequence]
                holders[slot] += 1
                sequence.adapter_slot = slot
                self._scheduler.add(sequence)
        self._stats.waiting_for_slot = len(self.waiting)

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

    def _take_slot(self, sequence: Sequence, holders: Counter[int], claims: dict[str, int]) -> int | None:
        """Returns the slot that now holds the sequence's adapter, or None if it must wait. `claims` is by digest."""
        adapter = sequence.adapter
        assert adapter
        unclaimed = [slot for slot in self._digests if slot not in claims.values()]
        if adapter.digest in claims or not unclaimed:
            return None
        slot = next((slot for slot in unclaimed if self._digests[slot] == adapter.digest), None)
        slot = slot or next((slot for slot in unclaimed if not holders[slot]), None)
        if slot is None:
            scheduled = self._scheduler.sequences.values()
            staying = Counter(each.adapter_slot for each in scheduled if not _gives_way(each, sequence))
            slot = min(unclaimed, key=lambda slot: (staying[slot], holders[slot], slot))
            holders[slot] -= self._send_back(slot, sequence)
            if holders[slot]:
                claims[adapter.digest] = slot
                return None
        if self._digests.pop(slot) != adapter.digest:
            assert self._ranks
            self._ranks.fill(slot, adapter)
        self._digests[slot] = adapter.digest
        return slot

    def _send_back(self, slot: int, newcomer: Sequence) -> int:
        """Takes from the scheduler the slot's holders that must give way to the newcomer, and counts them."""
        outranked = [
            each
            for each in self._scheduler.sequences.values()
            if each.adapter_slot == slot and _gives_way(each, newcomer)
        ]
        for sequence in outranked:
            self._scheduler.remove(sequence)
            self.waiting[sequence] = None
        return len(outranked)


def _gives_way(holder: Sequence, newcomer: Sequence) -> bool:
    if holder.tenant == newcomer.tenant:
        return holder.priority > newcomer.priority and not holder.decoding
    return holder.tenant.priority > newcomer.tenant.priority
