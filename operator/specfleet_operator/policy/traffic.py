"""Pools the replicas' requests into smoothed rates and latency percentiles."""

import math
from collections import defaultdict
from statistics import fmean

from specfleet_api.resource import Spec
from specfleet_api.util.duration import latency_s
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy.acceptance import decay
from specfleet_operator.policy.state import TrafficStats
from specfleet_operator.runtimes.reading import Histogram

HALF_LIFE_S = 4
"""The half-life of the counts of requests and tokens."""
LENGTH_HALF_LIFE_S = 300
"""The half-life of the counts that give the usual length of a reply."""
LATENCY_HALF_LIFE_S = 10
"""The half-life of the latency histograms, when they have enough samples."""
LATENCY_SAMPLES = 300
"""With fewer samples than this, they decay more slowly."""
LONGEST_LATENCY_HALF_LIFE_S = 60
"""Their half-life then rises at most to this."""
MIN_SAMPLES = 10
"""Fewer give no percentile. Decay leaves twice as many, however seldom requests end."""
TAIL = 0.01
"""The share of requests beyond the 99th percentile."""

_NAMES = {"first_token": "time to first token", "per_token": "time per output token"}


def objectives(spec: Spec) -> dict[str, float]:
    """The latencies in seconds that autoscaling is to keep, by the name of their histogram in `Traffic`."""
    if not (spec.slo and spec.autoscaling):
        return {}
    given = {"first_token": spec.slo.time_to_first_token, "per_token": spec.slo.time_per_output_token}
    return {name: latency_s(latency) for name, latency in given.items() if latency}


def unmeasured(spec: Spec, pod: Pod) -> list[str]:
    """The objectives for which a pod that has been scraped twice gives no histogram."""
    lacking = [name for name in objectives(spec) if not getattr(pod.reading.traffic, name, None)]
    return [f"histogram of the {_NAMES[name]}" for name in lacking if pod.reading.work]


def update_traffic(spec: Spec, observed: Observation, stats: TrafficStats, now: float) -> TrafficStats:
    """Adds this pass's traffic to the decayed older counts. Only autoscaling needs them."""
    reports = [pod.reading.traffic for pod in observed.ready if pod.reading.traffic]
    loads = [pod.reading.load for pod in observed.ready if pod.reading.load]
    busy = any(load.running or load.waiting for load in loads) or any(report.tokens for report in reports)
    if not (spec.autoscaling and reports and busy):
        return TrafficStats()
    finished = sum(report.finished for report in reports)
    tokens = sum(report.tokens for report in reports)
    fresh = TrafficStats(arrived=sum(report.arrived for report in reports), finished=finished)
    elapsed_s = now - stats.at
    # What happened before new replicas came says nothing of this fleet.
    same_fleet = len(reports) <= stats.pods
    # An overload that is plain from one pass is sized by that pass, and not by the calm before it.
    kept = decay(elapsed_s, HALF_LIFE_S) if same_fleet and not backlog_growing(fresh) else 0
    long_kept = decay(elapsed_s, LENGTH_HALF_LIFE_S)
    updated = TrafficStats(
        at=now,
        pods=len(reports),
        seconds=kept * stats.seconds + fmean(report.seconds for report in reports),
        pod_seconds=kept * stats.pod_seconds + sum(report.seconds for report in reports),
        arrived=kept * stats.arrived + fresh.arrived,
        finished=kept * stats.finished + finished,
        tokens=kept * stats.tokens + tokens,
        long_finished=long_kept * stats.long_finished + finished,
        long_tokens=long_kept * stats.long_tokens + tokens,
    )
    # The latencies of a backlog that is clearing say nothing of what comes after it.
    older = stats.latencies if same_fleet and not backlog_shrinking(updated) else {}
    latencies = {
        name: _pooled(older.get(name, {}), [getattr(report, name) for report in reports], elapsed_s)
        for name in objectives(spec)
    }
    return updated.replace(latencies=latencies)


def _pooled(older: dict[str, float], histograms: list[Histogram], elapsed_s: float) -> dict[str, float]:
    """Adds the pods' new histograms to the decayed older buckets."""
    fresh: dict[tuple[float, float], float] = defaultdict(float)
    for histogram in histograms:
        for low, (high, count) in zip([0, *histogram], histogram.items(), strict=False):
            if count:
                fresh[low, high] += count

    new = sum(fresh.values())
    old = sum(older.values()) or 1
    # Keep enough for LATENCY_SAMPLES, as far as the two half-lives allow, and in any case enough for a percentile.
    kept = max(decay(elapsed_s, LATENCY_HALF_LIFE_S), (LATENCY_SAMPLES - new) / old)
    kept = min(kept, decay(elapsed_s, LONGEST_LATENCY_HALF_LIFE_S))
    kept = max(kept, min(1, (2 * MIN_SAMPLES - new) / old))
    pooled = defaultdict(float, {bounds: kept * count for bounds, count in older.items()})
    for (low, high), count in fresh.items():
        pooled[f"{low:g}:{high:g}"] += count
    return {bounds: round(count, 2) for bounds, count in pooled.items() if count >= 0.1}


def p99_s(buckets: dict[str, float]) -> float | None:
    """The 99th percentile. One slow request alone never sets it, however few there are."""
    total = sum(buckets.values())
    if total < MIN_SAMPLES:
        return None
    tail = max(TAIL * total, 1.5)
    rising = sorted(((*map(float, bounds.split(":")), count) for bounds, count in buckets.items()), key=lambda b: b[1])
    beyond = total  # the requests above the lower bound of this bucket
    for low, high, count in rising:
        if beyond - count < tail:
            # A tail falls off by factors, so the interpolation is in log(requests beyond).
            # A straight line would put the percentile at the top of any busy bucket.
            share = math.log(beyond / tail) / math.log(beyond / max(beyond - count, tail / 100))
            return low if math.isinf(high) else low + share * (high - low)
        beyond -= count
    return None


def slo_ratio(spec: Spec, stats: TrafficStats) -> tuple[float, str] | None:
    """The worst 99th percentile over its objective, and the same in words. Above 1, the SLO is missed."""
    ratios = []
    for name, objective_s in objectives(spec).items():
        tail_s = p99_s(stats.latencies.get(name, {}))
        if tail_s is not None:
            text = f"p99 {_NAMES[name]} {1000 * tail_s:.0f} ms (SLO {1000 * objective_s:g} ms)"
            ratios.append((tail_s / objective_s, text))
    return max(ratios, default=None)


def _noise(stats: TrafficStats) -> float:
    """Three standard errors of the arrivals, and never under 3% of them."""
    return max(3 * math.sqrt(stats.arrived + 1), 0.03 * stats.arrived)


def backlog_shrinking(stats: TrafficStats) -> bool:
    """Whether more requests end than arrive, beyond noise."""
    return stats.finished - stats.arrived > _noise(stats)


def backlog_growing(stats: TrafficStats) -> bool:
    """Whether more requests arrive than end, beyond noise."""
    return stats.arrived - stats.finished > _noise(stats)


def tokens_per_replica_s(stats: TrafficStats) -> float | None:
    """The tokens a second that one replica makes."""
    return stats.tokens / stats.pod_seconds if stats.tokens and stats.pod_seconds else None


def offered_tokens_per_s(stats: TrafficStats) -> float | None:
    """The tokens a second that arriving requests will ask of all replicas."""
    if stats.long_finished < MIN_SAMPLES or not stats.seconds:
        return None
    return stats.arrived / stats.seconds * stats.long_tokens / stats.long_finished
