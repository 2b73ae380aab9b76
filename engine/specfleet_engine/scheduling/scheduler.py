"""Chooses each step's work: computed tokens chase known tokens, under one token budget and one page pool."""

import time
from collections import deque
from dataclasses import dataclass, field

from specfleet_engine.kv import prefix
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.scheduling.compaction import KvBudget
from specfleet_engine.scheduling.sequence import Sequence


@dataclass
class Batch:
    spare_tokens: int
    """What the step's budget leaves for drafts."""
    counts: dict[Sequence, int] = field(default_factory=dict)
    """How many of its known tokens each sequence computes."""
    resting: list[Sequence] = field(default_factory=list)
    """Those that sit this pass out, while a draft worker drafts for them. Plain decoding would have taken them too."""


class Scheduler:
    def __init__(self, pool: PagePool, max_sequences: int, max_tokens: int, prefill_tokens: int) -> None:
        self._pool = pool
        self._max_sequences, self._max_tokens, self._prefill_tokens = max_sequences, max_tokens, prefill_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """Oldest first. Each holds pages for all its known tokens once a batch has been chosen."""
        self.preemptions = 0
        self.fresh_tokens = 1
        """The last tokens of a prompt, which are computed even if they are cached."""
        self.kv_budget: KvBudget | None = None

    def next_batch(self) -> Batch:
        preempted = self._make_room()
        batch = Batch(self._max_tokens - len(self.running))  # every running sequence computes at least one token
        prefill_left = self._prefill_tokens
        index = 0
        while index < len(self.running) or (prefill_left > 0 and not preempted and self._admit(batch)):
            sequence = self.running[index]
            extra = max(0, min(sequence.pending - 1, batch.spare_tokens, prefill_left - 1))
            batch.counts[sequence] = 1 + extra
            batch.spare_tokens -= extra
            prefill_left -= 0 if sequence.decoding else 1 + extra
            index += 1
        return batch

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        sequence.kv.truncate(0)
        prefix.discard_swapped(sequence.kv)

    def preempt(self) -> None:
        """The youngest gives way. What is lost of its pages is computed again when it returns."""
        prefix.swap_out(self.running[-1].kv)
        self.waiting.appendleft(self.running.pop())
        self.preemptions += 1

    def _make_room(self) -> bool:
        """The youngest give way to the oldest, which always fits."""
        before, index = self.preemptions, 0
        while index < len(self.running):
            if self._reserve(self.running[index]):
                index += 1
            else:
                self.preempt()
        return self.preemptions > before

    def _admit(self, batch: Batch) -> bool:
        if not self.waiting or not batch.spare_tokens or len(self.running) >= self._max_sequences:
            return False
        sequence, table = self.waiting[0], self.waiting[0].kv
        found = prefix.find(table, sequence.tokens, self.fresh_tokens)
        slots, shared = len(sequence.tokens) - found.dropped, self._pool.in_use(found.keys)
        needed = table.pages_short(slots) - shared
        if self.kv_budget and slots > (most := self.kv_budget.most(len(sequence.tokens))):
            needed += min(shared, table.pages_short(most))  # its first eviction will copy them
        # Leave the running sequences a page each, or the newcomer would be preempted as soon as its prompt is done.
        if not self._pool.make_room(needed + len(self.running)):
            return False
        prefix.attach(table, found)
        if not self._reserve(sequence):
            prefix.swap_out(table)
            return False
        if not sequence.started_at:
            sequence.started_at, sequence.cached_tokens = time.monotonic(), min(table.computed, sequence.prompt_tokens)
        self.running.append(self.waiting.popleft())
        batch.spare_tokens -= 1
        return True

    def _reserve(self, sequence: Sequence) -> bool:
        return self._pool.make_room(sequence.kv.pages_short(sequence.slots)) and sequence.kv.grow(sequence.slots)
