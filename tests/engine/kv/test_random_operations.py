"""Every feature of the pool at once, in seeded random order on the real engine, with the books checked at each step."""

import random
from collections import Counter

import pytest
import torch

from specfleet_api.settings import Eviction
from specfleet_engine.kv.pool import PageKind
from tests.support.costs import assume_costs
from tests.support.engine import LOOP, PLAIN, adaptive, ask, build, fixed, solo, submit
from tests.support.kv import PAGE_BYTES

STARTS = ("", LOOP[:40], LOOP[:70], "Once upon a time there was a harbour with three boats and one church")
POLICIES = (PLAIN, fixed(0), fixed(2), fixed(8), adaptive(), adaptive(0, probe=True))


class Machine:
    def __init__(self, engine, alone, seed):
        self.engine, self.alone, self.random = engine, alone, random.Random(seed)
        self.live, self.contents, self.seen = {}, {}, Counter()
        engine.speculator.draft.probe_timer.clock = lambda: self.seen["steps"]

    def admit(self):
        choose = self.random.choice
        if len(self.live) < 10:
            self.seen["admitted"] += 1
            prompt = choose(STARTS) + "".join(self.random.choices("ab", k=choose([1, 9, 20])))
            request = ask(prompt, 0.7, choose([1, 20, 70, 100]), seed=choose([1, 2]), salt=choose(["", "", "other"]))
            self.live[submit(self.engine, request, str(self.seen["admitted"]))] = request

    def step(self):
        self.seen["steps"] += 1
        self.engine.step()
        if (swapped := [one for one in self.live if one.kv.swapped]) and self.seen["steps"] % 20 == 0:
            self.seen["cancelled while parked"] += 1
            self.engine.abort(swapped[0].id)
            del self.live[swapped[0]]
        for sequence in [one for one in self.live if one.finish_reason]:
            request = self.live.pop(sequence)
            self.seen["finished"] += 1
            if self.alone:
                assert tuple(sequence.tokens[sequence.prompt_tokens :]) == solo(self.alone, [request])[0].tokens

    def cancel(self):
        if self.live:
            self.engine.abort((sequence := self.random.choice(list(self.live))).id)
            del self.live[sequence]

    def change_k(self):
        self.engine.set_policy(self.random.choice(POLICIES))

    def save_ahead(self):
        self.engine.pool.save_ahead(3)

    def check_the_books(self):
        pool = self.engine.pool
        tables = [sequence.kv for sequence in self.live] + list(self.engine.speculator.draft.cache.tables.values())
        held = Counter(page for table in tables for page in table.pages)
        assert [pool.references(page) for page in range(pool.pages)] == [held[page] for page in range(pool.pages)]
        assert sorted([*held, *pool._blank, *pool._idle]) == list(range(pool.pages))
        assert all(pool.key_of(page) for page, count in held.items() if count > 1)
        assert not any(pool.key_of(page) for t in tables for page in t.pages[t.computed // t.page_tokens :])
        assert sorted([*pool.tier._blank, *pool.tier._places.values()]) == list(range(self.engine.stats.host_pages))
        swapped = {key for table in tables if table.swapped for key in table.swapped.keys}
        assert {key for key in [*pool._by_key, *pool.tier._places] if key.kind == PageKind.SWAPPED} <= swapped
        if kv_budget := self.engine.scheduler.kv_budget:
            decoding = [one for one in self.engine.scheduler.running if one.decoding]
            assert all(one.kv.computed <= kv_budget.most(len(one.tokens)) for one in decoding)
        self.seen["shared"] += max(held.values(), default=0) > 1
        self.seen["shared by the compacted"] += any(held[page] > 1 for t in tables if t.dropped for page in t.pages)

    def check_the_contents(self):
        """A key always stands for the same bytes, whoever computed them and wherever they have been."""
        memory = self.engine.target.runner._cache.memory
        for key, page in self.engine.pool._by_key.items():
            assert torch.equal(self.contents.setdefault(key, memory[page].clone()), memory[page])


@pytest.mark.parametrize(
    ("seed", "eviction"),
    list(
        enumerate(
            [{}] * 3
            + [{"eviction": rule, "kv_budget": 80} for rule in Eviction]
            + [{"eviction": "H2O", "kv_ratio": 0.3}, {"eviction": "SnapKV", "kv_budget": 80, "kv_dtype": "fp8"}]
        )
    ),
)
def test_no_leak_no_double_free_and_no_write_to_a_shared_page(tiny, seed, eviction):
    page_bytes = PAGE_BYTES * 20 // 64 if "kv_dtype" in eviction else PAGE_BYTES
    sizes = {"kv_size": str(20 * page_bytes), "host_offload": str(8 * page_bytes), "max_model_len": 200}
    engine = assume_costs(build(tiny.target, tiny.draft, max_tokens=64, **sizes, **eviction))
    machine = Machine(engine, None if eviction else build(tiny.target, prefix_caching=False), seed)
    actions = {machine.step: 80, machine.admit: 10, machine.cancel: 1.5, machine.change_k: 4, machine.save_ahead: 2}
    stats, seen = engine.stats, machine.seen
    for _ in range(20):  # until every rare event has been met
        for action in machine.random.choices(list(actions), actions.values(), k=1500):
            action()
            machine.check_the_books()
            machine.check_the_contents()
        met = [stats.preemptions > 2, stats.swapped_in, stats.prefix_hits, stats.accepted_tokens, seen["finished"]]
        met += [seen["shared"], seen["cancelled while parked"], seen["shared by the compacted"] or not eviction]
        if all(met):
            break
    while machine.live:
        machine.step()
    assert all(met) and bool(stats.evicted_tokens) == bool(eviction)
    assert (engine.pool.free, engine.pool.reclaimable_tables) == (engine.pool.pages, {})
