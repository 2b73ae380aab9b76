"""A simulation: real tiny models choose the tokens, and a clock charges each pass what a large model would take."""

import random
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from specfleet_engine.executor.cost_model import CostCurve
from specfleet_engine.speculation.neighbours import allowance
from tests.support.costs import charge
from tests.support.engine import PLAIN, adaptive, ask, build, fixed, run, submit

pytestmark = pytest.mark.slow


@pytest.fixture
def clock():
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    return clock


@pytest.fixture
def charged(tiny, clock):
    """Gives an engine on the clock. With a `width`, its passes hold so many times the tokens in the same time."""

    def charged(draft, width=1):
        engine = build(tiny.target, getattr(tiny, draft), clock=clock.perf_counter)
        clock.now = 0.0
        charge(engine.runner, CostCurve([1, 16 * width, 64 * width], [0.08, 0.09, 0.26]), clock)
        charge(engine.speculator.draft.runner, CostCurve([1, 8 * width, 64 * width], [0.004, 0.005, 0.02]), clock)
        engine.speculator.draft.probe_timer.clock = clock.perf_counter
        return engine

    return charged


@pytest.fixture
def simulate(charged, clock):
    """Gives the seconds that the batches take, and the engine's counts."""

    def simulate(draft, batches, policy, idle_s=0):
        engine = charged(draft)
        for batch in batches:
            run(engine, batch, policy)
            clock.now += idle_s
        return clock.now - idle_s * len(batches), engine.stats

    return simulate


def traffic(rounds, concurrency, prompt_tokens, **settings):
    rng = random.Random(0)
    prompts = iter(lambda: tuple(rng.choices(range(2, 258), k=prompt_tokens)), None)
    return [[ask(next(prompts), 0.3, seed=seed, **settings) for seed in range(concurrency)] for _ in range(rounds)]


@pytest.mark.parametrize("draft", ["draft", "useless_draft"])
@pytest.mark.parametrize("concurrency", [1, 4, 16, 24, 64])
def test_adaptive_is_within_3_percent_of_the_better_of_plain_and_fixed(simulate, draft, concurrency):
    batches = traffic(max(2, 16 // concurrency), concurrency, 60, max_tokens=32)
    best = min(simulate(draft, batches, policy)[0] for policy in (PLAIN, fixed(4)))
    assert best / simulate(draft, batches, adaptive())[0] >= 0.97


@pytest.fixture
def beside(charged, clock):
    """Gives the seconds of a request that never drafts, and the tokens a second of others that repeat a token."""

    def beside(neighbours, policy, width=1, tokens=40):
        engine = charged("target", width)
        engine.set_policy(policy)
        others = [
            submit(engine, ask("A" * 9, max_tokens=1000, logit_bias=((65, 100),)), str(n)) for n in range(neighbours)
        ]
        (bystander := submit(engine, ask("Once", max_tokens=tokens), "bystander")).may_speculate = False
        while not bystander.finish_reason:
            engine.step()
        return clock.now, sum(other.output_tokens for other in others) / clock.now

    return beside


def test_a_request_that_gains_nothing_pays_little_for_its_neighbours_trees(beside):
    (seconds, rate) = beside(3, adaptive())
    (plain_s, plain_rate) = beside(3, PLAIN)
    assert seconds / plain_s < 1.6
    assert rate / plain_rate > 4


@pytest.mark.parametrize("width", [2, 4, 8])
def test_nor_over_half_as_much_again_in_a_large_batch_which_still_gains(beside, width):
    (seconds, rate) = beside(31, adaptive(), width)
    (plain_s, plain_rate) = beside(31, PLAIN, width)
    assert seconds / plain_s < 1.5
    assert rate / plain_rate > 1.2


def test_no_neighbours_drafts_push_a_request_past_its_time_per_token(beside):
    plain_s = beside(31, PLAIN, width=4)[0] / 40
    unbounded_s = beside(31, adaptive(), width=4)[0] / 40
    (seconds, rate) = beside(31, adaptive(time_per_output_token_s=1.25 * plain_s), width=4)
    assert seconds / 40 < 1.25 * plain_s < unbounded_s
    assert rate > 1.3 * 31 / plain_s


@pytest.mark.parametrize(("reply_tokens", "least_speedup"), [(200, 1.2), (12, 0.98)])
def test_the_draft_starts_under_load_if_the_replies_are_long_enough_to_repay_it(
    charged, clock, reply_tokens, least_speedup
):
    def seconds(policy):
        engine = charged("target", width=8)
        run(engine, traffic(1, 8, 8, max_tokens=reply_tokens)[0], policy)
        clock.now = 0.0
        run(engine, traffic(2, 32, 800, max_tokens=reply_tokens)[1], policy)
        return clock.now

    assert seconds(PLAIN) / seconds(adaptive(lookup=False)) > least_speedup


def test_replies_that_their_limits_cut_short_do_not_keep_the_draft_from_long_ones(charged, clock):
    def seconds(policy, short_replies):
        engine = charged("target", width=8)
        run(engine, traffic(1, 8, 8, max_tokens=200)[0], policy)
        run(engine, traffic(1, short_replies, 8, max_tokens=1)[0], policy)
        clock.now = 0.0
        run(engine, traffic(2, 32, 800, max_tokens=200)[1], policy)
        return clock.now

    assert seconds(adaptive(lookup=False), 100) == pytest.approx(seconds(adaptive(lookup=False), 0), rel=0.02)


def test_a_resumed_request_does_not_lag_by_its_own_prompt(charged):
    engine = charged("target")
    engine.set_policy(adaptive())
    for n in range(3):
        submit(engine, ask("A" * 9, max_tokens=1000, logit_bias=((65, 100),)), str(n))
    resumed = submit(engine, ask("x" * 1900, generated=(65, 66)), "resumed")
    steps = 0
    while resumed.output_tokens == 2:
        assert resumed.lag_tokens == 0
        engine.step()
        steps += 1
    assert steps > 2 and resumed.lag_tokens == 0


@pytest.mark.parametrize(("stall_s", "lag_tokens"), [(0, 0), (0.08, 1), (5, 2)])
def test_proposing_counts_as_lag_but_a_stall_leaves_no_lasting_debt(charged, clock, stall_s, lag_tokens):
    engine = charged("target")
    engine.set_policy(adaptive(0, lookup=False))
    sequence = submit(engine, ask("Once"), "one")
    propose = engine.speculator.propose
    engine.step()

    def stalled(*arguments):
        clock.now += stall_s
        return propose(*arguments)

    engine.speculator.propose = stalled
    engine.step()
    assert sequence.lag_tokens == pytest.approx(lag_tokens, abs=0.01)


@pytest.mark.parametrize(("lag_tokens", "value"), [(-5, 1), (3.5, 1), (4, 0.5), (100, 2 / 9)])
def test_lag_past_the_slack_lowers_a_neighbours_token_value_and_raises_none(lag_tokens, value):
    sequences = [Mock(lag_tokens=lag) for lag in (lag_tokens, 0)]
    values, *_ = allowance(sequences, np.array([100, 100]), plain_step_s=1, objective_s=0, now=0)
    assert values.tolist() == [1, pytest.approx(value)]


def test_an_engine_that_has_lost_its_draft_reports_no_level_cost(charged):
    engine = charged("target")
    assert engine.stats.level_cost > 0
    engine.set_draft(None)
    assert engine.stats.level_cost is None


@pytest.mark.parametrize(("prompt_tokens", "max_tokens"), [(1500, 2), (400, 2), (1500, 10)])
def test_probes_on_long_prompts_with_short_replies_stay_cheap_and_show_in_the_speedup(
    simulate, prompt_tokens, max_tokens
):
    batches = traffic(20, 1, prompt_tokens, max_tokens=max_tokens)
    seconds, stats = simulate("useless_draft", batches, adaptive(0, probe=True, lookup=False))
    plain_s = simulate("useless_draft", batches, PLAIN)[0]
    assert 0.975 <= plain_s / seconds < 1
    assert stats.decode_seconds - stats.plain_seconds == pytest.approx(seconds - plain_s)


def test_the_reported_speedup_is_the_true_one_on_a_machine_that_has_slowed_since_it_was_timed(charged, simulate):
    (batch,) = traffic(1, 1, 20, max_tokens=48)
    plain_s = simulate("draft", [batch], PLAIN)[1].decode_seconds
    engine = charged("draft")
    engine.runner.costs.slowdown = 0.5  # the clock goes on charging the full time
    run(engine, batch, fixed(4))
    assert engine.stats.plain_seconds == pytest.approx(plain_s)


def test_idle_time_pays_for_no_probe(simulate):
    batches = traffic(20, 1, 800, max_tokens=2)
    seconds, stats = simulate("useless_draft", batches, adaptive(0, probe=True, lookup=False), idle_s=120)
    assert stats.trials and simulate("useless_draft", batches, PLAIN)[0] / seconds >= 0.975


def test_the_draft_stops_reading_long_prompts_whose_replies_end_at_once(simulate):
    batches = traffic(60, 1, 1000, max_tokens=200, stop=tuple(map(chr, range(64, 128))))
    assert simulate("draft", batches, PLAIN)[0] / simulate("draft", batches, adaptive())[0] >= 0.97


def test_a_short_reply_to_a_long_prompt_among_long_replies_is_no_slower(simulate):
    usual = traffic(4, 1, 60, max_tokens=100)
    odd = traffic(1, 1, 1900, max_tokens=200, stop=tuple(map(chr, range(64, 128))))

    def seconds(policy):
        return (
            simulate("draft", usual + odd, policy)[1].decode_seconds
            - simulate("draft", usual, policy)[1].decode_seconds
        )

    assert 0 < seconds(adaptive()) <= seconds(PLAIN) / 0.97
