"""Builds a resource's status from one pass. No I/O.

Conditions follow kstatus: only Stalled means failed, and it is never true together with Reconciling.
"""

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
from specfleet_operator.kube.names import kind_of
from specfleet_operator.observe.snapshot import Cause, Observation
from specfleet_operator.policy import draft_swap
from specfleet_operator.policy.acceptance import acceptance, kv_usage, level_cost, measured_speedup
from specfleet_operator.policy.state import Change, Decision
from specfleet_operator.policy.traffic import unmeasured
from specfleet_operator.render.children import scale_selector
from specfleet_operator.render.pod import applied_settings

_KEPT_DECISIONS = 10

_Verdict = tuple[bool | None, Cause]


@dataclass(frozen=True)
class Outcome:
    """What came of carrying a decision out."""

    image: str | None = None
    """The image applied. None if nothing was."""
    restored: tuple[Change, ...] = ()
    unreached: tuple[str, ...] = ()
    """Why some pods did not take the policy."""
    stall: Cause | None = None


def build_status(
    deployment: SpeculativeDeployment, seen: Observation, decision: Decision, outcome: Outcome, now: float
) -> Status:
    spec, metadata, previous = deployment.spec, deployment.metadata, deployment.status
    time = datetime.fromtimestamp(int(now), UTC)
    settings = applied_settings(spec, seen.children.get("Deployment"))
    state = decision.state.but(pod_settings=settings) if outcome.image else decision.state
    verdicts = _health(spec, seen, decision, outcome) | {
        "Speculating": _speculating(spec, decision),
        "MetricsAvailable": _metrics(spec, seen, decision),
        "ScalingLimited": _scaling(spec, decision),
    }
    verdicts |= {"DraftLoaded": draft_swap.verdict(spec, seen, state.swap)} if spec.draft else {}
    made = [DecisionRecord(time=time, action=c.action, reason=c.reason) for c in (*decision.changes, *outcome.restored)]
    return Status(
        observed_generation=metadata.generation,
        conditions=[_condition(deployment, kind, verdict, time) for kind, verdict in verdicts.items()],
        replicas=len(seen.pods),
        ready_replicas=len(seen.ready),
        selector=scale_selector(metadata.name, spec, seen),
        url=f"http://{metadata.name}.{metadata.namespace}.svc:{HTTP_PORT}" if "Service" in seen.children else None,
        image=outcome.image or previous.image,
        speculation=SpeculationStatus(
            k=decision.policy.k,
            acceptance_rate=_rounded(acceptance(state.evidence)),
            speedup=_rounded(measured_speedup(state.evidence)),
        ),
        kv_usage=_rounded(kv_usage(seen)),
        decisions=[*previous.decisions, *made][-_KEPT_DECISIONS:],
        alerts=previous.alerts,
        state=state.to_manifest(),
    )


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 2)


def _condition(deployment: SpeculativeDeployment, kind: str, verdict: _Verdict, time: datetime) -> Condition:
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


def _health(spec: Spec, seen: Observation, decision: Decision, outcome: Outcome) -> dict[str, _Verdict]:
    fine = Cause("AsExpected", "")
    if stall := outcome.stall or _failure(seen):
        return {"Ready": (False, stall), "Reconciling": (False, stall), "Stalled": (True, stall)}

    current = sum(pod.current for pod in seen.ready)
    outdated = sum(not pod.current for pod in seen.pods)
    count = f"{current} of {decision.replicas} replicas are ready"
    gateways = sum(pod.ready and pod.current for pod in seen.gateways)
    wanted_gateways, progress = spec.gateway.replicas if spec.gateway else 0, None
    if decision.limit and decision.limit.reason == "Unschedulable":
        progress = decision.limit
    elif outdated:
        progress = Cause("RollingOut", f"{count}, and {outdated} of an older template remain")
    elif current < decision.replicas:
        progress = Cause("Starting", count)
    elif len(seen.pods) > decision.replicas:
        progress = Cause("ScalingDown", count)
    elif gateways < wanted_gateways or not all(pod.current for pod in seen.gateways):
        progress = Cause("Starting", f"{gateways} of {wanted_gateways} gateways are ready")
    elif spec.draft and (draft := draft_swap.verdict(spec, seen, decision.state.swap)[1]).reason == "Swapping":
        progress = Cause("SwappingDraft", draft.message)
    elif outcome.unreached:
        progress = Cause("PolicyPending", _some(outcome.unreached))

    # Replicas that autoscaling adds are extra: the resource stays Ready while they load.
    required = spec.autoscaling.min_replicas if spec.autoscaling else spec.replicas
    ready = current >= required and not outdated and (gateways > 0 or not spec.gateway)
    serving = Cause("Serving" if decision.replicas else "ScaledToZero", count)
    paused = spec.control is Control.PAUSED
    pending = Cause("Paused", "control is Paused, so the operator changes nothing") if paused else progress or fine
    return {
        "Ready": (ready, serving if ready else pending),
        "Reconciling": (progress is not None and not paused, pending),
        "Stalled": (False, fine),
    }


def _failure(seen: Observation) -> Cause | None:
    if failure := next((pod.failure for pod in (*seen.pods, *seen.gateways) if pod.current and pod.failure), None):
        return failure
    for key, child in seen.children.items():
        if kind_of(key) == "Deployment" and (refused := true_condition(child.get("status", {}), "ReplicaFailure")):
            return Cause("PodsRefused", refused.get("message", ""))
    return None


def _speculating(spec: Spec, decision: Decision) -> _Verdict:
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


def _metrics(spec: Spec, seen: Observation, decision: Decision) -> _Verdict:
    if not seen.ready:
        return None, Cause("NoReadyReplica", "there is no pod to scrape")
    if problems := tuple(f"pod {pod.name}: {pod.reading.problem}" for pod in seen.ready if pod.reading.problem):
        return False, Cause("MetricsMissing", _some(problems))
    tuning = spec.speculation.mode is SpeculationMode.ADAPTIVE and decision.policy.k > 0
    if tuning and acceptance(decision.state.evidence) is not None and level_cost(seen) is None:
        return False, Cause("MetricsMissing", "no replica reports the cost of a draft level, so K holds")
    if blind := tuple(f"pod {pod.name}: no usable {name}" for pod in seen.ready for name in unmeasured(spec, pod)):
        return False, Cause("MetricsMissing", _some(blind))
    return True, Cause("Scraped", "every ready replica reports its metrics")


def _scaling(spec: Spec, decision: Decision) -> _Verdict:
    if decision.limit:
        return True, decision.limit
    if spec.autoscaling:
        return False, Cause("Autoscaling", "spec.replicas is unused while autoscaling is set")
    return False, Cause("Manual", "spec.replicas sets the count")


def _some(messages: tuple[str, ...]) -> str:
    return "; ".join(messages[:3]) + (f"; and {len(messages) - 3} more" if len(messages) > 3 else "")
