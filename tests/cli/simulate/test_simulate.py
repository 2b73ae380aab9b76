import json
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

from specfleet_cli.main import app
from specfleet_cli.simulate.compare import compare, hours_at
from specfleet_cli.simulate.fleet import Moment, Setup, run
from specfleet_cli.simulate.hpa import Hpa, Tuning
from specfleet_cli.simulate.operator import OperatorController
from specfleet_cli.simulate.replica import GPU, Curve, SimulatedReplica
from specfleet_cli.simulate.scenarios import SCENARIOS, Scenario


def hpa_says(hpa, replicas, ready, running, now=0):
    each = {
        name: np.array([value]) for name, value in {"replicas": replicas, "ready": ready, "running": running}.items()
    }
    rest = dict.fromkeys(("k", "waiting", "arrived", "finished", "first_token_s", "per_token_s"), np.zeros(1))
    return hpa.replicas(Moment(now, 0.8, **each, **rest)).item()


@pytest.mark.parametrize(
    ("replicas", "ready", "running", "expected"),
    [(10, 10, 109, 10), (10, 10, 150, 15), (10, 10, 900, 20), (1, 1, 900, 5), (20, 10, 150, 20), (20, 10, 50, 15)],
    ids=["tolerated", "in proportion", "at most double", "or four more", "loading is idle", "loading is on target"],
)
def test_the_hpa_follows_the_controllers_algorithm(replicas, ready, running, expected):
    assert hpa_says(Hpa([Tuning(0, False, 100)], 100, 300), replicas, ready, running) == expected


def test_the_hpa_scales_down_only_after_its_window():
    hpa = Hpa([Tuning(0, False, 100)], 100, 300)
    counts = [hpa_says(hpa, 10, 10, 20 if now else 100, now) for now in range(0, 315, 15)]
    assert counts == [10] * 20 + [2]


class Steady:
    fleets = 1

    def __init__(self, counts):
        self.counts = counts
        self.moments = []

    def engine(self, requests, ready, acceptance):
        return np.zeros(1), 1

    def replicas(self, moment):
        self.moments.append(moment)
        return np.array([self.counts(moment.now)])


FLAT = Curve((1, 1000), (0.01, 0.01), 0, 0)
"""Any pass takes 10 ms, so that a request of 250 tokens takes 2.5 s."""


def test_a_fleet_obeys_littles_law_and_pays_for_pods_that_load():
    steady = Steady(lambda now: 4 if now < 300 else 8)
    record = run(Setup(SimulatedReplica(FLAT, FLAT, 1e9, 0)), Scenario("", 600, lambda _: 200), steady)
    assert np.mean([m.running * m.ready for m in steady.moments[10:]]) == pytest.approx(200 * 2.5, rel=0.01)
    assert next(m.now for m in steady.moments if m.ready == 8) == pytest.approx(300 + 120, abs=2.5)
    assert record.replica_hours == pytest.approx(1)
    assert record.attainment > 0.999


def test_an_overloaded_fleet_attains_nothing():
    record = run(Setup(SimulatedReplica(FLAT, FLAT, 1e9, 0)), Scenario("", 600, lambda _: 200), Steady(lambda _: 1))
    assert record.attainment < 0.001


@pytest.mark.parametrize(
    "name",
    [
        "burst",
        "collapse",
        *(pytest.param(name, marks=[pytest.mark.slow, pytest.mark.full]) for name in ("daily", "large")),
    ],
)
def test_no_static_policy_attains_as_much_on_fewer_replica_hours(name):
    ours, *static = compare(Setup(GPU), SCENARIOS[name]).results
    assert all(each.equal_hours >= ours.replica_hours for each in static)


@pytest.mark.parametrize(("wanted", "expected"), [(0.5, 10), (0.9, 15), (1, 20), (1.01, None)])
def test_a_baseline_is_read_off_the_best_line_between_its_tunings(wanted, expected):
    attainment = np.array([1, 0.8, 0.85, 0.7, 1])
    hours = np.array([20, 10, 19, 12, 30])
    assert hours_at(wanted, attainment, hours) == pytest.approx(expected)


def test_a_tenfold_burst_is_met_in_one_step():
    operator = OperatorController(Setup(GPU), 60)
    run(Setup(GPU), SCENARIOS["burst"], operator)
    assert [time for time, change in operator.decisions if change.action == "ScaleUp"] == [610]


def test_a_collapse_falls_back_within_15_s_and_recovers_within_60_s():
    operator = OperatorController(Setup(GPU), 32)
    run(Setup(GPU), SCENARIOS["collapse"], operator)
    in_fallback = [time for time, k in operator.k_history if k == 0]
    assert 600 < in_fallback[0] <= 615
    assert 1800 <= in_fallback[-1] < 1860
    assert in_fallback == [time for time, _ in operator.k_history if in_fallback[0] <= time <= in_fallback[-1]]


@pytest.mark.full
@pytest.mark.parametrize("slo", [(0.15, 0.02), (1, 0.05)], ids=["tight", "loose"])
@pytest.mark.parametrize(
    "rate", [500, *(pytest.param(rate, marks=[pytest.mark.slow, pytest.mark.full]) for rate in (20, 100, 250))]
)
def test_steady_traffic_leaves_ten_minutes_between_changes_but_for_one_search_for_the_limit(rate, slo):
    setup = Setup(GPU, *slo)
    operator = OperatorController(setup, 60)
    record = run(setup, Scenario("", 3 * 3600, lambda _: rate), operator)
    times = [time for time, _ in operator.decisions if time > 0]
    hasty = [later for earlier, later in pairwise(times) if later - earlier < 600]
    assert not hasty or hasty[-1] - hasty[0] < 900
    assert sum(time > 0 and change.action == "ScaleUp" for time, change in operator.decisions) <= 1
    assert record.attainment > 0.98


def test_the_command_prints_a_table_and_writes_its_files(tmp_path):
    plot = tmp_path / "plot.svg"
    data = tmp_path / "data.json"
    result = CliRunner().invoke(app, ["simulate", "Burst", "--decisions", f"--plot={plot}", f"--json={data}"])
    assert result.exit_code == 0, result.output
    for each in json.loads(data.read_text())["burst"]["results"]:
        assert f"{each['replica_hours']:.1f}" in result.output
        assert each["policy"] in ElementTree.parse(plot).getroot().itertext()
    assert "ScaleUp" in result.output


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["weekly"], "weekly"),
        (["--startup=soon"], "soon"),
        (["--time-to-first-token=0ms"], "0ms"),
        (["--plot=plot.txt"], ".svg"),
        (["--json=/no/such/folder/data.json"], "cannot write"),
    ],
)
def test_bad_input_is_named_before_anything_runs(arguments, named):
    result = CliRunner().invoke(app, ["simulate", *arguments])
    assert result.exit_code in (1, 2)
    assert named in result.output
    assert "Replica-hours" not in result.output
