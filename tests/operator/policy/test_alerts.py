from datetime import UTC, datetime

import pytest

from specfleet_api.status import Alert
from specfleet_operator.runtimes.reading import ReplicaLoad
from tests.support.operator import Fleet, pod

AUTO = {"maxReplicas": 8, "scaleDownDelay": "1m"}


def alert(fleet, action, name="Trouble", lasts_s=600, resolved=False):
    start, end = (datetime.fromtimestamp(fleet.now + offset, UTC) for offset in (0, lasts_s))
    return Alert(fingerprint=name, name=name, action=action, starts_at=start, expires_at=end, resolved=resolved)


def pods(count):
    return [pod(str(index)) for index in range(count)]


def test_a_repeated_scale_up_adds_one_step_and_holds_it_until_it_resolves():
    fleet = Fleet(autoscaling=AUTO)
    for _ in range(30):
        fleet.alerts = (alert(fleet, "scale-up"),)
        fleet.run(1, *pods(fleet.replicas))
    assert [(c.action, c.reason) for c in fleet.changes] == [("ScaleUp", "replicas 1 -> 2: alert Trouble is firing")]
    fleet.alerts = (alert(fleet, "scale-up", resolved=True),)
    assert (fleet.run(12, *pods(2)), fleet.replicas) == (["Alert"], 2)
    assert "has resolved" in fleet.changes[-1].reason
    assert (fleet.run(1, *pods(2)), fleet.replicas) == (["ScaleDown"], 1)


def test_a_scale_up_alert_that_outlasts_its_step_takes_further_steps_up_to_max_replicas():
    fleet = Fleet(autoscaling=AUTO)
    fleet.alerts = (alert(fleet, "scale-up", lasts_s=10_000),)
    loading = pod("new", ready=False)
    assert (fleet.run(100, pod(), loading), fleet.replicas) == (["ScaleUp"], 2), "the step has not arrived"
    assert fleet.run(36, *pods(2)) == [], "the alert has not had time to end"
    counts = []
    for _ in range(300):
        if fleet.run(1, *pods(fleet.replicas)):
            counts.append(fleet.replicas)
    assert counts == [3, 4, 5, 7, 8]
    assert fleet.changes[-1].reason.startswith("replicas 7 -> 8: alert Trouble is still firing")
    fleet.alerts = ()
    fleet.run(30, *pods(8))
    assert fleet.replicas == 1


def test_an_alert_takes_no_further_step_under_advisory_control():
    fleet = Fleet(autoscaling=AUTO)
    fleet.alerts = (alert(fleet, "scale-up", lasts_s=10_000),)
    fleet.run(1, pod())
    fleet.edit(control="Advisory")
    assert (fleet.run(100, *pods(2)), fleet.replicas) == ([], 2)


def test_alerts_of_one_overload_share_a_step_even_once_its_pods_are_ready():
    fleet = Fleet(autoscaling={"minReplicas": 8, "maxReplicas": 20})
    fleet.alerts = (alert(fleet, "scale-up", "Kv"), alert(fleet, "scale-up", "Slow"))
    assert (fleet.run(3, *pods(8)), fleet.replicas) == (["ScaleUp", "Alert"], 10)
    fleet.alerts += (alert(fleet, "scale-up", "Later"),)
    assert (fleet.run(3, *pods(10)), fleet.replicas) == (["Alert"], 10)
    fleet.alerts = fleet.alerts[-1:]
    fleet.run(25, *pods(10))
    assert fleet.replicas == 10


def test_scale_up_stays_within_max_replicas_and_lets_the_load_add_more():
    fleet = Fleet(autoscaling=AUTO)
    fleet.alerts = (alert(fleet, "scale-up"),)
    fleet.run(1, pod())
    fleet.run(2, *(pod(name, load=ReplicaLoad(0.1, 4, 4)) for name in "ab"))
    assert fleet.replicas == 4
    fleet.edit(autoscaling={"maxReplicas": 1})
    fleet.alerts += (alert(fleet, "scale-up", "Another"),)
    assert (fleet.run(5, pod()), fleet.replicas) == (["ScaleDown", "Alert"], 1)


@pytest.mark.parametrize(
    ("action", "k", "actions"), [("fallback", 0, ["FallBack", "Resume"]), ("reduce-k", 4, ["LowerK", "RaiseK"])]
)
def test_an_alert_that_never_resolves_bounds_k_until_it_expires(action, k, actions):
    fleet = Fleet(speculation={"k": 8})
    fleet.alerts = (alert(fleet, action, lasts_s=300),)
    assert (fleet.run(59, pod(rate=0.8)), fleet.k) == (actions[:1], k)
    assert fleet.probers("a") == ["a"] * (k == 0)
    assert (fleet.run(20, pod(rate=0.8)), fleet.k) == (actions[1:], 8)
    assert fleet.changes[-1].reason == f"K {k} -> 8: alert Trouble has expired"
    assert fleet.state.effects == {}


def test_the_end_of_an_alert_does_not_resume_a_draft_that_is_still_poor():
    fleet = Fleet()
    fleet.alerts = (alert(fleet, "fallback", lasts_s=60),)
    assert (fleet.run(30, pod(rate=0.05)), fleet.k) == (["FallBack", "Alert"], 0)


def test_the_strictest_alert_holds_and_the_next_takes_over():
    fleet = Fleet(speculation={"k": 8})
    fleet.alerts = (alert(fleet, "fallback", "A", 20), alert(fleet, "reduce-k", "B"), alert(fleet, "reduce-k", "C"))
    assert [(fleet.run(3, pod()), fleet.k)[1] for _ in range(2)] == [0, 4]


@pytest.mark.parametrize(
    ("action", "spec", "why"),
    [
        ("scale-up", {}, "autoscaling is not set"),
        ("fallback", {"speculation": {"mode": "Fixed"}}, "mode is Fixed"),
        ("reduce-k", {"draft": None}, "no draft model"),
    ],
)
def test_an_alert_that_the_spec_rules_out_says_so_once(action, spec, why):
    fleet = Fleet(**spec)
    before = (fleet.k, fleet.replicas)
    fleet.alerts = (alert(fleet, action),)
    assert (fleet.run(10, pod()), (fleet.k, fleet.replicas)) == (["Alert"], before)
    assert why in fleet.changes[0].reason


@pytest.mark.parametrize(
    ("runtime", "name", "action", "k"),
    [
        ("Specfleet", "SpecfleetPreemptions", "reduce-k", 4),
        ("vLLM", "SpecfleetPreemptions", "reduce-k", 8),
        ("vLLM", "SpecfleetPreemptions", "fallback", 0),
        ("vLLM", "Trouble", "reduce-k", 4),
    ],
)
def test_preemptions_reduce_k_only_where_that_frees_kv(runtime, name, action, k):
    fleet = Fleet(runtime=runtime, speculation={"k": 8})
    fleet.alerts = (alert(fleet, action, name),)
    fleet.run(10, pod())
    [change] = fleet.changes
    assert fleet.k == k
    assert ("frees no KV" in change.reason) == (k == 8)


def test_a_change_to_a_runtime_where_k_frees_no_kv_lifts_the_ceiling_of_preemptions():
    fleet = Fleet(speculation={"k": 8})
    fleet.alerts = (alert(fleet, "reduce-k", "SpecfleetPreemptions"),)
    fleet.run(1, pod())
    assert fleet.k == 4
    fleet.edit(runtime="vLLM")
    fleet.run(1, pod())
    assert fleet.k == 8


def test_fixed_mode_takes_k_back_from_an_alert():
    fleet = Fleet()
    fleet.alerts = (alert(fleet, "fallback"),)
    fleet.run(1, pod())
    fleet.edit(speculation={"mode": "Fixed", "k": 6})
    assert (fleet.run(5, pod()), fleet.k) == (["Resume"], 6)


@pytest.mark.parametrize(("control", "said"), [("Advisory", ["Advise"] * 2), ("Paused", [])])
def test_only_active_control_acts_on_alerts(control, said):
    fleet = Fleet(autoscaling=AUTO)
    fleet.edit(control=control)
    fleet.alerts = (alert(fleet, "fallback", "A"), alert(fleet, "scale-up", "B"))
    assert (fleet.run(10, pod()), fleet.k, fleet.replicas) == (said, 4, 1)
    fleet.edit(control="Active")
    assert (fleet.run(10, pod()), fleet.k, fleet.replicas) == (["FallBack", "ScaleUp"], 0, 2)


def test_an_alert_that_comes_late_does_nothing():
    fleet = Fleet()
    fleet.alerts = (alert(fleet, "fallback", "A", resolved=True), alert(fleet, "fallback", "B", lasts_s=-1))
    assert fleet.run(3, pod()) == []


def test_advisory_lets_go_of_the_bound_of_an_earlier_alert_when_it_ends():
    fleet = Fleet()
    fleet.alerts = (alert(fleet, "fallback", lasts_s=60),)
    fleet.run(1, pod())
    fleet.edit(control="Advisory")
    assert (fleet.run(5, pod()), fleet.k) == ([], 0)
    assert (fleet.run(10, pod()), fleet.k) == (["Resume"], 4)
