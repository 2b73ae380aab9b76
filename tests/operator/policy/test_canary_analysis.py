"""The comparison is fair between unlike loads, and noise fails no sound revision. The traffic is simulated."""

import random

import pytest

from specfleet_operator.observe.snapshot import Pod
from specfleet_operator.policy.canary_analysis import add_scrapes, compare
from specfleet_operator.policy.revision_state import Side
from specfleet_operator.runtimes.reading import Reading
from tests.support.revisions import serving


def add(side, **counts):
    return add_scrapes(side, [Pod("a", reading=Reading(**serving(**counts)))], warm=True)


def steady(*scrapes):
    side = Side()
    for counts in scrapes * 30:
        side = add(side, **counts)
    return side


def worse(old, new, same_draft=True):
    return [each.text for each in compare(old, new, max_slowdown=1.3, same_draft=same_draft) if each.is_worse]


def noisy(side, rng, load, slowdown=1):
    """A scrape whose steps take longer in a larger batch, with noise of 30% and one failure in 200."""
    replies = 1 + int(rng.expovariate(1 / load))
    return add(
        side,
        replies=replies,
        token_s=slowdown * (0.02 + 0.0005 * replies) * rng.lognormvariate(0, 0.3),
        first_token_s=0.1 * rng.lognormvariate(0, 1),
        failed=int(rng.random() < replies / 200),
        acceptance=rng.betavariate(4, 2),
    )


def passes_until_certain(seed, load, slowdown):
    rng = random.Random(seed)
    old = Side()
    new = Side()
    for number in range(120):
        old = noisy(old, rng, 20)
        new = noisy(new, rng, load, slowdown)
        if any(each.is_certain for each in compare(old, new, max_slowdown=1.3, same_draft=True)):
            return number
    return None


@pytest.mark.parametrize("load", [2, 20])
def test_noise_ends_no_sound_canary_and_one_at_half_the_speed_ends_early(load):
    assert {passes_until_certain(seed, load, 1) for seed in range(8)} == {None}
    assert all((passes_until_certain(seed, load, 2) or 120) < 90 for seed in range(4))


def test_a_light_load_does_not_hide_a_slower_model():
    old = steady({"replies": 5, "token_s": 0.02}, *[{"replies": 40, "token_s": 0.05}] * 3)
    assert worse(old, steady({"replies": 3, "token_s": 0.04}))
    assert not worse(old, steady({"replies": 3, "token_s": 0.02}))


def test_a_larger_batch_is_excused_only_under_a_heavier_load():
    old = steady({"replies": 10, "token_s": 0.02})
    assert not worse(old, steady({"replies": 30, "token_s": 0.04, "first_token_s": 2}))
    assert worse(old, steady({"replies": 10, "token_s": 0.04}))


def test_a_cold_cache_excuses_a_late_first_token():
    old = steady({"cached": 0.9})
    assert not worse(old, steady({"cached": 0, "first_token_s": 1}))
    assert worse(old, steady({"cached": 0.9, "first_token_s": 1}))


def test_the_lead_of_a_draft_that_the_canary_cannot_have_is_set_aside():
    old = steady({})
    new = steady({"token_s": 0.04})
    new = new.replace(plain_s=new.decode_s)
    assert worse(old, new) and not worse(old, new, same_draft=False)


def test_figures_that_a_side_lacks_are_left_out():
    assert compare(steady({}), Side(), max_slowdown=1.3, same_draft=True) == []
    assert not worse(steady({"acceptance": 0.1}), steady({"acceptance": 0}))
    assert "beside an unknown number" in worse(steady({"failed": None}), steady({"failed": 1}))[0]
