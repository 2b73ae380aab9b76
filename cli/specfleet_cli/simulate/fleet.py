"""A fluid model of a fleet: equal replicas that share their requests evenly.

Many fleets run side by side on the same arrivals, so each array has the shape [fleets] unless it says otherwise.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Protocol

import numpy as np

from specfleet_cli.simulate.replica import Array, SimulatedReplica
from specfleet_cli.simulate.scenarios import WARM_UP_S, Scenario

STEP_S = 2.5
"""The simulation's time step."""
SAMPLE_S = 30
"""The time that one point of a series covers."""
MAX_QUEUE = 1024
"""The requests that may wait at one replica. Further ones are refused."""
FIRST_TOKEN_SPREAD = 0.4
"""The time to first token is log-normal about the fluid's, with this standard deviation."""
PER_TOKEN_SPREAD = 0.15
"""The same for the time per output token."""

# The normal distribution function as a table, which numpy can interpolate for many fleets at once.
_Z = np.linspace(-6, 6, 241)
_CDF = np.array([NormalDist().cdf(z) for z in _Z])


def share_within(limit_s: Array | float, median_s: Array | float, spread: float) -> Array:
    """The share of a log-normal latency that is under `limit_s`."""
    return np.asarray(np.interp(np.log(limit_s / median_s) / spread, _Z, _CDF, left=0, right=1))


@dataclass(frozen=True)
class Setup:
    """What every policy is given alike: the replica, the SLO, the delays and the seed."""

    replica: SimulatedReplica
    first_token_s: float = 0.15
    per_token_s: float = 0.02
    startup_s: float = 120
    scale_down_delay_s: int = 300
    seed: int = 0


@dataclass(frozen=True)
class Moment:
    """Every fleet at the end of one time step. The counts of requests are those of one ready replica."""

    now: float
    acceptance: float
    replicas: Array
    ready: Array
    k: Array
    running: Array
    waiting: Array
    arrived: Array
    finished: Array
    first_token_s: Array
    per_token_s: Array


class Controller(Protocol):
    """The policy under test. It chooses the draft depth and the replicas of `fleets` fleets."""

    fleets: int

    def engine(self, requests: Array, ready: Array, acceptance: float) -> tuple[Array, Array | float]:
        """The depth that a replica with so many requests drafts to, and the share of its time that is left to serve."""

    def replicas(self, moment: Moment) -> Array:
        """The replicas to ask for after this step."""


@dataclass(frozen=True)
class RunResult:
    """Each fleet's totals, and its series `replicas` and `attained`, of the shape [samples, fleets]."""

    replica_hours: Array
    attainment: Array
    """The share of requests that met both objectives. One that is refused meets neither."""
    replicas: Array
    attained: Array


def run(setup: Setup, scenario: Scenario, controller: Controller, sample_s: float = SAMPLE_S) -> RunResult:
    """Steps the controller's fleets through the warm-up and the scenario."""
    replica = setup.replica
    random = np.random.default_rng(setup.seed)
    replicas = np.full(controller.fleets, _first_count(setup, scenario))
    ready = replicas
    requests = np.zeros(controller.fleets)
    # The youngest pods stop first, so those ready are as many as the lowest count within one start-up.
    recent_counts = np.tile(replicas.astype(np.int16), (math.ceil(setup.startup_s / STEP_S) + 1, 1))  # [steps, fleets]
    steps_per_sample = round(sample_s / STEP_S)
    samples = math.ceil(scenario.seconds / sample_s)
    replica_steps = np.zeros((samples, controller.fleets))
    within_slo = np.zeros((samples, controller.fleets))
    arrived = np.zeros((samples, 1))

    for step in range(-round(WARM_UP_S / STEP_S), samples * steps_per_sample):
        now = step * STEP_S
        arrivals = random.poisson(scenario.rate(max(0, now)) * STEP_S)
        acceptance = scenario.acceptance(max(0, now))
        k, time_share = controller.engine(requests / ready, ready, acceptance)
        max_batch = replica.max_batch(k)
        batch = np.clip(requests / ready, 1, max_batch)
        per_token_s = replica.token_s(batch, k, acceptance) / time_share
        # The requests that one slot of a batch finishes in a step.
        turnover = STEP_S / replica.request_s(per_token_s, k)

        admitted = np.clip(ready * (max_batch + MAX_QUEUE) - requests, 0, arrivals)
        # An implicit Euler step, which is stable: finished = turnover * (the running requests that are left after it).
        finished = turnover * np.minimum((requests + admitted) / (1 + turnover), ready * max_batch)
        requests = requests + admitted - finished
        running = np.minimum(requests / ready, max_batch)
        waiting = requests / ready - running
        # A prompt waits for a slot, then for half an engine step, and is computed within the next.
        queue_s = waiting * STEP_S / (turnover * max_batch)
        first_token_s = queue_s + 1.5 * replica.step_s(batch, k) + replica.prefill_s(k)

        if step >= 0:
            sample = step // steps_per_sample
            first_in_time = share_within(setup.first_token_s, first_token_s, FIRST_TOKEN_SPREAD)
            rest_in_time = share_within(setup.per_token_s, per_token_s, PER_TOKEN_SPREAD)
            within_slo[sample] += admitted * first_in_time * rest_in_time
            arrived[sample] += arrivals
            replica_steps[sample] += replicas
        moment = Moment(
            now=now + STEP_S,
            acceptance=acceptance,
            replicas=replicas,
            ready=ready,
            k=k,
            running=running,
            waiting=waiting,
            arrived=arrivals / ready,
            finished=finished / ready,
            first_token_s=first_token_s,
            per_token_s=per_token_s,
        )
        replicas = controller.replicas(moment)
        recent_counts[step % len(recent_counts)] = replicas
        ready = recent_counts.min(axis=0).astype(float)
    return RunResult(
        replica_hours=replica_steps.sum(axis=0) * STEP_S / 3600,
        attainment=within_slo.sum(axis=0) / arrived.sum(),
        replicas=replica_steps / steps_per_sample,
        attained=within_slo / np.maximum(arrived, 1),
    )


def _first_count(setup: Setup, scenario: Scenario) -> int:
    """The replicas to start the warm-up with: enough for plain decoding with half-full batches."""
    replica = setup.replica
    k = np.zeros(1)
    batch = replica.max_batch(k) / 2
    each = batch / replica.request_s(replica.token_s(batch, k, 0), k)
    return min(math.ceil(scenario.rate(0) / each.item()), scenario.max_replicas)
