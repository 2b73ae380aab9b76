"""Drops evicted tokens from a page table, and frees their pages.

Keys are stored with RoPE applied, so the order of slots does not matter. Survivors from the end fill the holes, which
takes at most one move for each evicted token.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specfleet_api.settings import LEAST_KV_BUDGET
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kv.eviction_policies import EvictionPolicy, Positions
from specfleet_engine.kv.pool import PageTable

SINK_TOKENS = 4
"""The attention sinks. Models put spare attention on the first tokens and fail without them, so these always stay."""


class KvBudget(NamedTuple):
    """How much KV a sequence may hold: a number of tokens, or all but a `ratio` of its length."""

    budget: int | None = None
    ratio: float = 0

    def max_tokens(self, sequence_len: int) -> int:
        """The most tokens that a sequence may hold between steps."""
        return self.budget or max(LEAST_KV_BUDGET, math.ceil((1 - self.ratio) * sequence_len))

    def tokens_to_keep(self, sequence_len: int) -> int:
        """How many tokens an eviction leaves. It goes below the budget, so that the next one is some steps away."""
        max_tokens = self.max_tokens(sequence_len)
        return max_tokens - max(16, max_tokens // 16)


def slot_positions(table: PageTable, slots: int) -> Positions:
    """The position in the sequence of the token in each of the first `slots` slots."""
    compacted = table.order if table.dropped else table.order[:0]
    return np.concatenate([compacted, np.arange(len(compacted), slots) + table.dropped])


def surviving_slots(table: PageTable, policy: EvictionPolicy, keep: int) -> NDArray[np.int64]:
    """The slots of the `keep` tokens that the policy values most. Of two with equal scores, the older is evicted."""
    positions = slot_positions(table, table.computed)
    slots = np.argsort(positions)
    scores = policy.score(positions[slots], keep)
    scores[:SINK_TOKENS] = np.inf
    return slots[np.argsort(scores, kind="stable")[-keep:]]


def compact(runner: ModelRunner, table: PageTable, kept: NDArray[np.int64]) -> bool:
    """Moves the `kept` slots to the front of the table, and frees the pages behind them.

    A shared page is copied before it is written. If there is no room for that, nothing changes and it returns False.
    """
    pool = table.pool
    page_tokens = table.page_tokens
    count = len(kept)
    slots = np.arange(count)
    holes = np.setdiff1d(slots, kept)
    sources = slots.copy()  # for each new slot, the old slot that fills it
    sources[holes] = np.sort(kept[kept >= count])

    written = set((holes // page_tokens).tolist())
    if count % page_tokens:
        written.add(count // page_tokens)  # later tokens go into the last, partial page
    shared = [index for index in written if pool.references(table.pages[index]) > 1]
    has_room = len(shared) <= pool.free if table.reclaimable else pool.make_room(len(shared))
    if not has_room:
        return False

    old_pages = table.pages[:]
    cached = [index for index in written if pool.key_of(old_pages[index]) and index not in shared]
    copied = [*shared, *cached][: pool.free]  # while there is room, the prefix stays in the prefix cache
    for index in copied:
        table.pages[index] = pool.take()
    for index in written.difference(copied):
        pool.uncache(old_pages[index])

    # The old pages are listed behind the new ones, so an old slot's number is offset by the table's size.
    moved = slots[(sources != slots) | np.isin(slots // page_tokens, copied)]
    moves = zip((sources[moved] + table.slots).tolist(), moved.tolist(), strict=True)
    runner.rearrange(table.pages + old_pages, sorted(moves))

    order = slot_positions(table, table.computed)[sources]
    dropped = table.num_computed_tokens - count
    table.truncate(count)
    table.order = order
    table.dropped = dropped
    for index in sorted(copied, reverse=True):
        pool.release(old_pages[index])
    return True
