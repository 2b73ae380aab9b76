"""How many replicas the load asks for at this moment. `scale.py` adds the delays and the bounds."""

import math
from dataclasses import dataclass
from statistics import fmean, median_low

from specfleet_api.resource import Autoscaling, Spec
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.state import ScaleState, TrafficStats
from specfleet_operator.policy.traffic import (
    backlog_growing,
    backlog_shrinking,
    objectives,
    offered_tokens_per_s,
    slo_ratio,
    tokens_per_replica_s,
)
from specfleet_operator.runtimes.reading import ReplicaLoad

GROW_ABOVE = 1.05
"""Replicas are added when the load on each is above this, where 1 is what a replica should carry."""
SHRINK_BELOW = 0.9
"""Replicas are removed if the load on each of those left would stay under this."""
MAX_DEMAND = 4
"""The most that one replica's load counts. A queue grows while an overload lasts, so its length overstates the need."""
HEADROOM = 1.25
"""A burst gets this many times the replicas that its arrivals need, so that its backlog clears."""
SLO_AT_RISK = 0.95
"""Replicas are added above this SLO ratio: the 99th percentile over its objective."""
SLO_AIM = 0.85
"""The SLO ratio to aim for. Replicas are removed under it."""
UP_STEP = 0.7
"""The share of replicas to add is UP_STEP * (SLO ratio - SLO_AIM). It is under 1, since latency falls steeply."""
DOWN_STEP = 0.35
"""The share of replicas to remove is DOWN_STEP * (SLO_AIM - SLO ratio). Near saturation, latency rises steeply."""
MAX_SLO_RATIO = 1.5
"""A higher SLO ratio adds no more replicas than this one does."""
SLO_SLACK = 0.6
"""Under this SLO ratio, a fleet so small that DOWN_STEP rounds to none may try one replica fewer."""
SLO_BATCH_SHARE = 0.75
"""The share of `maxSequences` to fill under an SLO. A queue breaks it, so the rest must last while pods load."""
SAFE_SHARE = 0.96
"""No replica is removed if the rest would have to make more than this share of the throughput that last added some."""


@dataclass(frozen=True)
class Demand:
    """The fleet's load, in replicas: 1 is what one replica should carry."""

    total: float
    median: float
    pods: int
    """The ready pods that report their load."""
    unmeasured_pods: int
    """The ready pods that do not."""
    requests: int
    """Running and waiting."""
    slo_ratio: float | None
    """The worst 99th percentile over its objective."""
    summary: str
    """The figures in words, for a decision's reason."""

    @property
    def at_risk(self) -> bool:
        return self.slo_ratio is not None and self.slo_ratio > SLO_AT_RISK


def measure_demand(spec: Spec, autoscaling: Autoscaling, observed: Observation, traffic: TrafficStats) -> Demand | None:
    """Returns None if no ready pod reports its load."""
    batch_target = spec.batching.max_sequences * (SLO_BATCH_SHARE if objectives(spec) else 1)

    def demand_of(load: ReplicaLoad) -> float:
        """The most pressing of KV usage, the queue and the batch size, each over what it should be."""
        by_kv = load.kv_usage / autoscaling.kv_usage_target
        by_queue = (load.running + load.waiting) / max(load.running, 1) if load.waiting else 0
        by_batch = load.running / batch_target
        return min(MAX_DEMAND, max(by_kv, by_queue, by_batch))

    loads = [pod.reading.load for pod in observed.ready if pod.reading.load]
    if not loads:
        return None
    running = sum(load.running for load in loads)
    waiting = sum(load.waiting for load in loads)
    demands = [demand_of(load) for load in loads]
    summary = (
        f"KV usage {fmean(load.kv_usage for load in loads):.2f} (target {autoscaling.kv_usage_target:g}),"
        f" {running} running and {waiting} waiting"
    )
    if backlog_growing(traffic) and traffic.seconds:
        arrived_per_s = traffic.arrived / traffic.seconds
        finished_per_s = traffic.finished / traffic.seconds
        summary += f", {arrived_per_s:.0f} arriving and {finished_per_s:.0f} ending a second"
    ratio, slo_text = slo_ratio(spec, traffic) or (None, "")
    if slo_text:
        summary += f", {slo_text}"
    return Demand(
        total=sum(demands),
        median=median_low(demands),
        pods=len(loads),
        unmeasured_pods=len(observed.ready) - len(loads),
        requests=running + waiting,
        slo_ratio=ratio,
        summary=summary,
    )


def scale_up_target(demand: Demand, traffic: TrafficStats, replicas: int, loading: bool) -> int:
    """The count to grow to, if it is above `replicas`. `loading` says that new pods are already on their way."""
    if backlog_shrinking(traffic):
        return 0
    # More pods cannot help while half of those here have room, nor once each request has its own.
    by_load = math.ceil(demand.total / GROW_ABOVE) if demand.median >= 0.5 else 0
    by_slo = 0
    if demand.slo_ratio and demand.at_risk:
        step = UP_STEP * (min(demand.slo_ratio, MAX_SLO_RATIO) - SLO_AIM)
        by_slo = min(math.ceil(demand.pods * (1 + step)), demand.requests)
    needed = max(by_load, by_slo)
    if needed <= demand.pods:
        return 0
    per_replica = tokens_per_replica_s(traffic)
    offered = offered_tokens_per_s(traffic)
    if not (backlog_growing(traffic) and per_replica and offered):
        return 0 if loading else needed + demand.unmeasured_pods
    # Unlike a queue, arrivals do not grow while new pods load. They measure an overload of any size, once.
    # If replies have grown longer they understate it, but it is never less than the pods that are here.
    by_arrivals = math.ceil(HEADROOM * max(offered / per_replica, demand.pods))
    by_arrivals = min(by_arrivals, demand.requests) + demand.unmeasured_pods
    if loading:
        return by_arrivals if by_arrivals > HEADROOM * replicas else 0
    return max(by_arrivals, by_load + demand.unmeasured_pods)


def scale_down_target(spec: Spec, demand: Demand, traffic: TrafficStats, scale: ScaleState) -> int:
    """The count to shrink to, if it is below the present one."""
    by_load = math.ceil(demand.total / SHRINK_BELOW)
    if not objectives(spec):
        return by_load
    by_slo = demand.pods
    per_replica = tokens_per_replica_s(traffic)
    if demand.slo_ratio is not None and demand.slo_ratio < SLO_AIM and per_replica:
        served = per_replica * demand.pods
        by_slo = round(demand.pods * (1 - DOWN_STEP * (SLO_AIM - demand.slo_ratio)))
        if demand.slo_ratio < SLO_SLACK:
            by_slo = min(by_slo, demand.pods - 1)
        # What has been learnt allows a larger step down to a throughput that was fine, and none to one that was not.
        if scale.capacity.proven:
            wanted = max(served, offered_tokens_per_s(traffic) or 0)
            by_slo = min(by_slo, math.ceil(wanted / scale.capacity.proven))
        if scale.overload_tokens_per_s:
            by_slo = max(by_slo, math.ceil(served / (SAFE_SHARE * scale.overload_tokens_per_s)))
    elif demand.at_risk:
        by_slo = max(by_slo, scale.replicas or 0)
    return max(by_load, min(by_slo, demand.requests))
