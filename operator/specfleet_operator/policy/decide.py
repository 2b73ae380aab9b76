"""Puts the rules together: what the spec demands, then what alerts ask for, then what the measurements suggest."""

from specfleet_api.policy import Mode, Policy
from specfleet_api.resource import Control, Spec
from specfleet_api.util.duration import latency_s
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy import (
    adapters,
    alerts,
    canary,
    capacity,
    check,
    draft_swap,
    learning,
    model_changes,
    named_draft,
    rollout,
    scale,
    speculation_k,
    unload,
)
from specfleet_operator.policy.acceptance import update_acceptance, update_trend
from specfleet_operator.policy.learning_state import Trial
from specfleet_operator.policy.state import Change, Decision, KState, PolicyState, ScaleState
from specfleet_operator.policy.traffic import update_traffic
from specfleet_operator.policy.trial import trial_policies, trial_replicas, without_other_drafts

ADVICE_LASTS_S = 900
"""Advice is not repeated if like advice was due this recently."""
ADVICE_SPREAD = 1.5
"""Two pieces of advice are alike if they point the same way, and their numbers are within this factor."""


def decide(
    spec: Spec, observed: Observation, state: PolicyState, now: float, candidate: Spec | None = None
) -> Decision:
    """Decides K, fallback, the replicas and the draft for one pass, and the fate of a new revision of the target.

    `spec` is the one in force, and `candidate` that of the new revision; see `revision.py`.
    """
    if spec.control is Control.PAUSED:
        return hold(spec, observed, state, now, candidate)
    trial = state.trial
    state, drafted = _choose_draft(spec, observed, state, now)
    serving_spec = draft_swap.in_force(spec, state.swap)
    state = _measure(serving_spec, observed, state, trial, now)
    state, demanded = _follow_spec(serving_spec, observed, state, now)
    state, alerted = alerts.respond(serving_spec, observed, state, now)
    tune = _act if spec.control is Control.ACTIVE else _advise
    state, tuned = tune(serving_spec, observed, state, now)
    k_state = speculation_k.choose_prober(serving_spec, observed, state.evidence, state.depth, now=now)
    unload_state, unloaded = unload.follow(serving_spec, observed, state, now)
    adapters_state, adapted = adapters.follow_spec(spec, observed, state.adapters)
    state = state.replace(depth=k_state, unload=unload_state, adapters=adapters_state)
    state, tried = canary.follow(spec, candidate, observed, state, now)
    changes = [*drafted, *demanded, *alerted, *tuned, unloaded, adapted, *tried]
    return _decision(spec, candidate, observed, state, changes)


def hold(spec: Spec, observed: Observation, state: PolicyState, now: float, candidate: Spec | None = None) -> Decision:
    """Keeps measuring and changes nothing. No delay runs meanwhile, since nobody checks that its cause lasts."""
    k_state = state.depth.replace(off_since=None, turning=None)
    scale_state = state.scale.without_timers().replace(floor_met_at=None)
    state = state.replace(depth=k_state, scale=scale_state, unload=state.unload.replace(since=None))
    state = _measure(draft_swap.in_force(spec, state.swap), observed, state, state.trial, now)
    return _decision(spec, candidate, observed, state, [])


def _choose_draft(
    spec: Spec, observed: Observation, state: PolicyState, now: float
) -> tuple[PolicyState, list[Change | None]]:
    """Follows the spec's models, and then learns a better version of the draft."""
    state, judged = named_draft.follow(spec, observed, state, now)
    state, rolled = model_changes.follow_spec(spec, state)
    on_trial = state.trial is not None and state.trial.is_named
    swap, swapped = draft_swap.follow_spec(spec, observed, state.swap, on_trial=on_trial)
    version = state.learning.serving
    state, learnt = learning.follow(spec, observed, state.replace(swap=swap), now)
    if state.learning.serving != version:
        state = model_changes.forget_measurements(state, restart_k=state.depth.k == 0)
    return state, [judged, rolled, swapped, *learnt]


def _measure(spec: Spec, observed: Observation, state: PolicyState, trial: Trial | None, now: float) -> PolicyState:
    """`trial` is as it stood while the pods made these counts."""
    learned = state.learning.name_of(state.learning.serving)
    observed = without_other_drafts(observed, trial, learned)
    stats = update_acceptance(spec, observed, state.evidence, in_fallback=state.depth.k == 0, now=now)
    return state.replace(
        evidence=stats.replace(trend=update_trend(observed, stats.trend, state.depth.in_force, now)),
        flow=update_traffic(spec, observed, state.flow, now),
        scale=capacity.follow_regime(spec, stats, state, now),
    )


def _follow_spec(
    spec: Spec, observed: Observation, state: PolicyState, now: float
) -> tuple[PolicyState, list[Change | None]]:
    """Makes the changes that the spec demands, whatever the measurements are."""
    new_k_state, set_k = speculation_k.follow_spec(spec, observed, state.evidence, state.depth)
    new_scale, scaled = scale.follow_spec(spec, observed, state.scale, now)
    new_scale, ignored = scale.notice_unused_replicas(spec, new_scale)
    replicas = new_scale.replicas or 0
    rolling = unload.as_rollout(observed, state.unload, replicas)
    making_room, made_room = rollout.make_room(spec, rolling, state.making_room, replicas=replicas, now=now)
    return state.replace(depth=new_k_state, scale=new_scale, making_room=making_room), [
        set_k,
        scaled,
        ignored,
        made_room,
    ]


def _act(spec: Spec, observed: Observation, state: PolicyState, now: float) -> tuple[PolicyState, list[Change | None]]:
    """Moves K and the replicas as the measurements suggest."""
    new_k_state, tuned = speculation_k.tune(spec, observed, state.evidence, state.depth, now=now)
    new_scale, scaled = _tune_replicas(spec, observed, state, now)
    return state.replace(depth=new_k_state.replace(advised=None), scale=new_scale.replace(advised=None)), [
        tuned,
        scaled,
    ]


def _advise(
    spec: Spec, observed: Observation, state: PolicyState, now: float
) -> tuple[PolicyState, list[Change | None]]:
    """Runs the same rules as `_act`, keeps K and the replicas as they are, and gives each piece of advice once."""
    k_state, tuned = speculation_k.tune(spec, observed, state.evidence, state.depth, now=now)
    scale_state, scaled = _tune_replicas(spec, observed, state, now)
    advice = []
    if k_state.k != state.depth.k:
        wanted = k_state.k
        k_state = state.depth.replace(off_since=None, turning=None, advised_at=now)
        if not _already_advised(state.depth, state.depth.k, wanted, now):
            advice.append(tuned)
            k_state = k_state.replace(advised=wanted)
    if scaled:
        wanted = scale_state.replicas or 0
        scale_state = scale_state.replace(replicas=state.scale.replicas, advised_at=now)
        if not _already_advised(state.scale, state.scale.replicas or 0, wanted, now):
            advice.append(scaled)
            scale_state = scale_state.replace(advised=wanted)
    changes: list[Change | None] = [Change("Advise", f"{each.action}, {each.reason}") for each in advice if each]
    return state.replace(depth=k_state, scale=scale_state), changes


def _tune_replicas(
    spec: Spec, observed: Observation, state: PolicyState, now: float
) -> tuple[ScaleState, Change | None]:
    """No capacity is learnt while replicas lose or regain the draft, as in any rollout."""
    rolling = unload.as_rollout(observed, state.unload, state.scale.replicas or 0)
    return scale.tune(spec, rolling, state.scale, state.flow, now=now)


def _already_advised(state: KState | ScaleState, present: int, wanted: int, now: float) -> bool:
    if state.advised is None or now - state.advised_at > ADVICE_LASTS_S:
        return False
    low, high = sorted((state.advised, wanted))
    same_direction = not low <= present <= high
    return same_direction and high <= ADVICE_SPREAD * low


def _decision(
    spec: Spec, candidate: Spec | None, observed: Observation, state: PolicyState, changes: list[Change | None]
) -> Decision:
    replicas = spec.replicas if state.scale.replicas is None else state.scale.replicas
    max_unavailable = 1 if state.making_room else spec.rollout.max_unavailable
    objective = spec.slo.time_per_output_token if spec.slo else None
    policy = Policy(
        Mode(spec.speculation.mode.lower()),
        state.depth.in_force,
        lookup=spec.speculation.lookup,
        time_per_output_token_s=latency_s(objective) if objective else 0,
        max_bits_per_byte=check.serving_limit(spec, observed, state.revision),
    )
    canary_plan = canary.plan(candidate, observed, state, policy, replicas=replicas)
    main, plain = unload.split_replicas(
        spec, observed, state.unload, replicas=replicas - canary_plan.displaced, max_unavailable=max_unavailable
    )
    return Decision(
        state=state,
        policy=policy,
        replicas=replicas,
        max_unavailable=max_unavailable,
        adapters=adapters.plan(spec, state.adapters),
        changes=tuple(filter(None, changes)),
        limit=scale.limit(spec, observed, state.scale, state.flow),
        swaps=draft_swap.swap_requests(spec, observed, state),
        plain_replicas=plain,
        displaced_replicas=replicas - main,
        trial_replicas=trial_replicas(observed, state.trial),
        canary=canary_plan,
        trial_policies=trial_policies(spec, state, policy),
    )
