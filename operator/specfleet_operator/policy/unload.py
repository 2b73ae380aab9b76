"""Takes a useless draft out of all replicas but one, on a runtime that keeps its memory even at K = 0.

The replicas without the draft are the pods of a second Deployment, the plain one. The main Deployment keeps its
template and shrinks to one pod, which probes the draft. So a recovery only moves the replicas back.
"""

from dataclasses import replace

from specfleet_api.resource import Control, Spec
from specfleet_api.util.duration import seconds
from specfleet_operator.kube.names import PLAIN_DEPLOYMENT
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.acceptance import measured_speedup
from specfleet_operator.policy.fallback import MAX_RELAPSES, MIN_DECODE_S, MIN_SPEEDUP
from specfleet_operator.policy.speculation_k import adapts
from specfleet_operator.policy.state import Change, FallbackCause, PolicyState, UnloadState
from specfleet_operator.runtimes.base import Capability
from specfleet_operator.runtimes.registry import RUNTIMES

RELOAD_SHARE = 0.1
"""A recovery must last this share of `unloadAfter` before the draft is loaded again."""
LONGEST_RELOAD_WAIT_S = 600
"""It never has to last longer than this."""


def follow(spec: Spec, observed: Observation, state: PolicyState, now: float) -> tuple[UnloadState, Change | None]:
    """Unloads the draft after a long fallback, and loads it again after a recovery that has lasted."""
    unload = state.unload
    obstacle = _why_not_unloading(spec, observed)
    if unload.active and (obstacle or unload.basis != state.depth.basis):
        return UnloadState(), _reload(obstacle or "the spec has started K again")
    if obstacle:
        return UnloadState(), None
    if unload.basis != state.depth.basis:
        unload = UnloadState(basis=state.depth.basis)

    turning = _has_recovered(spec, state) if unload.active else state.depth.in_force == 0
    if not turning:
        return unload.replace(since=None, advised=False), None
    since = now if unload.since is None else unload.since
    unload = unload.replace(since=since)
    moved, change = (_reload_if_due if unload.active else _unload_if_due)(spec, state, unload, now - since, now)
    if change is None or spec.control is Control.ACTIVE:
        return moved, change
    advice = None if unload.advised else Change("Advise", f"{change.action}, {change.reason}")
    return unload.replace(advised=True), advice


def _why_not_unloading(spec: Spec, observed: Observation) -> str | None:
    if Capability.UNLOAD_DRAFT not in RUNTIMES[spec.runtime].capabilities:
        return f"the runtime is {spec.runtime}"
    if not seconds(spec.speculation.unload_after):
        return f"unloadAfter is {spec.speculation.unload_after}"
    if not adapts(spec) or observed.fixed_k_pods:
        return "the operator no longer chooses K"
    if observed.plain_name_taken:
        return "a Deployment that is not this resource's has taken the name of theirs"
    return None


def _has_recovered(spec: Spec, state: PolicyState) -> bool:
    """Whether the probe drafts again. A fallback for lack of gain ends on a prediction, which must come true."""
    if state.depth.in_force == 0:
        return False
    if state.depth.rest is not FallbackCause.NO_GAIN or spec.speculation.fallback_below == 0:
        return True
    trend = state.evidence.trend
    return trend.decode_s >= MIN_DECODE_S and (measured_speedup(trend) or 0) >= MIN_SPEEDUP


def _unload_if_due(
    spec: Spec, state: PolicyState, unload: UnloadState, lasted_s: float, now: float
) -> tuple[UnloadState, Change | None]:
    """The wait is unloadAfter * 2 ^ relapses. A relapse is a fallback that began within such a wait of a reload."""
    after_s = seconds(spec.speculation.unload_after)
    longer = min(unload.relapses + 1, MAX_RELAPSES)
    relapsed = unload.reloaded_at and now - lasted_s - unload.reloaded_at < after_s * 2**longer
    relapses = longer if relapsed else 0
    replicas = state.scale.replicas or 0
    if lasted_s < after_s * 2**relapses or replicas < 2:
        return unload, None
    reason = f"K has been 0 for {lasted_s:.0f} s, so {replicas - 1} of {replicas} replicas will run without the draft"
    return UnloadState(active=True, basis=unload.basis, relapses=relapses), Change("UnloadDraft", reason)


def _reload_if_due(
    spec: Spec, state: PolicyState, unload: UnloadState, lasted_s: float, now: float
) -> tuple[UnloadState, Change | None]:
    if lasted_s < min(RELOAD_SHARE * seconds(spec.speculation.unload_after), LONGEST_RELOAD_WAIT_S):
        return unload, None
    reloaded = UnloadState(basis=unload.basis, relapses=unload.relapses, reloaded_at=now)
    return reloaded, _reload(f"the probe has drafted again for {lasted_s:.0f} s, now at K {state.depth.in_force}")


def _reload(cause: str) -> Change:
    return Change("ReloadDraft", f"the replicas without the draft will be replaced: {cause}")


def wanted_plain(unload: UnloadState, replicas: int) -> int:
    """The replicas that are to run without the draft, once any move is over."""
    return max(0, replicas - 1) if unload.active else 0


def split_replicas(
    spec: Spec, observed: Observation, unload: UnloadState, *, replicas: int, max_unavailable: int
) -> tuple[int, int | None]:
    """The replicas of the main Deployment and of the plain one for this pass, where None is no such Deployment.

    They move as in a rollout: one side shrinks as the other's pods become ready, within maxSurge and maxUnavailable.
    While a Deployment rolls to a new template it uses those two up, so the move has none.
    """
    plain_goal = wanted_plain(unload, replicas)
    unloading = plain_goal > 0
    growing_goal = plain_goal if unloading else replicas
    growing_now = observed.requested_of(PLAIN_DEPLOYMENT if unloading else "Deployment")
    shrinking_now = observed.requested_of("Deployment" if unloading else PLAIN_DEPLOYMENT)
    arrived = min(growing_now, sum(pod.current and pod.unloaded == unloading for pod in observed.ready))
    # A plain Deployment on its way out never rolls, and its pods that do not serve are not worth keeping.
    rolls = any(not pod.current and (unloading or not pod.unloaded) for pod in observed.pods)
    worth_keeping = shrinking_now if unloading else min(shrinking_now, sum(pod.unloaded for pod in observed.ready))
    surge = 0 if rolls else spec.rollout.max_surge
    unavailable = 0 if rolls else max_unavailable
    shrinking = max(replicas - growing_goal, min(worth_keeping, replicas - unavailable - arrived))
    growing = min(growing_goal, replicas + surge - shrinking)
    if unloading:
        return shrinking, growing
    # The gateway knows a pod by its owners, so the Deployment stays until its last pod has drained.
    remains = shrinking_now or observed.unloaded_pods_stop or any(pod.unloaded for pod in observed.pods)
    return growing, shrinking if remains else None


def as_rollout(observed: Observation, unload: UnloadState, replicas: int) -> Observation:
    """The observation in which the pods that a move will replace count as those of an older template."""
    if wanted_plain(unload, replicas):
        with_draft = sorted((pod for pod in observed.pods if not pod.unloaded), key=lambda pod: not pod.current)
        leaving = {pod.name for pod in with_draft[1:]}
    else:
        leaving = {pod.name for pod in observed.pods if pod.unloaded}
    pods = tuple(replace(pod, current=False) if pod.name in leaving else pod for pod in observed.pods)
    return replace(observed, pods=pods) if leaving else observed
