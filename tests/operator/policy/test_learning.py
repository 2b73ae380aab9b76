"""The learning loop and its trials, against simulated replicas and a simulated trainer."""

from dataclasses import replace
from itertools import pairwise

import pytest

from specfleet_api.learning import StoreReport
from specfleet_api.settings import DraftChoice
from specfleet_operator.kube.names import TRIAL_DEPLOYMENT
from specfleet_operator.observe.snapshot import Pod, TrainerJob
from specfleet_operator.policy import learning, recheck, store_sync, trial
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.runtimes.reading import CaptureState, DraftAttempt, Reading
from tests.support.learning_fleet import BASE, LEARNING, LearningFleet, version_of
from tests.support.operator import IDLE, pod

FLEETS = {"one replica": {}, "three replicas": {"replicas": 3}, "vLLM": {"replicas": 2, "runtime": "vLLM"}}
each_fleet = pytest.mark.parametrize("fields", FLEETS.values(), ids=FLEETS)
VERDICTS = ("PromoteDraft", "RejectDraft")
OTHER = DraftChoice("org/other")


def promoted(**fields):
    fleet = LearningFleet({0: 0.6, 1: 0.8}, **fields)
    fleet.until("PromoteDraft")
    fleet.play(30)
    return fleet


def outcomes(fleet):
    return {each.version: each.outcome for each in fleet.status().learning.versions}


@each_fleet
def test_a_better_draft_is_trained_tried_on_one_replica_and_promoted(fields):
    fleet = LearningFleet({0: 0.6, 1: 0.8}, **fields)
    assert "version 1 from version 0" in fleet.until("TrainDraft").reason
    assert fleet.status().learning.phase == "Training" and fleet.state.learning.tokens >= 5000
    fleet.until("TryDraft")
    assert fleet.status().learning.phase == "Trial"
    on_trial = set()
    while fleet.state.trial:
        on_trial.add(sum(fleet.versions) + bool(fleet.extra))
        assert fleet.status().learning.version == 0
        fleet.step()
    assert max(on_trial) == 1
    reason = next(change.reason for change in fleet.changes if change.action == "PromoteDraft")
    assert "version 1 is faster: acceptance 0." in reason and "pairs of turns" in reason
    fleet.play(30)
    assert set(fleet.versions) == {1} and fleet.store.promoted == 1 and fleet.extra is None
    base, first = fleet.status().learning.versions[:2]
    assert (first.outcome, first.held_out_acceptance) == ("Promoted", 0.8)
    assert first.acceptance_rate == pytest.approx(0.8, abs=0.04) and base.acceptance_rate == pytest.approx(
        0.6, abs=0.04
    )
    assert fleet.condition("Learning").status == fleet.condition("DraftLoaded").status == "True"


def test_a_draft_that_is_worse_on_held_out_replies_reaches_no_replica():
    fleet = LearningFleet({0: 0.6, 1: 0.5})
    assert "0.600 -> 0.500" in fleet.until(*VERDICTS).reason
    assert "TryDraft" not in fleet.play(60) and fleet.versions == [0] and outcomes(fleet)[1] == "Rejected"


@each_fleet
def test_a_draft_that_wins_on_held_out_replies_and_is_slower_is_rejected(fields):
    fleet = LearningFleet({0: 0.7, 1: 0.4}, **fields)
    fleet.held_out[1] = 0.9
    verdict = fleet.until(*VERDICTS)
    assert verdict.action == "RejectDraft" and "is slower" in verdict.reason
    assert "from version 0" in fleet.until("TrainDraft").reason and set(fleet.versions) == {0}


@pytest.mark.full
@each_fleet
def test_an_equal_draft_is_promoted_in_at_most_one_of_twenty_trials(fields):
    """Each replica's own measure is off by some 20%, the traffic drifts, and each scrape adds 10% of noise."""

    def verdict(seed):
        fleet = LearningFleet({0: 0.7, 1: 0.7}, noise=0.1, seed=seed, **fields)
        fleet.held_out[1] = 0.8
        return fleet.until(*VERDICTS).action

    assert [verdict(seed) for seed in range(20)].count("PromoteDraft") <= 1


def test_an_undecided_version_is_what_the_next_round_tunes():
    fleet = LearningFleet({0: 0.7, 1: 0.7, 2: 0.9})
    fleet.held_out[1] = 0.8
    assert "not clearly faster" in fleet.until("RejectDraft").reason
    assert "beside version 0, version 2 is faster" in fleet.until(*VERDICTS).reason
    assert any("version 2 from version 1" in change.reason for change in fleet.changes)


@each_fleet
def test_a_draft_in_fallback_is_trained_sooner_and_out_of_it(fields):
    fleet = LearningFleet({0: 0.05, 1: 0.7}, learning=LEARNING | {"roundTokens": 40_000}, **fields)
    assert "acceptance has fallen" in fleet.until("TrainDraft").reason
    assert fleet.k == 0 and fleet.state.learning.tokens < 11_000
    assert fleet.until(*VERDICTS).action == "PromoteDraft"
    assert "Resume" not in [change.action for change in fleet.changes]  # the challenger's hits are not the base's
    fleet.play(60)
    assert fleet.k > 0 and set(fleet.versions) == {1}


def test_rounds_grow_rarer_as_gains_shrink_until_acceptance_falls():
    fleet = LearningFleet({0: 0.7})
    starts = []
    for _ in range(5):
        fleet.until("TrainDraft")
        starts.append(fleet.now)
    gaps = [later - earlier for earlier, later in pairwise(starts)]
    assert all(later > 1.5 * earlier for earlier, later in pairwise(gaps))
    fleet.play(200)
    fleet.rates[0] = 0.45
    assert "acceptance has fallen" in fleet.until("TrainDraft", within_s=300).reason


@each_fleet
def test_a_version_that_comes_to_do_worse_than_its_parent_is_reverted(fields):
    fleet = promoted(**fields)
    fleet.learn(roundTokens=10**8)
    assert not {"TryDraft", "RevertDraft"} & set(fleet.play(1000))
    fleet.rates[1] = 0.35
    assert "beside version 1, version 0 is faster" in fleet.until("RevertDraft").reason
    fleet.play(120)
    assert set(fleet.versions) == {0} and fleet.store.promoted == 0 and outcomes(fleet)[1] == "Reverted"


@pytest.mark.parametrize("job_hangs", [False, True], ids=["rounds gain nothing", "the round hangs"])
def test_after_a_fall_the_parent_is_tried_whatever_training_does(job_hangs):
    fleet = LearningFleet({0: 0.45, 1: 0.85})
    fleet.until("PromoteDraft")
    fleet.play(200)
    fleet.job_hangs = job_hangs
    fleet.rates = dict.fromkeys(fleet.rates, 0.62) | {0: 0.8}
    assert "version 0 is faster" in fleet.until("RevertDraft", within_s=2 * recheck.RECHECK_S).reason


def test_a_fall_just_before_a_round_ends_is_still_noticed():
    fleet = LearningFleet({0: 0.45, 1: 0.85})
    fleet.until("PromoteDraft")
    fleet.until("RejectDraft")
    fleet.until("TrainDraft")
    fleet.play(10)
    fleet.rates = dict.fromkeys(fleet.rates, 0.7) | {0: 0.85}
    fleet.until("RevertDraft")


def test_a_round_that_wins_during_the_parents_trial_still_gets_its_own():
    fleet = promoted()
    fleet.until("TrainDraft")
    fleet.job_hangs = True
    fleet.rates = dict.fromkeys(fleet.rates, 0.4) | {0: 0.7, fleet.state.learning.task.version: 0.9}
    fleet.until("TryDraft")
    fleet.job_hangs = False
    fleet.until("RevertDraft")
    assert "beside version 0" in fleet.until(*VERDICTS, within_s=600).reason and fleet.state.learning.serving > 1


@pytest.mark.parametrize("rates", [(0.5, 0.5), (0.66, 0.72)], ids=["a deep fall", "around the threshold"])
def test_trials_of_an_earlier_version_that_get_no_replica_grow_rarer(rates):
    fleet = promoted(runtime="vLLM")
    fleet.learn(roundTokens=10**8)
    fleet.play(200)
    fleet.seen = {"trial_name_taken": True}
    decisions = []
    for rate in rates * 8:
        fleet.rates[1] = rate
        decisions += fleet.play(recheck.RECHECK_S // 2)
    assert decisions.count("TryDraft") == 3


@pytest.mark.parametrize("parent_rate", [0.35, 0.6], ids=["parent loses", "parent wins"])
def test_after_a_fall_the_base_draft_is_tried_too(parent_rate):
    fleet = LearningFleet({0: 0.4, 1: 0.6, 2: 0.85})
    fleet.until("PromoteDraft")
    fleet.until("PromoteDraft")
    fleet.learn(roundTokens=10**8)
    fleet.play(200)
    fleet.rates = dict.fromkeys(fleet.rates, 0.45) | {0: 0.8, 1: parent_rate}
    fleet.play(3 * recheck.RECHECK_S)
    assert fleet.versions == [0]


def test_traffic_that_is_harder_for_both_versions_reverts_nothing():
    fleet = promoted()
    fleet.learn(roundTokens=10**8)
    fleet.rates |= {0: 0.3, 1: 0.5}
    assert "version 0 is slower" in fleet.until("KeepDraft", "RevertDraft").reason
    assert "TryDraft" not in fleet.play(recheck.RECHECK_S) and fleet.versions == [1]


def test_a_pinned_version_serves_and_nothing_is_trained():
    fleet = promoted(replicas=2)
    fleet.learn(pinnedVersion=0)
    assert fleet.play(900) == ["SwapDraft"] and fleet.versions == [0, 0]
    assert fleet.condition("Learning").reason == "Pinned"
    fleet.learn(pinnedVersion=9)
    fleet.play(30)
    assert fleet.versions == [1, 1] and fleet.condition("Degraded").reason == "UnknownVersion"
    fleet.learn(pinnedVersion=None)
    fleet.until("TrainDraft")


@pytest.mark.parametrize(
    "edit",
    [
        {"draft": {"model": BASE.model, "learning": LEARNING | {"discard": 1}}},
        {"draft": {"model": BASE.model}},
        {"target": {"model": "org/newer"}},
    ],
    ids=["discard", "no learning", "new target"],
)
def test_what_starts_afresh(edit):
    fleet = promoted()
    before = fleet.state.learning
    fleet.store = StoreReport(0, (), 0)
    fleet.edit(**edit)
    assert "RevertDraft" in fleet.play(15)
    after = fleet.state.learning
    assert fleet.versions == [0] and after.basis != before.basis and after.tokens < 1000 and not after.stored


def test_a_resource_made_anew_finds_its_version():
    fleet = promoted()
    fleet.state = PolicyState()
    fleet.pods["a"].draft = BASE
    assert "named in the store" in fleet.until("PromoteDraft", within_s=20).reason
    assert "version 2 from version 1" in fleet.until("TrainDraft").reason and fleet.versions == [1]


def test_a_version_that_the_store_has_lost_is_given_up():
    fleet = promoted()
    fleet.store = StoreReport(0, (), 0)
    fleet.learn(retention="1h", roundTokens=10**8)
    assert "the store has lost it" in fleet.until("RevertDraft", within_s=120).reason


def test_a_new_pod_gets_the_version_and_its_base_draft_causes_no_fallback():
    fleet = promoted(replicas=2)
    fleet.rates[0] = 0
    fleet.pods |= {name: fleet.replica(BASE) for name in "cdefghij"}
    assert "FallBack" not in fleet.play(40) and set(fleet.versions) == {1}


def test_a_failed_round_is_reported_and_tried_again_later():
    fleet = LearningFleet({0: 0.6, 1: 0.8})
    fleet.until("TrainDraft")
    fleet.job_failure = "the trainer was OOMKilled"
    assert "OOMKilled" in fleet.until("TrainFailed").reason
    failed_at = fleet.now
    assert (fleet.condition("Learning").reason, fleet.condition("Ready").status) == ("TrainFailed", "True")
    fleet.job_failure = None
    assert "version 1 from version 0" in fleet.until("TrainDraft").reason and fleet.now - failed_at >= learning.REST_S
    fleet.until("PromoteDraft")
    assert fleet.condition("Learning").status == "True"


def test_a_failed_round_is_no_fault_once_training_is_off():
    fleet = LearningFleet({0: 0.6})
    fleet.until("TrainDraft")
    fleet.job_failure = "the trainer was OOMKilled"
    fleet.until("TrainFailed")
    fleet.job_failure = None
    fleet.learn(pinnedVersion=0)
    fleet.play(30)
    assert fleet.condition("Learning").reason == "Pinned" and fleet.condition("Degraded") is None


def test_under_vllm_a_version_that_new_pods_cannot_read_either_is_given_up():
    fleet = promoted(runtime="vLLM")
    fleet.learn(roundTokens=10**8)
    fleet.play(120)
    straggler = Pod("a", starts_learned=True, reading=Reading(IDLE, draft=BASE))

    def sync(failure=None):
        fleet.run(1, straggler, interval=store_sync.LONGEST_PERIOD_S)
        job = TrainerJob(fleet.state.learning.task.id, None if failure else fleet.store, failure)
        return fleet.run(1, straggler, trainer=job)

    assert sync() == ["RollOut"]
    fleet.play(10)  # these pods have it
    assert (sync(), sync("the store is down again")) == (["RollOut"], [])
    assert (sync(), sync()) == (["RollOut"], ["RevertDraft"]) and fleet.state.learning.serving == 0


def test_under_vllm_pods_roll_only_once_for_a_pinned_version_that_they_cannot_read():
    fleet = promoted(runtime="vLLM")
    fleet.learn(pinnedVersion=1)
    fleet.play(120)
    straggler = Pod("a", starts_learned=True, reading=Reading(IDLE, draft=BASE))
    decisions = []
    for _ in range(3):
        fleet.run(1, straggler, interval=store_sync.LONGEST_PERIOD_S)
        decisions += fleet.run(1, straggler, trainer=TrainerJob(fleet.state.learning.task.id, fleet.store))
    assert decisions == ["RollOut"] and fleet.state.learning.serving == 1


def test_under_vllm_a_trial_whose_replica_is_refused_says_so():
    fleet = LearningFleet({0: 0.6, 1: 0.8}, runtime="vLLM")
    fleet.until("TryDraft")
    status = {"conditions": [{"type": "ReplicaFailure", "status": "True", "message": "exceeded quota"}]}
    refused = {"metadata": {}, "spec": {"replicas": 1}, "status": status}
    assert fleet.run(1, children={TRIAL_DEPLOYMENT: refused}) == ["KeepDraft"]
    assert "exceeded quota" in fleet.changes[-1].reason


def test_nothing_is_trained_until_the_store_can_be_synced():
    fleet = LearningFleet({0: 0.6, 1: 0.8})
    fleet.job_failure = "Access Denied"
    assert fleet.play(300) == [] and "Access Denied" in fleet.condition("Learning").message
    fleet.job_failure = None
    fleet.until("PromoteDraft")


@pytest.mark.parametrize("fault", ["deleted", "killed", "state lost"])
@pytest.mark.parametrize("after_s", [0, 15, 40])
def test_a_trial_outlives_its_replica_and_its_state(fault, after_s):
    fleet = LearningFleet({0: 0.6, 1: 0.8}, replicas=2)
    fleet.until("TryDraft")
    fleet.play(5 + after_s)
    name = fleet.state.trial.pod
    if fault == "state lost":
        fleet.state = fleet.state.replace(trial=None)
    elif fault == "killed":
        fleet.pods[name] = replace(fleet.replica(BASE), restarts=1)
    else:
        fleet.pods = {other: replica for other, replica in fleet.pods.items() if other != name}
        fleet.pods["new"] = fleet.replica(BASE)
    assert fleet.until(*VERDICTS).action == "PromoteDraft"
    fleet.play(15)
    assert fleet.versions == [1, 1]


def test_a_version_that_keeps_killing_its_replica_is_rejected():
    fleet = LearningFleet({0: 0.6, 1: 0.8})
    fleet.until("TryDraft")
    while fleet.state.trial:
        fleet.step()
        if fleet.versions == [1]:
            fleet.pods["a"] = replace(fleet.replica(BASE), restarts=fleet.pods["a"].restarts + 1)
    assert fleet.changes[-1].action == "RejectDraft" and "pod a has restarted" in fleet.changes[-1].reason


def test_a_version_that_does_not_load_is_rejected():
    fleet = LearningFleet({0: 0.6, 1: 0.8})
    fleet.until("TryDraft")
    attempt = DraftAttempt(fleet.state.trial.challenger, "one weight is NaN")
    assert "RejectDraft" in fleet.run(1, pod(reading=Reading(IDLE, draft=BASE, attempt=attempt)))
    assert fleet.decision.swaps == {"a": BASE}


@each_fleet
def test_a_trial_without_traffic_ends_and_is_made_again(fields):
    fleet = LearningFleet({0: 0.6, 1: 0.8}, **fields)
    fleet.until("TryDraft")
    fleet.learn(roundTokens=10**8)
    fleet.busy = False
    assert "too little traffic" in fleet.until("KeepDraft", within_s=trial.PAIR_LIMIT_S + 60).reason
    fleet.play(30)
    assert set(fleet.versions) == {0} and fleet.extra is None
    fleet.busy = True
    fleet.until("PromoteDraft")


def test_advisory_control_advises_a_round_once_and_starts_none():
    fleet = LearningFleet({0: 0.6}, control="Advisory")
    fleet.play(600)
    assert sum("TrainDraft" in change.reason for change in fleet.changes) == 1 and fleet.store.versions == ()


def test_a_trained_head_and_a_missing_claim_are_named():
    fleet = LearningFleet({0: 0.6})
    fleet.run(1, pod(reading=Reading(IDLE, capture=CaptureState("head"))))
    assert fleet.condition("Learning").reason == "TrainedHead" and fleet.condition("Degraded") is None
    fleet.seen = {"store_problem": "the claim drafts does not exist"}
    assert fleet.play(300) == [] and fleet.state.learning.task is None
    assert (fleet.condition("Degraded").reason, fleet.condition("Ready").status) == ("StoreMissing", "True")


@each_fleet
@pytest.mark.parametrize(("rate", "verdict"), [(0.9, "is faster"), (0.3, "is slower")])
def test_a_draft_that_the_spec_names_is_judged_and_obeyed(fields, rate, verdict):
    fleet = LearningFleet({0: 0.6, OTHER.model: rate}, learning=None, noise=0.02, **fields)
    fleet.play(30)
    fleet.edit(draft={"model": OTHER.model})
    fleet.play(20)
    assert sum(replica.draft == OTHER for replica in fleet.pods.values()) <= 1
    assert fleet.condition("Reconciling").reason == "SwappingDraft"
    assert f"org/other {verdict}" in fleet.until("JudgeDraft", within_s=trial.NAMED_LIMIT_S).reason
    assert "JudgeDraft" not in fleet.play(300)
    assert {replica.draft for replica in fleet.pods.values()} == {OTHER}


@pytest.mark.parametrize("idle_from", ["before", "during"])
def test_a_named_draft_does_not_wait_for_traffic(idle_from):
    fleet = LearningFleet({0: 0.6, OTHER.model: 0.6}, learning=None)
    fleet.busy = idle_from == "during"
    fleet.play(60)
    fleet.edit(draft={"model": OTHER.model})
    first = fleet.play(15)
    fleet.busy = False
    later = fleet.play(2 * trial.IDLE_S)
    assert (first, later) == ((["SwapDraft"], []) if idle_from == "before" else ([], ["JudgeDraft", "SwapDraft"]))


def test_going_back_calls_a_named_drafts_trial_off_and_keeps_the_learned_version():
    fleet = promoted()
    fleet.rates[OTHER.model] = 0.5
    fields = fleet.fields["draft"]
    fleet.edit(draft=fields | {"model": OTHER.model})
    fleet.play(15)
    assert version_of(fleet.state.trial.incumbent) == 1
    fleet.edit(draft=fields)
    assert not {"JudgeDraft", "SwapDraft", "RevertDraft"} & set(fleet.play(15)) and fleet.versions == [1]


@each_fleet
def test_a_fallback_gives_a_worse_draft_no_advantage(fields):
    fleet = LearningFleet({0: 0.4, 1: 0.33}, speculation={"fallbackBelow": 0.6}, **fields)
    fleet.held_out[1] = 0.9
    assert fleet.until(*VERDICTS).action == "RejectDraft" and fleet.k == 0


@pytest.mark.parametrize("cure", ["a change of the settings", "a new claim"])
def test_the_store_is_synced_at_once_after(cure):
    fleet = promoted()
    fleet.learn(roundTokens=10**8)
    fleet.play(120)
    if cure == "a new claim":
        fleet.run(1, store_problem="the claim drafts does not exist")
    else:
        fleet.job_failure = "the trainer was OOMKilled"
        fleet.run(1, interval=store_sync.LONGEST_PERIOD_S)
        fleet.step()
        fleet.job_failure = None
        fleet.learn(resources={"limits": {"memory": "8Gi"}})
    fleet.play(10)
    assert fleet.now == fleet.state.learning.synced_at and fleet.condition("Learning").status == "True"


def test_samples_from_before_a_trained_head_start_no_round():
    fleet = LearningFleet({0: 0.6})
    report = TrainerJob(fleet.state.learning.task.id, StoreReport(0, (), 10**6))
    assert fleet.run(2, trainer=report) == fleet.run(2, pod(reading=Reading(IDLE, capture=CaptureState("head")))) == []


def test_a_new_pod_gets_the_version_while_the_specs_draft_is_refused():
    fleet = promoted()
    version = fleet.pods["a"].draft
    fleet.edit(draft=fleet.fields["draft"] | {"model": OTHER.model})
    canary = pod("a", reading=Reading(IDLE, draft=version, attempt=DraftAttempt(OTHER, "no such model")))
    fleet.run(1, canary, pod("new", reading=Reading(IDLE, draft=BASE)))
    assert fleet.decision.swaps == {"new": version}
