"""K and the status under vLLM, where trials are sparse, fallback frees no KV, and a pod may take no policy."""

import random
from dataclasses import astuple, replace
from datetime import UTC, datetime
from operator import sub

import pytest

from specfleet_api.policy import Mode, Policy
from specfleet_api.resource import RuntimeName
from specfleet_api.settings import DraftChoice
from specfleet_api.status import Alert
from specfleet_operator.observe.snapshot import Pod
from specfleet_operator.runtimes.reading import Reading, ReplicaLoad, SpeculationCounts
from specfleet_vllm import policy as plugin_policy
from specfleet_vllm.goodput import Drafter
from specfleet_vllm.planner import Planner
from specfleet_vllm.step import RequestState
from tests.support.operator import IDLE, Fleet, pod

INTERVAL_S = 5


class OneRequest:
    """The plugin's own planner on one endless request, with modelled step times, under the operator."""

    def __init__(self, step_s, level_cost):
        self.fleet = Fleet(runtime="vLLM")
        self._planner = Planner(Drafter.MODEL, 8, None)
        self._request = RequestState("r", 10**6, [], 0, 50, computed_tokens=50, samples=True)
        self._step_s = step_s
        self._level_cost = level_cost
        self._random = random.Random(0)
        self._drafted = 0
        self._time = self.fleet.now
        self._totals = SpeculationCounts()

    def serve(self, seconds, acceptance):
        """Returns the K after each pass."""
        ks = []
        for _ in range(seconds // INTERVAL_S):
            policy = plugin_policy.Policy.from_json(self.fleet.decision.policy_for("a").to_json())
            while self._time < self.fleet.now + INTERVAL_S:
                self._step(policy, acceptance)
            stats = self._planner.stats
            totals = SpeculationCounts(stats.trials, stats.hits, stats.decode_s, stats.plain_s)
            work = SpeculationCounts(*map(sub, astuple(totals), astuple(self._totals)))
            self._totals = totals
            self.fleet.run(1, Pod("a", reading=Reading(IDLE, work, stats.level_cost)), interval=INTERVAL_S)
            ks.append(self.fleet.status().speculation.k)
        return ks

    def _step(self, policy, acceptance):
        request = self._request
        request.new_tokens = 1 + self._drafted
        step = self._planner.plan([request], policy, drafts_to_verify=self._drafted)
        accepted = next((i for i in range(self._drafted) if self._random.random() >= acceptance), self._drafted)
        seconds = self._step_s * (1 + self._level_cost * (0.8 * step.length + 0.2 * self._drafted))
        verified = {request.id: (self._drafted, accepted)} if self._drafted else {}
        self._planner.update(step, verified, work=step.work, seconds=seconds)
        request.computed_tokens += 1 + accepted
        request.output_tokens += 1 + accepted
        self._drafted = step.length
        self._time += seconds


@pytest.mark.parametrize("level_cost", [0.1, 1])
@pytest.mark.parametrize("step_s", [0.3, 2])
def test_a_useless_draft_reaches_k_0_within_a_minute_of_one_request(step_s, level_cost):
    assert OneRequest(step_s, level_cost).serve(60, acceptance=0)[-1] == 0


@pytest.mark.parametrize("step_s", [0.3, 1.5])
def test_a_draft_that_becomes_useless_does_so_too_and_later_recovers(step_s):
    server = OneRequest(step_s, level_cost=0.1)
    assert min(server.serve(120, acceptance=0.8)) > 0
    assert server.serve(60, acceptance=0)[-1] == 0
    assert max(server.serve(60, acceptance=0)) == 0
    assert server.serve(int(300 * step_s), acceptance=0.8)[-1] > 0


def sparse(fleet, chance, passes, trials=3):
    draws = random.Random(1)
    rates = (sum(draws.random() < chance for _ in range(trials)) / trials for _ in range(passes))
    actions = [action for rate in rates for action in fleet.run(1, pod(rate=rate, trials=trials))]
    return [action for action in actions if action in ("FallBack", "Resume")]


def test_sixteen_trials_overturn_a_long_record_either_way():
    fleet = Fleet(runtime="vLLM")
    fleet.run(20, pod(rate=0.9))
    assert (sparse(fleet, 0, 3, trials=4), sparse(fleet, 0, 1, trials=4)) == ([], ["FallBack"])
    assert fleet.status().speculation.acceptance_rate == 0
    fleet.run(20, pod(rate=0))
    assert (sparse(fleet, 1, 3, trials=4), sparse(fleet, 1, 1, trials=4)) == ([], ["Resume"])


@pytest.mark.parametrize(("chance", "actions"), [(0.55, []), (0.1, ["FallBack"])])
def test_the_noise_of_sparse_trials_does_not_flap(chance, actions):
    assert sparse(Fleet(runtime="vLLM"), chance, passes=720) == actions


def test_a_shortage_of_kv_is_no_cause_of_fallback():
    fleet = Fleet(runtime="vLLM")
    fleet.run(6, pod(rate=0.6, cost=None, gain=1.03, load=ReplicaLoad(0.99, 30, 9)))
    assert fleet.k == 4


def test_a_change_of_runtime_is_a_rollout_that_forgets_what_was_measured():
    fleet = Fleet()
    fleet.run(3, pod(rate=0))
    fleet.edit(runtime="vLLM")
    assert fleet.run(2, pod(rate=0, current=False)) == ["RollOut", "SetK"]
    assert fleet.changes[-2].reason == "runtime Specfleet -> vLLM"
    assert (fleet.k, fleet.status().speculation.acceptance_rate) == (4, None)
    assert fleet.condition("Reconciling").reason == "RollingOut"


@pytest.mark.parametrize(("fronted", "ready"), [(RuntimeName.VLLM, "False"), (RuntimeName.SPECFLEET, "True")])
def test_the_way_back_from_vllm_is_over_only_once_the_gateways_have_rolled(fronted, ready):
    fleet = Fleet(gateway={"replicas": 1})
    fleet.run(1, pod(), gateways=(pod("gateway", runtime=fronted),))
    assert fleet.condition("Ready").status == ready


def test_a_new_draft_is_a_rollout_and_is_loaded_once_every_replica_has_it():
    def serving(name, draft, **fields):
        return Pod(name, reading=Reading(IDLE, draft=DraftChoice(draft)), **fields)

    fleet = Fleet(runtime="vLLM", replicas=2)
    fleet.edit(draft={"model": "org/new"})
    assert fleet.run(3, serving("a", "org/small", current=False), serving("b", "org/new")) == ["RollOut"]
    assert (fleet.decision.swaps, fleet.condition("Degraded")) == ({}, None)
    assert (fleet.condition("DraftLoaded").status, fleet.condition("DraftLoaded").reason) == ("False", "RollingOut")
    assert fleet.run(1, serving("b", "org/new"), serving("c", "org/new")) == []
    assert fleet.condition("DraftLoaded").status == "True"


def held_at(k):
    useless = pod(rate=0, gain=0.5)
    return replace(useless, reading=replace(useless.reading, policy=Policy(Mode.FIXED, k), fixed_because="X is gone"))


def test_a_pod_at_a_fixed_k_is_reported_and_no_change_of_k_is_claimed():
    fleet = Fleet(runtime="vLLM", replicas=2, speculation={"unloadAfter": "5s"})
    pods = held_at(4), replace(held_at(4), name="b")
    start, end = (datetime.fromtimestamp(fleet.now + offset_s, UTC) for offset_s in (0, 600))
    fleet.alerts = (Alert(fingerprint="f", name="Poor", action="fallback", starts_at=start, expires_at=end),)
    assert fleet.run(20, *pods) == ["Alert"]
    assert fleet.changes[-1].reason.endswith("has no effect: the pods serve at a fixed K")
    fleet.edit(speculation={"k": 6})
    assert fleet.run(2, *pods) == []
    assert (fleet.status().speculation.k, fleet.k, pods[0].takes_policy) == (4, 6, False)
    for kind in ("Speculating", "Degraded"):
        assert (fleet.condition(kind).status, fleet.condition(kind).reason) == ("True", "FixedK")
        assert fleet.condition(kind).message == "pod a serves at K 4 and takes no policy: X is gone"
    assert (fleet.condition("Ready").status, fleet.condition("Reconciling").status) == ("True", "False")


@pytest.mark.parametrize(("k", "degraded"), [(4, False), (2, True)])
def test_a_fixed_k_that_the_spec_asks_for_is_no_trouble(k, degraded):
    fleet = Fleet(runtime="vLLM", speculation={"mode": "Fixed", "k": k})
    fleet.run(1, held_at(4))
    assert bool(fleet.condition("Degraded")) == degraded
