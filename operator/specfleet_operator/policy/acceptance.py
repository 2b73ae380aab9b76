"""Pools the replicas' speculation counts into a smoothed acceptance rate and speed-up."""

import math
from itertools import zip_longest
from statistics import fmean

from specfleet_api.policy import Policy
from specfleet_api.resource import RuntimeName, Spec
from specfleet_operator.kube.manifests import digest
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.state import AcceptanceStats, Trend
from specfleet_operator.runtimes.base import Capability
from specfleet_operator.runtimes.registry import RUNTIMES

HALF_LIFE_S = 4
"""The half-life of the counts in `AcceptanceStats`."""
MIN_TRIALS = 64
"""Nothing is decided on fewer, and decay never leaves fewer: light traffic gets a longer memory, not a noisier one."""
COLLAPSE_DROP = 0.5
"""A fall in acceptance this large is new traffic and not noise, so the older counts are dropped."""
COLLAPSE_TRIALS = 16
"""The fewest new trials that can show such a fall. Where trials are sparse, so few may also decide a fallback."""
TREND_HALF_LIFE_S = 20
"""The half-life of the counts in `Trend`."""
TREND_TRIALS = 400
"""Decay leaves the trend this many trials, which span several replies."""
_LEAST_DECODE_S = 1e-9
"""No step is shorter, and a ratio over less could overflow."""


def update_acceptance(
    spec: Spec, observed: Observation, stats: AcceptanceStats, *, in_fallback: bool, now: float
) -> AcceptanceStats:
    """Adds this pass's counts to the decayed older ones. A new target, draft or runtime starts from none."""
    draft = spec.draft and spec.draft.alone.to_manifest()
    runtime = [] if spec.runtime is RuntimeName.SPECFLEET else [spec.runtime]  # stored digests leave the default out
    models = digest([spec.target.model, spec.target.revision, draft, *runtime])
    if models != stats.models:
        stats = AcceptanceStats(models=models)
    counts = [pod.reading.work for pod in observed.drafting if pod.reading.work]

    trials = sum(each.trials for each in counts)
    if trials:
        hits = sum(each.hits for each in counts)
        revived = in_fallback and not _has_sparse_trials(spec) and _has_revived(stats, trials, hits)
        kept = 0 if revived else _share_of_old_trials(stats, trials, hits, now)
        stats = stats.replace(
            trials=round(kept * stats.trials + trials, 3), hits=round(kept * stats.hits + hits, 3), tried_at=now
        )
        if _has_sparse_trials(spec):
            stats = stats.replace(streak_trials=stats.streak_trials + trials, streak_hits=stats.streak_hits + hits)
            stats = _judge_streak(spec, stats, in_fallback)
    decode_s = sum(each.decode_s for each in counts)
    if decode_s:
        kept = decay(now - stats.decoded_at)
        plain_s = kept * stats.plain_s + sum(each.plain_s for each in counts)
        stats = stats.replace(decode_s=kept * stats.decode_s + decode_s, plain_s=plain_s, decoded_at=now)
    return stats


def _has_sparse_trials(spec: Spec) -> bool:
    return Capability.DENSE_TRIALS not in RUNTIMES[spec.runtime].capabilities


def _judge_streak(spec: Spec, stats: AcceptanceStats, in_fallback: bool) -> AcceptanceStats:
    """Lets the latest trials replace the older ones once they clearly lie on the other side of `fallbackBelow`.

    This is a CUSUM test. At a few trials a pass, the older ones would otherwise take minutes to be outweighed.
    """
    threshold = spec.speculation.fallback_below
    side = 1 if in_fallback else -1
    lead = side * (stats.streak_hits / stats.streak_trials - threshold)
    rate = decisive_rate(spec, stats)
    ended = stats.replace(streak_trials=0, streak_hits=0)
    if lead <= uncertainty(threshold, MIN_TRIALS) or (rate is not None and side * (rate - threshold) > 0):
        return ended
    if stats.streak_trials >= COLLAPSE_TRIALS and lead > uncertainty(threshold, stats.streak_trials):
        return ended.replace(trials=stats.streak_trials, hits=stats.streak_hits)
    return stats


def _has_revived(stats: AcceptanceStats, trials: float, hits: float) -> bool:
    """Whether the new trials undo a collapse. An engine left alone would draft again after this one probe."""
    return trials >= COLLAPSE_TRIALS and stats.trials > 0 and hits / trials >= stats.hits / stats.trials + COLLAPSE_DROP


def _share_of_old_trials(stats: AcceptanceStats, trials: float, hits: float, now: float) -> float:
    """The weight that the stored trials keep beside `trials` new ones."""
    # After a collapse, a fresh sample fills sooner than the old one would decay.
    if COLLAPSE_TRIALS <= trials < MIN_TRIALS and hits / trials <= (acceptance_rate(stats) or 0) - COLLAPSE_DROP:
        return 0
    kept = decay(now - stats.tried_at)
    # Engines stop drafting when acceptance collapses, and the many trials from before must not drown the few since.
    # So the old ones weigh no more than at a steady rate of trials: kept + kept^2 + ... = kept / (1 - kept) passes.
    if kept < 1 and stats.trials:
        kept = min(kept, trials * kept / (1 - kept) / stats.trials)
    floor = (MIN_TRIALS - trials) / stats.trials if stats.trials else 0
    return min(1, max(kept, floor))


def update_trend(observed: Observation, trend: Trend, k: int, now: float) -> Trend:
    """Adds the counts of the pods that run at `k`. Counts and speed-up depend on K, so a new K starts from none."""
    if k != trend.k:
        trend = Trend(k=k)
    readings = [pod.reading for pod in observed.drafting if (pod.reading.policy or Policy(k=k)).k == k]
    counts = [reading.work for reading in readings if reading.work]
    trials = sum(each.trials for each in counts)
    decode_s = sum(each.decode_s for each in counts)
    if not k or not (trials or decode_s):
        return trend
    decayed = decay(now - trend.at, TREND_HALF_LIFE_S)
    floor = (TREND_TRIALS - trials) / trend.trials if trend.trials else 0
    kept = min(1, max(decayed, floor))
    levels = trend.levels
    new_levels = [reading.levels[:k] for reading in readings if reading.levels]
    if new_levels:
        old_levels = [kept * count for count in levels or [0] * k]
        levels = tuple(round(sum(level), 2) for level in zip_longest(old_levels, *new_levels, fillvalue=0))
    return Trend(
        k=k,
        trials=round(kept * trend.trials + trials, 3),
        hits=round(kept * trend.hits + sum(each.hits for each in counts), 3),
        levels=levels,
        decode_s=decayed * trend.decode_s + decode_s,
        plain_s=decayed * trend.plain_s + sum(each.plain_s for each in counts),
        at=now,
    )


def decay(elapsed_s: float, half_life_s: float = HALF_LIFE_S) -> float:
    """The weight left to a count of this age: 0.5 ^ (elapsed_s / half_life_s)."""
    return math.pow(0.5, max(0, elapsed_s) / half_life_s)


def acceptance_rate(stats: AcceptanceStats | Trend) -> float | None:
    """How often the draft's first choice was right: hits / trials. None on too few trials."""
    # A scrape can fall between the updates of the two counters, so the ratio is capped.
    return min(1, stats.hits / stats.trials) if stats.trials >= MIN_TRIALS else None


def decisive_rate(spec: Spec, stats: AcceptanceStats) -> float | None:
    """The acceptance rate. Where trials are sparse, a small sample counts too if it is clear of `fallbackBelow`."""
    if not (_has_sparse_trials(spec) and COLLAPSE_TRIALS <= stats.trials < MIN_TRIALS):
        return acceptance_rate(stats)
    threshold = spec.speculation.fallback_below
    rate = min(1, stats.hits / stats.trials)
    return rate if abs(rate - threshold) > uncertainty(threshold, stats.trials) else None


def uncertainty(rate: float, trials: float) -> float:
    """Two standard errors of a rate that was measured on so many trials."""
    return 2 * math.sqrt(rate * (1 - rate) / trials)


def measured_speedup(stats: AcceptanceStats | Trend) -> float | None:
    """The time that plain decoding would have taken, over the time that decoding took."""
    return stats.plain_s / stats.decode_s if stats.decode_s >= _LEAST_DECODE_S else None


def level_cost(observed: Observation) -> float | None:
    """The mean, over the drafting pods, of what one more draft level adds to a step as a share of a plain step."""
    costs = [pod.reading.level_cost for pod in observed.drafting if pod.reading.level_cost is not None]
    return fmean(costs) if costs else None


def kv_usage(observed: Observation) -> float | None:
    """The mean share of the KV pool in use, over the ready pods."""
    usage = [pod.reading.load.kv_usage for pod in observed.ready if pod.reading.load]
    return fmean(usage) if usage else None
