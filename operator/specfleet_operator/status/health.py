"""The conditions Ready, Reconciling, Stalled and Degraded. No I/O.

They follow kstatus: only Stalled means failed, and it is never true together with Ready or Reconciling. Degraded is
present whenever something is in the way of the spec. Its Event, metric and alert all derive from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from specfleet_api.policy import Mode
from specfleet_api.resource import Control, Spec
from specfleet_api.status import Status
from specfleet_operator.causes import Cause
from specfleet_operator.kube.manifests import annotation
from specfleet_operator.kube.names import GATEWAY, IMAGE_ANNOTATION
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy import adapters, canary, check, draft_swap, rollout, unload
from specfleet_operator.policy.state import Change, Decision
from specfleet_operator.status.conditions import (
    FINE,
    Verdict,
    first_few,
    has_persisted,
    holding_condition,
    is_lasting,
    stalled,
)
from specfleet_operator.status.learning import learning_trouble
from specfleet_operator.status.obstacles import Obstacle, Outlook, held_up_draft_worker, worst_obstacle


@dataclass(frozen=True)
class Outcome:
    """What came of carrying a decision out."""

    image: str | None = None
    """The image applied. None if nothing was."""
    restored: tuple[Change, ...] = ()
    """The children that somebody had edited or deleted."""
    unreached: tuple[str, ...] = ()
    """Why some pods did not take the policy."""
    stall: Cause | None = None
    gateway_image: str | None = None
    """The image that the gateways are to run, if it is not `image`."""
    trainer_refusal: str | None = None
    """Why the API server has refused the trainer Job."""


def health(
    spec: Spec, observed: Observation, decision: Decision, outcome: Outcome, *, previous: Status, now: float
) -> dict[str, Verdict]:
    if outcome.stall:
        return stalled(outcome.stall)
    if decision.canary.failure:
        return stalled(decision.canary.failure)

    withheld = check.withheld_replica(spec, observed, decision.policy.max_bits_per_byte)
    is_trying = decision.canary.spec is not None
    if is_trying:
        observed = canary.as_rollout(observed)
    observed = _with_outdated_gateways(spec, observed, outcome.gateway_image or outcome.image)
    required = _required_replicas(spec, previous)
    rolled_out = not is_trying and all(pod.current for pod in observed.pods)
    reachable = not spec.gateway or _count_up_to_date(observed.gateways) > 0
    ready = _count_up_to_date(observed.pods) >= required and rolled_out and reachable
    obstacle = Obstacle.of(withheld) if withheld and not is_trying else _obstacle(spec, observed, decision, now)
    # With minReplicas 0 nothing is required, but a replica that is wanted and cannot start is no extra one.
    serves = ready and (_count_up_to_date(observed.pods) > 0 or not decision.replicas)
    if obstacle and not serves and is_lasting(obstacle, previous, now):
        return stalled(obstacle.cause)

    serving = Cause("Serving" if decision.replicas else "ScaledToZero", _ready_text(observed, decision))
    progress = obstacle.cause if obstacle else _progress(spec, observed, decision, outcome)
    pending = progress or FINE
    paused = spec.control is Control.PAUSED
    if paused:
        pending = Cause("Paused", "control is Paused, so the operator changes nothing")
    # A GitOps tool waits while Reconciling is true, and must not time out over an extra replica.
    gateways_ready = _count_up_to_date(observed.gateways) >= (spec.gateway.replicas if spec.gateway else 0)
    does_without = obstacle and serves and gateways_ready and has_persisted(obstacle, previous, now)
    verdicts: dict[str, Verdict] = {
        "Ready": (ready, serving if ready else pending),
        "Reconciling": (progress is not None and not paused and not does_without, pending),
        "Stalled": (False, FINE),
    }
    trouble = _adapter_cause(spec, observed, adapters.FAILED)
    trouble = trouble or _draft_trouble(spec, observed, decision, now) or _held_at_another_k(observed, decision)
    trouble = (
        trouble or _unreached(outcome) or learning_trouble(spec, observed, decision.state, outcome.trainer_refusal)
    )
    degraded = obstacle.cause if obstacle else trouble
    return verdicts | {"Degraded": (True, degraded)} if degraded else verdicts


def _required_replicas(spec: Spec, previous: Status) -> int:
    """The replicas that Ready needs.

    Those that are added to a resource that serves are extra, whoever adds them: it stays Ready while they load, and
    if they fail.
    """
    wanted = spec.autoscaling.min_replicas if spec.autoscaling else spec.replicas
    serving = previous.ready_replicas if holding_condition(previous, "Ready") else None
    return min(wanted, serving) if serving else wanted


def _with_outdated_gateways(spec: Spec, observed: Observation, image: str | None) -> Observation:
    """Counts the gateways as outdated in the pass that moves them to the engines' new image or runtime.

    They move only once an engine serves on it. Ready would otherwise be true for that one pass, and then false again.
    """
    live = observed.children.get(f"{GATEWAY}/Deployment")
    applied = annotation(live, IMAGE_ANNOTATION) if live else ""
    new_image = image is not None and applied not in ("", image) and _count_up_to_date(observed.pods) > 0

    def is_outdated(pod: Pod) -> bool:
        return new_image or (spec.gateway is not None and pod.runtime is not spec.runtime)

    gateways = tuple(replace(pod, current=False) if is_outdated(pod) else pod for pod in observed.gateways)
    return replace(observed, gateways=gateways)


def _obstacle(spec: Spec, observed: Observation, decision: Decision, now: float) -> Obstacle | None:
    obstacle = worst_obstacle(observed, now)
    if obstacle is None or obstacle.cause.reason != "Unschedulable":
        return obstacle
    rolling = unload.as_rollout(observed, decision.state.unload, decision.replicas)
    making_room = decision.state.making_room or decision.canary.displaced > 0
    wait = rollout.waiting_for_node(spec, rolling, replicas=decision.replicas, making_room=making_room)
    return Obstacle(wait, Outlook.WAITING) if wait else obstacle


def _adapter_cause(spec: Spec, observed: Observation, reason: str) -> Cause | None:
    """The cause of the condition AdaptersLoaded, if it has this reason. All else serves, so it stalls nothing."""
    _, cause = adapters.verdict(spec, observed)
    return cause if cause.reason == reason else None


def _draft_trouble(spec: Spec, observed: Observation, decision: Decision, now: float) -> Cause | None:
    """Why the spec's draft does not serve, unless it is on its way. Answers do not need it, so it stalls nothing."""
    if spec.draft is None:
        return None
    loaded, cause = draft_swap.verdict(spec, observed, decision.state.swap)
    if loaded is False and cause.reason not in ("Swapping", "RollingOut", "Unloaded", "NoWorkers"):
        return cause
    return held_up_draft_worker(observed, now)


def fixed_k_cause(pod: Pod) -> Cause:
    k = f"K {pod.reading.policy.k}" if pod.reading.policy else "the K that it started with"
    return Cause("FixedK", f"pod {pod.name} serves at {k} and takes no policy: {pod.reading.fixed_because}")


def _held_at_another_k(observed: Observation, decision: Decision) -> Cause | None:
    """Why a pod does not follow the policy. One that is held at just the K that the spec fixes lacks nothing."""
    wanted = decision.policy
    for pod in observed.fixed_k_pods:
        if wanted.mode is Mode.ADAPTIVE or not pod.reading.policy or pod.reading.policy.k != wanted.k:
            return fixed_k_cause(pod)
    return None


def _unreached(outcome: Outcome) -> Cause | None:
    return Cause("PolicyPending", first_few(outcome.unreached)) if outcome.unreached else None


def _progress(spec: Spec, observed: Observation, decision: Decision, outcome: Outcome) -> Cause | None:
    """The first thing that has yet to match the decision, if any."""
    if decision.canary.progress:
        return decision.canary.progress
    count = _ready_text(observed, decision)
    outdated = sum(not pod.current for pod in observed.pods)
    gateways = _count_up_to_date(observed.gateways)
    wanted_gateways = spec.gateway.replicas if spec.gateway else 0
    if decision.limit and decision.limit.reason == "Unschedulable":
        return decision.limit
    trial = decision.state.trial
    if trial and trial.is_named:
        return Cause("SwappingDraft", f"{trial.challenger} is on trial for a few minutes, and then takes over")
    if outdated:
        return Cause("RollingOut", f"{count}, and {outdated} of an older template remain")
    moving = _moving(observed, decision)
    if moving:
        return moving
    if _count_up_to_date(observed.pods) < decision.replicas:
        return Cause("Starting", count)
    if len(observed.pods) > decision.replicas:
        return Cause("ScalingDown", count)
    if gateways < wanted_gateways or not all(pod.current for pod in observed.gateways):
        return Cause("Starting", f"{gateways} of {wanted_gateways} gateways are ready")
    if spec.draft:
        _, draft = draft_swap.verdict(spec, observed, decision.state.swap)
        if draft.reason == "Swapping":
            return Cause("SwappingDraft", draft.message)
    return _unreached(outcome) or _adapter_cause(spec, observed, adapters.LOADING)


def _moving(observed: Observation, decision: Decision) -> Cause | None:
    """How far the replicas have got in losing or regaining the draft, while they do."""
    wanted = unload.wanted_plain(decision.state.unload, decision.replicas)
    unloaded = sum(pod.unloaded for pod in observed.pods)
    with_draft = len(observed.pods) - unloaded
    if wanted and with_draft > 1:
        return Cause("UnloadingDraft", f"{with_draft} replicas have the draft, and only one is to keep it")
    if unloaded and not decision.state.unload.active:
        return Cause("ReloadingDraft", f"{unloaded} replicas without the draft have yet to be replaced")
    return None


def _count_up_to_date(pods: Sequence[Pod]) -> int:
    """The pods that are ready and of the newest template."""
    return sum(pod.ready and pod.current for pod in pods)


def _ready_text(observed: Observation, decision: Decision) -> str:
    return f"{_count_up_to_date(observed.pods)} of {decision.replicas} replicas are ready"
