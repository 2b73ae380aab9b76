"""Pools the replicas' requests into rates and latencies."""

import math
from collections import defaultdict
from statistics import fmean

from specfleet_api.resource import Spec, latency_s
from specfleet_operator.observe.snapshot import Histogram, Observation, Pod
from specfleet_operator.policy.acceptance import fade
from specfleet_operator.policy.state import TrafficStats

HALF_LIFE_S = 4
LENGTH_HALF_LIFE_S = 300
LATENCY_HALF_LIVES_S = (10, 60)
LATENCY_SAMPLES = 300
"""With fewer, latencies fade more slowly, up to the longer half-life."""
MIN_SAMPLES = 10
"""Fewer give no percentile. Fading leaves twice as many, however seldom requests end."""
TAIL = 0.01

_NAMES = {"first_token": "time to first token", "per_token": "time per output token"}


def objectives(spec: Spec) -> dict[str, float]:
    """The seconds that autoscaling is to keep, by the name of their histogram in `Traffic`."""
    if not (spec.slo and spec.autoscaling):
        return {}
    given = {"first_token": spec.slo.time_to_first_token, "per_token": spec.slo.time_per_output_token}
    return {name: latency_s(latency) for name, latency in given.items() if latency}


def unmeasured(spec: Spec, pod: Pod) -> list[str]:
    """The objectives for which a pod that has been scraped twice gives no histogram."""
    lacking = [name for name in objectives(spec) if not getattr(pod.reading.traffic, name, None)]
    return [f"histogram of the {_NAMES[name]}" for name in lacking if pod.reading.work]


def follow(spec: Spec, seen: Observation, flow: TrafficStats, now: float) -> TrafficStats:
    traffic = [pod.reading.traffic for pod in seen.ready if pod.reading.traffic]
    busy = any(load.running or load.waiting for pod in seen.ready if (load := pod.reading.load))
    if not (spec.autoscaling and traffic and (busy or any(t.tokens for t in traffic))):
        return TrafficStats()
    finished, tokens = sum(t.finished for t in traffic), sum(t.tokens for t in traffic)
    fresh = TrafficStats(arrived=sum(t.arrived for t in traffic), finished=finished)
    # What happened before new replicas came says nothing of this fleet. Nor do the latencies of a backlog that clears.
    same_fleet = len(traffic) <= flow.pods
    # An overload that is plain from one pass is sized by that pass, and not by the calm before it.
    kept = fade(now - flow.at, HALF_LIFE_S) if same_fleet and not filling(fresh) else 0
    long_kept = fade(now - flow.at, LENGTH_HALF_LIFE_S)
    grown = TrafficStats(
        at=now,
        pods=len(traffic),
        seconds=kept * flow.seconds + fmean(t.seconds for t in traffic),
        pod_seconds=kept * flow.pod_seconds + sum(t.seconds for t in traffic),
        arrived=kept * flow.arrived + fresh.arrived,
        finished=kept * flow.finished + finished,
        tokens=kept * flow.tokens + tokens,
        long_finished=long_kept * flow.long_finished + finished,
        long_tokens=long_kept * flow.long_tokens + tokens,
    )
    older = flow.latencies if same_fleet and not draining(grown) else {}
    latencies = {
        name: _pooled(older.get(name, {}), [getattr(t, name) for t in traffic], now - flow.at)
        for name in objectives(spec)
    }
    return grown.but(latencies=latencies)


def _pooled(older: dict[str, float], histograms: list[Histogram], elapsed_s: float) -> dict[str, float]:
    fresh: dict[tuple[float, float], float] = defaultdict(float)
    for histogram in histograms:
        for low, (high, count) in zip([0, *histogram], histogram.items(), strict=False):
            if count:
                fresh[low, high] += count
    least, most = (fade(elapsed_s, half_life_s) for half_life_s in LATENCY_HALF_LIVES_S)
    new, old = sum(fresh.values()), sum(older.values()) or 1
    kept = max(min(most, max(least, (LATENCY_SAMPLES - new) / old)), min(1, (2 * MIN_SAMPLES - new) / old))
    pooled = defaultdict(float, {bounds: kept * count for bounds, count in older.items()})
    for (low, high), count in fresh.items():
        pooled[f"{low:g}:{high:g}"] += count
    return {bounds: round(count, 2) for bounds, count in pooled.items() if count >= 0.1}


def tail_s(buckets: dict[str, float]) -> float | None:
    """The 99th percentile. One slow request alone never sets it, however few there are."""
    total = beyond = sum(buckets.values())
    if total < MIN_SAMPLES:
        return None
    tail = max(TAIL * total, 1.5)
    rising = sorted(((*map(float, bounds.split(":")), count) for bounds, count in buckets.items()), key=lambda b: b[1])
    for low, high, count in rising:
        if beyond - count < tail:
            # A tail falls off by factors. A straight line would put the percentile at the top of any busy bucket.
            share = math.log(beyond / tail) / math.log(beyond / max(beyond - count, tail / 100))
            return low if math.isinf(high) else low + share * (high - low)
        beyond -= count
    return None


def strain(spec: Spec, flow: TrafficStats) -> tuple[float, str] | None:
    """The worst 99th percentile over its objective, and the same in words."""
    tails = [
        (tail / goal_s, f"p99 {_NAMES[name]} {1000 * tail:.0f} ms (SLO {1000 * goal_s:g} ms)")
        for name, goal_s in objectives(spec).items()
        if (tail := tail_s(flow.latencies.get(name, {}))) is not None
    ]
    return max(tails, default=None)


def _noise(flow: TrafficStats) -> float:
    """Three standard errors of the arrivals, and never under 3% of them."""
    return max(3 * math.sqrt(flow.arrived + 1), 0.03 * flow.arrived)


def draining(flow: TrafficStats) -> bool:
    return flow.finished - flow.arrived > _noise(flow)


def filling(flow: TrafficStats) -> bool:
    return flow.arrived - flow.finished > _noise(flow)


def served(flow: TrafficStats) -> float | None:
    """The tokens a second that one replica makes."""
    return flow.tokens / flow.pod_seconds if flow.tokens and flow.pod_seconds else None


def offered(flow: TrafficStats) -> float | None:
    """The tokens a second that arriving requests will ask of all replicas."""
    if flow.long_finished < MIN_SAMPLES or not flow.seconds:
        return None
    return flow.arrived / flow.seconds * flow.long_tokens / flow.long_finished
