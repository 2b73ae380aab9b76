"""`status.savings`, kept by the real policy and status code, and stored as JSON between passes."""

import json
from dataclasses import replace

import pytest

from specfleet_api.kube.salvage import salvage
from specfleet_api.resource import GPU
from specfleet_api.savings import KEPT_PERIODS, MemoryVerdict
from specfleet_api.settings import DraftChoice
from specfleet_api.status import Status
from specfleet_operator.controller.savings_metrics import savings_metrics
from specfleet_operator.observe.devices import count_devices
from specfleet_operator.observe.snapshot import Devices
from specfleet_operator.policy.learning_state import LearningState
from specfleet_operator.runtimes.reading import Reading, ReplicaLoad
from specfleet_operator.status.savings.speculation import credit
from tests.support.savings import DAY_S, HOUR_S, Books, working

PRICE = {"hourlyPrice": 2}


def hours(savings, *names):
    return pytest.approx([getattr(savings, name).device_hours for name in names], abs=1e-5)


def test_a_quiet_resource_is_written_once_an_hour_and_loses_no_time():
    books = Books(working(), working("b"), replicas=2, cost=PRICE)
    books.run(10, interval=5)
    writes = books.writes
    books.run(3 * HOUR_S)
    assert books.writes == writes + 3
    assert (books.savings.used.device_hours, books.savings.used.money) == pytest.approx((6, 12), abs=0.02)


def test_one_that_has_never_had_a_pod_is_not_written_again():
    books = Books(replicas=0)
    books.run(10)
    writes = books.writes
    books.run(DAY_S, interval=HOUR_S)
    assert books.writes == writes
    assert "savings" not in books.status


def test_time_saved_on_a_replica_with_time_to_spare_is_headroom_and_no_money_back():
    books = Books(working(busy=0.3, draft=0.2, lookup=0.1), cost=PRICE)
    savings = books.run(HOUR_S)
    assert hours(savings, "used", "draft", "lookup", "headroom", "avoided") == [1, 0.2, 0.1, 0.3, 0]
    assert (savings.device_hours, savings.money) == pytest.approx((0.3, 0.6), abs=1e-5)


def test_only_what_would_not_have_fitted_on_any_replica_is_money_back():
    savings = Books(working(busy=1, draft=0.8), working("b", busy=0.5), replicas=2).run(HOUR_S)
    assert hours(savings, "avoided", "headroom") == [0.3, 0.5]


def test_a_burst_is_no_money_back_if_idle_time_follows():
    books = Books(working(busy=1, draft=1))
    assert books.run(60).avoided.device_hours > 0
    books.pods = [working()]
    assert hours(books.run(60), "avoided", "headroom") == [0, 1 / 60]


def test_a_quiet_hour_makes_up_only_for_the_rest_of_a_bursts_five_minutes():
    books = Books(working(busy=1, draft=1))
    books.run(240)
    books.pods = [working()]
    books.run(10, interval=5)
    assert hours(books.run(2 * HOUR_S), "avoided", "headroom") == [180 / HOUR_S, 60 / HOUR_S]


def test_a_loss_is_negative():
    savings = Books(working(busy=1, draft=-0.1, lookup=0.02), cost=PRICE).run(HOUR_S)
    assert (savings.device_hours, savings.money, savings.avoided.money) == pytest.approx((-0.08, -0.16, 0), abs=1e-5)


def test_every_gpu_of_a_replica_counts():
    leader = replace(working(busy=1, draft=0.5), requests={GPU: "4"}, nodes=2)
    target = {"model": "org/big", "tensorParallel": 8, "nodes": 2}
    savings = Books(leader, devices=Devices(engines=8), device="cuda", target=target).run(HOUR_S)
    assert hours(savings, "used", "draft", "avoided", "rollouts") == [8, 4, 4, 0]


def test_extra_devices_are_charged_to_what_needs_them_and_raise_no_peak():
    books = Books(working(busy=1, draft=3), devices=Devices(engines=2, draft_pool=1, training=1))
    savings = books.run(HOUR_S)
    assert hours(savings, "used", "rollouts", "draft_pool", "training") == [4, 1, 1, 1]
    assert hours(savings, "draft", "learning", "avoided", "headroom") == [2, -1, 0, 1]
    books.devices = Devices(engines=1)
    assert hours(books.run(HOUR_S), "against_peak") == [0]


def test_scaling_is_credited_from_its_peak_on_down_to_zero_and_for_a_month():
    books = Books(working(), replicas=1)
    books.run(HOUR_S)
    books.scale(4)
    assert hours(books.run(HOUR_S), "used", "against_peak") == [5, 0]
    books.scale(0)
    assert hours(books.run(2 * HOUR_S), "used", "against_peak") == [5, 8]
    savings = books.run(40 * DAY_S, interval=DAY_S / 2)
    assert savings.peak_devices == 0
    assert savings.against_peak.device_hours == pytest.approx(4 * 30 * 24, rel=0.02)


def test_a_replica_that_finds_no_node_is_no_saving():
    books = Books(replicas=3, devices=Devices(engines=3))
    books.devices = Devices(engines=1)
    books.run(0)
    assert hours(books.run(HOUR_S), "used", "against_peak") == [1, 0]


def test_a_new_target_keeps_the_totals_and_starts_the_peak_and_the_verdict_afresh():
    books = Books(working(busy=1, draft=0.5), replicas=4, devices=Devices(engines=4))
    assert books.run(HOUR_S).draft_memory.verdict is MemoryVerdict.EARNS
    books.spec["target"] = {"model": "org/other"}
    books.scale(1)
    savings = books.run(HOUR_S)
    assert hours(savings, "used", "draft", "against_peak") == [5, 0.5, 0]
    assert savings.draft_memory.verdict is MemoryVerdict.UNKNOWN


def test_the_first_price_values_the_past_and_a_later_one_only_the_future():
    books = Books(working())
    assert books.run(HOUR_S).used.money is None
    for price, cost in ((2, 4), (10, 14)):
        books.spec["cost"] = {"hourlyPrice": price}
        books.run(0)
        savings = books.run(HOUR_S)
        assert [savings.used.money, sum(period.cost for period in savings.history)] == pytest.approx([cost, cost])
    del books.spec["cost"]
    assert "money" not in json.dumps(books.run(0).to_manifest())


def test_while_the_operator_is_away_devices_count_and_speculation_is_unmeasured():
    books = Books(working(busy=1, draft=0.5))
    books.run(HOUR_S)
    books.now += 2 * HOUR_S
    savings = books.run(HOUR_S)
    assert hours(savings, "used", "draft") == [4, 1]
    assert savings.unmeasured_hours == pytest.approx(2)


def test_a_pod_without_the_counters_is_unmeasured():
    silent = working()
    savings = Books(replace(silent, reading=replace(silent.reading, savings=None))).run(HOUR_S, interval=HOUR_S)
    assert (savings.unmeasured_hours, savings.device_hours) == pytest.approx((1, 0))


def test_a_failed_scrape_after_a_quiet_spell_leaves_only_its_own_seconds_unmeasured():
    books = Books(working())
    books.run(60)
    writes = books.writes
    books.run(HOUR_S / 2)
    assert books.writes == writes
    books.pods = [replace(working(), reading=Reading(problem="no answer"), savings_read_ago_s=5)]
    savings = books.run(5)
    assert savings.used.device_hours > 0.5
    assert savings.unmeasured_hours * HOUR_S == pytest.approx(5, abs=0.01)


def test_the_time_that_a_replica_took_to_load_is_used_and_not_unmeasured():
    books = Books(working(ready=False))
    books.run(HOUR_S / 2)
    loaded = working(ready_since=books.now + 1)
    books.pods = [replace(loaded, reading=replace(loaded.reading, savings=None))]  # as on its first scrape
    savings = books.run(5)
    assert savings.used.device_hours > 0.5
    assert savings.unmeasured_hours * HOUR_S == pytest.approx(4, abs=0.01)


def test_a_clock_that_goes_back_takes_nothing_away():
    books = Books(working(busy=0.1))
    books.run(HOUR_S)
    books.now -= 600
    assert books.run(120).used.device_hours >= 1


@pytest.mark.parametrize(
    ("draft", "kv_usage", "verdict"),
    [(0.1, 0.2, "Earns"), (0.1, 0.9, "DoesNotEarn"), (0.4, 0.9, "Earns"), (-0.01, 0.2, "DoesNotEarn")],
)
def test_the_drafts_memory_costs_only_while_kv_is_short(draft, kv_usage, verdict):
    busy = working(busy=1, draft=draft, lookup=0.5, kv_share=0.25, load=ReplicaLoad(kv_usage, 1, 0))
    assert Books(busy).run(120).draft_memory.verdict == verdict


def test_learning_gets_what_the_base_draft_would_have_taken_longer():
    learning = LearningState().with_gain(1, over=0, ratio=1.1).with_gain(2, over=1, ratio=1.2)

    def split(version, draft):
        pod = working(busy=1, draft=draft)
        serving = DraftChoice("org/small", learned=learning.name_of(version))
        credits = credit([replace(pod, reading=replace(pod.reading, draft=serving))], learning)
        return pytest.approx([credits.draft_s / credits.busy_s, credits.learning_s / credits.busy_s])

    assert split(2, draft=1) == [0.68, 0.32]
    assert split(2, draft=0.1) == [0, 0.1]
    assert split(0, draft=1) == [1, 0]
    assert split(7, draft=1) == [1, 0]


def test_the_history_stays_small_and_adds_up_until_days_drop_out():
    books = Books(working(busy=0.5, draft=0.25))
    for seconds, interval in ((600, 60), (DAY_S, 1800), (20 * DAY_S, DAY_S / 3)):
        savings = books.run(seconds, interval=interval)
        assert 5 < len(savings.history) <= KEPT_PERIODS
        sums = [sum(getattr(period, name) for period in savings.history) for name in ("used", "draft")]
        assert hours(savings, "used", "draft") == sums
    savings = books.run(400 * DAY_S, interval=100 * DAY_S)
    assert [round(period.used) for period in savings.history[:-1]] == [24] * (KEPT_PERIODS - 1)
    assert len(json.dumps(savings.to_manifest())) < 8000


def test_a_period_is_one_line_and_a_damaged_one_is_dropped_alone():
    books = Books(working(busy=0.5, draft=0.25), cost=PRICE)
    savings = books.run(600, interval=60)
    first, *others = books.status["savings"]["history"]
    assert [pair.split("=")[0] for pair in first.split()] == ["start", "used", "cost", "draft"]
    books.status["savings"]["history"] = ["no pairs", "start=never", *others]
    status, damage = salvage(Status, books.status)
    assert (status.savings.history, len(damage)) == (savings.history[1:], 2)


def test_a_status_without_savings_keeps_all_else_and_starts_counting():
    books = Books(working())
    books.run(60)
    before = books.status
    books.status = {key: value for key, value in before.items() if key != "savings"}
    assert books.run(0).used.device_hours == 0
    assert books.status | {"savings": None} == before | {"savings": None}


def test_the_metrics_count_on_past_a_quiet_status():
    books = Books(working(busy=0.5, draft=0.25), cost=PRICE)
    books.run(HOUR_S)
    families = savings_metrics([(["chat"], Status(**books.status).savings)], ["name"], books.now + HOUR_S / 2)
    values = {(s.name, s.labels.get("source")): s.value for family in families for s in family.samples}
    assert values["specfleet_deployment_used_money", None] == pytest.approx(3)
    assert values["specfleet_deployment_saved_device_hours", "draft"] == pytest.approx(0.25, abs=1e-5)
    assert values["specfleet_deployment_draft_earns_memory", None] == 1


def manifest(component, gpus=0, node="n", phase="Running", owned=True, **labels):
    limits = {GPU: str(gpus)} if gpus else {}
    return {
        "metadata": {
            "labels": {"app.kubernetes.io/component": component} | {f"specfleet.dev/{k}": v for k, v in labels.items()},
            "ownerReferences": [{"uid": "owner", "controller": True}] * owned,
        },
        "spec": {"nodeName": node, "containers": [{"resources": {"limits": limits}}]},
        "status": {"phase": phase},
    }


def test_pods_hold_devices_while_they_are_on_a_node():
    idle = [manifest("engine", 2, node=""), manifest("trainer", 1, phase="Succeeded"), manifest("engine", owned=False)]
    engines = [manifest("engine", 2, role="leader"), manifest("engine", 2, role="worker", phase="Pending")]
    others = [manifest("gateway"), manifest("draft"), manifest("trainer", 1), manifest("engine", 2, draft="trial")]
    assert count_devices(idle + engines + others, on_gpus=True) == Devices(engines=4, draft_pool=0, training=3)
    on_cpus = [manifest("engine", role="leader"), manifest("engine", role="worker"), *others[:2]]
    assert count_devices(on_cpus, on_gpus=False) == Devices(engines=1, draft_pool=1)
