"""Layouts and page tables for sliding windows, without a model."""

import random
from collections import Counter

import pytest

from specfleet_engine.kernels.kv_layout import MAX_GROUPS, NO_PAGE, KvLayout
from specfleet_engine.kv import prefix
from specfleet_engine.kv.pool import PagePool, PageSalt
from specfleet_engine.kv.windowed_table import page_table

PAGE_TOKENS = 4
PASS_TOKENS = 6


def gemma(layers, window=1024):
    return [None if index % 6 == 5 else window for index in range(layers)]


@pytest.mark.parametrize(
    ("windows", "sizes", "kept"),
    [
        pytest.param([None] * 30, [30], [None], id="no window"),
        pytest.param([4096] * 32, [32], [4096], id="Mistral"),
        pytest.param([128, None] * 12, [12, 12], [None, 128], id="gpt-oss"),
        pytest.param(gemma(48), [8] * 6, [None] + [1024] * 5, id="Gemma 3 12B"),
        pytest.param(gemma(62), [10] * 6 + [2], [None] + [1024] * 6, id="Gemma 3 27B"),
        pytest.param(gemma(62, window=32768), [62], [None], id="a window that never slides"),
    ],
)
def test_the_groups_of_published_shapes(windows, sizes, kept):
    layout = KvLayout.choose(windows, [100] * len(windows), max_len=32768)
    assert ([len(group) for group in layout.groups], list(layout.windows)) == (sizes, kept)
    assert layout.token_bytes == 100 * sizes[0]


@pytest.mark.parametrize("seed", range(20))
def test_every_layer_is_in_one_group_that_has_room_for_it_and_keeps_its_window(seed):
    choose = random.Random(seed).choice
    windows = [choose([None, 16, 16, 16, 100]) for _ in range(choose([1, 5, 40]))]
    layer_bytes = [choose([3, 3, 3, 10]) for _ in windows]
    state_bytes = choose([0, 7])
    layout = KvLayout.choose(windows, layer_bytes, 1000, state_bytes)
    assert sorted(layer for group in layout.groups for layer in group) == list(range(len(windows)))
    assert len(layout.groups) <= MAX_GROUPS and not (state_bytes and layout.windows[0])
    for group, kept in zip(layout.groups, layout.windows, strict=True):
        assert sum(layer_bytes[layer] for layer in group) + state_bytes <= layout.token_bytes
        assert all((windows[layer] or 1000) <= (kept or 1000) for layer in group)


class Machine:
    """Stands in for a model: each slot of a page holds its group and all the tokens up to its own."""

    def __init__(self, windows, pages):
        self.layout = KvLayout(tuple((index,) for index in range(len(windows))), windows, token_bytes=1)
        self.pool = PagePool(pages)
        self.memory = {}

    def table(self):
        return page_table(self.pool, PAGE_TOKENS, self.layout, pass_tokens=PASS_TOKENS, salt=PageSalt("", "", 0))

    def start(self, table, tokens):
        prefix.attach(table, prefix.find(table, tokens))
        prefix.bookmark_windows(table, tokens, len(tokens))

    def compute(self, table, tokens, count):
        """Writes and reads what a pass would. Returns False if the pool is too full."""
        if not table.grow(len(tokens)):
            return False
        for slot in range(table.computed, table.computed + count):
            for group, window in enumerate(self.layout.windows):
                page, offset = self.locate(table, group, slot)
                assert self.pool.references(page) == 1 and not self.pool.key_of(page)
                self.memory[page, offset] = (group, tokens[: slot + 1])
                for key in range(max(0, slot + 1 - (window or slot + 1)), slot):
                    assert self.memory[self.locate(table, group, key)] == (group, tokens[: key + 1])
        table.computed += count
        if table.computed == len(tokens):
            tokens.append(0)
        prefix.cache_pages(table, tokens)
        return True

    def locate(self, table, group, slot):
        page = table.pages[slot // PAGE_TOKENS * table.groups + group]
        assert page != NO_PAGE
        return page, slot % PAGE_TOKENS

    def read(self, tokens, new_tokens=0):
        """Starts a table and computes a prompt, and then some more. Returns it, and how many tokens were cached."""
        table = self.table()
        tokens = list(tokens)
        self.start(table, tokens)
        cached_tokens = table.computed
        end = len(tokens) + new_tokens
        while table.computed < end:
            assert self.compute(table, tokens, min(PASS_TOKENS, len(tokens) - table.computed))
        return table, cached_tokens


@pytest.mark.parametrize("windows", [(9,), (1,), (None, 5), (None, 8, 8), (13, 2), (None, None, 4)])
def test_random_tables_read_only_their_own_tokens_and_hold_no_more_than_was_planned(windows):
    rng = random.Random(0)
    machine = Machine(windows, pages=18 * len(windows))
    pool = machine.pool
    live = {}
    events = Counter()
    for _ in range(4000):
        if len(live) < 4:
            live[machine.table()] = [1] * rng.choice([0, 18, 31]) + rng.choices([2, 3], k=rng.choice([1, 2, 20]))
        table, tokens = rng.choice(list(live.items()))
        if not table.pages:
            swapped = bool(table.swapped)
            found = prefix.find(table, tokens)
            needed_pages = table.pages_needed(len(tokens), found.computed) - pool.in_use(found.keys)
            if needed_pages <= pool.free:
                free = pool.free
                machine.start(table, tokens)
                assert table.grow(len(tokens)) and free - pool.free == needed_pages
                events["resumed" if swapped else "hit"] += table.computed > 16
        elif rng.random() < 0.03 or len(tokens) > 64:
            table.truncate(0)
            del live[table]
        elif rng.random() < 0.03 or not machine.compute(
            table, tokens, min(rng.choice([1, 6]), len(tokens) - table.computed)
        ):
            prefix.swap_out(table)
        held = Counter(page for each in live for page in each.pages)
        assert all(pool.references(page) == held[page] for page in range(pool.pages))
        assert pool.free == sum(not held[page] for page in range(pool.pages))
        planned_pages = machine.layout.sequence_pages(len(tokens), PAGE_TOKENS, PASS_TOKENS)
        assert len(table.pages) - table.pages.count(NO_PAGE) <= planned_pages
    assert events["hit"] > 5 and events["resumed"] > 5


def test_a_prefix_is_a_hit_only_up_to_where_its_window_is_cached():
    machine = Machine((None, 9), pages=100)
    tokens = list(range(41))
    machine.read(tokens)[0].truncate(0)
    table = machine.table()
    assert prefix.find(table, tokens).computed == 40
    for block, computed in ((0, 40), (7, 40), (8, 28), (5, 20), (3, 12), (2, 0)):
        machine.pool.discard(table.keys[block]._replace(group=1))
        assert prefix.find(table, tokens).computed == computed


def test_the_window_of_a_shared_prefix_outlasts_the_pages_that_a_long_reply_gives_back():
    machine = Machine((None, 9), pages=70)
    system = list(range(100, 124))
    first, _ = machine.read([*system, *[1] * 12], new_tokens=130)
    second, cached_tokens = machine.read([*system, *[2] * 12])
    assert cached_tokens == 0  # Nothing had shown that the prompts part there.
    first.truncate(0)
    second.truncate(0)
    for token in (3, 4, 5):
        table, cached_tokens = machine.read([*system, *[token] * 12], new_tokens=150)
        table.truncate(0)
        assert cached_tokens == len(system)
