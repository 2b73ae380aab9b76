"""Tries a new revision of the target in pods of its own, and promotes it or rolls it back.

One pod first takes the check. With `rollout.canary`, the pods then get a share of the traffic. They count as no
replicas, so nothing that they measure reaches another rule. A promotion removes them, and the replicas roll as usual.
"""

import math
from dataclasses import replace

from specfleet_api.kube.conditions import true_condition
from specfleet_api.policy import Policy
from specfleet_api.resource import Canary, Spec
from specfleet_api.util.duration import seconds
from specfleet_operator.causes import Cause
from specfleet_operator.kube.manifests import digest
from specfleet_operator.kube.names import CANARY_DEPLOYMENT
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy import check, rollout
from specfleet_operator.policy.canary_analysis import MIN_REPLIES, add_scrapes, compare, has_enough
from specfleet_operator.policy.model_changes import target_edits
from specfleet_operator.policy.revision import attempt_key, revision_id
from specfleet_operator.policy.revision_state import CanaryPlan, Candidate, Phase, Revision, RevisionState
from specfleet_operator.policy.scale import MAX_GAP_S
from specfleet_operator.policy.state import Change, PolicyState

FAILED = "CanaryFailed"
HEADROOM = 1.15
"""A canary pod gets at most this many times an old pod's share of the traffic."""
WARM_UP_S = 60
"""Latency is not counted for this long, or for a fifth of the duration if that is less."""
MIN_OVERTIME_S = 300
"""A canary without a verdict goes on for twice its duration more, and for at least this long."""


def follow(
    in_force: Spec, spec: Spec | None, observed: Observation, state: PolicyState, now: float
) -> tuple[PolicyState, list[Change | None]]:
    """Moves the new revision in `spec`, if there is one, toward its verdict."""
    revisions = check.track(in_force, observed, state.revision)
    state = state.replace(revision=revisions)
    if spec is None:
        return state.replace(revision=revisions.replace(candidate=None)), []
    candidate = _present_candidate(spec, revisions)
    if spec.rollout.accept == revision_id(spec):
        return _promote(spec, state, candidate, "rollout.accept names it")
    if revisions.previous and revisions.previous.id == revision_id(spec):
        candidate = _fresh(spec).replace(bits_per_byte=revisions.previous.bits_per_byte)
        return _promote(spec, state, candidate, "it served before the present one")
    started = None
    if candidate is None:
        candidate = _fresh(spec)
        edits = target_edits(in_force.runtime, in_force.target, spec)
        started = Change("TryTarget", f"{revision_id(spec)}: {', '.join(edits)}")
    if candidate.phase is Phase.FAILED:
        return state, []

    candidate, made_room = _make_room(spec, observed, candidate, replicas=state.scale.replicas or 0, now=now)
    candidate, passed = _take_check(spec, observed, candidate.replace(terms=_terms(spec)), state)
    if candidate.phase is Phase.CANARY and spec.rollout.canary and not passed:
        same_draft = not (in_force.pool or state.learning.serving)  # A canary has neither a pool nor learned versions.
        candidate = _measure(spec.rollout.canary, observed, candidate, now)
        candidate, passed = _judge(spec.rollout.canary, observed, candidate, same_draft=same_draft)
    if passed:
        state, promoted = _promote(spec, state, candidate, passed)
        return state, [started, made_room, *promoted]
    failed = Change("RollBack", f"{revision_id(spec)} {candidate.failure}") if candidate.failure else None
    return state.replace(revision=revisions.replace(candidate=candidate)), [started, made_room, failed]


def _terms(spec: Spec) -> str:
    return digest(spec.rollout.canary.to_manifest()) if spec.rollout.canary else ""


def _fresh(spec: Spec) -> Candidate:
    return Candidate(attempt=attempt_key(spec), terms=_terms(spec))


def _present_candidate(spec: Spec, revisions: RevisionState) -> Candidate | None:
    """The stored candidate, unless the spec has changed so that it must start again."""
    candidate = revisions.candidate
    if candidate is None or candidate.attempt != attempt_key(spec):
        return None
    return None if candidate.phase is Phase.FAILED and candidate.terms != _terms(spec) else candidate


def _promote(
    spec: Spec, state: PolicyState, candidate: Candidate | None, why: str
) -> tuple[PolicyState, list[Change | None]]:
    """The next pass puts the revision in force. If it needed an old replica's room, so will its rollout."""
    candidate = candidate or _fresh(spec)
    promoted = Revision(id=revision_id(spec), bits_per_byte=candidate.bits_per_byte)
    state = state.replace(
        revision=RevisionState(serving=promoted, previous=state.revision.serving),
        making_room=state.making_room or (candidate.displaces and spec.rollout.max_unavailable == 0),
    )
    return state, [Change("PromoteTarget", f"{promoted.id}: {why}")]


def _fail(candidate: Candidate, failure: str) -> Candidate:
    return Candidate(
        attempt=candidate.attempt,
        terms=candidate.terms,
        phase=Phase.FAILED,
        bits_per_byte=candidate.bits_per_byte,
        failure=failure,
    )


def _pods(observed: Observation) -> list[Pod]:
    return [pod for pod in observed.canary_pods if pod.current]


def as_rollout(observed: Observation) -> Observation:
    """The observation in which the replicas are of an older template, and the new revision's pods of the newest.

    Once one of those serves, the others are extra, and are left out.
    """
    pods = _pods(observed)
    old = (replace(pod, current=False) for pod in observed.pods)
    return replace(observed, pods=(*old, *([pod for pod in pods if pod.ready] or pods)))


def _make_room(
    spec: Spec, observed: Observation, candidate: Candidate, *, replicas: int, now: float
) -> tuple[Candidate, Change | None]:
    """Has one old replica give way where a rollout would stop it first, unless an extra pod finds room."""
    if candidate.displaces or candidate.phase is not Phase.CHECK or not replicas or observed.canary_name_taken:
        return candidate, None
    if spec.rollout.max_unavailable > 0:
        refused = true_condition(observed.children.get(CANARY_DEPLOYMENT, {}).get("status", {}), "ReplicaFailure")
        has_no_room = bool(refused) or any(pod.unschedulable is not None for pod in _pods(observed))
        return candidate.replace(displaces=has_no_room or spec.rollout.max_surge == 0), None
    displaces, change = rollout.make_room(spec, as_rollout(observed), False, replicas=replicas, now=now)
    return candidate.replace(displaces=displaces), change


def _take_check(spec: Spec, observed: Observation, candidate: Candidate, state: PolicyState) -> tuple[Candidate, str]:
    """Also returns why the revision is to be promoted, if the check is all that it needs."""
    revisions = state.revision
    pods = _pods(observed)
    scores = [pod.reading.bits_per_byte for pod in pods if pod.reading.bits_per_byte is not None]
    if scores:
        candidate = candidate.replace(bits_per_byte=check.rounded(max(scores)))
    figures = check.describe(candidate.bits_per_byte, revisions)
    if any(check.is_over(pod, check.candidate_limit(revisions)) for pod in pods):
        # The pod withholds service meanwhile, so it can wait for an old pod that has yet to report its score.
        awaits_score = check.baseline(revisions) is None and any(not pod.reading.load for pod in observed.ready)
        return (candidate if awaits_score else _fail(candidate, f"failed its check: {figures}")), ""
    if candidate.phase is Phase.CHECK and not any(pod.ready for pod in pods):
        return candidate, ""
    if not spec.rollout.canary:
        return candidate, figures
    is_broken = bool(observed.pods) and all(pod.failure or pod.reading.withheld for pod in observed.pods)
    has_given_way = candidate.displaces and state.scale.replicas == 1
    if candidate.phase is Phase.CHECK and (is_broken or has_given_way):
        return candidate, f"{figures}; no old pod serves that a canary could be compared with"
    return candidate.replace(phase=Phase.CANARY), ""


def _measure(canary: Canary, observed: Observation, candidate: Candidate, now: float) -> Candidate:
    """Time counts only as far as passes have seen it, so a dead or paused operator runs no canary out."""
    step_s = max(0, now - candidate.at) if candidate.at else 0
    candidate = candidate.replace(at=now, elapsed_s=candidate.elapsed_s + min(MAX_GAP_S, step_s))
    sharing = [pod for pod in _pods(observed) if pod.ready and pod.canary_weight and pod.reading.traffic]
    if not sharing:
        return candidate
    scraped_s = max(pod.reading.traffic.seconds for pod in sharing if pod.reading.traffic)
    warm = candidate.served_s >= min(WARM_UP_S, seconds(canary.duration) / 5)
    return candidate.replace(
        served_s=candidate.served_s + min(step_s, scraped_s),
        old=add_scrapes(candidate.old, observed.ready, warm=warm),
        new=add_scrapes(candidate.new, sharing, warm=warm),
    )


def _judge(canary: Canary, observed: Observation, candidate: Candidate, *, same_draft: bool) -> tuple[Candidate, str]:
    """Also returns why the revision is to be promoted, if it is."""
    restarts = {}
    for pod in _pods(observed):
        if pod.restarts > candidate.restarts.get(pod.name, pod.restarts):
            cause = f": {pod.failure.message}" if pod.failure else ""
            return _fail(candidate, f"failed its canary: pod {pod.name} has restarted{cause}"), ""
        if pod.ready or pod.name in candidate.restarts:
            restarts[pod.name] = pod.restarts
    candidate = candidate.replace(restarts=restarts)

    findings = compare(candidate.old, candidate.new, max_slowdown=canary.max_slowdown, same_draft=same_draft)
    worst_first = sorted(findings, key=lambda finding: (not finding.is_certain, not finding.is_worse))
    figures = "; ".join([*(finding.text for finding in worst_first), _extent(candidate)])
    if any(finding.is_certain for finding in findings):
        return _fail(candidate, f"failed its canary: {figures}"), ""
    duration_s = seconds(canary.duration)
    is_enough = has_enough(candidate.old, candidate.new)
    if is_enough and candidate.served_s >= duration_s and not any(finding.is_worse for finding in findings):
        return candidate, figures
    if candidate.elapsed_s < duration_s + max(2 * duration_s, MIN_OVERTIME_S):
        return candidate, ""
    if is_enough and candidate.served_s >= duration_s:
        return _fail(candidate, f"failed its canary: {figures}"), ""
    needs = f"it needs {MIN_REPLIES} replies on each side, spread over {canary.duration}"
    return _fail(candidate, f"had too little traffic to be judged: {figures}; {needs}"), ""


def _extent(candidate: Candidate) -> str:
    replies = f"{candidate.new.replies:.0f} replies beside {candidate.old.replies:.0f}"
    return f"{replies} in {candidate.served_s:.0f} s"


def plan(spec: Spec | None, observed: Observation, state: PolicyState, policy: Policy, *, replicas: int) -> CanaryPlan:
    """`policy` and `replicas` are those of the serving revision."""
    # The gateway knows a pod by its owners, so the Deployment stays until its last pod has drained.
    remains = observed.requested_of(CANARY_DEPLOYMENT) or observed.canary_pods or observed.canary_pods_stop
    # Both sides draft at one K, or that would show as a difference in speed.
    k = min(policy.k, spec.speculation.max_k) if spec and spec.draft else 0
    own_policy = replace(policy, k=k, max_bits_per_byte=check.candidate_limit(state.revision))
    idle = CanaryPlan(spec, replicas=0 if remains else None, policy=own_policy)
    if spec is None:
        return idle
    name = revision_id(spec)
    if state.revision.serving and state.revision.serving.id == name:
        # An old pod would only be started to be replaced in the next pass.
        is_short = (observed.requested_replicas or 0) < replicas
        return replace(idle, displaces=is_short, progress=Cause("RollingOut", f"revision {name} has been promoted"))
    checking = Cause("CheckingTarget", f"revision {name} loads in a pod of its own, to be checked before it serves")
    candidate = _present_candidate(spec, state.revision)
    if candidate is None:  # The operator is paused, or has refused the spec.
        return replace(idle, progress=checking)
    remedy = f"Revert the manifest or correct it, or to roll it out anyway, set rollout.accept: {name}"
    if candidate.phase is Phase.FAILED:
        message = f"revision {name} {candidate.failure}. The earlier revision stays in force. {remedy}"
        return replace(idle, failure=Cause(FAILED, message))
    if observed.canary_name_taken:
        message = f"revision {name} cannot be tried: another's Deployment has this resource's name with -canary"
        return replace(idle, failure=Cause("NameTaken", f"{message}. Remove it, or set rollout.accept: {name}"))

    may_be_short = replicas > 1 or spec.rollout.max_unavailable > 0 or not observed.ready
    trying = replace(idle, replicas=1, displaces=candidate.displaces and may_be_short and replicas > 0)
    canary = spec.rollout.canary
    if candidate.phase is Phase.CHECK or canary is None:
        return replace(trying, progress=checking)
    weight = _weight(canary, observed)
    wanted = 1 if candidate.displaces else math.ceil(replicas * canary.weight / (100 - canary.weight) / HEADROOM)
    needs = f"it needs {MIN_REPLIES} replies and {canary.duration}"
    progress = Cause("Canary", f"revision {name} gets {weight:g}% of the traffic: {_extent(candidate)}; {needs}")
    return replace(trying, replicas=max(1, wanted), weight=weight, progress=progress)


def _weight(canary: Canary, observed: Observation) -> float:
    """The spec's weight, as far as the ready pods can carry it. It is 0 while no old pod serves, or they get all."""
    capacity = HEADROOM * sum(pod.ready for pod in _pods(observed))
    if not observed.ready:
        return 0
    return min(canary.weight, round(100 * capacity / (capacity + len(observed.ready)), 1))
