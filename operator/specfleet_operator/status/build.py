"""Builds a resource's status from one pass. No I/O.

Conditions follow kstatus: only Stalled means failed, and it is never true together with Reconciling.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from specfleet_api.kube.conditions import true_condition
from specfleet_api.resource import (
    Condition,
    Control,
    DecisionRecord,
    Spec,
    SpeculationMode,
    SpeculationStatus,
    SpeculativeDeployment,
    Status,
)
from specfleet_api.settings import HTTP_PORT
from specfleet_operator.causes import Cause
from specfleet_operator.kube.names import kind_of
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy import draft_swap
from specfleet_operator.policy.acceptance import acceptance_rate, kv_usage, level_cost, measured_speedup
from specfleet_operator.policy.state import Change, Decision
from specfleet_operator.policy.traffic import unmeasured
from specfleet_operator.render.pod import pod_settings
from specfleet_operator.render.service import scale_selector

_KEPT_DECISIONS = 10

_Verdict = tuple[bool | None, Cause]
"""Whether a condition holds, where None is unknown, and why."""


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


def build_status(
    deployment: SpeculativeDeployment, observed: Observation, decision: Decision, outcome: Outcome, *, now: float
) -> Status:
    spec = deployment.spec
    metadata = deployment.metadata
    previous = deployment.status
    time = datetime.fromtimestamp(int(now), UTC)
    state = decision.state.replace(pod_settings=pod_settings(spec)) if outcome.image else decision.state
    verdicts = _health(spec, observed, decision, outcome) | {
        "Speculating": _speculating(spec, decision),
        "MetricsAvailable": _metrics(spec, observed, decision),
        "ScalingLimited": _scaling(spec, decision),
    }
    verdicts |= {"DraftLoaded": draft_swap.verdict(spec, observed, state.swap)} if spec.draft else {}
    made = [DecisionRecord(time=time, action=c.action, reason=c.reason) for c in (*decision.changes, *outcome.restored)]
    return Status(
        observed_generation=metadata.generation,
        conditions=[_condition(deployment, kind, verdict, time) for kind, verdict in verdicts.items()],
        replicas=len(observed.pods),
        ready_replicas=len(observed.ready),
        selector=scale_selector(metadata.name, spec, observed),
        url=f"http://{metadata.name}.{metadata.namespace}.svc:{HTTP_PORT}" if "Service" in observed.children else None,
        image=outcome.image or previous.image,
        speculation=SpeculationStatus(
            k=decision.policy.k,
            acceptance_rate=_rounded(acceptance_rate(state.evidence)),
            speedup=_rounded(measured_speedup(state.evidence)),
        ),
        kv_usage=_rounded(kv_usage(observed)),
        decisions=[*previous.decisions, *made][-_KEPT_DECISIONS:],
        alerts=previous.alerts,
        state=state.to_manifest(),
    )


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 2)


def _condition(deployment: SpeculativeDeployment, kind: str, verdict: _Verdict, time: datetime) -> Condition:
    """Builds a condition. It keeps its transition time while its status stays the same."""
    holds, cause = verdict
    status = "Unknown" if holds is None else str(holds)
    same = (c.last_transition_time for c in deployment.status.conditions if (c.type, c.status) == (kind, status))
    return Condition(
        type=kind,
        status=status,  # type: ignore[arg-type]
        reason=cause.reason,
        message=cause.message,
        last_transition_time=next(same, time),
        observed_generation=deployment.metadata.generation,
    )


def _health(spec: Spec, observed: Observation, decision: Decision, outcome: Outcome) -> dict[str, _Verdict]:
    """The conditions Ready, Reconciling and Stalled."""
    stall = outcome.stall or _failure(observed)
    if stall:
        return {"Ready": (False, stall), "Reconciling": (False, stall), "Stalled": (True, stall)}

    # Replicas that autoscaling adds are extra: the resource stays Ready while they load.
    required = spec.autoscaling.min_replicas if spec.autoscaling else spec.replicas
    rolled_out = all(pod.current for pod in observed.pods)
    reachable = not spec.gateway or _count_up_to_date(observed.gateways) > 0
    ready = _count_up_to_date(observed.pods) >= required and rolled_out and reachable

    fine = Cause("AsExpected", "")
    serving = Cause("Serving" if decision.replicas else "ScaledToZero", _ready_text(observed, decision))
    progress = _progress(spec, observed, decision, outcome)
    pending = progress or fine
    paused = spec.control is Control.PAUSED
    if paused:
        pending = Cause("Paused", "control is Paused, so the operator changes nothing")
    return {
        "Ready": (ready, serving if ready else pending),
        "Reconciling": (progress is not None and not paused, pending),
        "Stalled": (False, fine),
    }


def _progress(spec: Spec, observed: Observation, decision: Decision, outcome: Outcome) -> Cause | None:
    """The first thing that has yet to match the decision, if any."""
    count = _ready_text(observed, decision)
    outdated = sum(not pod.current for pod in observed.pods)
    gateways = _count_up_to_date(observed.gateways)
    wanted_gateways = spec.gateway.replicas if spec.gateway else 0
    if decision.limit and decision.limit.reason == "Unschedulable":
        return decision.limit
    if outdated:
        return Cause("RollingOut", f"{count}, and {outdated} of an older template remain")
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
    if outcome.unreached:
        return Cause("PolicyPending", _first_few(outcome.unreached))
    return None


def _count_up_to_date(pods: Sequence[Pod]) -> int:
    """The pods that are ready and of the newest template."""
    return sum(pod.ready and pod.current for pod in pods)


def _ready_text(observed: Observation, decision: Decision) -> str:
    return f"{_count_up_to_date(observed.pods)} of {decision.replicas} replicas are ready"


def _failure(observed: Observation) -> Cause | None:
    """Why pods of the newest template cannot start, or cannot be made."""
    for pod in (*observed.pods, *observed.gateways):
        if pod.current and pod.failure:
            return pod.failure
    for key, child in observed.children.items():
        if kind_of(key) == "Deployment":
            refused = true_condition(child.get("status", {}), "ReplicaFailure")
            if refused:
                return Cause("PodsRefused", refused.get("message", ""))
    return None


def _speculating(spec: Spec, decision: Decision) -> _Verdict:
    """The condition Speculating."""
    if decision.policy.k > 0:
        return True, Cause(spec.speculation.mode.value, f"K is {decision.policy.k}")
    if spec.speculation.mode is SpeculationMode.DISABLED:
        return False, Cause("Disabled", "speculation.mode is Disabled")
    if spec.draft is None:
        return False, Cause("NoDraft", "the spec names no draft model")
    if not decision.state.depth.basis:
        return False, Cause("NotStarted", "no pods have been made")
    prober = decision.state.depth.prober
    cause = "an alert asks for fallback" if decision.state.depth.ceiling == 0 else decision.state.depth.rest.value
    return False, Cause("Fallback", cause + (f"; pod {prober} probes the draft" if prober else ""))


def _metrics(spec: Spec, observed: Observation, decision: Decision) -> _Verdict:
    """The condition MetricsAvailable."""
    if not observed.ready:
        return None, Cause("NoReadyReplica", "there is no pod to scrape")
    problems = tuple(f"pod {pod.name}: {pod.reading.problem}" for pod in observed.ready if pod.reading.problem)
    if problems:
        return False, Cause("MetricsMissing", _first_few(problems))
    tuning = spec.speculation.mode is SpeculationMode.ADAPTIVE and decision.policy.k > 0
    if tuning and acceptance_rate(decision.state.evidence) is not None and level_cost(observed) is None:
        return False, Cause("MetricsMissing", "no replica reports the cost of a draft level, so K holds")
    lacking = tuple(f"pod {pod.name}: no usable {name}" for pod in observed.ready for name in unmeasured(spec, pod))
    if lacking:
        return False, Cause("MetricsMissing", _first_few(lacking))
    return True, Cause("Scraped", "every ready replica reports its metrics")


def _scaling(spec: Spec, decision: Decision) -> _Verdict:
    """The condition ScalingLimited."""
    if decision.limit:
        return True, decision.limit
    if spec.autoscaling:
        return False, Cause("Autoscaling", "spec.replicas is unused while autoscaling is set")
    return False, Cause("Manual", "spec.replicas sets the count")


def _first_few(messages: tuple[str, ...]) -> str:
    return "; ".join(messages[:3]) + (f"; and {len(messages) - 3} more" if len(messages) > 3 else "")
