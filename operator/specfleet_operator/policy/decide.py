"""Puts the rules together: what the spec demands, then what alerts ask for, then what the measurements suggest."""

from specfleet_api.policy import Mode, Policy
from specfleet_api.resource import Control, Spec
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy import alerts, capacity, draft_swap, rollout, scale, speculation_k, traffic
from specfleet_operator.policy.acceptance import follow_trend, gather
from specfleet_operator.policy.state import Change, Decision, KState, PolicyState, Scale

ADVICE_LASTS_S, ADVICE_SPREAD = 900, 1.5
"""Advice is the same if it was due this recently, points the same way, and its number is within this factor."""


def decide(spec: Spec, seen: Observation, state: PolicyState, now: float) -> Decision:
    if spec.control is Control.PAUSED:
        return hold(spec, seen, state, now)
    new_swap, swapped = draft_swap.follow_spec(spec, seen, state.swap)
    asked, spec, state = spec, draft_swap.in_force(spec, new_swap), state.but(swap=new_swap)
    state, demanded = _follow_spec(spec, seen, _measure(spec, seen, state, now), now)
    state, alerted = alerts.respond(spec, seen, state, now)
    state, suggested = (_act if spec.control is Control.ACTIVE else _advise)(spec, seen, state, now)
    state = state.but(depth=speculation_k.choose_prober(spec, seen, state.evidence, state.depth, now))
    return _decision(asked, seen, state, [swapped, *demanded, *alerted, *suggested])


def hold(spec: Spec, seen: Observation, state: PolicyState, now: float) -> Decision:
    """Keeps measuring and changes nothing. No delay runs meanwhile, since nobody checks that its cause lasts."""
    state = state.but(depth=state.depth.but(off_since=None, turning=None), scale=state.scale.untimed())
    return _decision(spec, seen, _measure(draft_swap.in_force(spec, state.swap), seen, state, now), [])


def _measure(spec: Spec, seen: Observation, state: PolicyState, now: float) -> PolicyState:
    evidence, k = gather(spec, seen, state.evidence, now), state.depth.in_force
    return state.but(
        evidence=evidence.but(trend=follow_trend(seen, evidence.trend, k, now)),
        flow=traffic.follow(spec, seen, state.flow, now),
        scale=capacity.follow_regime(spec, evidence, state.depth, state.scale, now),
    )


def _follow_spec(
    spec: Spec, seen: Observation, state: PolicyState, now: float
) -> tuple[PolicyState, list[Change | None]]:
    new_depth, set_k = speculation_k.follow_spec(spec, state.evidence, state.depth)
    new_scale, scaled = scale.follow_spec(spec, seen, state.scale, now)
    making_room, made_room = rollout.make_room(spec, seen, state.making_room)
    return state.but(depth=new_depth, scale=new_scale, making_room=making_room), [set_k, scaled, made_room]


def _act(spec: Spec, seen: Observation, state: PolicyState, now: float) -> tuple[PolicyState, list[Change | None]]:
    new_depth, tuned = speculation_k.tune(spec, seen, state.evidence, state.depth, now)
    new_scale, scaled = scale.tune(spec, seen, state.scale, now, state.flow)
    return state.but(depth=new_depth.but(advised=None), scale=new_scale.but(advised=None)), [tuned, scaled]


def _advise(spec: Spec, seen: Observation, state: PolicyState, now: float) -> tuple[PolicyState, list[Change | None]]:
    """Runs the same rules, keeps K and the replicas as they are, and gives each piece of advice once."""
    new_depth, tuned = speculation_k.tune(spec, seen, state.evidence, state.depth, now)
    new_scale, scaled = scale.tune(spec, seen, state.scale, now, state.flow)
    advice = []
    if new_depth.k != state.depth.k:
        kept = state.depth.but(off_since=None, turning=None, advised_at=now)
        if not _advised(state.depth, state.depth.k, new_depth.k, now):
            advice, kept = [tuned], kept.but(advised=new_depth.k)
        new_depth = kept
    if scaled:
        wanted = new_scale.replicas or 0
        new_scale = new_scale.but(replicas=state.scale.replicas, advised_at=now)
        if not _advised(state.scale, state.scale.replicas or 0, wanted, now):
            advice, new_scale = [*advice, scaled], new_scale.but(advised=wanted)
    changes: list[Change | None] = [Change("Advise", f"{c.action}, {c.reason}") for c in advice if c]
    return state.but(depth=new_depth, scale=new_scale), changes


def _advised(memory: KState | Scale, present: int, wanted: int, now: float) -> bool:
    if memory.advised is None or now - memory.advised_at > ADVICE_LASTS_S:
        return False
    low, high = sorted((memory.advised, wanted))
    return not low <= present <= high and high <= ADVICE_SPREAD * low


def _decision(spec: Spec, seen: Observation, state: PolicyState, changes: list[Change | None]) -> Decision:
    return Decision(
        state=state,
        policy=Policy(Mode(spec.speculation.mode.lower()), state.depth.in_force, lookup=spec.speculation.lookup),
        replicas=spec.replicas if state.scale.replicas is None else state.scale.replicas,
        max_unavailable=1 if state.making_room else spec.rollout.max_unavailable,
        changes=tuple(filter(None, changes)),
        limit=scale.limit(spec, seen, state.scale, state.flow),
        swaps=draft_swap.orders(spec, seen, state.swap),
    )
