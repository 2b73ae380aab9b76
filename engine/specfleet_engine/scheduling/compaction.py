"""Drops tokens from a table and frees their pages.

Keys are stored rotated, so the order of slots does not matter. Survivors from the end fill the holes, which makes at
most one move for each evicted token.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specfleet_api.settings import LEAST_KV_BUDGET
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kv.eviction_policies import EvictionPolicy, Positions
from specfleet_engine.kv.pool import PageTable

SINKS = 4
"""Models put spare attention on the first tokens, and fail without them."""


class KvBudget(NamedTuple):
    budget: int | None = None
    ratio: float = 0

    def most(self, known: int) -> int:
        """The tokens that a sequence may hold between steps."""
        return self.budget or max(LEAST_KV_BUDGET, math.ceil((1 - self.ratio) * known))

    def keep(self, known: int) -> int:
        """An eviction goes below the most, so that the next is some steps away."""
        return (most := self.most(known)) - max(16, most // 16)


def positions(table: PageTable, slots: int) -> Positions:
    order = table.order if table.dropped else table.order[:0]
    return np.concatenate([order, np.arange(len(order), slots) + table.dropped])


def survivors(table: PageTable, rule: EvictionPolicy, keep: int) -> NDArray[np.int64]:
    """Their slots. Of two tokens that are worth the same, the older goes."""
    held = positions(table, table.computed)
    slots = np.argsort(held)
    worth = rule.worth(held[slots], keep)
    worth[:SINKS] = np.inf
    return slots[np.argsort(worth, kind="stable")[-keep:]]


def compact(runner: ModelRunner, table: PageTable, kept: NDArray[np.int64]) -> bool:
    """Changes nothing if there is no room to copy the shared pages that it would write to."""
    pool, size, count = table.pool, table.page_tokens, len(kept)
    slots = np.arange(count)
    holes, sources = np.setdiff1d(slots, kept), slots.copy()
    sources[holes] = np.sort(kept[kept >= count])
    written = set((holes // size).tolist()) | ({count // size} if count % size else set())
    shared = [index for index in written if pool.references(table.pages[index]) > 1]
    if not (len(shared) <= pool.free if table.reclaimable else pool.make_room(len(shared))):
        return False
    old = list(table.pages)
    cached = [index for index in written if pool.key_of(old[index]) and index not in shared]
    copied = [*shared, *cached][: pool.free]  # while there is room, the prefix stays in the cache
    for index in copied:
        table.pages[index] = pool.take()
    for index in written.difference(copied):
        pool.withdraw(old[index])
    moved = slots[(sources != slots) | np.isin(slots // size, copied)]
    pairs = zip((sources[moved] + table.slots).tolist(), moved.tolist(), strict=True)
    runner.rearrange(table.pages + old, sorted(pairs))
    order, dropped = positions(table, table.computed)[sources], table.num_computed_tokens - count
    table.truncate(count)
    table.order, table.dropped = order, dropped
    for index in sorted(copied, reverse=True):
        pool.release(old[index])
    return True
