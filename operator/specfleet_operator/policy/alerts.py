"""What firing alerts do. Each sets one bound, a floor on the replicas or a ceiling on K.

The bound is worked out when the alert first acts and lifted when it ends, so a repeated alert does nothing more.
Only a floor moves meanwhile: it rises by a step each time that the last step has arrived and has not helped.
"""

import math

from specfleet_api.resource import Control, Spec
from specfleet_api.status import Alert, AlertAction
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.speculation_k import adapts
from specfleet_operator.policy.state import AlertEffect, Change, PolicyState
from specfleet_operator.runtimes.base import Capability
from specfleet_operator.runtimes.registry import RUNTIMES

PREEMPTIONS_ALERT = "SpecfleetPreemptions"
"""The chart's alert that lowers K only to free KV. Where that frees none, it would only cost speed."""
SCALE_UP_SHARE = 0.25
"""The share of replicas that a scale-up alert adds. It adds at least one."""
NEXT_STEP_AFTER_S = 180
"""How long an alert must outlast a step's arrival. The chart's rules see 2 minutes back, and then must be delivered."""


def respond(spec: Spec, observed: Observation, state: PolicyState, now: float) -> tuple[PolicyState, list[Change]]:
    """Sets the bounds of alerts that have begun to fire, and lifts those of alerts that have ended."""
    firing = {alert.fingerprint: alert for alert in observed.alerts if alert.firing(now)}
    state = _with_bounds(state)  # a part of the state that has been reset has lost its bound
    # Ends come second, so that one alert can take over from another without a gap.
    state, began = _set_bounds(spec, observed, state, firing)
    state, ended = _lift_bounds(spec, observed, state, firing)
    state, stepped = _raise_floor(spec, observed, state, now)
    return state, [*began, *ended, *stepped]


def _raise_floor(spec: Spec, observed: Observation, state: PolicyState, now: float) -> tuple[PolicyState, list[Change]]:
    """Takes another step if scale-up alerts still fire well after the last step's replicas became ready."""
    scale = state.scale
    replicas = scale.replicas or 0
    acting = {
        key: effect for key, effect in state.effects.items() if effect.action is AlertAction.SCALE_UP and effect.bound
    }
    bounds = spec.autoscaling
    can_grow = bounds and replicas < bounds.max_replicas and spec.control is Control.ACTIVE
    if not (acting and can_grow and len(observed.ready) >= replicas):
        return state.replace(scale=scale.replace(floor_met_at=None)), []
    met_at = now if scale.floor_met_at is None else scale.floor_met_at
    if now - met_at < NEXT_STEP_AFTER_S:
        return state.replace(scale=scale.replace(floor_met_at=met_at)), []
    raised = {key: effect.replace(bound=_step_from(spec, replicas)) for key, effect in acting.items()}
    after = _with_effects(spec, state.replace(scale=scale.replace(floor_met_at=None)), state.effects | raised)
    name = min(effect.name for effect in acting.values())
    cause = f"alert {name} is still firing, {now - met_at:.0f} s after the replicas became ready"
    return after, [_change(spec, state, after, action=AlertAction.SCALE_UP, cause=cause)]


def _set_bounds(
    spec: Spec, observed: Observation, state: PolicyState, firing: dict[str, Alert]
) -> tuple[PolicyState, list[Change]]:
    changes = []
    for key, alert in firing.items():
        known = state.effects.get(key)
        obstacle = _why_ineffective(spec, observed, alert)
        # An alert that has been answered is looked at again only if it could not act then, and can now.
        if known and (known.bound is not None or obstacle or spec.control is not Control.ACTIVE):
            continue
        no_effect = AlertEffect(name=alert.name, action=alert.action)
        cause = f"alert {alert.name} is firing"
        if obstacle:
            state = state.replace(effects=state.effects | {key: no_effect})
            changes.append(Change("Alert", f"{cause}, and {alert.action} has no effect: {obstacle}"))
            continue
        effect = no_effect.replace(bound=_bound(spec, observed, state, alert))
        acted = _with_effects(spec, state, state.effects | {key: effect})
        change = _change(spec, state, acted, action=alert.action, cause=cause)
        if spec.control is Control.ACTIVE:
            state = acted
        else:
            state = state.replace(effects=state.effects | {key: no_effect})
            change = Change("Advise", f"{change.action}, {change.reason}")
        changes.append(change)
    return state, changes


def _lift_bounds(
    spec: Spec, observed: Observation, state: PolicyState, firing: dict[str, Alert]
) -> tuple[PolicyState, list[Change]]:
    resolved = {alert.fingerprint for alert in observed.alerts if alert.resolved}
    changes = []
    for key, effect in state.effects.items():
        obstacle = _why_ineffective(spec, observed, effect)
        if key in firing and (effect.bound is None or not obstacle):
            continue
        before = state
        others = {other: kept for other, kept in state.effects.items() if other != key}
        if key in firing:
            state = _with_effects(spec, state, others | {key: effect.replace(bound=None)})
            ending = f"no longer has an effect, since {obstacle}"
        else:
            state = _with_effects(spec, state, others)
            ending = "has resolved" if key in resolved else "has expired"
        if effect.bound is not None:
            changes.append(_change(spec, before, state, action=effect.action, cause=f"alert {effect.name} {ending}"))
    return state, changes


def _why_ineffective(spec: Spec, observed: Observation, alert: Alert | AlertEffect) -> str | None:
    """What keeps this alert's action from having an effect, if anything."""
    if alert.action is AlertAction.SCALE_UP:
        return None if spec.autoscaling else "autoscaling is not set"
    frees_kv = Capability.FALLBACK_FREES_KV in RUNTIMES[spec.runtime].capabilities
    if alert.name == PREEMPTIONS_ALERT and alert.action is AlertAction.REDUCE_K and not frees_kv:
        return "a lower K frees no KV in this runtime"
    if adapts(spec):
        return "the pods serve at a fixed K" if observed.fixed_k_pods else None
    return f"speculation.mode is {spec.speculation.mode}" if spec.draft else "the spec names no draft model"


def _bound(spec: Spec, observed: Observation, state: PolicyState, alert: Alert) -> int:
    """The floor or ceiling that an alert sets. It does not build on another's: one trouble often fires several."""
    if alert.action is AlertAction.FALLBACK:
        return 0
    if alert.action is AlertAction.REDUCE_K:
        return max(1, (state.depth.k or spec.speculation.k) // 2)
    assert spec.autoscaling
    if state.scale.floor:  # the ready pods may be those that another alert added
        return state.scale.floor
    serving = max(min(len(observed.ready), state.scale.replicas or 0), spec.autoscaling.min_replicas)
    return _step_from(spec, serving)


def _step_from(spec: Spec, replicas: int) -> int:
    assert spec.autoscaling
    return min(replicas + max(1, math.ceil(replicas * SCALE_UP_SHARE)), spec.autoscaling.max_replicas)


def _with_bounds(state: PolicyState) -> PolicyState:
    """Puts the strictest bound of each kind in force."""
    bounds = [(effect.action, effect.bound) for effect in state.effects.values() if effect.bound is not None]
    ceiling = min((bound for action, bound in bounds if action is not AlertAction.SCALE_UP), default=None)
    floor = max((bound for action, bound in bounds if action is AlertAction.SCALE_UP), default=0)
    return state.replace(depth=state.depth.replace(ceiling=ceiling), scale=state.scale.replace(floor=floor))


def _with_effects(spec: Spec, state: PolicyState, effects: dict[str, AlertEffect]) -> PolicyState:
    """Stores the effects, and brings K and the replicas within their bounds."""
    state = _with_bounds(state.replace(effects=effects))
    scale = state.scale
    if spec.autoscaling:
        least = min(scale.floor, spec.autoscaling.max_replicas)
        if least > (scale.replicas or 0):
            scale = scale.without_timers().replace(replicas=least)
    return state.replace(scale=scale)


def _change(spec: Spec, before: PolicyState, after: PolicyState, *, action: AlertAction, cause: str) -> Change:
    """Describes what the start or the end of an alert did."""
    if action is AlertAction.SCALE_UP:
        if after.scale.replicas != before.scale.replicas:
            return Change("ScaleUp", f"replicas {before.scale.replicas} -> {after.scale.replicas}: {cause}")
        bounds = spec.autoscaling
        if not bounds:
            return Change("Alert", cause)
        least = min(max(after.scale.floor, bounds.min_replicas), bounds.max_replicas)
        return Change("Alert", f"{cause}; the load now sets the replicas, from {least} to {bounds.max_replicas}")
    old = before.depth.in_force
    new = after.depth.in_force
    if old == new:
        return Change("Alert", f"{cause}; K stays at {new}")
    reason = f"K {old} -> {new}: {cause}"
    if new == 0:
        return Change("FallBack", reason)
    if old == 0:
        return Change("Resume", reason)
    return Change("RaiseK" if new > old else "LowerK", reason)
