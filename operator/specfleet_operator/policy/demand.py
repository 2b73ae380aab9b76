"""How many replicas the load asks for, at this moment."""

import math
from dataclasses import dataclass
from statistics import fmean, median_low

from specfleet_api.resource import Autoscaling, Spec
from specfleet_operator.observe.snapshot import Observation, ReplicaLoad
from specfleet_operator.policy.state import Scale, TrafficStats
from specfleet_operator.policy.traffic import draining, filling, objectives, offered, served, strain

GROW_ABOVE = 1.05
SHRINK_BELOW = 0.9
"""Replicas are added above the first load for each, and removed if those left would stay under the second."""
MAX_DEMAND = 4
"""A queue grows for as long as an overload lasts, so its length overstates the replicas that it needs."""
HEADROOM = 1.25
"""Over the arrivals of a burst, so that its backlog clears."""
AT_RISK, AIM = 0.95, 0.85
"""Of an objective. Replicas are added above the first, and removed under the second."""
UP_STEP, DOWN_STEP = 0.7, 0.35
"""The share of replicas to add or remove for each share of the objective. Near saturation, latency is steep."""
MAX_STRAIN = 1.5
SLACK = 0.6
"""Under this share of the objective, a fleet too small for that rule may try one replica fewer."""
SLO_PLACES = 0.75
"""The share of `maxSequences` to fill under an SLO. A queue breaks it, so the rest must last while pods load."""
SAFE_SHARE = 0.96
"""Of the throughput that last added replicas. No replica is removed if the rest would have to make more."""


@dataclass(frozen=True)
class Demand:
    """Load in replicas: 1 is what one replica should carry."""

    total: float
    typical: float
    pods: int
    blind: int
    """Ready pods that report no load, and are not among `pods`."""
    requests: int
    strain: float | None
    """The worst 99th percentile over its objective."""
    summary: str

    @property
    def at_risk(self) -> bool:
        return self.strain is not None and self.strain > AT_RISK


def measure(spec: Spec, autoscaling: Autoscaling, seen: Observation, flow: TrafficStats) -> Demand | None:
    places = spec.batching.max_sequences * (SLO_PLACES if objectives(spec) else 1)

    def of(load: ReplicaLoad) -> float:
        queue = (load.running + load.waiting) / max(load.running, 1) if load.waiting else 0
        slots = load.running / places
        return min(MAX_DEMAND, max(load.kv_usage / autoscaling.kv_usage_target, queue, slots))

    loads = [pod.reading.load for pod in seen.ready if pod.reading.load]
    if not loads:
        return None
    running, waiting, each = sum(x.running for x in loads), sum(x.waiting for x in loads), list(map(of, loads))
    summary = (
        f"KV usage {fmean(load.kv_usage for load in loads):.2f} (target {autoscaling.kv_usage_target:g}),"
        f" {running} running and {waiting} waiting"
    )
    if filling(flow) and flow.seconds:
        summary += (
            f", {flow.arrived / flow.seconds:.0f} arriving and {flow.finished / flow.seconds:.0f} ending a second"
        )
    share, words = strain(spec, flow) or (None, "")
    summary += f", {words}" if words else ""
    return Demand(
        sum(each), median_low(each), len(loads), len(seen.ready) - len(loads), running + waiting, share, summary
    )


def at_least(demand: Demand, flow: TrafficStats, replicas: int, loading: bool) -> int:
    """The count to grow to, if it is above `replicas`."""
    if draining(flow):
        return 0
    # More pods cannot help while half of those here have room, nor once each request has its own.
    by_load = math.ceil(demand.total / GROW_ABOVE) if demand.typical >= 0.5 else 0
    by_slo = 0
    if demand.strain and demand.at_risk:
        step = UP_STEP * (min(demand.strain, MAX_STRAIN) - AIM)
        by_slo = min(math.ceil(demand.pods * (1 + step)), demand.requests)
    needed, rate, asked = max(by_load, by_slo), served(flow), offered(flow)
    if needed <= demand.pods:
        return 0
    if not (filling(flow) and rate and asked):
        return 0 if loading else needed + demand.blind
    # Unlike a queue, arrivals do not grow while new pods load. They measure an overload of any size, once.
    # If replies have grown longer they understate it, but it is never less than the pods that are here.
    by_arrivals = min(math.ceil(HEADROOM * max(asked / rate, demand.pods)), demand.requests) + demand.blind
    if loading:
        return by_arrivals if by_arrivals > HEADROOM * replicas else 0
    return max(by_arrivals, by_load + demand.blind)


def at_most(spec: Spec, demand: Demand, flow: TrafficStats, scale: Scale) -> int:
    """The count to shrink to, if it is below the present one."""
    by_load = math.ceil(demand.total / SHRINK_BELOW)
    if not objectives(spec):
        return by_load
    by_slo, rate = demand.pods, served(flow)
    if demand.strain is not None and demand.strain < AIM and rate:
        tokens = max(rate * demand.pods, offered(flow) or 0)
        by_slo = round(demand.pods * (1 - DOWN_STEP * (AIM - demand.strain)))
        if demand.strain < SLACK:
            by_slo = min(by_slo, demand.pods - 1)
        if proven := scale.capacity.proven:
            by_slo = min(by_slo, math.ceil(tokens / proven))
        if strained := scale.strained:
            by_slo = max(by_slo, math.ceil(rate * demand.pods / (SAFE_SHARE * strained)))
    elif demand.at_risk:
        by_slo = max(by_slo, scale.replicas or 0)
    return max(by_load, min(by_slo, demand.requests))
