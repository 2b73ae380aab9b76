"""Adaptive speculation does the work that pays, and no other."""

import random

import pytest

from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.speculation.calibration import Calibration, MovingAverage, ShiftingRate
from tests.support.costs import assume_costs
from tests.support.engine import LOOP, adaptive, ask, build, run, submit, watch_draft, watch_trees

DRAFT_ONLY = adaptive(lookup=False)


def requests(count, **settings):
    return [ask(f"prompt {index}", **settings) for index in range(count)]


def test_trees_shrink_as_the_batch_grows(tiny):
    sizes = []
    for count in (1, 8, 48):
        engine = assume_costs(build(tiny.target, tiny.draft))
        trees = watch_trees(engine)
        run(engine, requests(count), DRAFT_ONLY)
        sizes.append(sum(tree.num_drafts for tree in trees) / len(trees))
    assert sizes[0] > 1.5 * sizes[1] > 1
    assert sizes[2] == 0


def test_a_draft_that_cannot_pay_never_runs_and_holds_no_pages(tiny):
    engine = assume_costs(build(tiny.target, tiny.draft), draft_s=0.2)
    tables = []
    passes = watch_draft(engine)
    run(engine, [ask(LOOP)], DRAFT_ONLY, lambda: tables.extend(engine.pool.reclaimable_tables))
    assert (passes, tables) == ([], [])


def test_the_draft_catches_up_when_the_crowd_has_left(tiny):
    engine = assume_costs(build(tiny.target, tiny.target, draft_quantization="none"))
    passes = watch_draft(engine)
    crowded = []
    run(
        engine,
        [ask(LOOP, max_tokens=60), *requests(47, max_tokens=10)],
        DRAFT_ONLY,
        lambda: crowded.extend(passes if engine.stats.running > 1 else []),
    )
    assert not crowded
    assert passes[0] >= len(LOOP)
    assert engine.stats.hits == engine.stats.trials > 40


def test_the_first_token_does_not_wait_for_the_draft(tiny):
    engine = assume_costs(build(tiny.target, tiny.draft, max_tokens=64))
    passes = watch_draft(engine)
    sequence = submit(engine, ask(LOOP), "a")
    while not sequence.output_tokens:
        engine.step()
    assert not passes
    engine.step()
    assert sum(passes) > len(LOOP)


def test_a_request_whose_drafts_keep_failing_stops_drafting(tiny):
    engine = assume_costs(build(tiny.target, tiny.useless_draft), draft_s=0.01)
    counts = []
    passes = watch_draft(engine)
    run(engine, [ask("Once", temperature=0.1, seed=1, max_tokens=200)], DRAFT_ONLY, lambda: counts.append(len(passes)))
    assert 0 < counts[60] == counts[-1]


def test_k_bounds_the_draft_models_depth(tiny):
    engine = assume_costs(build(tiny.target, tiny.target))
    trees = watch_trees(engine)
    run(engine, requests(1, max_tokens=100), adaptive(3, lookup=False))
    assert max(depth for tree in trees for depth in tree.depths) == 3


@pytest.mark.parametrize("hits_in_ten", [1, 5, 9])
def test_calibration_learns_how_often_a_candidate_is_right(hits_in_ten):
    calibration = Calibration((3.0,))
    for trial in range(20_000):
        calibration.learn((1.0,), trial % 10 < hits_in_ten)
    assert calibration.probability((1.0,)) == pytest.approx(hits_in_ten / 10, abs=0.03)


@pytest.mark.parametrize(("before", "after"), [(0.9, 0.1), (0.05, 0.9), (0.7, 0.7)])
def test_the_engines_rate_follows_a_shift_at_once_and_is_steady_without_one(before, after):
    rng = random.Random(0)
    rates = (ShiftingRate(0.7, 200), MovingAverage(0.7, 200))
    for share in [before] * 1000 + [after] * 80:
        hit = rng.random() < share
        for rate in rates:
            rate.add(hit)
    shifting, slow = (rate.value for rate in rates)
    assert abs(shifting - after) < 0.25
    assert shifting == slow if before == after else abs(slow - after) > 0.45


def test_a_cost_curve_follows_what_passes_really_take():
    curve = CostCurve([1, 8, 16], [0.08, 0.08, 0.1])
    for _ in range(300):
        curve.observe(PassSize(1, 0, 0), 0.1)
        curve.observe(PassSize(16, 0, 0), 0.2)
    assert [curve.seconds(PassSize(size, 0, 0)) for size in (1, 16)] == pytest.approx([0.1, 0.2], rel=0.02)


def test_a_machine_that_slows_during_large_passes_is_taken_to_slow_small_ones_too():
    curve = CostCurve([1, 8, 16], [0.08, 0.09, 0.1])
    for slowdown in (1, 2, 1.3):
        for tokens, seconds in [(8, 0.09), (16, 0.1)] * 20:
            curve.observe(PassSize(tokens, 0, 0), slowdown * seconds)
        assert curve.seconds(PassSize(1, 0, 0)) == pytest.approx(slowdown * 0.08, rel=0.02)


@pytest.mark.parametrize(("probability", "drafts"), [(0.8, True), (0.99, False)])
def test_only_a_nearly_certain_token_of_another_proposer_spares_the_draft(tiny, probability, drafts):
    engine = assume_costs(build(tiny.target, tiny.draft), draft_s=0.025)
    engine.set_policy(adaptive(1, lookup=False))
    passes = watch_draft(engine)
    lookup = engine.speculator.proposers[0]
    lookup.propose = lambda sizer: len(sizer.forest) == 1 and sizer.forest.add(0, 7, probability)
    submit(engine, ask("a"), "a")
    engine.step(), engine.step()
    assert bool(passes) == drafts
