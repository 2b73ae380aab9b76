"""Chooses the number of replicas: what the spec demands, or what the load has asked for long enough."""

import math

from specfleet_api.resource import Spec
from specfleet_api.util.duration import seconds
from specfleet_operator.causes import Cause
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.capacity import learn_capacity, record_overload
from specfleet_operator.policy.demand import Demand, measure_demand, scale_down_target, scale_up_target
from specfleet_operator.policy.state import Change, ScaleState, TrafficStats
from specfleet_operator.policy.traffic import backlog_growing, objectives

SUSTAIN_S = 4
"""How long an overload must last. Just under the default interval, so that two passes in a row are enough."""
MIN_SLO_STEP = 1.07
"""Under an SLO, a scale-up multiplies the replicas by at least this, since the next must wait for this one's pods."""
CATCH_UP_S = 60
"""Latency stays high for a while after new pods are ready, so under an SLO they count as loading for this long."""
SHRINK_EVERY_S = 60
"""The least time between two scale-downs, unless the scaleDownDelay is shorter."""
MAX_GAP_S = 30
"""The most that the time between two passes counts toward the scaleDownDelay."""
MAX_PEAKS = 32
"""The most entries in `ScaleState.peaks`, to bound the status. Past it, a count is kept longer than it need be."""


def follow_spec(spec: Spec, observed: Observation, scale: ScaleState, now: float) -> tuple[ScaleState, Change | None]:
    """Keeps the count within autoscaling's bounds or, without autoscaling, at `spec.replicas`."""
    live = observed.requested_replicas if scale.replicas is None else scale.replicas
    bounds = spec.autoscaling
    if bounds:
        replicas = min(max(1 if live is None else live, bounds.min_replicas), bounds.max_replicas)
        reason = f"minReplicas is {bounds.min_replicas} and maxReplicas is {bounds.max_replicas}"
        if not replicas and observed.gateway_stats.held:
            replicas = 1
            reason = f"requests held by the gateway: {observed.gateway_stats.held}"
        scale = scale.replace(handover_s=seconds(bounds.scale_down_delay), hold_until=None)
    else:
        # An outside scaler that takes over starts from a stale spec.replicas, and needs time to correct it.
        hold_until = now + scale.handover_s if scale.handover_s else scale.hold_until
        holding = hold_until is not None and now < hold_until
        replicas = max(live or 0, spec.replicas) if holding else spec.replicas
        reason = f"spec.replicas is {spec.replicas}"
        scale = scale.replace(handover_s=0, hold_until=hold_until if holding else None, needed=None)
    if live is None or live == replicas:
        return scale.replace(replicas=replicas), None
    return scale.without_timers().replace(replicas=replicas), _change(live, replicas, reason)


def notice_unused_replicas(spec: Spec, scale: ScaleState) -> tuple[ScaleState, Change | None]:
    """Warns of a change of `spec.replicas`, as by `kubectl scale` or an HPA, that autoscaling keeps from acting."""
    if spec.autoscaling is None:
        return scale.replace(unused_replicas=None), None
    before = scale.unused_replicas
    scale = scale.replace(unused_replicas=spec.replicas)
    if before in (None, spec.replicas):
        return scale, None
    reason = (
        f"spec.replicas {before} -> {spec.replicas} has no effect while autoscaling is set;"
        " change autoscaling.minReplicas and maxReplicas, or remove autoscaling"
    )
    return scale, Change("IgnoreReplicas", reason)


def tune(
    spec: Spec, observed: Observation, scale: ScaleState, traffic: TrafficStats, *, now: float
) -> tuple[ScaleState, Change | None]:
    """Follows the load, if the spec has autoscaling."""
    bounds = spec.autoscaling
    replicas = scale.replicas or 0
    demand = measure_demand(spec, bounds, observed, traffic) if bounds else None
    if bounds is None or demand is None:
        return scale.without_timers(), None
    # Capacity is learnt only from current pods. One of an older template may carry more, or less.
    all_current = all(pod.current for pod in observed.ready)
    if all_current:
        scale = learn_capacity(demand, traffic, scale, now)

    # Pods that still load will take their share.
    loading = replicas > sum(pod.ready or pod.failure is not None for pod in observed.pods)
    if loading and objectives(spec):
        scale = scale.replace(loading_at=now)
    catching_up = scale.loading_at is not None and now - scale.loading_at < CATCH_UP_S
    more = scale_up_target(demand, traffic, replicas, loading or catching_up)
    if more > replicas and objectives(spec):
        more = max(more, math.ceil(MIN_SLO_STEP * replicas))
    more = min(more, bounds.max_replicas)
    if more > replicas:
        scale, change = _grow(scale, more, demand, rising=backlog_growing(traffic), now=now)
        if change and all_current:
            scale = record_overload(traffic, scale, now)
        return scale, change

    # A trial's extra replica carries its share of the load only until the verdict.
    with_trial = 1 + len(observed.trial_pods) / max(1, replicas)
    fewer = max(
        math.ceil(scale_down_target(spec, demand, traffic, scale) * with_trial), bounds.min_replicas, scale.floor
    )
    if not fewer and (demand.requests or traffic.tokens or not observed.gateway_stats.idle):
        fewer = 1
    # What a canary's pods carry comes back to the replicas when it ends, whatever the verdict.
    has_help = any(pod.canary_weight for pod in observed.canary_pods)
    if fewer < replicas and not has_help and all(pod.reading.load for pod in observed.ready):
        # What an SLO needs is an estimate, and half of the fleet stays to test it.
        least = min(math.ceil(replicas / 2), demand.requests) if objectives(spec) else 0
        return _shrink(scale, fewer, demand, least=least, delay_s=seconds(bounds.scale_down_delay), now=now)
    return scale.without_timers(), None


def _grow(
    scale: ScaleState, needed: int, demand: Demand, *, rising: bool, now: float
) -> tuple[ScaleState, Change | None]:
    """Scales up once the overload has lasted.

    It goes to the smallest count that the overload asked for or, while requests still pile up, to the latest.
    """
    replicas = scale.replicas or 0
    if scale.needed is None or scale.needed <= replicas:
        scale = scale.replace(since=now)
    elif not rising:
        needed = min(needed, scale.needed)
    scale = scale.without_timers()
    if now - scale.since < SUSTAIN_S:
        return scale.replace(needed=needed), None
    reason = f"the load has asked for more for {now - scale.since:.0f} s; now {demand.summary}"
    return scale.replace(replicas=needed), _change(replicas, needed, reason)


def _shrink(
    scale: ScaleState, needed: int, demand: Demand, *, least: int, delay_s: int, now: float
) -> tuple[ScaleState, Change | None]:
    """Scales down to the largest count that the load asked for in the last `delay_s`, and to no fewer than `least`."""
    replicas = scale.replicas or 0
    before = replicas if scale.enough is None else min(scale.enough, replicas)
    # Time in which no pass looked at the load does not run the delay out.
    unseen_s = max(0, now - (scale.checked_at or now) - MAX_GAP_S)
    peaks = [*((count, at + unseen_s) for count, at in scale.peaks), (before, now)]
    peaks = [(count, at) for count, at in peaks if count > needed and now - at < delay_s]
    if len(peaks) > MAX_PEAKS:  # the last two become one, with the higher count and the later time
        peaks[-2:] = [(peaks[-2][0], peaks[-1][1])]
    scale = scale.replace(needed=None, enough=needed, checked_at=now, peaks=tuple(peaks))
    kept = max(needed, least, *(count for count, _ in peaks))
    if kept >= replicas or now - scale.shrunk_at < min(SHRINK_EVERY_S, delay_s):
        return scale, None
    reason = f"the load has asked for fewer for {delay_s} s; now {demand.summary}"
    return scale.replace(replicas=kept, shrunk_at=now), _change(replicas, kept, reason)


def _change(old: int, new: int, reason: str) -> Change:
    return Change("ScaleUp" if new > old else "ScaleDown", f"replicas {old} -> {new}: {reason}")


def limit(spec: Spec, observed: Observation, scale: ScaleState, traffic: TrafficStats) -> Cause | None:
    """What keeps the replicas from following the load or the spec, for the condition ScalingLimited."""
    for pod in observed.pods:
        if pod.unschedulable is not None:
            return Cause("Unschedulable", f"pod {pod.name}: {pod.unschedulable}")
    if scale.hold_until is not None and (scale.replicas or 0) > spec.replicas:
        return Cause("Handover", f"autoscaling was removed; {scale.replicas} replicas stay for its scaleDownDelay")
    bounds = spec.autoscaling
    if bounds and scale.replicas == bounds.max_replicas:
        demand = measure_demand(spec, bounds, observed, traffic)
        if demand and scale_up_target(demand, traffic, bounds.max_replicas, loading=False) > bounds.max_replicas:
            return Cause("AtMaximum", f"the load asks for more than maxReplicas {bounds.max_replicas}")
    return None
