"""Chooses K, the deepest that an engine may draft, and the replica that probes the draft in fallback.

Every bar is higher for lowering K than for raising it, since an engine can draft less than K but never more.
Where unused depth is free, K is only a cap: it is kept out of the way of any draft, whatever the load.
"""

from specfleet_api.goodput import speedup
from specfleet_api.resource import Spec, SpeculationMode
from specfleet_operator.kube.manifests import digest
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy import fallback
from specfleet_operator.policy.acceptance import acceptance_rate, decisive_rate, level_cost, uncertainty
from specfleet_operator.policy.state import AcceptanceStats, Change, FallbackCause, KState, Trend

RAISE_SETTLE_S = 8
"""How long K must have been too low before it moves."""
LOWER_SETTLE_S = 20
"""How long K must have been too high before it moves."""
RELOWER_SETTLE_S = 600
"""The same for a K that measurements chose, while the traffic stays the same."""
NEW_TRAFFIC_DROP = 0.2
"""The traffic counts as new once acceptance has fallen by this much since K was chosen."""
MIN_STEPS = 32
"""The counts by level are used once they cover this many drafts."""
BUSY_SHARE = 0.15
"""K is too low if this share of drafts reach its last level."""
RARE_SHARE = 0.04
"""K belongs at the first level that fewer than this share of drafts reach."""
UNUSED_SHARE = 0.01
"""A cap may fall to the first level that fewer than this share of drafts could reach. It rises at RARE_SHARE."""
FORESEEN_LEVELS = 16
"""Acceptance alone holds a cap no higher. So long a chain seldom pays, and the engines show it if it does."""
UNTRIED_DECODE_S = 2
"""After this much decoding with too few trials, the engines are leaving the draft out, as they do for a crowd."""
MIN_GAIN_TO_RAISE = 1.02
"""Without counts by level, as from a runtime that exports none, K is raised only for this predicted gain."""
MIN_GAIN_TO_LOWER = 1.04
"""The same for lowering K."""
PROBE_PATIENCE_S = 15
"""How long a prober may report no trial before a busier replica takes over."""


def adapts(spec: Spec) -> bool:
    """Whether the operator chooses K."""
    return spec.draft is not None and spec.speculation.mode is SpeculationMode.ADAPTIVE


def best_k(rate: float, cost: float, max_k: int) -> int:
    """The length of chain with the highest predicted speed-up."""
    return max(range(1, max_k + 1), key=lambda k: speedup(rate, k, cost))


def follow_spec(
    spec: Spec, observed: Observation, stats: AcceptanceStats, k_state: KState
) -> tuple[KState, Change | None]:
    """Starts K again when the mode, `k` or a model has changed, and holds it under `maxK`.

    While pods serve at a fixed K, the spec's K is kept for new pods to start with, and that is no decision.
    """
    speculation = spec.speculation
    basis = digest([speculation.mode, speculation.k, stats.models])
    k = 0 if spec.draft is None or speculation.mode is SpeculationMode.DISABLED else speculation.k
    fixed = bool(observed.fixed_k_pods)
    if basis != k_state.basis or (k != k_state.k and (fixed or not adapts(spec))):
        fresh = KState(k=k, basis=basis, ceiling=k_state.ceiling)
        if fixed or not k_state.basis or fresh.in_force == k_state.in_force:
            return fresh, None
        draft = spec.draft.model if spec.draft else "no draft"
        cause = f"the spec has mode {speculation.mode}, k {speculation.k} and {draft}"
        return fresh, Change("SetK", f"K {k_state.in_force} -> {fresh.in_force}: {cause}")
    if k_state.k > speculation.max_k:
        return _move(k_state, speculation.max_k, "SetK", f"maxK is {speculation.max_k}")
    return k_state, None


def tune(
    spec: Spec, observed: Observation, stats: AcceptanceStats, k_state: KState, *, now: float
) -> tuple[KState, Change | None]:
    """Falls back, resumes, or moves K, as the measurements suggest."""
    if not adapts(spec) or observed.fixed_k_pods:
        return k_state, None
    rate = decisive_rate(spec, stats)
    cost = level_cost(observed)
    best = spec.speculation.k
    predicted = None
    if rate is not None and cost is not None:
        best = best_k(rate, cost, spec.speculation.max_k)
        predicted = speedup(rate, best, cost)

    if k_state.k == 0:
        if k_state.rest is FallbackCause.ACCEPTANCE:
            # The sample still holds trials from the collapse, so `best` is too low.
            best = max(best, spec.speculation.k)
        k_state, reason = fallback.check_recovery(spec, observed, stats, k_state, predicted_speedup=predicted, now=now)
        if not reason:
            return k_state, None
        if fallback.has_free_depth(spec):
            return _move(k_state.replace(tuned_for=rate or 1), spec.speculation.max_k, "Resume", reason)
        return _move(k_state.replace(tuned_for=None), best, "Resume", reason)
    k_state, reason = fallback.check_fallback(spec, stats, k_state, predicted_speedup=predicted, now=now)
    if reason:
        return _move(k_state, 0, "FallBack", reason)
    if cost is None or k_state.in_force < k_state.k:
        return k_state, None
    if fallback.has_free_depth(spec) and stats.trend.levels:
        return _adjust_cap(stats.trend, k_state, max_k=spec.speculation.max_k, now=now)
    return _adjust(stats.trend, k_state, cost=cost, max_k=spec.speculation.max_k, now=now)


def _adjust_cap(trend: Trend, k_state: KState, *, max_k: int, now: float) -> tuple[KState, Change | None]:
    """Lifts K to `max_k` as soon as drafts could reach it, and lowers it once half of it has long been out of reach.

    A cap that has become too low costs speed for one pass, and it is lowered at most once in RELOWER_SETTLE_S.
    """
    rate = acceptance_rate(trend)
    k = k_state.k
    if rate is None:
        if k < max_k and k_state.tuned_for is None and trend.decode_s >= UNTRIED_DECODE_S:
            reason = "the draft is hardly tried, so K would only limit lookup"
            return _move(k_state.replace(tuned_for=1), max_k, "RaiseK", reason)
        return k_state.replace(off_since=None), None
    reach = _possible_reach(trend, rate)
    measured = f"acceptance {rate:.2f} over {trend.trials:.0f} trials"
    if k < max_k and reach[-1] >= RARE_SHARE:
        reason = f"{measured}, and {reach[-1]:.0%} of drafts could reach level {k}"
        return _move(k_state.replace(tuned_for=rate), max_k, "RaiseK", reason)

    unused_level = next((level for level, share in enumerate(reach, 1) if share < UNUSED_SHARE), k)
    if unused_level > k // 2:
        return k_state.replace(off_since=None), None
    if k_state.off_since is None or k_state.raising:
        return k_state.replace(off_since=now, raising=False), None
    if now - k_state.off_since < (LOWER_SETTLE_S if k_state.tuned_for is None else RELOWER_SETTLE_S):
        return k_state, None
    reason = f"{measured}, and under {UNUSED_SHARE:.0%} of drafts reach level {unused_level}"
    return _move(k_state.replace(tuned_for=rate), unused_level, "LowerK", reason)


def _possible_reach(trend: Trend, rate: float) -> list[float]:
    """For each level up to K, the share of drafts that reach it, or that would if the load let them be long.

    reach(level) = max(the counted share, rate ^ (level - 1))
    """
    counts = trend.levels or ()
    reach = []
    for level, count in enumerate(counts, 1):
        counted = count / counts[0] if counts[0] >= MIN_STEPS else 0
        foreseen = rate ** (level - 1) if level < FORESEEN_LEVELS else 0
        reach.append(max(counted, foreseen))
    return reach


def _adjust(trend: Trend, k_state: KState, *, cost: float, max_k: int, now: float) -> tuple[KState, Change | None]:
    """Moves K once it has been clearly too low, or clearly too high, for long enough."""
    k, reason = _wanted_k(trend, k_state.k, cost, max_k)
    if k == k_state.k:
        return k_state.replace(off_since=None), None
    raising = k > k_state.k
    if k_state.off_since is None or raising != k_state.raising:
        return k_state.replace(off_since=now, raising=raising), None

    rate = trend.hits / trend.trials
    same_traffic = k_state.tuned_for is not None and rate > k_state.tuned_for - NEW_TRAFFIC_DROP
    if raising:
        settle_s = RAISE_SETTLE_S
    elif not same_traffic:
        settle_s = LOWER_SETTLE_S
    elif rate ** (k_state.k // 2) >= RARE_SHARE:
        # Acceptance would still carry drafts to half of K, so only the load keeps them short.
        # The engines see to that, and K would have to rise again after it.
        return k_state.replace(off_since=None), None
    else:
        settle_s = RELOWER_SETTLE_S
    if now - k_state.off_since < settle_s:
        return k_state, None
    return _move(k_state.replace(tuned_for=rate), k, "RaiseK" if raising else "LowerK", reason)


def _wanted_k(trend: Trend, k: int, cost: float, max_k: int) -> tuple[int, str]:
    """The K to move to, and why. It is `k` itself unless that is clearly wrong."""
    rate = acceptance_rate(trend)
    if rate is None:
        return k, ""
    best = best_k(rate, cost, max_k)
    measured = f"acceptance {rate:.2f} over {trend.trials:.0f} trials"
    if trend.levels and trend.levels[0] >= MIN_STEPS:
        # The share of drafts that reach each level. Counts stop at K, and past it each level keeps `rate` of them.
        reach = [count / trend.levels[0] for count in trend.levels]
        reach_of_k = reach[-1]
        while len(reach) < max_k:
            reach.append(reach[-1] * rate)
        first_rare_level = next((level for level, share in enumerate(reach, 1) if share < RARE_SHARE), max_k)
        # Past K the shares are a guess that knows nothing of cost, so the best chain limits the step.
        step_limit = max(2 * best + 1, k + 2)
        wanted = min(max(best, min(first_rare_level, step_limit)), max_k)
        clear = reach_of_k >= BUSY_SHARE if wanted > k else wanted <= k // 2
        reason = f"{measured}, level cost {cost:.2f}, and {reach_of_k:.0%} of drafts reach level {k}"
        return (wanted if clear else k), reason

    # Without counts, a chain stands in for the engine's trees. K stays if it is best for some rate within the error.
    error = uncertainty(rate, trend.trials)
    plausible = best_k(max(0, rate - error), cost, max_k) <= k <= best_k(min(1, rate + error), cost, max_k)
    present = speedup(rate, k, cost)
    better = speedup(rate, best, cost)
    clear = not plausible and better / present >= (MIN_GAIN_TO_RAISE if best > k else MIN_GAIN_TO_LOWER)
    if best > k and trend.levels:  # the engines count, and hardly draft even to this K
        clear = False
    reason = f"{measured} and level cost {cost:.2f} predict {better:.2f}x instead of {present:.2f}x"
    return (best if clear else k), reason


def _move(k_state: KState, k: int, action: str, reason: str) -> tuple[KState, Change | None]:
    """Sets K. Under an alert's ceiling K goes on being learnt, and a move is a decision only if pods would see it."""
    moved = k_state.replace(k=k, off_since=None, turning=None)
    old = k_state.in_force
    new = moved.in_force
    return moved, Change(action, f"K {old} -> {new}: {reason}") if old != new else None


def choose_prober(spec: Spec, observed: Observation, stats: AcceptanceStats, k_state: KState, *, now: float) -> KState:
    """In fallback, one ready replica tries the draft. The duty moves on if that one gets no traffic and others do."""
    able = [pod for pod in observed.ready if pod.takes_policy]
    if not adapts(spec) or k_state.in_force > 0 or not able:
        return k_state.replace(prober=None)
    best = max(able, key=lambda pod: (pod.current, _decode_s(pod), pod.reading.problem is None))
    prober = next((pod for pod in able if pod.name == k_state.prober), None)
    if prober and prober.current >= best.current:
        silent = now - max(stats.tried_at, k_state.prober_since) > PROBE_PATIENCE_S
        if not (silent and _decode_s(best) > _decode_s(prober) == 0):
            return k_state
    return k_state.replace(prober=best.name, prober_since=now)


def _decode_s(pod: Pod) -> float:
    return pod.reading.work.decode_s if pod.reading.work else 0
