"""The choice of K, on simulated steps. The oracle is the same simulation at each fixed K."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from specfleet_vllm.acceptance import Acceptance, Record
from specfleet_vllm.cost_model import CostModel
from specfleet_vllm.goodput import Drafter, forecast
from specfleet_vllm.policy import Mode, Policy
from specfleet_vllm.step import RequestState
from tests.support.simulated_vllm import CPU, GPU, SimulatedVllm, fixed_throughput

FALLBACK = Policy(k=0)
PROBING = Policy(k=0, probe=True)


@pytest.mark.parametrize(
    ("device", "requests", "acceptance"),
    [(CPU, 1, 0.9), (CPU, 1, 0), (CPU, 4, 0.8), (CPU, 16, 0.8), (GPU, 1, 0.6), (GPU, 32, 0.8), (GPU, 32, 0)],
)
def test_goodput_is_near_that_of_the_best_fixed_k(device, requests, acceptance):
    traffic = {"requests": requests, "acceptance": acceptance, "prompt": 4}
    steps = max(100, 400 // requests)
    best = max(fixed_throughput(device, k, steps, **traffic) for k in (0, 1, 2, 4, 8))
    assert SimulatedVllm(device).run(steps, **traffic) > 0.93 * best


def test_k_follows_the_load_and_the_traffic():
    vllm = SimulatedVllm(CPU)

    def settled_k(**traffic):
        vllm.running.clear()
        vllm.run(100, **traffic)
        return fmean(vllm.lengths[-40:])

    assert settled_k(requests=1, acceptance=0.95) > 4
    assert settled_k(requests=32, acceptance=0.95) < 0.1
    assert settled_k(requests=1, acceptance=0.95) > 4
    assert settled_k(requests=1, acceptance=0) < 0.3
    assert settled_k(requests=1, acceptance=0.95) > 4


def after(device, *earlier, seed):
    """A server that has served each kind of traffic for a while, and is now idle."""
    vllm = SimulatedVllm(device, seed=seed)
    for traffic in earlier:
        vllm.run(100, prompt=4, **traffic)
        vllm.running.clear()
    return vllm


@pytest.mark.parametrize("seed", range(3))
def test_a_burst_that_does_not_suit_the_draft_is_not_judged_by_the_traffic_before_it(seed):
    burst = {"requests": 128, "acceptance": 0.1, "prompt": 1, "reply": 80}
    vllm = after(GPU, {"requests": 128, "acceptance": 0.95}, {"requests": 2, "acceptance": 0.95}, seed=seed)
    vllm.noise = 0
    assert vllm.run(40, **burst) > 0.96 * fixed_throughput(GPU, 0, 40, **burst)


@pytest.mark.parametrize("seed", range(3))
def test_k_rises_within_a_few_steps_when_the_traffic_begins_to_suit_the_draft(seed):
    vllm = after(CPU, {"requests": 4, "acceptance": 0.3}, seed=seed)
    vllm.run(6, requests=2, acceptance=0.98, prompt=4, reply=200)
    assert vllm.lengths[-1] >= 3


def test_long_replies_that_begin_to_suit_the_draft_get_it_back():
    vllm = SimulatedVllm(GPU)
    for steps, acceptance in [(40, 0.85), (80, 0), (100, 0.85)]:
        for request in vllm.running:
            request.acceptance = acceptance
        vllm.run(steps, requests=32, acceptance=acceptance, reply=2000)
    assert vllm.lengths[-20:].count(0) <= 2  # a plain step may be timed


def test_a_wave_like_the_one_before_it_is_drafted_for_in_full_at_once():
    wave = {"requests": 32, "acceptance": 0.9}
    vllm = after(GPU, wave, seed=0)
    vllm.run(1, prompt=4, **wave)
    assert all(request.drafts >= 2 for request in vllm.running)


@pytest.mark.parametrize(("device", "requests"), [(CPU, 4), (GPU, 32)])
@pytest.mark.parametrize("seed", range(3))
def test_new_requests_are_tried_although_the_traffic_before_them_did_not_suit_the_draft(device, requests, seed):
    vllm = after(device, {"requests": requests, "acceptance": 0.9}, {"requests": requests, "acceptance": 0}, seed=seed)
    vllm.run(8, requests=requests, acceptance=0.95, prompt=4)
    assert all(vllm.lengths)


def test_a_reply_that_is_about_to_end_gains_nothing_from_a_draft():
    costs = CostModel()
    requests = [RequestState(str(left), left, [], cached_tokens=0, prefill_tokens=1) for left in (2, 3, 100)]
    outlook = forecast(
        requests,
        np.ones((3, 4)),
        lengths=[0, 1, 4],
        costs=costs,
        drafter=Drafter.HEAD,
        coverage=1,
        lag_tokens=0,
        typical_output_tokens=100,
    )
    assert outlook.tokens.tolist() == [3, 3 + 2, 3 + 1 + 4]


def test_a_machine_that_slows_down_does_not_change_k():
    vllm = SimulatedVllm(CPU)
    vllm.run(100, requests=1, acceptance=0.9)
    vllm.device = replace(CPU, weights_s=2 * CPU.weights_s, token_s=2 * CPU.token_s, launch_s=2 * CPU.launch_s)
    slowed = vllm.run(300, requests=1, acceptance=0.9)
    assert slowed > 0.9 * fixed_throughput(vllm.device, 6, 300, requests=1, acceptance=0.9)


@pytest.mark.parametrize(
    ("policy", "lengths"),
    [(Policy(k=2), {0, 1, 2}), (Policy(Mode.FIXED, 5), {5}), (Policy(Mode.FIXED, 32), {8}), (FALLBACK, {0})],
)
def test_the_policy_bounds_every_step(policy, lengths):
    vllm = SimulatedVllm(CPU)
    vllm.run(20, requests=1, acceptance=0.95)
    vllm.run(60, requests=1, acceptance=0.95, policy=policy)
    assert max(lengths) in vllm.lengths
    assert set(vllm.lengths) <= lengths


def test_in_fallback_the_draft_model_never_runs():
    vllm = SimulatedVllm(CPU)
    vllm.run(50, requests=4, acceptance=0.9, policy=FALLBACK)
    stats = vllm.planner.stats
    assert vllm.draft_s == 0
    assert stats.plain_s == pytest.approx(stats.decode_s)
    assert stats.decode_s > 0


def test_a_head_runs_in_every_step_since_it_cannot_catch_up():
    vllm = SimulatedVllm(GPU, Drafter.HEAD)
    vllm.run(20, requests=4, acceptance=0.9, policy=FALLBACK)
    vllm.run(20, requests=4, acceptance=0.9)
    assert max(vllm.lengths) > 0
    assert vllm.unsound_drafts == 0


@pytest.mark.parametrize("prefix", [0, 64, 1600])
def test_no_draft_is_verified_before_the_draft_has_caught_up(prefix):
    """The long prefix is cached while the draft rests, and takes more than one pass to catch up on."""
    vllm = SimulatedVllm(GPU)
    for policy in [FALLBACK, Policy(Mode.FIXED, 3), PROBING, Policy(), FALLBACK, Policy(Mode.FIXED, 1)]:
        vllm.run(15, requests=6, acceptance=0.9, policy=policy, prefix=prefix, reply=30)
    assert vllm.planner.stats.trials > 100
    assert vllm.unsound_drafts == 0


def test_the_draft_does_not_read_a_cached_prefix_again_for_each_request():
    def draft_s(prefix):
        vllm = SimulatedVllm(CPU)
        vllm.run(5, requests=4, acceptance=0.9, policy=FALLBACK, prefix=prefix, reply=10)
        vllm.run(40, requests=4, acceptance=0.9, policy=Policy(Mode.FIXED, 2), prefix=prefix, reply=10)
        return vllm.draft_s

    # Of some 40 requests, only the one that filled the cache and the first that found it there need to.
    assert 0.9 < (draft_s(640) - draft_s(0)) / CPU.pass_s(640, CPU.draft_share) < 2.2


def test_a_draft_does_not_read_a_long_prompt_for_a_short_reply():
    vllm = SimulatedVllm(CPU)
    vllm.run(50, requests=1, acceptance=0.9)
    vllm.running.clear()
    traffic = {"requests": 1, "acceptance": 0.9, "prompt": 1000, "reply": 6}
    assert vllm.run(100, **traffic) > 0.97 * fixed_throughput(CPU, 0, 100, **traffic)


def test_a_useless_draft_soon_gives_the_operator_enough_trials_and_then_costs_little():
    vllm = SimulatedVllm(CPU)
    vllm.run(40, requests=1, acceptance=0)
    assert vllm.planner.stats.trials >= 20
    assert vllm.planner.stats.hits == 0
    assert vllm.run(300, requests=1, acceptance=0) > 0.97 * fixed_throughput(CPU, 0, 300, requests=1, acceptance=0)


def test_the_probe_notices_a_draft_that_has_become_good():
    vllm = SimulatedVllm(CPU)
    stats = vllm.planner.stats
    vllm.run(200, requests=1, acceptance=0, policy=PROBING)
    vllm.running.clear()
    vllm.run(80, requests=1, acceptance=0.9, policy=PROBING)
    assert stats.hits >= 16
    assert vllm.lengths.count(0) > len(vllm.lengths) / 2
    assert not any(stats.trials_per_position)


def test_the_reported_speed_up_and_level_cost_are_near_the_true_ones():
    traffic = {"requests": 2, "acceptance": 0.8, "prompt": 1}
    vllm = SimulatedVllm(CPU)
    true_speedup = vllm.run(400, **traffic) / fixed_throughput(CPU, 0, 400, **traffic)
    stats = vllm.planner.stats
    assert stats.plain_s / stats.decode_s == pytest.approx(true_speedup, rel=0.1)
    assert stats.hits / stats.trials == pytest.approx(0.8, abs=0.04)
    level_s = CPU.pass_s(2, CPU.draft_share) + CPU.pass_s(4) - CPU.pass_s(2)
    assert stats.level_cost == pytest.approx(level_s / CPU.pass_s(2), rel=0.4)


@pytest.mark.parametrize(("lookup", "drafts"), [(True, True), (False, False)])
def test_n_grams_follow_lookup_and_are_no_trials_of_a_draft_model(lookup, drafts):
    vllm = SimulatedVllm(CPU, Drafter.NGRAM)
    vllm.run(40, requests=1, acceptance=0.9, policy=Policy(k=0, lookup=lookup))
    assert any(vllm.lengths) == drafts
    assert vllm.planner.stats.trials == 0


@pytest.mark.parametrize("device", [CPU, GPU])
def test_n_grams_are_drafted_again_after_traffic_that_had_none(device):
    vllm = SimulatedVllm(device, Drafter.NGRAM)
    before = vllm.run(100, requests=4, acceptance=0.9)
    vllm.finds_ngrams = False
    vllm.run(200, requests=4, acceptance=0.9)
    vllm.finds_ngrams = True
    assert vllm.run(100, requests=4, acceptance=0.9) > 0.8 * before


@pytest.mark.parametrize(("device", "reply"), [(CPU, 30), (CPU, 100), (GPU, 30)])
def test_probes_keep_to_their_share_of_the_time_on_long_prompts(device, reply):
    vllm = SimulatedVllm(device)
    traffic = {"requests": 1, "acceptance": 0, "prompt": 1000, "reply": reply}
    vllm.run(200, **traffic)
    vllm.run(1000, **traffic)
    assert 0 < vllm.draft_s < 0.025 * vllm.seconds


def test_a_probe_gives_a_trial_although_its_catch_up_takes_several_steps():
    vllm = SimulatedVllm(GPU)
    vllm.chunk_tokens = 2048
    vllm.run(200, requests=1, acceptance=0, policy=PROBING)
    vllm.running.clear()
    vllm.run(1000, requests=1, acceptance=0.95, policy=PROBING, prompt=4200, reply=40)
    assert vllm.planner.stats.hits > 0


@pytest.mark.parametrize("max_pass_tokens", [32, 36])
def test_probes_keep_to_their_share_where_a_pass_has_little_room_for_a_catch_up(max_pass_tokens):
    vllm = SimulatedVllm(GPU, max_pass_tokens=max_pass_tokens)
    traffic = {"requests": 32, "acceptance": 0, "policy": PROBING}
    vllm.run(200, reply=40, **traffic)
    vllm.running.clear()
    vllm.run(400, reply=1000, **traffic)
    assert vllm.draft_s < 0.025 * vllm.seconds


@pytest.mark.parametrize("requests", [1, 4])
def test_a_draft_that_has_turned_useless_soon_costs_little(requests):
    useless = {"requests": requests, "acceptance": 0}
    vllm = after(CPU, {"requests": requests, "acceptance": 0.9}, seed=0)
    vllm.run(400, prompt=4, **useless)
    vllm.running.clear()
    vllm.noise = 0
    assert vllm.run(400, prompt=4, **useless) > 0.98 * fixed_throughput(CPU, 0, 400, prompt=4, **useless)


@pytest.mark.parametrize(("earlier_hits", "ceiling"), [(3, 0.85), (4, 0.95)])
def test_a_short_run_of_hits_promises_no_more_than_an_ordinary_rate(earlier_hits, ceiling):
    acceptance = Acceptance()
    for _ in range(100):
        acceptance.add(Record(), drafted=4, accepted=earlier_hits)
        acceptance.end_step([Record()], hits=earlier_hits)
    record = Record()
    acceptance.add(record, drafted=8, accepted=8)
    acceptance.end_step([record], hits=8)
    assert acceptance.estimate([record], 1).survival[0, 0] == pytest.approx(ceiling, abs=0.015)
