"""Runs a scenario under the operator, and under the static policies that do best with hindsight."""

from dataclasses import dataclass

import numpy as np

from specfleet_cli.simulate.fleet import RunResult, Setup, run
from specfleet_cli.simulate.hpa import Hpa, tunings
from specfleet_cli.simulate.operator import OperatorController
from specfleet_cli.simulate.replica import Array
from specfleet_cli.simulate.scenarios import Scenario
from specfleet_operator.policy.state import Change


@dataclass(frozen=True)
class Result:
    """How one policy did in one scenario. Its fields are the keys of the saved JSON."""

    policy: str
    tuning: str
    replica_hours: float
    attainment: float
    """The share of requests that met the SLO."""
    replicas: list[float]
    """The mean replicas in each sample."""
    attained: list[float]
    """The attainment in each sample."""
    equal_hours: float | None
    """The policy's replica-hours at the operator's attainment. None if no tuning attains as much."""


@dataclass(frozen=True)
class Comparison:
    """Every policy's result in one scenario, and what the operator did at each time."""

    scenario: Scenario
    results: list[Result]
    """The operator's is first."""
    k_history: list[tuple[float, int]]
    decisions: list[tuple[float, Change]]


def compare(setup: Setup, scenario: Scenario) -> Comparison:
    """Runs the operator and every static tuning. With and without a draft, it shows the one nearest in attainment."""
    operator = OperatorController(setup, scenario.max_replicas)
    ours = run(setup, scenario, operator)
    results = [_result(ours, 0, policy="specfleet", tuning="defaults", equal_hours=ours.replica_hours.item())]
    tried = tunings(setup.replica.max_sequences)
    # The series of thousands of fleets would fill the memory, so only those that are shown run again for theirs.
    grid = run(setup, scenario, Hpa(tried, scenario.max_replicas, setup.scale_down_delay_s), sample_s=scenario.seconds)
    shown = []
    equal_hours = []
    for speculates in (True, False):
        fleets = [index for index, tuning in enumerate(tried) if bool(tuning.k) == speculates]
        hours = grid.replica_hours[fleets]
        attainment = grid.attainment[fleets]
        best = _frontier(attainment, hours)
        nearest = best[abs(attainment[best] - ours.attainment).argmin()]
        shown.append(tried[fleets[nearest]])
        equal_hours.append(hours_at(ours.attainment.item(), attainment, hours))
    static = run(setup, scenario, Hpa(shown, scenario.max_replicas, setup.scale_down_delay_s))
    for fleet, policy in enumerate(("fixed K + HPA", "plain + HPA")):
        results.append(_result(static, fleet, policy=policy, tuning=str(shown[fleet]), equal_hours=equal_hours[fleet]))
    # Times before 0 are the warm-up.
    k_history = [(time_s, k) for time_s, k in operator.k_history if time_s >= 0]
    decisions = [(time_s, change) for time_s, change in operator.decisions if time_s >= 0]
    return Comparison(scenario, results, k_history, decisions)


def _frontier(attainment: Array, hours: Array) -> Array:
    """The Pareto frontier: the indices of the tunings that attain more than every cheaper one."""
    order = np.lexsort((-attainment, hours))
    return np.asarray(order[np.diff(np.maximum.accumulate(attainment[order]), prepend=-1) > 0])


def hours_at(wanted: float, attainment: Array, hours: Array) -> float | None:
    """The fewest replica-hours that attain `wanted`, with one tuning or on the line between any two."""
    frontier = _frontier(attainment, hours)
    over = frontier[attainment[frontier] >= wanted]
    under = frontier[attainment[frontier] < wanted, None]
    if not over.size:
        return None
    share = (wanted - attainment[under]) / (attainment[over] - attainment[under])
    return float(np.min(hours[under] + share * (hours[over] - hours[under]), initial=hours[over].min()))


def _result(result: RunResult, fleet: int, *, policy: str, tuning: str, equal_hours: float | None) -> Result:
    return Result(
        policy=policy,
        tuning=tuning,
        replica_hours=result.replica_hours.item(fleet),
        attainment=result.attainment.item(fleet),
        replicas=result.replicas[:, fleet].tolist(),
        attained=result.attained[:, fleet].tolist(),
        equal_hours=equal_hours,
    )
