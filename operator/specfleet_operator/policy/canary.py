"""Tries a new revision of the target in pods of its own, and promotes it or rolls it back.

One pod first takes the check. With `rollout.canary`, the pods then get a share of the traffic. They count as no
replicas, so nothing that they measure reaches another rule. A promotion removes them, and the replicas roll as usual.
"""

import math
from dataclasses import replace

from specfleet_api.kube.conditions import true_condition
from specfleet_api.policy import Policy
from specfleet_api.resource import Canary, Spec
from specfleet_api.split import SplitOutcome
from specfleet_api.util.duration import seconds
from specfleet_operator.causes import Cause
from specfleet_operator.kube.manifests import digest
from specfleet_operator.kube.names import CANARY_DEPLOYMENT
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy import check, rollout
from specfleet_operator.policy.canary_analysis import MIN_REPLIES, add_scrapes, compare, compare_split, has_enough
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
DOWN_S = 300
"""An old pod that fails counts as down after this long, so that a single restart spares no revision its canary."""
DISPLACE_EVERY_S = 120
"""While the new pod finds no room, a further old replica gives way this often, up to `maxUnavailable`."""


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
    previous = revisions.previous
    if previous and previous.id == revision_id(spec) and not previous.reverted and revisions.serving:
        state = state.replace(revision=revisions.replace(serving=revisions.serving.replace(reverted=True)))
        candidate = _fresh(spec).replace(bits_per_byte=previous.bits_per_byte)
        return _promote(spec, state, candidate, "it served before the present one")
    started = None
    if candidate is None:
        candidate = _fresh(spec)
        edits = target_edits(in_force.runtime, in_force.target, spec)
        started = Change("TryTarget", f"{revision_id(spec)}: {', '.join(edits)}")
    if candidate.phase is Phase.FAILED:
        return state, []

    replicas = state.scale.replicas or 0
    candidate, made_room = _make_room(spec, observed, candidate, replicas=replicas, now=now)
    candidate, passed = _take_check(spec, observed, candidate.replace(terms=_terms(spec)), revisions)
    if candidate.phase is Phase.CANARY and spec.rollout.canary and not passed:
        same_draft = not (in_force.pool or state.learning.serving)  # A canary has neither a pool nor learned versions.
        alone = _is_alone(observed, candidate, replicas=replicas, now=now)
        candidate = _count_split(observed, _measure(spec.rollout.canary, observed, candidate, now))
        candidate, passed = _judge(spec.rollout.canary, observed, candidate, same_draft=same_draft, alone=alone)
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
        making_room=state.making_room or (candidate.displaced > 0 and spec.rollout.max_unavailable == 0),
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
    """Has old replicas give way, as few as the new pod needs, and no more than a rollout would stop first."""
    most = min(replicas, max(1, spec.rollout.max_unavailable))
    too_soon = now - candidate.displaced_at < DISPLACE_EVERY_S
    if candidate.displaced >= most or too_soon or candidate.phase is not Phase.CHECK or observed.canary_name_taken:
        return candidate, None
    change = None
    if spec.rollout.max_unavailable > 0:
        gives_way = _lacks_room(observed, now) or not (spec.rollout.max_surge or candidate.displaced)
    else:
        gives_way, change = rollout.make_room(spec, as_rollout(observed), False, replicas=replicas, now=now)
    return (candidate.replace(displaced=candidate.displaced + 1, displaced_at=now) if gives_way else candidate), change


def _lacks_room(observed: Observation, now: float) -> bool:
    """A pod may lack a node or a quota, or wait for a volume that an old pod holds on another node."""
    refused = true_condition(observed.children.get(CANARY_DEPLOYMENT, {}).get("status", {}), "ReplicaFailure")
    return bool(refused) or any(
        pod.unschedulable is not None or (pod.waiting == "ContainerCreating" and rollout.has_waited(pod, now))
        for pod in _pods(observed)
    )


def _take_check(
    spec: Spec, observed: Observation, candidate: Candidate, revisions: RevisionState
) -> tuple[Candidate, str]:
    """Also returns why the revision is to be promoted, if the check is all that it needs."""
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
    return candidate.replace(phase=Phase.CANARY), ""


def _is_alone(observed: Observation, candidate: Candidate, *, replicas: int, now: float) -> bool:
    """Whether the new revision is ready, while no old pod serves or is going to."""
    has_given_way = 0 < replicas <= candidate.displaced
    is_down = bool(observed.pods) and all(_is_down(pod, now) for pod in observed.pods)
    return (has_given_way or is_down) and any(pod.ready for pod in _pods(observed))


def _is_down(pod: Pod, now: float) -> bool:
    if pod.unschedulable is not None:
        return rollout.has_waited(pod, now)
    fails = pod.failure is not None and pod.failure_until is None
    return pod.reading.withheld or (fails and now - (pod.unready_since or now) >= DOWN_S)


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


def _count_split(observed: Observation, candidate: Candidate) -> Candidate:
    """Gateways keep totals for each of its pods. The most that was seen outlasts a failed scrape and a restart."""
    names = {pod.name for pod in _pods(observed)}
    split = dict(candidate.split)
    for outcome in SplitOutcome:
        counts = (each for each in observed.gateway_stats.split if each.pod in names and each.outcome == outcome)
        requests = sum(each.requests for each in counts)
        if requests > split.get(outcome, 0):
            split[outcome] = requests
    return candidate.replace(split=split)


def _judge(
    canary: Canary, observed: Observation, candidate: Candidate, *, same_draft: bool, alone: bool
) -> tuple[Candidate, str]:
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
    findings += compare_split(candidate.split)
    worst_first = sorted(findings, key=lambda finding: (not finding.is_certain, not finding.is_worse))
    figures = "; ".join([*(finding.text for finding in worst_first), _extent(candidate)])
    if any(finding.is_certain for finding in findings):
        return _fail(candidate, f"failed its canary: {figures}"), ""
    duration_s = seconds(canary.duration)
    is_enough = has_enough(candidate.old, candidate.new) and SplitOutcome.CANARY in candidate.split
    is_worse = any(finding.is_worse for finding in findings)
    if alone and not is_worse:
        return candidate, "it has passed its check, and no old pod serves that a canary could be compared with"
    if is_enough and candidate.served_s >= duration_s and not is_worse:
        return candidate, figures
    if candidate.elapsed_s < duration_s + max(2 * duration_s, MIN_OVERTIME_S):
        return candidate, ""
    if is_enough and candidate.served_s >= duration_s:
        return _fail(candidate, f"failed its canary: {figures}"), ""
    needs = f"it needs {MIN_REPLIES} replies on each side through a gateway, spread over {canary.duration}"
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
        short = max(0, replicas - (observed.requested_replicas or 0))
        return replace(idle, displaced=short, progress=Cause("RollingOut", f"revision {name} has been promoted"))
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

    may_be_short = spec.rollout.max_unavailable or int(replicas > 1 or not observed.ready)
    trying = replace(idle, replicas=1, displaced=min(candidate.displaced, may_be_short, replicas))
    canary = spec.rollout.canary
    if candidate.phase is Phase.CHECK or canary is None:
        return replace(trying, progress=checking)
    weight = _weight(canary, observed)
    wanted = 1 if candidate.displaced else math.ceil(replicas * canary.weight / (100 - canary.weight) / HEADROOM)
    needs = f"it needs {MIN_REPLIES} replies and {canary.duration}"
    progress = Cause("Canary", f"revision {name} gets {weight:g}% of the traffic: {_extent(candidate)}; {needs}")
    return replace(trying, replicas=max(1, wanted), weight=weight, progress=progress)


def _weight(canary: Canary, observed: Observation) -> float:
    """The spec's weight, as far as the ready pods can carry it. It is 0 while no old pod serves, or they get all."""
    capacity = HEADROOM * sum(pod.ready for pod in _pods(observed))
    if not observed.ready:
        return 0
    return min(canary.weight, round(100 * capacity / (capacity + len(observed.ready)), 1))
