"""Pools what the replicas measured into smoothed rates."""

import math
from itertools import zip_longest
from statistics import fmean

from specfleet_api.policy import Policy
from specfleet_api.resource import Spec
from specfleet_operator.observe.snapshot import Observation, digest
from specfleet_operator.policy.state import AcceptanceStats, Trend

HALF_LIFE_S = 4
MIN_TRIALS = 64
"""Nothing is decided on fewer, and fading never leaves fewer: light traffic gets a longer memory, not a noisier one."""
COLLAPSE_TRIALS, COLLAPSE_DROP = 16, 0.5
"""Such a fall is new traffic and not noise. A fresh sample then fills sooner than the old one would fade."""
TREND_HALF_LIFE_S = 20
TREND_TRIALS = 400
"""Fading leaves the trend this many, which span several replies."""


def gather(spec: Spec, seen: Observation, evidence: AcceptanceStats, now: float) -> AcceptanceStats:
    draft = spec.draft and spec.draft.model_copy(update={"pool": None}).to_manifest()
    models = digest([spec.target.model, spec.target.revision, draft])
    if models != evidence.models:
        evidence = AcceptanceStats(models=models)
    # A pod of an older template may run other models.
    work = [pod.reading.work for pod in seen.ready if pod.current and pod.reading.work]

    if trials := sum(w.trials for w in work):
        floor = (MIN_TRIALS - trials) / evidence.trials if evidence.trials else 0
        faded = fade(now - evidence.tried_at)
        # Engines stop drafting when acceptance collapses. The many trials from before must not drown the few since.
        if faded < 1 and evidence.trials:
            faded = min(faded, trials * faded / (1 - faded) / evidence.trials)
        kept = min(1, max(faded, floor))
        hits, before = sum(w.hits for w in work), acceptance(evidence) or 0
        if COLLAPSE_TRIALS <= trials < MIN_TRIALS and hits / trials <= before - COLLAPSE_DROP:
            kept = 0
        hits += kept * evidence.hits
        evidence = evidence.but(trials=round(kept * evidence.trials + trials, 3), hits=round(hits, 3), tried_at=now)
    if decode_s := sum(w.decode_s for w in work):
        kept = fade(now - evidence.decoded_at)
        plain_s = kept * evidence.plain_s + sum(w.plain_s for w in work)
        evidence = evidence.but(decode_s=kept * evidence.decode_s + decode_s, plain_s=plain_s, decoded_at=now)
    return evidence


def follow_trend(seen: Observation, trend: Trend, k: int, now: float) -> Trend:
    """Counts stop at K, and the speed-up depends on it, so each K starts its own."""
    if k != trend.k:
        trend = Trend(k=k)
    readings = [pod.reading for pod in seen.ready if pod.current and (pod.reading.policy or Policy(k=k)).k == k]
    work = [reading.work for reading in readings if reading.work]
    trials, decode_s = sum(w.trials for w in work), sum(w.decode_s for w in work)
    if not k or not (trials or decode_s):
        return trend
    faded = fade(now - trend.at, TREND_HALF_LIFE_S)
    kept = min(1, max(faded, (TREND_TRIALS - trials) / trend.trials if trend.trials else 0))
    levels = trend.levels
    if counted := [reading.levels[:k] for reading in readings if reading.levels]:
        older = [kept * count for count in levels or [0] * k]
        levels = tuple(round(sum(counts), 2) for counts in zip_longest(older, *counted, fillvalue=0))
    return Trend(
        k=k,
        trials=round(kept * trend.trials + trials, 3),
        hits=round(kept * trend.hits + sum(w.hits for w in work), 3),
        levels=levels,
        decode_s=faded * trend.decode_s + decode_s,
        plain_s=faded * trend.plain_s + sum(w.plain_s for w in work),
        at=now,
    )


def fade(elapsed_s: float, half_life_s: float = HALF_LIFE_S) -> float:
    return math.pow(0.5, max(0, elapsed_s) / half_life_s)


def acceptance(evidence: AcceptanceStats | Trend) -> float | None:
    # A scrape can fall between the updates of the two counters.
    return min(1, evidence.hits / evidence.trials) if evidence.trials >= MIN_TRIALS else None


def uncertainty(rate: float, trials: float) -> float:
    """Two standard errors."""
    return 2 * math.sqrt(rate * (1 - rate) / trials)


def measured_speedup(evidence: AcceptanceStats | Trend) -> float | None:
    return evidence.plain_s / evidence.decode_s if evidence.decode_s else None


def level_cost(seen: Observation) -> float | None:
    costs = [pod.reading.level_cost for pod in seen.ready if pod.current and pod.reading.level_cost is not None]
    return fmean(costs) if costs else None


def kv_usage(seen: Observation) -> float | None:
    usage = [pod.reading.load.kv_usage for pod in seen.ready if pod.reading.load]
    return fmean(usage) if usage else None
