"""When to fall back to plain decoding (K = 0), and when to resume.

Each rule returns the new state and, if it is time to act, the reason.
"""

from specfleet_api.resource import Spec
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.acceptance import (
    COLLAPSE_TRIALS,
    MIN_TRIALS,
    decisive_rate,
    measured_speedup,
    uncertainty,
)
from specfleet_operator.policy.state import AcceptanceStats, FallbackCause, KState
from specfleet_operator.runtimes.base import Capability
from specfleet_operator.runtimes.registry import RUNTIMES

RECOVERY_MARGIN = 0.05
"""How far above `fallbackBelow` acceptance must be to resume, so that K does not flap around the threshold."""
MIN_SPEEDUP = 1.02
"""A measured speed-up under this is no gain."""
MIN_PREDICTED_SPEEDUP = 1.05
"""The predicted speed-up that ends a fallback for lack of gain."""
RETRY_PREDICTION_FACTOR = 1.1
"""A prediction that has just proved wrong must grow by this factor before it is believed again."""
MIN_DECODE_S = 5
"""A measured speed-up counts only if it covers this much decoding."""
FRESH_S = 10
"""It also counts only if the last of that decoding was this recent."""
PATIENCE_S = 30
"""How long a lack of gain must last. Low acceptance acts at once."""
CALM_S = 10
"""How long a gain must have been predicted to resume: CALM_S * 2 ^ relapses."""
RETRY_S = 600
"""After RETRY_S * 2 ^ relapses in fallback, a prediction is believed again. The draft then has RETRY_S to gain."""
RELAPSE_S = 2 * RETRY_S
"""A fallback this soon after a recovery is a relapse."""
MAX_RELAPSES = 5
"""Bounds the doubling of the delays."""


def has_free_depth(spec: Spec) -> bool:
    """Whether the engines leave out a draft that does not pay, at no cost. Only low acceptance then falls back."""
    return Capability.FREE_DEPTH in RUNTIMES[spec.runtime].capabilities


def check_fallback(
    spec: Spec, stats: AcceptanceStats, k_state: KState, *, predicted_speedup: float | None, now: float
) -> tuple[KState, str | None]:
    """Falls back if acceptance is too low, or if speculation gains nothing."""
    threshold = spec.speculation.fallback_below
    rate = decisive_rate(spec, stats)
    if rate is None:
        rate = _collapsed_rate(stats, threshold)
    if rate is not None and rate < threshold:
        reason = f"{_rate_text(rate, stats)} is under fallbackBelow {threshold:g}"
        return _enter_fallback(k_state, FallbackCause.ACCEPTANCE, predicted_speedup, now), reason

    trend = stats.trend
    gain = measured_speedup(trend) if trend.decode_s >= MIN_DECODE_S and now - trend.at < FRESH_S else None
    retrying = k_state.rest is FallbackCause.NO_GAIN and now - k_state.switched_at < RETRY_S
    if has_free_depth(spec) or threshold == 0 or retrying or gain is None or gain >= MIN_SPEEDUP:
        return _time_cause(k_state, None, now), None
    cause = FallbackCause.NO_GAIN
    k_state = _time_cause(k_state, cause, now)
    lasted_s = now - k_state.turning_since
    if lasted_s < PATIENCE_S:
        return k_state, None
    reason = f"{cause} for {lasted_s:.0f} s, at a speed-up of {gain:.2f}x"
    return _enter_fallback(k_state, cause, predicted_speedup, now), reason


def check_recovery(
    spec: Spec,
    observed: Observation,
    stats: AcceptanceStats,
    k_state: KState,
    *,
    predicted_speedup: float | None,
    now: float,
) -> tuple[KState, str | None]:
    """Resumes once the cause of the fallback is over."""
    rate = decisive_rate(spec, stats)
    threshold = spec.speculation.fallback_below
    resumed = k_state.replace(switched_at=now)
    if threshold == 0:
        return resumed, "fallbackBelow is 0"
    if k_state.rest is FallbackCause.ACCEPTANCE:
        if rate is None:
            rate = _revived_rate(stats, threshold)
        if rate is None:
            return k_state, None
        margin = max(uncertainty(rate, stats.trials), min(RECOVERY_MARGIN, (1 - threshold) / 2))
        if rate < threshold + margin:
            return k_state, None
        return resumed, f"{_rate_text(rate, stats)} clears fallbackBelow {threshold:g}"
    if rate is not None and rate < threshold:
        return k_state.replace(rest=FallbackCause.ACCEPTANCE, turning=None), None
    if has_free_depth(spec) and observed.ready:  # an older release fell back for one of the other causes
        return resumed, "the engines decide for themselves when the draft is worth its time and its KV"

    backoff = 2**k_state.relapses
    reason = None
    if rate is not None and predicted_speedup is not None:
        required = MIN_PREDICTED_SPEEDUP
        if now - k_state.switched_at <= RETRY_S * backoff:
            required = max(required, RETRY_PREDICTION_FACTOR * k_state.promised)
        if predicted_speedup >= required:
            reason = f"{_rate_text(rate, stats)} and the level cost predict {predicted_speedup:.2f}x"
    k_state = _time_cause(k_state, k_state.rest if reason else None, now)
    if reason and now - k_state.turning_since >= CALM_S * backoff:
        return resumed, reason
    return k_state, None


def _collapsed_rate(stats: AcceptanceStats, threshold: float) -> float | None:
    """The rate of a small sample that a collapse has started afresh, if it is clearly under the threshold."""
    if stats.trials < COLLAPSE_TRIALS or stats.trend.trials < MIN_TRIALS:
        return None
    rate = stats.hits / stats.trials
    return rate if rate + uncertainty(threshold, stats.trials) < threshold else None


def _revived_rate(stats: AcceptanceStats, threshold: float) -> float | None:
    """The rate of a small sample that a probe has started afresh, if it is clearly over the threshold."""
    if stats.trials < COLLAPSE_TRIALS:
        return None
    rate = min(1, stats.hits / stats.trials)
    return rate if rate - uncertainty(threshold, stats.trials) > threshold else None


def _enter_fallback(k_state: KState, cause: FallbackCause, predicted_speedup: float | None, now: float) -> KState:
    relapsed = k_state.switched_at and now - k_state.switched_at < RELAPSE_S
    relapses = min(k_state.relapses + 1, MAX_RELAPSES) if relapsed else 0
    return k_state.replace(rest=cause, promised=predicted_speedup or 0, switched_at=now, relapses=relapses)


def _time_cause(k_state: KState, cause: FallbackCause | None, now: float) -> KState:
    """Starts the timer again if the cause is not the one being timed."""
    return k_state if cause == k_state.turning else k_state.replace(turning=cause, turning_since=now)


def _rate_text(rate: float, stats: AcceptanceStats) -> str:
    return f"acceptance {rate:.2f} over {stats.trials:.0f} trials"
