"""When the draft rests, and when it returns. Each rule gives the new memory and, if it is time to act, the reason."""

from specfleet_api.resource import Spec
from specfleet_operator.observe.snapshot import Observation, Reading
from specfleet_operator.policy.acceptance import (
    COLLAPSE_TRIALS,
    MIN_TRIALS,
    acceptance,
    kv_usage,
    measured_speedup,
    uncertainty,
)
from specfleet_operator.policy.demand import GROW_ABOVE
from specfleet_operator.policy.state import AcceptanceStats, FallbackState, KState

RECOVERY_MARGIN = 0.05
MIN_GAIN, MIN_PROMISE = 1.02, 1.05
"""A measured speed-up under the first is no gain. A predicted one must reach the second to bring the draft back."""
BETTER_PROMISE = 1.1
"""A prediction that has just proved wrong must grow by this factor before it is believed again."""
MIN_DECODE_S, FRESH_S = 5, 10
"""The speed-up counts if it rests on this much decoding, of which the last was this recent."""
KV_FULL, KV_ROOMY = 0.9, 0.7
MIN_GAIN_FOR_KV = 1.05
"""The engine calls in the draft's pages by itself, so a draft that still gains this much takes nothing from anyone."""
PATIENCE_S = {FallbackState.NO_GAIN: 30, FallbackState.KV: 8}
CALM_S = 10
"""How long a cause must be over. It doubles with each relapse."""
RETRY_S = 600
"""After this long in fallback a prediction is believed again, and the draft then has as long to show a gain."""
RELAPSE_S, MAX_RELAPSES = 2 * RETRY_S, 5


def rest(
    spec: Spec, seen: Observation, evidence: AcceptanceStats, depth: KState, promise: float | None, now: float
) -> tuple[KState, str | None]:
    threshold = spec.speculation.fallback_below
    rate = acceptance(evidence) if evidence.trials >= MIN_TRIALS else _collapsed(evidence, threshold)
    if rate is not None and rate < threshold:
        reason = f"{_measured(rate, evidence)} is under fallbackBelow {threshold:g}"
        return _rested(depth, FallbackState.ACCEPTANCE, promise, now), reason

    trend, cause = evidence.trend, None
    gain = measured_speedup(trend) if trend.decode_s >= MIN_DECODE_S and now - trend.at < FRESH_S else None
    if threshold > 0 and gain is not None:
        if gain < MIN_GAIN_FOR_KV and _short_of_kv(seen):
            cause = FallbackState.KV
        elif gain < MIN_GAIN and not (depth.rest is FallbackState.NO_GAIN and now - depth.switched_at < RETRY_S):
            cause = FallbackState.NO_GAIN
    depth = _timed(depth, cause, now)
    if cause is None or (lasted_s := now - depth.turning_since) < PATIENCE_S[cause]:
        return depth, None
    reason = f"{cause} for {lasted_s:.0f} s, at a speed-up of {gain:.2f}x and KV usage {kv_usage(seen) or 0:.2f}"
    return _rested(depth, cause, promise, now), reason


def recover(
    spec: Spec, seen: Observation, evidence: AcceptanceStats, depth: KState, promise: float | None, now: float
) -> tuple[KState, str | None]:
    rate, threshold = acceptance(evidence), spec.speculation.fallback_below
    resumed = depth.but(switched_at=now)
    if threshold == 0:
        return resumed, "fallbackBelow is 0"
    if depth.rest is FallbackState.ACCEPTANCE:
        if rate is None:
            return depth, None
        margin = max(uncertainty(rate, evidence.trials), min(RECOVERY_MARGIN, (1 - threshold) / 2))
        if rate < threshold + margin:
            return depth, None
        return resumed, f"{_measured(rate, evidence)} clears fallbackBelow {threshold:g}"
    if rate is not None and rate < threshold:
        return depth.but(rest=FallbackState.ACCEPTANCE, turning=None), None

    over = None
    if depth.rest is FallbackState.KV:
        # Autoscaling keeps the usage near its target, and would never make more room than that.
        roomy = max(KV_ROOMY, GROW_ABOVE * spec.autoscaling.kv_usage_target if spec.autoscaling else 0)
        if (usage := kv_usage(seen)) is not None and usage <= roomy and not _short_of_kv(seen):
            over = f"KV usage is down to {usage:.2f}"
    elif rate is not None and promise is not None:
        forgiven = now - depth.switched_at > RETRY_S * 2**depth.relapses
        if promise >= max(MIN_PROMISE, 0 if forgiven else BETTER_PROMISE * depth.promised):
            over = f"{_measured(rate, evidence)} and the level cost predict {promise:.2f}x"
    depth = _timed(depth, depth.rest if over else None, now)
    return (resumed, over) if over and now - depth.turning_since >= CALM_S * 2**depth.relapses else (depth, None)


def _collapsed(evidence: AcceptanceStats, threshold: float) -> float | None:
    """A sample that a plunge has started afresh need not fill, if it is already far enough under the threshold."""
    if evidence.trials < COLLAPSE_TRIALS or evidence.trend.trials < MIN_TRIALS:
        return None
    rate = evidence.hits / evidence.trials
    return rate if rate + uncertainty(threshold, evidence.trials) < threshold else None


def _rested(depth: KState, cause: FallbackState, promise: float | None, now: float) -> KState:
    relapsed = depth.switched_at and now - depth.switched_at < RELAPSE_S
    relapses = min(depth.relapses + 1, MAX_RELAPSES) if relapsed else 0
    return depth.but(rest=cause, promised=promise or 0, switched_at=now, relapses=relapses)


def _timed(depth: KState, cause: FallbackState | None, now: float) -> KState:
    return depth if cause == depth.turning else depth.but(turning=cause, turning_since=now)


def _measured(rate: float, evidence: AcceptanceStats) -> str:
    return f"acceptance {rate:.2f} over {evidence.trials:.0f} trials"


def _short_of_kv(seen: Observation) -> bool:
    """On most replicas, since fallback is for all of them."""

    def short(reading: Reading) -> bool:
        blocked = reading.load and reading.load.waiting and reading.load.kv_usage >= KV_FULL
        return bool(blocked or (reading.traffic and reading.traffic.preemptions))

    return 2 * sum(short(pod.reading) for pod in seen.ready) > len(seen.ready)
