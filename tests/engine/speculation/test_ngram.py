"""Drafting by repeating earlier text."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from specfleet_engine.speculation.proposers.output_store import NEXT, STORE_TOKENS, OutputStore
from specfleet_store.tenants import Tenant
from tests.support.costs import assume_costs
from tests.support.engine import adaptive, ask, build, fixed, join, solo, stream, watch_draft

LENGTH = 80


def story(salt="", user=""):
    """Sampled hot, so that it never repeats itself."""
    return ask("Once upon a time", temperature=2, seed=1, max_tokens=LENGTH, salt=salt, user=user)


def steps(engine, request, policy=None):
    return len(stream(engine, [request], policy)[0])


def test_without_a_draft_a_repeated_output_takes_few_steps_and_is_the_same(tiny):
    engine = assume_costs(build(tiny.target))
    first, second = (stream(engine, [story()])[0] for _ in range(2))
    assert len(first) > 0.9 * LENGTH > 6 * len(second)
    assert join(first) == join(second) == solo(engine, [story()])[0]


def test_outputs_are_shared_only_under_one_salt(tiny):
    engine = assume_costs(build(tiny.target))
    assert [steps(engine, story(salt)) > 0.9 * LENGTH for salt in ("a", "b", "", "a")] == [True, True, True, False]


def test_outputs_are_shared_only_with_the_same_end_user(tiny):
    engine = assume_costs(build(tiny.target))
    from_scratch = [steps(engine, story(user=user)) > 0.9 * LENGTH for user in ("ann", "bob", "", "cy", "ann")]
    assert from_scratch == [True, True, True, True, False]


def test_outputs_are_shared_only_within_a_tenant(tiny):
    engine = assume_costs(build(tiny.target))
    requests = [replace(story(), tenant=Tenant(name)) for name in ("a", "b", "", "a")]
    assert [steps(engine, request) > 0.9 * LENGTH for request in requests] == [True, True, True, False]


def test_a_request_drafts_from_its_own_prompt(tiny):
    engine = assume_costs(build(tiny.target))
    prompt = tuple(range(10, 70))
    verify = engine.verifier.verify

    def copy_the_prompt(batch, trees):
        copied = np.array(prompt)[batch.state.output_tokens[trees.owners] + trees.depths]
        return verify(batch, trees)._replace(paths=trees.accept(copied, np.ones(len(copied), bool)))

    engine.verifier.verify = copy_the_prompt
    assert steps(engine, ask(prompt, max_tokens=50)) < 10


@pytest.mark.parametrize(
    ("policy", "used"), [(adaptive(0), True), (adaptive(0, lookup=False), False), (fixed(0), False)]
)
def test_lookup_goes_on_in_fallback_unless_it_is_switched_off(tiny, policy, used):
    engine = assume_costs(build(tiny.target, tiny.draft))
    steps(engine, story(), policy)
    assert (steps(engine, story()) < LENGTH) == used


def test_a_long_match_skips_the_draft_model(tiny):
    engine = assume_costs(build(tiny.target, tiny.draft), free_tokens=16)
    passes = watch_draft(engine)
    counts = []
    stream(engine, [story()])
    stream(engine, [story()], between_steps=lambda: counts.append(len(passes)))
    assert 0 < counts[2] == counts[-1]


def test_the_store_is_bounded_and_forgets_the_oldest_first():
    store = OutputStore()
    for index in range(100):
        store.add(str(index % 50), chr(index) * 1000)
    assert not (store.occurrences("0", chr(50) * 2) or store.occurrences("48", chr(99) * 2))
    assert store.occurrences("49", chr(99) * 2).endswith(chr(99) * 24 + NEXT + chr(99))
    store.add("long", "x" * 2 * STORE_TOKENS)
    assert (store.tokens, store.occurrences("49", chr(99) * 2)) == (STORE_TOKENS, "")


@pytest.mark.parametrize(("search_s", "most_share"), [(1e-6, 1), (0.01, 0.2)])
def test_searches_that_find_nothing_are_rationed_by_what_they_cost(tiny, search_s, most_share):
    """The clock moves on at each reading, so a search takes `search_s`. A step of the model takes 0.08 s."""
    engine = assume_costs(build(tiny.target, clock=itertools.count(0, search_s).__next__))
    store = engine.speculator.proposers[0].store
    searches = []
    store.occurrences = lambda *_: searches.append(1) or ""
    count = len(stream(engine, [ask("Once", temperature=2, seed=1, max_tokens=1000)])[0])
    assert most_share / 10 < len(searches[-count:]) / count <= most_share
