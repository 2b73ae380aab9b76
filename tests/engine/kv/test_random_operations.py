"""Every feature of the pool at once, in seeded random order on the real engine, with checks after each operation."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from specfleet_api.settings import Eviction
from specfleet_engine.kernels.kv_layout import NO_PAGE
from specfleet_engine.kv.pool import PageKind, count_pages
from tests.support.costs import assume_costs
from tests.support.engine import LOOP, PLAIN, adaptive, ask, build, choices, fixed, solo, submit
from tests.support.kernels import full_only
from tests.support.kv import PAGE_BYTES, poison_free_pages
from tests.support.tiny_models import GEMMA3, MISTRAL, save_model

STARTS = ("", LOOP[:40], LOOP[:70], "Once upon a time there was a harbour with three boats and one church")
POLICIES = (PLAIN, fixed(0), fixed(2), fixed(8), adaptive(), adaptive(0, probe=True))


class RandomDriver:
    """Applies random operations to an engine. A `reference` engine, if given, says what each reply must be."""

    def __init__(self, engine, reference, seed):
        self.engine = engine
        self.reference = reference
        self.random = random.Random(seed)
        self.live = {}
        self.contents = {}
        self.events = Counter()
        engine.speculator.draft.probe_timer.clock = lambda: self.events["steps"]

    def admit(self):
        choose = self.random.choice
        if len(self.live) < 10:
            self.events["admitted"] += 1
            prompt = choose(STARTS) + "".join(self.random.choices("ab", k=choose([1, 9, 20])))
            request = ask(prompt, 0.7, choose([1, 20, 70, 100]), seed=choose([1, 2]), salt=choose(["", "", "other"]))
            name = str(self.events["admitted"])
            request = replace(request, priority=choose([0, 0, 0, 1]))
            for each in choices(request, choose([1, 1, 1, 3]), caller=name):
                self.live[submit(self.engine, each, f"{name}.{each.sampling.choice}")] = each

    def step(self):
        self.events["steps"] += 1
        self.engine.step()
        self.events["prefix hits"] = self.engine.stats.prefix_hits
        if (swapped := [one for one in self.live if one.kv.swapped]) and self.events["steps"] % 20 == 0:
            self.events["cancelled while swapped out"] += 1
            self.engine.abort(swapped[0].id)
            del self.live[swapped[0]]
        for sequence in [one for one in self.live if one.finish_reason]:
            request = self.live.pop(sequence)
            self.events["finished"] += 1
            if self.reference:
                assert tuple(sequence.tokens[sequence.prompt_tokens :]) == solo(self.reference, [request])[0].tokens

    def cancel(self):
        if self.live:
            self.engine.abort((sequence := self.random.choice(list(self.live))).id)
            del self.live[sequence]

    def change_k(self):
        self.engine.set_policy(self.random.choice(POLICIES))

    def save_ahead(self):
        self.engine.pool.save_ahead(3)

    def run_until_met(self, *rare_events):
        """Goes on until every rare event has been met, and then until the pool is empty again."""
        actions = {self.step: 80, self.admit: 10, self.cancel: 1.5, self.change_k: 4, self.save_ahead: 2}
        stats = self.engine.stats
        for _ in range(20):
            for action in self.random.choices(list(actions), actions.values(), k=1500):
                action()
                self.check_accounting()
                self.check_contents()
            met = [stats.preemptions > 2, stats.swapped_in, stats.accepted_tokens]
            met += [self.events[name] for name in ("finished", "shared", "cancelled while swapped out", *rare_events)]
            if all(met):
                break
        while self.live:
            self.step()
        assert all(met)
        pool = self.engine.pool
        assert (pool.free, pool.reclaimable_tables, pool._bookmarks) == (pool.pages, {}, {})

    def check_accounting(self):
        pool = self.engine.pool
        tables = [sequence.kv for sequence in self.live] + list(self.engine.speculator.draft.cache.tables.values())
        held = Counter(page for table in tables for page in table.pages if page != NO_PAGE)
        assert [pool.references(page) for page in range(pool.pages)] == [held[page] for page in range(pool.pages)]
        assert sorted([*held, *pool._empty, *pool._evictable, *pool._bookmarked]) == list(range(pool.pages))
        assert all(pool.key_of(page) for page, count in held.items() if count > 1)
        assert not any(pool.key_of(page) for t in tables for page in t.pages[t.computed // t.page_tokens * t.groups :])
        assert not pool._bookmarks or any(table.pages for table in tables)
        assert sorted([*pool.tier._empty, *pool.tier._host_pages.values()]) == list(range(self.engine.stats.host_pages))
        swapped = {key for table in tables if table.swapped for key in table.swapped.keys}
        assert {key for key in [*pool._by_key, *pool.tier._host_pages] if key.kind == PageKind.SWAPPED} <= swapped
        if kv_budget := self.engine.scheduler.kv_budget:
            decoding = [one for one in self.engine.scheduler.running if one.decoding]
            assert all(one.kv.computed <= kv_budget.max_tokens(len(one.tokens)) for one in decoding)
        layout = self.engine.runner._cache.layout
        for sequence in self.engine.scheduler.running:
            planned = layout.sequence_pages(
                len(sequence.tokens), sequence.kv.page_tokens, self.engine.runner.max_tokens
            )
            assert count_pages([sequence.kv]) <= planned
        self.events["target slid"] += any(NO_PAGE in one.kv.pages[: one.kv.groups] for one in self.live)
        self.events["draft slid"] += any(t.reclaimable and NO_PAGE in t.pages[: t.groups] for t in tables)
        self.events["shared"] += max(held.values(), default=0) > 1
        self.events["shared by the compacted"] += any(held[page] > 1 for t in tables if t.dropped for page in t.pages)

    def check_contents(self):
        """A key always stands for the same bytes, whoever computed them and wherever they have been."""
        memory = self.engine.runner._cache.memory
        for key, page in self.engine.pool._by_key.items():
            assert torch.equal(self.contents.setdefault(key, memory[page].clone()), memory[page])


@pytest.mark.parametrize(
    ("seed", "eviction"),
    list(
        enumerate(
            [{}] * 3
            + [{"eviction": policy, "kv_budget": 80} for policy in Eviction]
            + [{"eviction": "H2O", "kv_ratio": 0.3}, {"eviction": "SnapKV", "kv_budget": 80, "kv_dtype": "fp8"}]
        )
    ),
)
def test_no_leak_no_double_free_and_no_write_to_a_shared_page(tiny, seed, eviction):
    page_bytes = PAGE_BYTES * 20 // 64 if "kv_dtype" in eviction else PAGE_BYTES
    sizes = {"kv_size": str(20 * page_bytes), "host_offload": str(8 * page_bytes), "max_model_len": 200}
    engine = assume_costs(build(tiny.target, tiny.draft, max_tokens=64, **sizes, **eviction))
    driver = RandomDriver(engine, None if eviction else build(tiny.target, prefix_caching=False), seed)
    driver.run_until_met("prefix hits", *["shared by the compacted"] * bool(eviction))
    assert bool(engine.stats.evicted_tokens) == bool(eviction)


@pytest.mark.parametrize(
    ("family", "pages", "settings"),
    [(GEMMA3, 48, {}), (MISTRAL, 16, {}), full_only(GEMMA3, 48, {"prefix_caching": False})],
    ids=["some layers", "every layer", "without the prefix cache"],
)
def test_the_same_where_windows_give_back_pages(tmp_path, family, pages, settings):
    family = family | {"tie_word_embeddings": False}  # or the tiny Gemma would only repeat a token
    target = save_model(tmp_path / "target", **family)
    draft = save_model(tmp_path / "draft", noise=0.003, **family)
    # A page of the tiny Gemma holds one layer, whose heads are twice as wide.
    sizes = {"kv_size": str(pages * PAGE_BYTES), "host_offload": str(pages // 2 * PAGE_BYTES), "max_model_len": 200}
    engine = poison_free_pages(assume_costs(build(target, draft, max_tokens=32, **sizes, **settings)))
    reference = build(target, prefix_caching=False, kv_size="1Mi", max_model_len=200)
    RandomDriver(engine, reference, seed=0).run_until_met(
        "target slid", "draft slid", *["prefix hits"] * (not settings)
    )
