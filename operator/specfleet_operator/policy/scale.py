"""The number of replicas."""

import math

from specfleet_api.resource import Spec, seconds
from specfleet_operator.observe.snapshot import Cause, Observation
from specfleet_operator.policy.capacity import learn, outgrown
from specfleet_operator.policy.demand import Demand, at_least, at_most, measure
from specfleet_operator.policy.state import Change, Scale, TrafficStats
from specfleet_operator.policy.traffic import filling, objectives

SUSTAIN_S = 4
"""How long an overload must last. Just under the default interval, so that two passes in a row are enough."""
MIN_SLO_STEP = 1.07
"""The next step must wait for this one's pods, so under an SLO none is smaller."""
CATCH_UP_S = 60
"""Latency stays high for a while after new pods are ready, so under an SLO they count as loading for this long."""
SHRINK_EVERY_S = 60
MAX_GAP_S = 30
"""The most that the time between two passes counts toward the scaleDownDelay."""
MAX_PEAKS = 32
"""Bounds the status. Past it, a count is remembered for longer than it need be."""


def follow_spec(spec: Spec, seen: Observation, scale: Scale, now: float) -> tuple[Scale, Change | None]:
    live = seen.requested_replicas if scale.replicas is None else scale.replicas
    if bounds := spec.autoscaling:
        replicas = min(max(1 if live is None else live, bounds.min_replicas), bounds.max_replicas)
        reason = f"minReplicas is {bounds.min_replicas} and maxReplicas is {bounds.max_replicas}"
        if not replicas and seen.callers.held:
            replicas, reason = 1, f"requests held by the gateway: {seen.callers.held}"
        scale = scale.but(handover_s=seconds(bounds.scale_down_delay), hold_until=None)
    else:
        # An outside scaler that takes over starts from a stale spec.replicas, and needs time to correct it.
        hold_until = now + scale.handover_s if scale.handover_s else scale.hold_until
        holding = hold_until is not None and now < hold_until
        replicas = max(live or 0, spec.replicas) if holding else spec.replicas
        reason = f"spec.replicas is {spec.replicas}"
        scale = scale.but(handover_s=0, hold_until=hold_until if holding else None, needed=None)
    if live is None or live == replicas:
        return scale.but(replicas=replicas), None
    return _moved(scale, live, replicas, reason)


def tune(
    spec: Spec, seen: Observation, scale: Scale, now: float, flow: TrafficStats | None = None
) -> tuple[Scale, Change | None]:
    bounds, replicas, flow = spec.autoscaling, scale.replicas or 0, flow or TrafficStats()
    demand = measure(spec, bounds, seen, flow) if bounds else None
    if bounds is None or demand is None:
        return scale.untimed(), None
    # A pod of an older template may carry more, or less.
    alike = all(pod.current for pod in seen.ready)
    scale = learn(demand, flow, scale, now) if alike else scale

    # Pods that still load will take their share.
    loading = replicas > sum(pod.ready or pod.failure is not None for pod in seen.pods)
    if loading and objectives(spec):
        scale = scale.but(loading_at=now)
    loading = loading or (scale.loading_at is not None and now - scale.loading_at < CATCH_UP_S)
    more = at_least(demand, flow, replicas, loading)
    if more > replicas and objectives(spec):
        more = max(more, math.ceil(MIN_SLO_STEP * replicas))
    if (more := min(more, bounds.max_replicas)) > replicas:
        scale, grown = _grow(scale.untimed().but(needed=scale.needed), replicas, more, filling(flow), demand, now)
        return outgrown(flow, scale, now) if grown and alike else scale, grown
    fewer = max(at_most(spec, demand, flow, scale), bounds.min_replicas, scale.floor)
    if not fewer and (demand.requests or flow.tokens or not seen.callers.idle):
        fewer = 1
    if fewer < replicas and all(pod.reading.load for pod in seen.ready):
        # What an SLO needs is an estimate, and half of the fleet stays to test it.
        least = min(math.ceil(replicas / 2), demand.requests) if objectives(spec) else 0
        return _shrink(scale, replicas, fewer, least, seconds(bounds.scale_down_delay), demand, now)
    return scale.untimed(), None


def _grow(
    scale: Scale, replicas: int, needed: int, rising: bool, demand: Demand, now: float
) -> tuple[Scale, Change | None]:
    """To the smallest count that the overload asked for or, while requests still pile up, to the latest."""
    if scale.needed is None or scale.needed <= replicas:
        scale = scale.but(since=now)
    elif not rising:
        needed = min(needed, scale.needed)
    if now - scale.since < SUSTAIN_S:
        return scale.but(needed=needed), None
    reason = f"the load has asked for more for {now - scale.since:.0f} s; now {demand.summary}"
    return _moved(scale, replicas, needed, reason)


def _shrink(
    scale: Scale, replicas: int, needed: int, least: int, delay_s: int, demand: Demand, now: float
) -> tuple[Scale, Change | None]:
    """To the largest count that the load asked for in the last `delay_s`, and to no fewer than `least`."""
    before = replicas if scale.enough is None else min(scale.enough, replicas)
    unseen_s = max(0, now - (scale.checked_at or now) - MAX_GAP_S)
    peaks = [*((count, at + unseen_s) for count, at in scale.peaks), (before, now)]
    peaks = [(count, at) for count, at in peaks if count > needed and now - at < delay_s]
    if len(peaks) > MAX_PEAKS:
        peaks[-2:] = [(peaks[-2][0], peaks[-1][1])]
    scale = scale.but(needed=None, enough=needed, checked_at=now, peaks=tuple(peaks))
    kept = max(needed, least, *(count for count, _ in peaks))
    if kept >= replicas or now - scale.shrunk_at < min(SHRINK_EVERY_S, delay_s):
        return scale, None
    reason = f"the load has asked for fewer for {delay_s} s; now {demand.summary}"
    return scale.but(replicas=kept, shrunk_at=now), _moved(scale, replicas, kept, reason)[1]


def _moved(scale: Scale, old: int, new: int, reason: str) -> tuple[Scale, Change]:
    change = Change("ScaleUp" if new > old else "ScaleDown", f"replicas {old} -> {new}: {reason}")
    return scale.untimed().but(replicas=new), change


def limit(spec: Spec, seen: Observation, scale: Scale, flow: TrafficStats | None = None) -> Cause | None:
    if waiting := next((pod for pod in seen.pods if pod.unschedulable is not None), None):
        return Cause("Unschedulable", f"pod {waiting.name}: {waiting.unschedulable}")
    if scale.hold_until is not None and (scale.replicas or 0) > spec.replicas:
        return Cause("Handover", f"autoscaling was removed; {scale.replicas} replicas stay for its scaleDownDelay")
    if (bounds := spec.autoscaling) and scale.replicas == bounds.max_replicas:
        flow = flow or TrafficStats()
        demand = measure(spec, bounds, seen, flow)
        if demand and at_least(demand, flow, bounds.max_replicas, loading=False) > bounds.max_replicas:
            return Cause("AtMaximum", f"the load asks for more than maxReplicas {bounds.max_replicas}")
    return None
