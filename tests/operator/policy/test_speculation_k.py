import random
from itertools import pairwise

import pytest

from specfleet_api.policy import Mode, Policy
from specfleet_api.settings import DraftChoice
from specfleet_operator.policy.acceptance import acceptance_rate
from specfleet_operator.policy.state import FallbackCause
from specfleet_operator.runtimes.reading import Reading, ReplicaLoad, Traffic
from tests.support.operator import IDLE, Fleet, pod


def fallen_back(*names, **spec):
    fleet = Fleet(**spec)
    assert fleet.run(1, *(pod(name, rate=0.05) for name in names or "a")) == ["FallBack"]
    return fleet


@pytest.mark.parametrize(
    ("start", "rate", "cost", "expected"),
    # Worked out from (1 - a^(K+1)) / (1 - a) / (1 + K * cost).
    [(1, 0.8, 0.05, 8), (16, 0.8, 0.05, 8), (16, 0.5, 0.05, 3), (1, 0.99, 0.01, 16), (4, 0.4, 0.9, 1)],
)
def test_k_settles_in_one_move_at_the_depth_beyond_which_there_is_no_gain(start, rate, cost, expected):
    fleet = Fleet(speculation={"k": start})
    assert fleet.run(60, pod(rate=rate, cost=cost)) == ["RaiseK" if expected > start else "LowerK"]
    assert fleet.k == expected
    assert f"K {start} -> {expected}: acceptance {rate:.2f}" in fleet.changes[0].reason


@pytest.mark.parametrize(("rate", "per_second"), [(0.8, 20), (0.55, 40), (0.92, 60), (0.7, 2000)])
@pytest.mark.parametrize("interval", [1, 5])
def test_sampling_noise_moves_k_at_most_once_in_ten_minutes(rate, per_second, interval):
    rng = random.Random(0)
    fleet = Fleet()
    trials = per_second * interval

    def run(seconds):
        for _ in range(seconds // interval):
            hits = sum(rng.random() < rate for _ in range(trials))
            sample = pod(rate=hits / trials, trials=trials, cost=rng.uniform(0.045, 0.055))
            yield from fleet.run(1, sample, interval=interval)

    list(run(60))
    assert len(list(run(600))) <= 1


def test_acceptance_is_pooled_by_trials_and_not_averaged_over_pods():
    fleet = Fleet()
    fleet.run(1, pod("a", rate=0.9, trials=900), pod("b", rate=0, trials=100))
    assert acceptance_rate(fleet.state.evidence) == pytest.approx(0.81)


def test_too_few_trials_decide_nothing_but_add_up_however_slowly_they_come():
    fleet = Fleet()
    assert fleet.run(15, pod(rate=0, trials=4), interval=600) == []
    assert fleet.run(1, pod(rate=0, trials=4), interval=600) == ["FallBack"]


@pytest.mark.parametrize("quiet", [pod(), pod(reading=Reading(problem="timed out"))], ids=["idle", "unreadable"])
def test_no_trials_are_never_read_as_no_hits(quiet):
    fleet = Fleet(speculation={"k": 8})
    fleet.run(3, pod(rate=0.8))
    before = fleet.state
    assert fleet.run(100, quiet) == []
    assert fleet.state == before


def test_without_a_level_cost_k_holds_and_fallback_still_works():
    fleet = Fleet()
    assert fleet.run(10, pod(rate=0.95, cost=None)) == []
    assert fleet.run(3, pod(rate=0.05, cost=None)) == ["FallBack"]


@pytest.mark.parametrize(("rate", "trials", "probes"), [(0.75, 32, 1), (0.75, 16, 1), (0.5, 32, 2)])
def test_a_collapse_falls_back_within_15_s_and_a_probe_or_two_bring_the_draft_back(rate, trials, probes):
    fleet = Fleet(speculation={"k": 8})
    fleet.run(12, pod(rate=0.8))
    assert fleet.run(3, pod(rate=0.1)) == ["FallBack"]
    assert fleet.run(20, pod(rate=0.1, trials=32), interval=10) == []
    assert fleet.run(probes - 1, pod(rate=rate, trials=trials), interval=10) == []
    assert fleet.run(1, pod(rate=rate, trials=trials), interval=10) == ["Resume"]
    assert fleet.run(9, pod()) == []
    assert fleet.k == 16
    assert fleet.probers("a") == []


def test_one_good_probe_does_not_resume_unless_it_is_clear_of_a_high_threshold():
    fleet = fallen_back(speculation={"fallbackBelow": 0.75})
    assert fleet.run(1, pod(rate=0.88, trials=16)) == []
    assert fleet.run(3, pod(rate=0.88, trials=16)) == ["Resume"]


def test_acceptance_just_over_the_threshold_does_not_resume():
    assert fallen_back().run(50, pod(rate=0.27, trials=5000)) == []


@pytest.mark.parametrize("threshold", [0, 0.25])
def test_lowering_the_threshold_resumes(threshold):
    fleet = Fleet(speculation={"fallbackBelow": 0.9})
    assert fleet.run(1, pod(rate=0.6)) == ["FallBack"]
    fleet.edit(speculation={"fallbackBelow": threshold})
    assert fleet.run(1, pod()) == ["Resume"]


def test_exactly_one_ready_replica_probes_and_keeps_the_duty():
    fleet = fallen_back("a", "b", "c")
    assert fleet.probers("a", "b", "c") == ["a"]
    assert not fleet.decision.policy.probe  # what new pods start from
    fleet.run(1, pod("a", ready=False), pod("b"), pod("c"))
    assert fleet.probers("a", "b", "c") == ["b"]
    fleet.run(20, pod("a"), pod("b"), pod("c"))
    assert fleet.probers("a", "b", "c") == ["b"]


def test_the_probe_moves_to_where_the_traffic_is():
    fleet = fallen_back("a", "b")
    fleet.run(4, pod("a"), pod("b", rate=0, trials=0))
    assert fleet.probers("a", "b") == ["b"]


def test_a_new_draft_starts_afresh_and_is_not_judged_by_the_old_pods():
    fleet = fallen_back()
    fleet.edit(draft={"model": "org/better"})
    swapped = pod("new", reading=Reading(IDLE, draft=DraftChoice("org/better")))
    assert fleet.run(10, pod(rate=0, current=False), swapped) == ["SwapDraft", "SetK"]
    assert (fleet.k, acceptance_rate(fleet.state.evidence)) == (4, None)


def test_a_tuned_k_survives_other_edits_and_obeys_a_lower_max_k():
    fleet = Fleet()
    fleet.run(5, pod(rate=0.8))
    fleet.edit(kvCache={"size": "1Gi"}, speculation={"maxK": 12})
    assert (fleet.run(1), fleet.k) == ([], 8)
    fleet.edit(speculation={"maxK": 5})
    assert (fleet.run(9, pod(rate=0.8)), fleet.k) == (["SetK"], 5)


@pytest.mark.parametrize(
    ("spec", "policy"),
    [
        ({"speculation": {"mode": "Fixed", "k": 7}}, Policy(Mode.FIXED, 7)),
        ({"speculation": {"mode": "Disabled"}}, Policy(Mode.DISABLED, 0)),
        ({"draft": None}, Policy(Mode.ADAPTIVE, 0)),
    ],
)
@pytest.mark.parametrize("rate", [0, 0.99])
def test_only_adaptive_with_a_draft_listens_to_acceptance(spec, policy, rate):
    fleet = Fleet(**spec)
    assert fleet.run(10, pod(rate=rate)) == []
    assert fleet.decision.policy_for("a") == policy


def test_advisory_reports_once_follows_the_spec_and_acts_when_made_active():
    fleet = Fleet(control="Advisory")
    assert (fleet.run(10, pod(rate=0)), fleet.k) == (["Advise"], 4)
    assert fleet.changes[0].reason.startswith("FallBack, K 4 -> 0")
    fleet.edit(speculation={"maxK": 4, "k": 2})
    assert (fleet.run(10, pod(rate=0)), fleet.k) == (["SetK", "Advise"], 2)
    fleet.edit(control="Active")
    assert (fleet.run(1, pod(rate=0)), fleet.k) == (["FallBack"], 0)


def test_paused_measures_and_decides_nothing():
    fleet = Fleet()
    fleet.edit(control="Paused", speculation={"k": 2}, replicas=5)
    assert (fleet.run(10, pod(rate=0)), fleet.k, fleet.replicas) == ([], 4, 1)
    assert acceptance_rate(fleet.state.evidence) == 0


def reaching(share, k, steps=100):
    """Depth counts where each level is reached by `share` of the drafts that reached the one before."""
    return tuple(steps * share**level if level < k else 0 for level in range(32))


def test_k_rises_while_its_last_level_is_reached_although_a_chain_would_not_pay():
    fleet = Fleet(runtime="vLLM", speculation={"k": 2})
    for _ in range(12):
        fleet.run(1, pod(rate=0.6, cost=0.3, levels=reaching(0.7, fleet.k)))
    assert {change.action for change in fleet.changes} == {"RaiseK"}
    assert fleet.k >= 7  # the first level that under 15% reach
    assert "70% of drafts reach level 2" in fleet.changes[0].reason


def test_k_does_not_rise_past_levels_that_the_engine_leaves_unused():
    assert Fleet(runtime="vLLM").run(50, pod(rate=0.9, levels=reaching(0.9, 2))) == []


def test_k_falls_to_the_first_rare_level_and_not_to_the_chains():
    fleet = Fleet(runtime="vLLM", speculation={"k": 16})
    assert (fleet.run(8, pod(rate=0.5, cost=0.3, levels=reaching(0.5, 16))), fleet.k) == (["LowerK"], 6)


def test_a_measured_k_rides_out_swings_of_load_but_follows_new_traffic():
    fleet = Fleet(runtime="vLLM", speculation={"k": 1})
    for _ in range(10):
        for deepest, cost in ((16, 0.05), (1, 0.5)):
            for _ in range(24):
                fleet.run(1, pod(rate=0.9, cost=cost, levels=reaching(0.9, min(deepest, fleet.k))))
    assert [change.action for change in fleet.changes] == ["RaiseK"]
    assert fleet.run(12, pod(rate=0.5, cost=0.3, levels=reaching(0.3, 16))) == ["LowerK"]


def test_a_collapse_falls_back_in_two_passes_although_engines_then_only_probe():
    fleet = Fleet(speculation={"k": 8})
    fleet.run(12, pod(rate=0.8, trials=200_000))
    assert fleet.run(2, pod(rate=0.1, trials=160)) == ["FallBack"]


def test_no_gain_falls_back_until_a_lighter_load_promises_one():
    fleet = Fleet(runtime="vLLM", speculation={"k": 1})
    crowded = pod(rate=0.6, cost=0.8, gain=0.99)
    assert fleet.run(6, crowded) == []
    assert fleet.run(500, crowded) == ["FallBack"]
    assert "no gain for 30 s, at a speed-up of 0.99x" in fleet.changes[0].reason
    assert fleet.probers("a") == ["a"]
    assert fleet.run(3, pod(rate=0.6, cost=0.1)) == ["Resume"]


def test_a_prediction_that_keeps_proving_wrong_is_tried_ever_more_rarely():
    fleet = Fleet(runtime="vLLM", speculation={"k": 8})
    hours = []
    for _ in range(4):
        hours.append(fleet.run(720, pod(rate=0.8, gain=1)).count("Resume"))
    assert hours[0] == 2
    assert sum(hours[1:]) == 2


SHORT = ReplicaLoad(0.97, 20, 5)


@pytest.mark.parametrize(
    "crowd",
    [
        {"gain": 1.04, "load": SHORT, "levels": reaching(0.8, 1)},
        {"gain": 1.04, "load": ReplicaLoad(0.6, 3, 1), "traffic": Traffic(5, preemptions=2), "levels": (0,) * 32},
        {"gain": 0.7, "levels": reaching(0.8, 2)},
    ],
    ids=["full", "preempts", "no gain"],
)
def test_where_depth_is_free_a_crowd_leaves_k_at_max_k_for_the_requests_after_it(crowd):
    fleet = Fleet()
    assert (fleet.run(1, pod(rate=0.8, cost=0.8, **crowd)), fleet.k) == (["RaiseK"], 16)
    assert fleet.run(300, pod(rate=0.8, cost=0.8, **crowd)) == []


def test_a_cap_falls_only_after_ten_minutes_of_poor_acceptance_and_rises_in_one_pass():
    fleet = Fleet()
    fleet.run(12, pod(rate=0.9, levels=reaching(0.9, 16)))
    poor = pod(rate=0.4, levels=reaching(0.4, 16))
    assert fleet.run(120, poor) == []
    assert (fleet.run(300, poor), fleet.k) == (["LowerK"], 7)  # 0.4 ^ 6 < 1% < 0.4 ^ 5
    assert (fleet.run(1, pod(rate=0.9, levels=reaching(0.9, 7, steps=40))), fleet.k) == (["RaiseK"], 16)


def test_the_starting_cap_is_lifted_while_engines_decode_without_the_draft():
    fleet = Fleet()
    assert fleet.run(12, pod(levels=reaching(0, 0))) == []
    crowded = pod(rate=0.5, trials=2, levels=reaching(0.5, 1, steps=2))
    assert (fleet.run(1, crowded), fleet.k) == (["RaiseK"], 16)


def test_a_cap_that_was_lifted_for_a_crowd_is_slow_to_fall():
    fleet = Fleet()
    assert fleet.run(1, pod(rate=0.5, trials=2, levels=reaching(0.5, 1, steps=2))) == ["RaiseK"]
    assert fleet.run(60, pod(rate=0.4, levels=reaching(0.4, 16))) == []


def test_a_cap_that_measurements_chose_stays_while_the_draft_is_hardly_tried():
    fleet = Fleet(speculation={"k": 16})
    assert fleet.run(6, pod(rate=0.4, levels=reaching(0.4, 16))) == ["LowerK"]
    assert fleet.run(12, pod(rate=0.5, trials=2, levels=reaching(0.5, 1, steps=2))) == []


def test_a_cap_stays_up_for_the_few_requests_that_draft_deep():
    fleet = Fleet(speculation={"k": 16})
    mixed = tuple(map(sum, zip(reaching(0.3, 16), reaching(0.95, 16, steps=3), strict=True)))
    assert fleet.run(300, pod(rate=0.45, levels=mixed)) == []


@pytest.mark.parametrize(("deepest", "k"), [(0, 16), (3, 16), (32, 32)])
def test_a_cap_stays_over_16_only_while_drafts_go_there(deepest, k):
    fleet = Fleet(speculation={"k": 32, "maxK": 32})
    fleet.run(6, pod(rate=0.95, levels=reaching(0.95, deepest)))
    assert fleet.k == k
    fleet.run(1, pod(rate=0.95, levels=reaching(0.95, k)))
    assert fleet.k == 32


@pytest.mark.parametrize("cause", [FallbackCause.KV, FallbackCause.NO_GAIN])
@pytest.mark.parametrize(("rate", "k"), [(None, 16), (0.8, 16), (0.1, 0)])
def test_a_fallback_of_an_older_release_ends_at_once_unless_acceptance_is_low(cause, rate, k):
    fleet = Fleet()
    fleet.state = fleet.state.replace(depth=fleet.state.depth.replace(k=0, rest=cause, turning=cause, relapses=5))
    fleet.run(1, pod(rate=rate, cost=0.9, load=SHORT))
    assert fleet.k == k


@pytest.mark.parametrize(("then", "actions"), [(0.13, ["FallBack"]), (0.95, [])], ids=["collapse", "one bad reply"])
def test_light_traffic_needs_only_a_fresh_sample_to_show_a_collapse(then, actions):
    fleet = Fleet(speculation={"k": 16})
    fleet.run(12, pod(rate=0.95, trials=100))
    assert fleet.run(1, pod(rate=0.13, trials=32)) == []
    assert fleet.run(1, pod(rate=then, trials=32)) == actions


def test_a_deep_collapse_does_not_wait_for_a_full_sample_and_a_poor_first_reply_does():
    measured = Fleet(speculation={"k": 16})
    new = Fleet(speculation={"k": 16})
    measured.run(12, pod(rate=0.95, trials=100))
    assert measured.run(1, pod(rate=0.04, trials=25)) == ["FallBack"]
    assert new.run(2, pod(rate=0.04, trials=25)) == []


def test_a_lasting_load_does_not_lower_a_measured_k_and_poorer_acceptance_does():
    fleet = Fleet(runtime="vLLM", speculation={"k": 1})
    for _ in range(12):
        fleet.run(1, pod(rate=0.7, cost=0.02, levels=reaching(0.9, fleet.k)))
    assert fleet.k == 16
    assert fleet.run(400, pod(rate=0.7, cost=0.5, levels=reaching(0.7, 1))) == []
    assert fleet.run(150, pod(rate=0.55, cost=0.5, levels=reaching(0.55, 1))) == ["LowerK"]


def test_a_draft_that_never_gains_changes_k_at_most_once_in_ten_minutes():
    fleet = Fleet(runtime="vLLM", speculation={"k": 8})
    passes = [index for index in range(1440) if fleet.run(1, pod(rate=0.8, gain=1))]
    assert min(later - earlier for earlier, later in pairwise(passes)) >= 120


def test_advisory_reports_a_second_collapse():
    fleet = Fleet(control="Advisory", speculation={"k": 8})
    for rate in (0.1, 0.8, 0.1):
        fleet.run(200, pod(rate=rate))
    assert sum(change.reason.startswith("FallBack") for change in fleet.changes) == 2
