import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specfleet_operator.causes import Cause
from specfleet_operator.observe.snapshot import GatewayStats, Observation
from specfleet_operator.policy.decide import decide
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.runtimes.reading import Reading, ReplicaLoad, Traffic
from tests.support.mutations import seeded
from tests.support.operator import Fleet, pod, resource

AUTO = {"maxReplicas": 8, "scaleDownDelay": "1m"}
FULL = ReplicaLoad(0.95, 10, 0)
BUSY = ReplicaLoad(0.1, 20, 0)
BLIND = Reading(problem="timed out")


def scaled_to(replicas):
    fleet = Fleet(replicas=replicas)
    fleet.edit(autoscaling=AUTO)
    assert (fleet.run(1), fleet.replicas) == ([], replicas)
    return fleet


@pytest.mark.parametrize(
    ("load", "expected"),
    [(ReplicaLoad(0.8, 10, 0), 1), (FULL, 2), (ReplicaLoad(0.1, 4, 8), 3), (ReplicaLoad(0.1, 4, 900), 4)],
    ids=["at the target", "KV", "queue", "endless queue"],
)
def test_a_lasting_overload_adds_replicas_to_match(load, expected):
    fleet = scaled_to(1)
    fleet.run(2, pod(load=load))
    assert fleet.replicas == expected


def test_a_spike_adds_nothing():
    fleet = scaled_to(1)
    for _ in range(20):
        assert fleet.run(1, pod(load=ReplicaLoad(0.9, 4, 40))) + fleet.run(1, pod()) == []


def test_one_scale_up_while_new_pods_take_minutes_and_the_queue_grows():
    fleet = scaled_to(1)
    assert fleet.run(2, pod(load=ReplicaLoad(0.9, 10, 10))) == ["ScaleUp"]
    assert "1 -> 2" in fleet.changes[0].reason
    assert "KV usage 0.90 (target 0.8), 10 running and 10 waiting" in fleet.changes[0].reason
    for waiting in range(10, 130):
        assert fleet.run(1, pod("a", load=ReplicaLoad(0.9, 10, waiting)), pod("b", ready=False)) == []
    assert fleet.run(10, pod("a", load=ReplicaLoad(0.9, 10, 130)), pod("b", load=ReplicaLoad(0.1, 1, 0))) == []


def test_a_pod_that_cannot_start_does_not_count_as_on_its_way():
    broken = pod("b", ready=False, failure=Cause("OutOfMemory", ""))
    assert scaled_to(2).run(2, pod(load=ReplicaLoad(0.9, 4, 12)), broken) == ["ScaleUp"]


def test_replicas_without_requests_go_after_the_delay_and_not_before():
    fleet = scaled_to(3)
    pods = [pod("a", load=ReplicaLoad(0.3, 2, 0)), pod("b"), pod("c")]
    assert fleet.run(12, *pods) == []
    assert (fleet.run(1, *pods), fleet.replicas) == (["ScaleDown"], 1)


def test_scale_down_keeps_what_the_busiest_moment_of_the_delay_needed():
    fleet = scaled_to(4)
    fleet.run(6, *map(pod, "abcd"))
    fleet.run(1, *(pod(name, load=ReplicaLoad(0.3, 2, 0)) for name in "abcd"))
    assert (fleet.run(6, *map(pod, "abcd")), fleet.replicas) == (["ScaleDown"], 2)


def test_replicas_whose_batches_are_full_stay_although_kv_is_low():
    fleet = scaled_to(2)
    fleet.edit(batching={"maxSequences": 4})
    assert fleet.run(50, *(pod(name, load=ReplicaLoad(0.01, 3, 0)) for name in "ab")) == []


def test_no_replica_goes_for_the_load_that_a_trials_replica_has_taken():
    fleet = scaled_to(2)
    pods = [pod(name, load=ReplicaLoad(0.3, 2, 0)) for name in "ab"]
    assert fleet.run(50, *pods, trial_pods=(pod("extra"),)) == []
    assert fleet.run(50, *pods) == ["ScaleDown"]


def test_a_pod_without_metrics_stops_scale_down_but_not_scale_up():
    fleet = scaled_to(3)
    assert fleet.run(50, pod("a"), pod("b"), pod("c", reading=BLIND)) == []
    assert fleet.run(50, *(pod(name, reading=BLIND) for name in "abc")) == []
    busy = ReplicaLoad(0.9, 4, 4)
    assert fleet.run(2, pod("a", load=busy), pod("b", load=busy), pod("c", reading=BLIND)) == ["ScaleUp"]


def test_new_bounds_take_effect_at_once():
    fleet = scaled_to(1)
    fleet.edit(autoscaling=AUTO | {"minReplicas": 3})
    assert (fleet.run(1, pod()), fleet.replicas) == (["ScaleUp"], 3)
    fleet.edit(autoscaling=AUTO | {"maxReplicas": 2})
    assert (fleet.run(1, pod("a", load=FULL), pod("b", load=FULL)), fleet.replicas) == (["ScaleDown"], 2)
    assert fleet.decision.limit.reason == "AtMaximum"


def test_an_outside_scaler_takes_over_without_a_dip():
    fleet = scaled_to(4)
    fleet.edit(autoscaling=None, replicas=1)
    assert (fleet.run(6), fleet.decision.limit.reason) == ([], "Handover")
    fleet.edit(replicas=3)
    assert fleet.run(6) == []
    assert (fleet.run(1), fleet.replicas, fleet.decision.limit) == (["ScaleDown"], 3, None)


def test_a_lost_status_does_not_shrink_an_autoscaled_fleet():
    observed = Observation(children={"Deployment": {"spec": {"replicas": 6}}})
    assert decide(resource(autoscaling=AUTO).spec, observed, PolicyState(), 0).replicas == 6


def test_advisory_says_so_once_and_keeps_the_count():
    fleet = scaled_to(1)
    fleet.edit(control="Advisory")
    assert (fleet.run(20, pod(load=FULL)), fleet.replicas) == (["Advise"], 1)


loads = st.builds(ReplicaLoad, st.floats(0, 1), st.integers(0, 300), st.integers(0, 2000))


@seeded(100)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(4, 9), loads, st.integers(1, 15)), max_size=12))
def test_the_count_stays_within_bounds_and_each_change_is_a_decision(steps):
    fleet = scaled_to(4)
    for low, high, load, passes in steps:
        fleet.edit(autoscaling=AUTO | {"minReplicas": low, "maxReplicas": high})
        for _ in range(passes):
            before = fleet.replicas
            actions = fleet.run(1, *(pod(str(i), load=load) for i in range(before)))
            assert low <= fleet.replicas <= high
            assert bool(actions) or fleet.replicas == before
    assert all(len(set(change.reason.partition(":")[0].split()[1::2])) == 2 for change in fleet.changes)


SLO = {"timePerOutputToken": "20ms"}


def serving(count, per_token_s=0.01, arrived=100, finished=100, load=BUSY):
    """Pods whose requests all took just under `per_token_s` for a token, where a bucket ends."""
    traffic = Traffic(5, arrived, finished, 100 * finished, per_token={per_token_s - 0.001: 0, per_token_s: finished})
    return [pod(str(index), rate=0.8, load=load, traffic=traffic) for index in range(count)]


def steps(fleet):
    return [int(c.reason.partition(":")[0].split()[-1]) for c in fleet.changes if c.action.startswith("Scale")]


def with_slo(replicas):
    fleet = scaled_to(replicas)
    fleet.edit(autoscaling=AUTO | {"maxReplicas": 100}, slo=SLO, speculation={"k": 8})
    fleet.run(1)
    return fleet


@pytest.mark.parametrize(("per_token_s", "expected"), [(0.018, 8), (0.022, 10), (0.1, 12)])
def test_a_missed_slo_adds_replicas_by_how_far_it_is_missed(per_token_s, expected):
    fleet = with_slo(8)
    fleet.run(2, *serving(8, per_token_s))
    assert fleet.replicas == expected
    assert expected == 8 or "p99 time per output token" in fleet.changes[-1].reason


def test_an_slo_keeps_replicas_that_kv_alone_would_give_up():
    assert with_slo(8).run(100, *serving(8, 0.018)) == []
    fleet = with_slo(8)
    assert (fleet.run(14, *serving(8, 0.008)), fleet.replicas) == (["ScaleDown"], 7)


def test_an_slo_that_a_lone_request_misses_adds_nothing():
    assert with_slo(2).run(50, *serving(2, 0.5, load=ReplicaLoad(0.01, 1, 0))) == []


def test_an_slo_without_its_histogram_holds_the_count():
    assert with_slo(4).run(50, *(pod(name, load=BUSY) for name in "abcd")) == []


def test_a_tenfold_burst_is_met_in_one_step_and_its_backlog_adds_none():
    fleet = with_slo(4)
    fleet.run(60, *serving(4, 0.018))
    for waiting in range(900, 30_000, 900):
        loading = [pod(f"new-{index}", ready=False) for index in range(fleet.replicas - 4)]
        fleet.run(1, *serving(4, 0.05, arrived=1000, load=ReplicaLoad(0.9, 50, waiting)), *loading)
    assert 40 <= fleet.replicas <= 51
    fleet.run(6, *serving(fleet.replicas, 0.05, arrived=80, load=ReplicaLoad(0.9, 50, 300)))
    assert [change.action for change in fleet.changes].count("ScaleUp") == 1


def test_after_a_burst_the_count_returns_by_halves_to_what_once_was_enough():
    fleet = with_slo(2)
    fleet.run(10, *serving(2, 0.016))
    fleet.edit(autoscaling=AUTO | {"minReplicas": 20, "maxReplicas": 20})
    fleet.run(1)
    fleet.edit(autoscaling=AUTO | {"maxReplicas": 20})
    for _ in range(60):
        count = fleet.replicas
        fleet.run(1, *serving(count, 0.016, 180 / count, 180 / count, ReplicaLoad(0.01, 40 // count, 0)))
    assert steps(fleet)[-4:] == [10, 5, 3, 2]


def test_applying_the_manifest_again_keeps_four_replicas_and_a_tuned_k():
    fleet = scaled_to(4)
    pods = [pod(name, rate=0.8, load=ReplicaLoad(0.75, 10, 0)) for name in "abcd"]
    assert fleet.run(5, *pods) == ["RaiseK"]
    fleet.edit(replicas=1, speculation={"k": 4})
    assert (fleet.run(30, *pods), fleet.replicas, fleet.k) == (["IgnoreReplicas"], 4, 8)


def test_advisory_reports_one_overload_once_and_a_far_greater_one_again():
    fleet = with_slo(4)
    rng = random.Random(1)
    fleet.run(100, *serving(4, 0.018))
    fleet.edit(control="Advisory")
    for count, arrived in enumerate((400, 1200), 1):
        for _ in range(120):
            fleet.run(1, *serving(4, 0.05, arrived=rng.gauss(arrived, 20), load=ReplicaLoad(0.95, 64, 1024)))
        assert [change.action for change in fleet.changes].count("Advise") == count


def test_longer_replies_scale_up_at_once():
    fleet = with_slo(4)
    fleet.edit(slo=None)
    fleet.run(100, *serving(4, arrived=50, finished=50, load=ReplicaLoad(0.75, 30, 0)))
    long = Traffic(5, arrived=50, finished=10, tokens=10_000)
    fleet.run(2, *(pod(name, load=ReplicaLoad(0.95, 64, 80), traffic=long) for name in "abcd"))
    assert steps(fleet) == [9]


def test_a_pod_that_hangs_does_not_stop_a_missed_slo_from_adding_replicas():
    fleet = with_slo(3)
    fleet.run(2, *serving(2, 0.2), pod("hung", reading=BLIND))
    assert steps(fleet) == [4]


@pytest.mark.parametrize(
    ("edit", "rate"),
    [
        ({"target": {"model": "org/bigger"}}, 0.8),
        ({"kvCache": {"size": "1Gi"}}, 0.8),
        ({"slo": {"timePerOutputToken": "19ms"}}, 0.8),
        ({}, 0.1),
        ({}, 0.5),
    ],
    ids=["model", "pod settings", "SLO", "fallback", "poorer draft"],
)
def test_what_a_replica_once_carried_counts_only_under_the_same_conditions(edit, rate):
    fleet = with_slo(8)
    fleet.run(10, *serving(8, 0.01, 1000, 1000))
    fleet.edit(**edit)
    fleet.run(
        100, *(replace(p, reading=replace(p.reading, work=pod(rate=rate).reading.work)) for p in serving(8, 0.016))
    )
    assert fleet.replicas == 8


@pytest.mark.parametrize(("gateway", "kept"), [({"replicas": 5}, True), ({"routing": "RoundRobin"}, False)])
def test_what_a_replica_carried_depends_on_the_routing_and_not_on_the_count_of_gateways(gateway, kept):
    fleet = with_slo(8)
    fleet.edit(gateway={"replicas": 2})
    fleet.run(20, *serving(8, 0.01, 1000, 1000))
    assert fleet.state.scale.capacity.proven
    fleet.edit(gateway=gateway)
    fleet.run(1, *serving(8, 0.01, 1000, 1000))
    assert bool(fleet.state.scale.capacity.proven) == kept


def test_the_count_does_not_return_to_one_that_was_too_few_until_the_next_day():
    fleet = with_slo(8)
    fleet.run(2, *serving(8, 0.022))
    roomy = serving(10, 0.005, 80, 80)
    fleet.run(100, *roomy)
    assert steps(fleet) == [10, 9]
    fleet.now += 12 * 3600
    fleet.run(20, *roomy)
    assert fleet.replicas < 9


def test_the_latency_of_a_backlog_gets_a_minute_to_clear_once_new_pods_are_ready():
    fleet = with_slo(4)
    fleet.run(10, *serving(4, 0.022))
    assert fleet.run(11, *serving(5, 0.022)) == []
    assert fleet.run(2, *serving(5, 0.022)) == ["ScaleUp"]


def test_an_slo_adds_replicas_before_the_batches_are_full():
    assert with_slo(4).run(2, *serving(4, load=ReplicaLoad(0.1, 220, 0))) == ["ScaleUp"]


def test_an_slo_lets_replicas_go_although_requests_seldom_end():
    fleet = with_slo(8)
    for index in range(300):
        ended = [int(index % 3 == number == 0) for number in range(fleet.replicas)]
        traffic = [Traffic(5, n, n, 1500 / len(ended), per_token={0.004: 0, 0.005: n}) for n in ended]
        fleet.run(1, *(pod(str(i), load=ReplicaLoad(0.02, 2, 0), traffic=each) for i, each in enumerate(traffic)))
    assert fleet.replicas == 1


def test_time_without_passes_does_not_run_out_the_delay():
    fleet = scaled_to(3)
    pods = [*map(pod, "abc")]
    assert fleet.run(1, *pods) + fleet.run(1, *pods, interval=600) == []
    assert fleet.run(6, *pods) == ["ScaleDown"]


def test_the_last_replica_goes_only_when_the_gateways_have_been_idle_and_a_held_request_wakes_it():
    spec = resource(gateway={}, autoscaling={"minReplicas": 0, "scaleDownDelay": "30s"}).spec
    state = PolicyState()
    now = 1_000_000

    def replicas(passes, gateway_stats, *pods):
        nonlocal state, now
        for _ in range(passes):
            now += 5
            state = decide(spec, Observation(pods, gateway_stats=gateway_stats), state, now).state
        return state.scale.replicas

    quiet = GatewayStats(idle=True)
    assert replicas(20, GatewayStats(), pod()) == 1
    assert replicas(20, quiet, pod(load=ReplicaLoad(0, 1, 0))) == 1
    assert replicas(5, quiet, pod()) == replicas(1, GatewayStats(), pod()) == replicas(5, quiet, pod()) == 1
    assert replicas(3, quiet, pod()) == replicas(20, GatewayStats()) == 0
    assert replicas(1, GatewayStats(held=3)) == replicas(20, quiet, pod(ready=False)) == 1
