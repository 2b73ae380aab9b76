"""Unloading a useless draft, with modelled Deployments whose pods take some passes to load."""

import itertools
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from specfleet_api.status import Alert
from specfleet_operator.kube.names import PLAIN_DEPLOYMENT
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.state import UnloadState
from specfleet_operator.policy.unload import split_replicas
from specfleet_operator.runtimes.reading import ReplicaLoad, Traffic
from tests.support.operator import Fleet, pod, resource

USELESS = {"rate": 0, "gain": 0.98}
GOOD = {"rate": 0.8, "gain": 2}
NO_GAIN = {"rate": 0.8, "gain": 0.98, "cost": 1}
LOAD_PASSES = 3
MINUTE = 12


class Cluster(Fleet):
    """A fleet under vLLM whose two Deployments follow each decision."""

    def __init__(self, **spec):
        self.ages = {"Deployment": {}}
        """For each Deployment that exists, its pods' ages in passes, oldest first."""
        self.numbers = itertools.count()
        self.counts = []
        """The pods, and the ready ones, after each pass."""
        self.nodes = 100
        super().__init__(**{"runtime": "vLLM", "replicas": 4, "speculation": {"unloadAfter": "5m"}} | spec)
        self.serve(LOAD_PASSES + 1)
        self.counts.clear()

    def serve(self, passes, **measured):
        """Returns the actions, but for moves of K that are no fallback."""
        actions = []
        for _ in range(passes):
            children = {key: {"spec": {"replicas": len(ages)}} for key, ages in self.ages.items()}
            actions += self.run(1, *self.pods(**measured), children=children)
            self.scale("Deployment", self.decision.main_replicas)
            self.scale(PLAIN_DEPLOYMENT, self.decision.plain_replicas)
            self.counts.append((len(self.pods()), sum(each.ready for each in self.pods())))
        return [action for action in actions if action not in ("RaiseK", "LowerK")]

    def scale(self, key, replicas):
        ages = self.ages.pop(key, {})
        if replicas is None:
            assert not ages, "the Deployment was deleted with its pods"
            return
        kept = dict(list(ages.items())[:replicas])
        self.ages[key] = kept
        for name, age in kept.items():
            if age or sum(bool(other) for ages in self.ages.values() for other in ages.values()) < self.nodes:
                kept[name] += 1
        kept |= {f"pod-{next(self.numbers)}": 0 for _ in range(replicas - len(kept))}

    def pods(self, **measured):
        pods = []
        for key, ages in self.ages.items():
            unloaded = key == PLAIN_DEPLOYMENT
            # What a pod without the draft reports of speculation must count for nothing.
            figures = measured | {"rate": 1, "gain": 9, "cost": 0} if unloaded else measured
            for name, age in ages.items():
                made = pod(name, unloaded=unloaded, ready=age >= LOAD_PASSES, requests={"cpu": "1"}, **figures)
                if not age and self.nodes < 100:
                    made = replace(made, unschedulable="Insufficient cpu", unready_since=self.full_since)
                pods.append(made)
        return pods

    @property
    def split(self):
        return self.decision.main_replicas, self.decision.plain_replicas

    def until(self, action, **measured):
        """Returns the seconds that it took."""
        start = self.now
        while action not in self.serve(1, **measured):
            assert self.now - start < 3 * 3600, self.changes
        return self.now - start


def unloaded(**spec):
    cluster = Cluster(**spec)
    cluster.until("UnloadDraft", **USELESS)
    cluster.serve(2 * MINUTE, **USELESS)
    return cluster


def test_a_long_fallback_leaves_the_draft_in_one_pod_and_a_recovery_brings_it_back():
    cluster = Cluster()
    first = next(iter(cluster.ages["Deployment"]))
    assert cluster.serve(5 * MINUTE, **USELESS) == ["FallBack"]
    assert cluster.split == (4, None)
    assert cluster.serve(30 * MINUTE, **USELESS) == ["UnloadDraft"]
    assert cluster.split == (1, 3)
    assert cluster.probers(*(each.name for each in cluster.pods())) == [first]
    assert [each.name for each in cluster.pods() if each.takes_policy] == [first]

    assert cluster.serve(5 * MINUTE, **GOOD) == ["Resume", "ReloadDraft"]
    assert cluster.split == (4, None)


@pytest.mark.parametrize(("surge", "unavailable"), [(1, 0), (0, 1), (2, 2), (9, 0)])
@pytest.mark.parametrize("replicas", [2, 7])
def test_the_replicas_move_within_the_rollouts_bounds(replicas, surge, unavailable):
    cluster = unloaded(replicas=replicas, rollout={"maxSurge": surge, "maxUnavailable": unavailable})
    cluster.serve(MINUTE, **USELESS)
    assert cluster.split == (1, replicas - 1)
    cluster.serve(4 * MINUTE, **GOOD)
    assert cluster.split == (replicas, None)
    assert max(pods for pods, _ in cluster.counts) <= replicas + surge
    assert min(ready for _, ready in cluster.counts) >= replicas - unavailable


@pytest.mark.parametrize(
    ("active", "main", "plain", "split"),
    [
        pytest.param(True, "oooo", "", (4, 0), id="an unload falls due in a rollout"),
        pytest.param(True, "ooo", "o-", (3, 1), id="the spec changes in an unload"),
        pytest.param(False, "o", "ooo", (1, 3), id="a new draft reloads, and the probe rolls first"),
        pytest.param(False, "n", "ooo", (3, 2), id="the probe has rolled"),
        pytest.param(False, "o", "oo-", (2, 2), id="a pod that does not serve is not kept in place of one that does"),
    ],
)
def test_a_move_and_a_rollout_do_not_both_use_the_bounds(active, main, plain, split):
    """Each letter is a pod: of the old template, of the new one, or an old one that is not ready."""
    sides = {"Deployment": main, PLAIN_DEPLOYMENT: plain}
    pods = [
        pod(unloaded=key == PLAIN_DEPLOYMENT, current=kind == "n", ready=kind != "-")
        for key, kinds in sides.items()
        for kind in kinds
    ]
    observed = Observation(tuple(pods), {key: {"spec": {"replicas": len(kinds)}} for key, kinds in sides.items()})
    spec = resource(rollout={"maxSurge": 1, "maxUnavailable": 1}).spec
    assert split_replicas(spec, observed, UnloadState(active=active), replicas=4, max_unavailable=1) == split


def test_on_a_full_cluster_a_replica_gives_way_after_the_wait_for_a_node():
    cluster = Cluster()
    cluster.until("UnloadDraft", **USELESS)
    cluster.nodes = 4
    cluster.full_since = cluster.now
    assert cluster.serve(MINUTE, **USELESS) == []
    assert cluster.condition("Degraded").reason == "WaitingForNode"
    assert cluster.serve(17 * MINUTE, **USELESS) == ["MakeRoom"]
    assert (cluster.split, cluster.counts[-1], cluster.decision.max_unavailable) == ((1, 3), (4, 4), 0)


@pytest.mark.parametrize(
    "spec",
    [
        {"runtime": "Specfleet"},
        {"replicas": 1},
        {"speculation": {"unloadAfter": "0s"}},
        {"speculation": {"unloadAfter": "5m", "mode": "Disabled"}},
        {"draft": None},
    ],
)
def test_what_is_never_unloaded(spec):
    cluster = Cluster(**spec)
    assert "UnloadDraft" not in cluster.serve(7 * MINUTE, **USELESS)
    assert (cluster.k, cluster.split[1]) == (0, None)


def test_a_deployment_of_another_owner_with_the_name_prevents_unloading():
    fleet = Fleet(runtime="vLLM", replicas=2, speculation={"unloadAfter": "10s"})
    assert fleet.run(9, pod("a", **USELESS), pod("b", **USELESS), plain_name_taken=True) == ["FallBack"]
    assert "cannot be unloaded" in fleet.condition("Speculating").message


def test_scaling_keeps_the_one_pod_with_the_draft():
    cluster = unloaded()
    probe = list(cluster.ages["Deployment"])
    for replicas, split in ((6, (1, 5)), (1, (1, None)), (3, (1, 2))):
        cluster.edit(replicas=replicas)
        assert set(cluster.serve(5, **USELESS)) <= {"ScaleUp", "ScaleDown"}
        assert (cluster.split, list(cluster.ages["Deployment"])) == (split, probe)
    cluster.edit(replicas=0)
    cluster.serve(2)
    assert cluster.split == (0, None)


def test_the_plain_deployment_stays_until_its_pods_have_drained():
    fleet = Fleet(runtime="vLLM")
    children = {"Deployment": {"spec": {"replicas": 1}}, PLAIN_DEPLOYMENT: {"spec": {"replicas": 0}}}
    fleet.run(1, pod(), children=children, unloaded_pods_stop=True)
    assert fleet.decision.plain_replicas == 0
    fleet.run(1, pod(), children=children)
    assert fleet.decision.plain_replicas is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"draft": {"model": "org/better"}}, "started K again"),
        ({"runtime": "Specfleet"}, "the runtime is Specfleet"),
        ({"speculation": {"unloadAfter": "0s"}}, "unloadAfter is 0s"),
        ({"speculation": {"mode": "Fixed"}, "control": "Advisory"}, "no longer chooses K"),
    ],
)
def test_a_change_of_the_spec_reloads_at_once(change, cause):
    cluster = unloaded()
    cluster.edit(**change)
    assert "ReloadDraft" in cluster.serve(1)
    assert cause in cluster.changes[-1].reason
    cluster.serve(2 * MINUTE)
    assert cluster.split == (4, None)


def test_a_short_recovery_rolls_nothing():
    cluster = unloaded()
    cluster.until("Resume", **GOOD)
    assert cluster.serve(5 * MINUTE, **USELESS) == ["FallBack"]
    assert cluster.split == (1, 3)


def test_a_gain_that_is_only_predicted_rolls_nothing():
    cluster = Cluster()
    cluster.until("UnloadDraft", **NO_GAIN)
    assert cluster.serve(5 * MINUTE, **NO_GAIN | {"cost": 0.05}) == ["Resume"]
    assert cluster.serve(MINUTE, **GOOD) == ["ReloadDraft"]


def test_each_relapse_doubles_the_wait_until_a_recovery_lasts():
    cluster = Cluster()
    waits_s = []
    for good_passes in (0, 0, 45 * MINUTE, 0):
        cluster.until("FallBack", **USELESS)
        waits_s.append(cluster.until("UnloadDraft", **USELESS))
        cluster.until("ReloadDraft", **GOOD)
        cluster.serve(good_passes, **GOOD)
    assert waits_s == [300, 600, 1200, 300]


def test_an_alerts_fallback_unloads_too():
    cluster = Cluster()
    start, end = (datetime.fromtimestamp(cluster.now + offset_s, UTC) for offset_s in (0, 400))
    cluster.alerts = (Alert(fingerprint="f", name="Poor", action="fallback", starts_at=start, expires_at=end),)
    assert cluster.serve(10 * MINUTE, **GOOD) == ["FallBack", "UnloadDraft", "Resume", "ReloadDraft"]


@pytest.mark.parametrize(("control", "actions", "wait_s"), [("Advisory", ["Advise"], 5), ("Paused", [], 305)])
def test_only_active_control_unloads(control, actions, wait_s):
    cluster = Cluster()
    cluster.until("FallBack", **USELESS)
    cluster.edit(control=control)
    assert (cluster.serve(8 * MINUTE, **USELESS), cluster.split) == (actions, (4, None))
    cluster.edit(control="Active")
    assert cluster.until("UnloadDraft", **USELESS) == wait_s


def test_the_status_follows_the_move_and_stays_ready():
    cluster = Cluster()
    cluster.until("UnloadDraft", **USELESS)
    reasons = []
    for measured in (USELESS, GOOD):
        for _ in range(2 * MINUTE):
            cluster.serve(1, **measured)
            assert (cluster.condition("Ready").status, cluster.condition("Degraded")) == ("True", None)
            reasons.append((cluster.condition("Reconciling").reason, cluster.condition("DraftLoaded").reason))
        speculation = cluster.status().speculation
        assert speculation.acceptance_rate == pytest.approx(measured["rate"], abs=0.01)
        assert speculation.speedup == pytest.approx(measured["gain"], abs=0.01)
    assert [pair for pair, _ in itertools.groupby(reasons)] == [
        ("UnloadingDraft", "Loaded"),
        ("UnloadingDraft", "Unloaded"),
        ("AsExpected", "Unloaded"),
        ("ReloadingDraft", "Unloaded"),
        ("AsExpected", "Loaded"),
    ]


def test_capacity_is_learnt_apart_for_replicas_without_the_draft():
    def busy(tokens):
        traffic = Traffic(seconds=5, arrived=50, finished=50, tokens=tokens, per_token={0.01: 50})
        return {"load": ReplicaLoad(0.5, 8, 0), "traffic": traffic}

    bounds = {"minReplicas": 7, "maxReplicas": 7}
    cluster = Cluster(autoscaling=bounds, slo={"timePerOutputToken": "50ms"})
    cluster.until("UnloadDraft", **USELESS, **busy(5000))
    assert cluster.state.scale.capacity.proven == pytest.approx(1000)
    cluster.serve(MINUTE, **USELESS, **busy(4000))
    assert (cluster.split[0] > 1, cluster.state.scale.capacity.proven) == (True, None)
    cluster.serve(2 * MINUTE, **USELESS, **busy(4000))
    assert cluster.state.scale.capacity.proven == pytest.approx(800)
