"""Pools what the replicas measured into smoothed rates."""

import math
from statistics import fmean

from specfleet_api.resource import Spec
from specfleet_operator.observation import Observation, digest
from specfleet_operator.policy.state import Evidence

HALF_LIFE_S = 4
MIN_TRIALS = 64
"""Nothing is decided on fewer, and fading never leaves fewer: light traffic gets a longer memory, not a noisier one."""


def gather(spec: Spec, seen: Observation, evidence: Evidence, now: float) -> Evidence:
    models = digest([spec.target.model, spec.target.revision, spec.draft and spec.draft.to_manifest()])
    if models != evidence.models:
        evidence = Evidence(models=models)
    # A pod of an older template may run other models.
    work = [pod.reading.work for pod in seen.ready if pod.current and pod.reading.work]

    if trials := sum(w.trials for w in work):
        floor = (MIN_TRIALS - trials) / evidence.trials if evidence.trials else 0
        kept = min(1, max(_fade(now - evidence.tried_at), floor))
        hits = kept * evidence.hits + sum(w.hits for w in work)
        evidence = evidence.but(trials=round(kept * evidence.trials + trials, 3), hits=round(hits, 3), tried_at=now)
    if decode_s := sum(w.decode_s for w in work):
        kept = _fade(now - evidence.decoded_at)
        plain_s = kept * evidence.plain_s + sum(w.plain_s for w in work)
        evidence = evidence.but(decode_s=kept * evidence.decode_s + decode_s, plain_s=plain_s, decoded_at=now)
    return evidence


def _fade(elapsed_s: float) -> float:
    return math.pow(0.5, max(0, elapsed_s) / HALF_LIFE_S)


def acceptance(evidence: Evidence) -> float | None:
    # A scrape can fall between the updates of the two counters.
    return min(1, evidence.hits / evidence.trials) if evidence.trials >= MIN_TRIALS else None


def uncertainty(rate: float, trials: float) -> float:
    """Two standard errors."""
    return 2 * math.sqrt(rate * (1 - rate) / trials)


def measured_speedup(evidence: Evidence) -> float | None:
    return evidence.plain_s / evidence.decode_s if evidence.decode_s else None


def level_cost(seen: Observation) -> float | None:
    costs = [pod.reading.level_cost for pod in seen.ready if pod.current and pod.reading.level_cost is not None]
    return fmean(costs) if costs else None
