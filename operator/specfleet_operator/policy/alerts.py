"""What firing alerts do. Each sets one bound, worked out when it first acts and lifted when it ends."""

import math

from specfleet_api.resource import Alert, AlertAction, Control, Spec
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.speculation_k import adapts
from specfleet_operator.policy.state import Change, Effect, PolicyState

SCALE_UP_SHARE = 0.25


def respond(spec: Spec, seen: Observation, state: PolicyState, now: float) -> tuple[PolicyState, list[Change]]:
    firing = {alert.fingerprint: alert for alert in seen.alerts if alert.firing(now)}
    resolved = {alert.fingerprint for alert in seen.alerts if alert.resolved}
    changes = []
    for key, alert in firing.items():
        known, obstacle = state.effects.get(key), _obstacle(spec, alert.action)
        if known and (known.bound is not None or obstacle or spec.control is not Control.ACTIVE):
            continue
        idle, cause = Effect(name=alert.name, action=alert.action), f"alert {alert.name} is firing"
        if obstacle:
            state = state.but(effects=state.effects | {key: idle})
            changes.append(Change("Alert", f"{cause}, and {alert.action} has no effect: {obstacle}"))
            continue
        effect = idle.but(bound=_bound(spec, seen, state, alert))
        acted = _with_effects(spec, state, state.effects | {key: effect})
        change = _change(spec, state, acted, alert.action, cause)
        if spec.control is Control.ACTIVE:
            state = acted
        else:
            state = state.but(effects=state.effects | {key: idle})
            change = Change("Advise", f"{change.action}, {change.reason}")
        changes.append(change)

    # Ends come second, so that one alert can take over from another without a gap.
    for key, effect in state.effects.items():
        if key in firing and (effect.bound is None or not _obstacle(spec, effect.action)):
            continue
        before, rest = state, {other: kept for other, kept in state.effects.items() if other != key}
        if key in firing:
            state = _with_effects(spec, state, rest | {key: effect.but(bound=None)})
            ending = f"no longer has an effect, since {_obstacle(spec, effect.action)}"
        else:
            state = _with_effects(spec, state, rest)
            ending = "has resolved" if key in resolved else "has expired"
        if effect.bound is not None:
            changes.append(_change(spec, before, state, effect.action, f"alert {effect.name} {ending}"))
    return state, changes


def _obstacle(spec: Spec, action: AlertAction) -> str | None:
    if action is AlertAction.SCALE_UP:
        return None if spec.autoscaling else "autoscaling is not set"
    if adapts(spec):
        return None
    return f"speculation.mode is {spec.speculation.mode}" if spec.draft else "the spec names no draft model"


def _bound(spec: Spec, seen: Observation, state: PolicyState, alert: Alert) -> int:
    """It does not build on another alert's, since one trouble often fires several."""
    if alert.action is AlertAction.FALLBACK:
        return 0
    if alert.action is AlertAction.REDUCE_K:
        return max(1, (state.depth.k or spec.speculation.k) // 2)
    assert spec.autoscaling
    if state.scale.floor:  # the ready pods may be those that another alert added
        return state.scale.floor
    serving = max(min(len(seen.ready), state.scale.replicas or 0), spec.autoscaling.min_replicas)
    return min(serving + max(1, math.ceil(serving * SCALE_UP_SHARE)), spec.autoscaling.max_replicas)


def _with_effects(spec: Spec, state: PolicyState, effects: dict[str, Effect]) -> PolicyState:
    bounds = [(e.action is AlertAction.SCALE_UP, e.bound) for e in effects.values() if e.bound is not None]
    ceiling = min((bound for scales, bound in bounds if not scales), default=None)
    floor = max((bound for scales, bound in bounds if scales), default=0)
    scale = state.scale.but(floor=floor)
    if spec.autoscaling and (least := min(floor, spec.autoscaling.max_replicas)) > (scale.replicas or 0):
        scale = scale.untimed().but(replicas=least)
    return state.but(effects=effects, depth=state.depth.but(ceiling=ceiling), scale=scale)


def _change(spec: Spec, before: PolicyState, after: PolicyState, action: AlertAction, cause: str) -> Change:
    if action is AlertAction.SCALE_UP:
        if after.scale.replicas != before.scale.replicas:
            return Change("ScaleUp", f"replicas {before.scale.replicas} -> {after.scale.replicas}: {cause}")
        if not (bounds := spec.autoscaling):
            return Change("Alert", cause)
        least = min(max(after.scale.floor, bounds.min_replicas), bounds.max_replicas)
        return Change("Alert", f"{cause}; the load now sets the replicas, from {least} to {bounds.max_replicas}")
    old, new = before.depth.in_force, after.depth.in_force
    if old == new:
        return Change("Alert", f"{cause}; K stays at {new}")
    name = "FallBack" if new == 0 else "Resume" if old == 0 else "RaiseK" if new > old else "LowerK"
    return Change(name, f"K {old} -> {new}: {cause}")
