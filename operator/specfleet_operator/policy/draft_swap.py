"""Changes the draft while serving. One replica, the canary, tries it, and only then do the others get it."""

import math
from dataclasses import replace

from specfleet_api.resource import Draft, Spec
from specfleet_api.settings import DraftChoice
from specfleet_operator.causes import Cause, Setback
from specfleet_operator.kube.manifests import digest
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy.state import Change, DraftCanary, PolicyState, SwapState
from specfleet_operator.runtimes.reading import DraftAttempt

_DRAFT_FAILURES = ("EngineCannotStart", "DownloadFailed", "OutOfMemory")
"""The reasons for a pod not to start that its draft may be to blame for."""
_TARGETS_KEPT = 4
"""How many targets' drafts stay in the ConfigMap, for pods of older templates that restart."""
_LOADING_SHARE = 0.25
"""The share of replicas that load a new draft at one time. Each pauses while it times the draft."""


def target_key(spec: Spec) -> str:
    """A digest that identifies the target model."""
    return digest([spec.target.model, spec.target.revision])


def follow_spec(
    spec: Spec, observed: Observation, swap: SwapState, *, on_trial: bool = False
) -> tuple[SwapState, Change | None]:
    """Moves the serving draft toward the spec's, unless that is `on_trial`, and records what a new pod starts with."""
    if on_trial:
        return swap, None
    swap, change = _follow(spec, observed, swap)
    if swap.serving is None:
        return swap.replace(trial=None), change
    others = (start for start in swap.starts if start[0] != swap.basis)
    starts = ((swap.basis, swap.serving), *others)[:_TARGETS_KEPT]
    return swap.replace(starts=starts, trial=None if swap.serving == spec.swappable else swap.trial), change


def _follow(spec: Spec, observed: Observation, swap: SwapState) -> tuple[SwapState, Change | None]:
    wanted = spec.swappable
    basis = target_key(spec)
    if wanted is None or swap.serving is None or basis != swap.basis:  # the pods roll anyway
        return swap.replace(basis=basis, serving=wanted), None
    if wanted == swap.serving:
        return swap, None
    pods = _current_ready_pods(observed)
    change = _describe(swap.serving.choice, wanted.choice)
    for pod in pods:
        if _base(pod.reading.draft) == wanted.choice and not (swap.trial and _has_crashed(observed, swap.trial)):
            return swap.replace(serving=wanted, judged=""), Change(
                "SwapDraft", f"{change}: pod {pod.name} serves with it"
            )
    canary = swap.trial if swap.trial and swap.trial.draft == wanted else None
    failed = any(pod.current and pod.failure and pod.failure.reason in _DRAFT_FAILURES for pod in observed.pods)
    # Once there is a canary, the new draft may be what brought the pods down.
    old_draft_fails = failed and not pods and not canary
    if old_draft_fails or any(pod.reading.load and not _can_swap(pod) for pod in pods):
        why = "no pod starts with the old one" if old_draft_fails else "these engines cannot change it as they serve"
        restart = swap.replace(serving=wanted, restart=digest(wanted.to_manifest()))
        return restart, Change("SwapDraft", f"{change}, with new pods: {why}")
    return swap.replace(trial=_choose_canary(wanted, observed, canary)), None


def _describe(old: DraftChoice, new: DraftChoice) -> str:
    if old.quantization == new.quantization:
        return f"draft {old} -> {new}"
    return f"draft {old} (quantization {old.quantization}) -> {new} (quantization {new.quantization})"


def _choose_canary(wanted: Draft, observed: Observation, canary: DraftCanary | None) -> DraftCanary | None:
    """The canary stays the same pod, through a crash too, so that a draft that kills engines kills only one."""
    if canary and any(pod.current and pod.name == canary.pod for pod in observed.pods):
        return canary
    able = [pod for pod in _current_ready_pods(observed) if _can_swap(pod)]
    if not able:
        return canary
    # A pod that is already loading the draft comes first.
    chosen = min(able, key=lambda pod: _base(_latest_draft(pod)) != wanted.choice)
    return DraftCanary(draft=wanted, pod=chosen.name, restarts=chosen.restarts)


def _has_crashed(observed: Observation, canary: DraftCanary) -> bool:
    return any(pod.name == canary.pod and pod.restarts > canary.restarts for pod in observed.pods)


def in_force(spec: Spec, swap: SwapState) -> Spec:
    """The spec with the draft that serves, since K and its measurements belong to that one."""
    return spec.model_copy(update={"draft": swap.serving}) if spec.swappable and swap.serving else spec


def swap_requests(spec: Spec, observed: Observation, state: PolicyState) -> dict[str, DraftChoice]:
    """The drafts to tell pods of now. A trial's pod and a canary come alone, and the rest a share at a time."""
    swap = state.swap
    trial = state.trial
    if spec.swappable is None or swap.serving is None:
        return {}
    serving = state.learning.version_of(swap.serving.choice)
    pods = list(filter(_can_swap, _current_ready_pods(observed)))
    own_drafts = {}
    if trial:
        own_drafts = {trial.pod: trial.draft_in_turn}
    elif swap.trial and not _has_crashed(observed, swap.trial):
        own_drafts = {swap.trial.pod: state.learning.version_of(swap.trial.draft.choice)}
    others = [pod for pod in pods if pod.name not in own_drafts]
    loading = sum(pod.reading.attempt == DraftAttempt(serving) for pod in others)
    behind = [pod for pod in others if _latest_draft(pod) != serving]
    due = behind[: max(0, math.ceil(_LOADING_SHARE * len(pods)) - loading)]
    wanted = own_drafts | {pod.name: serving for pod in due}
    return {pod.name: wanted[pod.name] for pod in pods if pod.name in wanted and _latest_draft(pod) != wanted[pod.name]}


def verdict(spec: Spec, observed: Observation, swap: SwapState) -> tuple[bool | None, Cause]:
    """The condition DraftLoaded: whether it holds, where None is unknown, and why."""
    assert spec.draft
    wanted = spec.draft.choice
    pods = _current_ready_pods(observed)
    if spec.pool:
        return _pool_verdict(wanted, spec.pool.replicas, observed)
    if swap.trial and swap.trial.draft == spec.swappable and _has_crashed(observed, swap.trial):
        cause = f"pod {swap.trial.pod} has restarted since it was told to load {wanted}; delete it to try again"
        return False, Cause("DraftRefused", cause)
    for pod in pods:
        attempt = pod.reading.attempt
        if attempt and attempt.draft == wanted and attempt.error:
            return False, Cause("DraftRefused", f"pod {pod.name} cannot use {wanted}: {attempt.error}")
    unloaded = sum(pod.unloaded for pod in observed.ready)
    if unloaded:
        return False, Cause("Unloaded", f"{unloaded} of {len(observed.ready)} replicas run without {wanted}")
    if not pods:
        return None, Cause("NoReadyReplica", f"no pod has loaded {wanted} yet")
    older = sum(not pod.current and _has_another(pod, wanted) for pod in observed.ready)
    if older and not spec.swappable:
        return False, Cause("RollingOut", f"{older} of {len(observed.ready)} replicas have another draft than {wanted}")
    behind = sum(_can_swap(pod) and _base(pod.reading.draft) != wanted for pod in pods)
    if spec.swappable and (behind or spec.swappable != swap.serving):
        return False, Cause("Swapping", f"{behind or len(pods)} of {len(pods)} replicas have yet to load {wanted}")
    return True, Cause("Loaded", f"the draft is {wanted}")


def _pool_verdict(wanted: DraftChoice, replicas: int, observed: Observation) -> tuple[bool | None, Cause]:
    current = [pod for pod in observed.draft_workers if pod.current]
    for pod in current:
        if pod.failure:
            reason = pod.failure.reason if isinstance(pod.failure, Setback) else "DraftRefused"
            return False, Cause(reason, f"pod {pod.name} cannot run {wanted}: {pod.failure.message}")
        if pod.eviction:
            return False, pod.eviction
        if pod.unschedulable is not None:
            return False, Cause("Unschedulable", f"pod {pod.name} cannot run {wanted}: {pod.unschedulable}")
    ready = sum(pod.ready for pod in current)
    count = f"{ready} of {replicas} draft workers run {wanted}"
    if ready < replicas or len(current) < len(observed.draft_workers):
        return False, Cause("Swapping", count)
    return bool(ready), Cause("Loaded" if ready else "NoWorkers", count)


def _current_ready_pods(observed: Observation) -> list[Pod]:
    return [pod for pod in observed.ready if pod.current]


def _has_another(pod: Pod, wanted: DraftChoice) -> bool:
    draft = pod.reading.draft
    return draft is not None and (draft.model, draft.revision) != (wanted.model, wanted.revision)


def _can_swap(pod: Pod) -> bool:
    """An engine that can swap drafts reports the one that it has, or the one that it is loading."""
    return bool(pod.reading.draft or pod.reading.attempt)


def _latest_draft(pod: Pod) -> DraftChoice | None:
    """The draft that the pod was last told to load, or else the one that it serves with."""
    return pod.reading.attempt.draft if pod.reading.attempt else pod.reading.draft


def _base(draft: DraftChoice | None) -> DraftChoice | None:
    """The draft as a spec names it, whichever learned version it is."""
    return draft and replace(draft, learned="")
