"""K, and who probes in fallback."""

from specfleet_api.goodput import speedup
from specfleet_api.resource import Spec, SpeculationMode
from specfleet_operator.observe.snapshot import Observation, Pod, digest
from specfleet_operator.policy import fallback
from specfleet_operator.policy.acceptance import acceptance, level_cost, uncertainty
from specfleet_operator.policy.state import AcceptanceStats, Change, FallbackState, KState

RECOVERY_MARGIN = fallback.RECOVERY_MARGIN
SETTLE_S = 8
LOWER_SETTLE_S = 20
"""How long K must have been too low, or too high, before it moves."""
RELOWER_SETTLE_S, NEW_TRAFFIC = 600, 0.2
"""A K that measurements chose waits longer to be lowered, unless acceptance has since fallen by this much."""
MIN_STEPS = 32
BUSY_SHARE, RARE_SHARE = 0.15, 0.04
"""K is too low if the first share of drafts reach its last level. It belongs where fewer than the second do."""
MIN_GAIN_TO_RAISE = 1.02
MIN_GAIN_TO_LOWER = 1.04
"""Every bar is higher for lowering, since the engine can draft less than K but never more."""

PROBE_PATIENCE_S = 15


def adapts(spec: Spec) -> bool:
    return spec.draft is not None and spec.speculation.mode is SpeculationMode.ADAPTIVE


def best_depth(rate: float, cost: float, max_k: int) -> int:
    """The depth beyond which there is no gain."""
    return max(range(1, max_k + 1), key=lambda k: speedup(rate, k, cost))


def follow_spec(spec: Spec, evidence: AcceptanceStats, depth: KState) -> tuple[KState, Change | None]:
    wish = spec.speculation
    basis = digest([wish.mode, wish.k, evidence.models])
    if basis != depth.basis:
        k = 0 if spec.draft is None or wish.mode is SpeculationMode.DISABLED else wish.k
        cause = f"the spec has mode {wish.mode}, k {wish.k} and " + (spec.draft.model if spec.draft else "no draft")
        fresh = KState(k=k, basis=basis, ceiling=depth.ceiling)
        moved = depth.basis and fresh.in_force != depth.in_force
        return fresh, Change("SetK", f"K {depth.in_force} -> {fresh.in_force}: {cause}") if moved else None
    if depth.k > wish.max_k:
        return _moved(depth, wish.max_k, "SetK", f"maxK is {wish.max_k}")
    return depth, None


def tune(
    spec: Spec, seen: Observation, evidence: AcceptanceStats, depth: KState, now: float
) -> tuple[KState, Change | None]:
    if not adapts(spec):
        return depth, None
    rate, cost = acceptance(evidence), level_cost(seen)
    best = spec.speculation.k if rate is None or cost is None else best_depth(rate, cost, spec.speculation.max_k)
    promise = None if rate is None or cost is None else speedup(rate, best, cost)
    if depth.k == 0:
        if (
            depth.rest is FallbackState.ACCEPTANCE
        ):  # the sample still holds trials from the collapse, so `best` is too low
            best = max(best, spec.speculation.k)
        depth, reason = fallback.recover(spec, seen, evidence, depth, promise, now)
        return _moved(depth.but(tuned_for=None), best, "Resume", reason) if reason else (depth, None)
    depth, reason = fallback.rest(spec, seen, evidence, depth, promise, now)
    if reason:
        return _moved(depth, 0, "FallBack", reason)
    if cost is None or depth.in_force < depth.k:
        return depth, None

    k, reason = _wanted(evidence, depth.k, cost, spec.speculation.max_k)
    raising = k > depth.k
    if k == depth.k:
        return depth.but(off_since=None), None
    if depth.off_since is None or raising != depth.raising:
        return depth.but(off_since=now, raising=raising), None
    rate = evidence.trend.hits / evidence.trend.trials
    same_traffic = depth.tuned_for is not None and rate > depth.tuned_for - NEW_TRAFFIC
    if same_traffic and not raising and rate ** (depth.k // 2) >= RARE_SHARE:
        # Only the load keeps the drafts short. The engines see to that, and K would have to rise again after it.
        return depth.but(off_since=None), None
    if now - depth.off_since < (SETTLE_S if raising else RELOWER_SETTLE_S if same_traffic else LOWER_SETTLE_S):
        return depth, None
    return _moved(depth.but(tuned_for=rate), k, "RaiseK" if raising else "LowerK", reason)


def _wanted(evidence: AcceptanceStats, k: int, cost: float, max_k: int) -> tuple[int, str]:
    """The K to move to, and why. It is `k` itself unless that is clearly wrong."""
    trend = evidence.trend
    if (rate := acceptance(trend)) is None:
        return k, ""
    best, measured = best_depth(rate, cost, max_k), f"acceptance {rate:.2f} over {trend.trials:.0f} trials"
    if trend.levels and trend.levels[0] >= MIN_STEPS:
        reach = [count / trend.levels[0] for count in trend.levels]
        last = reach[-1]
        while len(reach) < max_k:  # counts stop at K
            reach.append(reach[-1] * rate)
        counted = next((level for level, share in enumerate(reach, 1) if share < RARE_SHARE), max_k)
        # Past K the counts are a guess that knows nothing of cost, so the chain limits the step.
        wanted = min(max(best, min(counted, max(2 * best + 1, k + 2))), max_k)
        clear = last >= BUSY_SHARE if wanted > k else wanted <= k // 2
        reason = f"{measured}, level cost {cost:.2f}, and {last:.0%} of drafts reach level {k}"
        return (wanted if clear else k), reason

    # Without counts, a chain stands in for the engine's trees.
    error = uncertainty(rate, trend.trials)
    plausible = best_depth(max(0, rate - error), cost, max_k) <= k <= best_depth(min(1, rate + error), cost, max_k)
    present, better = speedup(rate, k, cost), speedup(rate, best, cost)
    clear = not plausible and better / present >= (MIN_GAIN_TO_RAISE if best > k else MIN_GAIN_TO_LOWER)
    if best > k and trend.levels:  # the engines count, and hardly draft even to this K
        clear = False
    return (
        best if clear else k
    ), f"{measured} and level cost {cost:.2f} predict {better:.2f}x instead of {present:.2f}x"


def _moved(depth: KState, k: int, action: str, reason: str) -> tuple[KState, Change | None]:
    """Under an alert's ceiling, K goes on being learnt, and a move is a decision only if the pods would see it."""
    moved = depth.but(k=k, off_since=None, turning=None)
    old, new = depth.in_force, moved.in_force
    return moved, Change(action, f"K {old} -> {new}: {reason}") if old != new else None


def choose_prober(spec: Spec, seen: Observation, evidence: AcceptanceStats, depth: KState, now: float) -> KState:
    """In fallback, one ready replica tries the draft. The duty moves on if that one gets no traffic and others do."""
    if not adapts(spec) or depth.in_force > 0 or not seen.ready:
        return depth.but(prober=None)
    best = max(seen.ready, key=lambda pod: (pod.current, _decode_s(pod), pod.reading.problem is None))
    prober = next((pod for pod in seen.ready if pod.name == depth.prober), None)
    if prober and prober.current >= best.current:
        silent = now - max(evidence.tried_at, depth.prober_since) > PROBE_PATIENCE_S
        if not (silent and _decode_s(best) > _decode_s(prober) == 0):
            return depth
    return depth.but(prober=best.name, prober_since=now)


def _decode_s(pod: Pod) -> float:
    return pod.reading.work.decode_s if pod.reading.work else 0
