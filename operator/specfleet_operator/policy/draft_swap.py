"""A change of draft while serving. One replica tries it, and only then do the others and new pods get it."""

import math

from specfleet_api.resource import Draft, Spec
from specfleet_api.settings import DraftChoice
from specfleet_operator.observe.snapshot import Attempt, Cause, Observation, Pod, digest
from specfleet_operator.policy.state import Change, Swap, Trial

_DRAFTS_FAULTS = ("EngineCannotStart", "OutOfMemory")
_TARGETS_KEPT = 4
_LOADING_SHARE = 0.25
"""Of the replicas, at one time. Each pauses while it times the new draft."""


def target_key(spec: Spec) -> str:
    return digest([spec.target.model, spec.target.revision])


def follow_spec(spec: Spec, seen: Observation, swap: Swap) -> tuple[Swap, Change | None]:
    swap, change = _follow(spec, seen, swap)
    if swap.serving is None:
        return swap.but(trial=None), change
    others = (start for start in swap.starts if start[0] != swap.basis)
    starts = ((swap.basis, swap.serving), *others)[:_TARGETS_KEPT]
    return swap.but(starts=starts, trial=None if swap.serving == spec.swappable else swap.trial), change


def _follow(spec: Spec, seen: Observation, swap: Swap) -> tuple[Swap, Change | None]:
    wanted, basis = spec.swappable, target_key(spec)
    if wanted is None or swap.serving is None or basis != swap.basis:  # the pods roll anyway
        return swap.but(basis=basis, serving=wanted), None
    if wanted == swap.serving:
        return swap, None
    pods, change = _replicas(seen), f"draft {swap.serving.choice} -> {wanted.choice}"
    if proof := next((pod for pod in pods if pod.reading.draft == wanted.choice), None):
        return swap.but(serving=wanted), Change("SwapDraft", f"{change}: pod {proof.name} serves with it")
    trial = swap.trial if swap.trial and swap.trial.draft == wanted else None
    faulty = any(pod.current and pod.failure and pod.failure.reason in _DRAFTS_FAULTS for pod in seen.pods)
    failing = faulty and not pods and not trial  # after a trial, the new draft may be what brought them down
    if failing or any(pod.reading.load and not _swaps(pod) for pod in pods):
        why = "no pod starts with the old one" if failing else "these engines cannot change it as they serve"
        restart = swap.but(serving=wanted, restart=digest(wanted.to_manifest()))
        return restart, Change("SwapDraft", f"{change}, with new pods: {why}")
    return swap.but(trial=_next_trial(wanted, seen, trial)), None


def _next_trial(wanted: Draft, seen: Observation, trial: Trial | None) -> Trial | None:
    """It stays with its pod, through a crash too, so that a draft that kills engines kills only one."""
    able = sorted(filter(_swaps, _replicas(seen)), key=lambda pod: _heading_for(pod) != wanted.choice)
    if not able or (trial and any(pod.current and pod.name == trial.pod for pod in seen.pods)):
        return trial
    return Trial(draft=wanted, pod=able[0].name, restarts=able[0].restarts)


def _fallen(seen: Observation, trial: Trial | None) -> bool:
    return bool(trial and any(pod.name == trial.pod and pod.restarts > trial.restarts for pod in seen.pods))


def in_force(spec: Spec, swap: Swap) -> Spec:
    """K and its evidence belong to the draft that serves."""
    return spec.model_copy(update={"draft": swap.serving}) if spec.swappable and swap.serving else spec


def orders(spec: Spec, seen: Observation, swap: Swap) -> dict[str, DraftChoice]:
    if spec.swappable is None:
        return {}
    wanted, pods = spec.swappable.choice, list(filter(_swaps, _replicas(seen)))
    untold = [pod for pod in pods if _heading_for(pod) != wanted]
    if spec.swappable != swap.serving:
        chosen = swap.trial.pod if swap.trial and not _fallen(seen, swap.trial) else None
        untold = [pod for pod in untold if pod.name == chosen]
    else:
        loading = sum(pod.reading.attempt == Attempt(wanted) for pod in pods)
        untold = untold[: max(0, math.ceil(_LOADING_SHARE * len(pods)) - loading)]
    return {pod.name: wanted for pod in untold}


def verdict(spec: Spec, seen: Observation, swap: Swap) -> tuple[bool | None, Cause]:
    """The condition DraftLoaded."""
    assert spec.draft
    wanted, pods = spec.draft.choice, _replicas(seen)
    if spec.pool:
        return _pool_verdict(wanted, spec.pool.replicas, seen)
    if swap.trial and swap.trial.draft == spec.draft and _fallen(seen, swap.trial):
        cause = f"pod {swap.trial.pod} has restarted since it was told to load {wanted}; delete it to try again"
        return False, Cause("DraftRefused", cause)
    for pod in pods:
        if (attempt := pod.reading.attempt) and attempt.draft == wanted and attempt.error:
            return False, Cause("DraftRefused", f"pod {pod.name} cannot use {wanted}: {attempt.error}")
    if not pods:
        return None, Cause("NoReadyReplica", f"no pod has loaded {wanted} yet")
    behind = sum(_swaps(pod) and pod.reading.draft != wanted for pod in pods)
    if spec.swappable and (behind or spec.swappable != swap.serving):
        return False, Cause("Swapping", f"{behind or len(pods)} of {len(pods)} replicas have yet to load {wanted}")
    return True, Cause("Loaded", f"the draft is {wanted}")


def _pool_verdict(wanted: DraftChoice, replicas: int, seen: Observation) -> tuple[bool | None, Cause]:
    current = [pod for pod in seen.draft_workers if pod.current]
    for pod in current:
        if pod.failure or pod.unschedulable is not None:
            reason, why = ("DraftRefused", pod.failure.message) if pod.failure else ("Unschedulable", pod.unschedulable)
            return False, Cause(reason, f"pod {pod.name} cannot run {wanted}: {why}")
    ready = sum(pod.ready for pod in current)
    count = f"{ready} of {replicas} draft workers run {wanted}"
    if ready < replicas or len(current) < len(seen.draft_workers):
        return False, Cause("Swapping", count)
    return bool(ready), Cause("Loaded" if ready else "NoWorkers", count)


def _replicas(seen: Observation) -> list[Pod]:
    return [pod for pod in seen.ready if pod.current]


def _swaps(pod: Pod) -> bool:
    return bool(pod.reading.draft or pod.reading.attempt)


def _heading_for(pod: Pod) -> DraftChoice | None:
    return pod.reading.attempt.draft if pod.reading.attempt else pod.reading.draft
