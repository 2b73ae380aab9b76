"""Builds a resource's status from one pass. No I/O."""

from datetime import UTC, datetime

from specfleet_api.resource import Spec, SpeculationMode, SpeculativeDeployment
from specfleet_api.settings import HTTP_PORT
from specfleet_api.status import DecisionRecord, SpeculationStatus, Status
from specfleet_operator.causes import Cause
from specfleet_operator.kube.names import PLAIN
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy import adapters, draft_swap
from specfleet_operator.policy.acceptance import acceptance_rate, decisive_rate, kv_usage, level_cost, measured_speedup
from specfleet_operator.policy.state import AcceptanceStats, Decision
from specfleet_operator.policy.traffic import unmeasured
from specfleet_operator.render.pod import pod_settings
from specfleet_operator.render.service import scale_selector
from specfleet_operator.status.conditions import Verdict, conditions, first_few
from specfleet_operator.status.health import Outcome, fixed_k_cause, health
from specfleet_operator.status.learning import learning_status, learning_verdict
from specfleet_operator.status.savings.account import account

__all__ = ["Outcome", "build_status"]

_KEPT_DECISIONS = 10
STALE_AFTER_S = 600
"""A figure that no traffic has renewed for this long is no longer shown."""


def build_status(
    deployment: SpeculativeDeployment, observed: Observation, decision: Decision, outcome: Outcome, *, now: float
) -> Status:
    spec = deployment.spec
    metadata = deployment.metadata
    previous = deployment.status
    time = datetime.fromtimestamp(int(now), UTC)
    state = decision.state
    if outcome.image:
        state = state.replace(pod_settings=pod_settings(spec, state.pod_settings))
    verdicts = health(spec, observed, decision, outcome, previous=previous, now=now) | {
        "Speculating": _speculating(spec, observed, decision),
        "MetricsAvailable": _metrics(spec, observed, decision),
        "ScalingLimited": _scaling(spec, decision),
    }
    verdicts |= {"DraftLoaded": draft_swap.verdict(spec, observed, state.swap)} if spec.draft else {}
    verdicts |= {"AdaptersLoaded": adapters.verdict(spec, observed)} if spec.target.slots else {}
    verdicts |= {"Learning": learning_verdict(spec, observed, state, outcome.trainer_refusal)} if spec.learning else {}
    made = [DecisionRecord(time=time, action=c.action, reason=c.reason) for c in (*decision.changes, *outcome.restored)]
    status = Status(
        observed_generation=metadata.generation,
        conditions=conditions(verdicts, metadata, previous, now),
        replicas=len(observed.pods),
        ready_replicas=len(observed.ready),
        selector=scale_selector(metadata.name, spec, observed),
        url=f"http://{metadata.name}.{metadata.namespace}.svc:{HTTP_PORT}" if "Service" in observed.children else None,
        image=outcome.image or previous.image,
        speculation=_speculation(spec, _k_in_force(observed, decision), state.evidence, now),
        learning=learning_status(spec.learning, state) if spec.learning else None,
        kv_usage=_rounded(kv_usage(observed)),
        decisions=[*previous.decisions, *made][-_KEPT_DECISIONS:],
        alerts=previous.alerts,
        state=state.to_stored(),
        savings=previous.savings,
    )
    savings = account(spec, observed, decision, previous.savings, now=now, written=status != previous)
    return status.model_copy(update={"savings": savings})


def _k_in_force(observed: Observation, decision: Decision) -> int:
    """The decided K, unless pods take no policy."""
    fixed = (pod.reading.policy.k for pod in observed.fixed_k_pods if pod.reading.policy)
    return max(fixed, default=decision.policy.k)


def _speculation(spec: Spec, k: int, stats: AcceptanceStats, now: float) -> SpeculationStatus:
    rate = decisive_rate(spec, stats) if now - stats.tried_at < STALE_AFTER_S else None
    speedup = measured_speedup(stats) if now - stats.decoded_at < STALE_AFTER_S else None
    return SpeculationStatus(k=k, acceptance_rate=_rounded(rate), speedup=_rounded(speedup))


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 2)


def _speculating(spec: Spec, observed: Observation, decision: Decision) -> Verdict:
    """The condition Speculating."""
    if observed.fixed_k_pods:
        return _k_in_force(observed, decision) > 0, fixed_k_cause(observed.fixed_k_pods[0])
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
    if prober:
        cause += f"; pod {prober} probes the draft"
    if observed.plain_name_taken:
        cause += f"; the draft cannot be unloaded, since another's Deployment has this resource's name with -{PLAIN}"
    return False, Cause("Fallback", cause)


def _metrics(spec: Spec, observed: Observation, decision: Decision) -> Verdict:
    """The condition MetricsAvailable."""
    if not observed.ready:
        return None, Cause("NoReadyReplica", "there is no pod to scrape")
    problems = tuple(f"pod {pod.name}: {pod.reading.problem}" for pod in observed.ready if pod.reading.problem)
    if problems:
        return False, Cause("MetricsMissing", first_few(problems))
    tuning = spec.speculation.mode is SpeculationMode.ADAPTIVE and decision.policy.k > 0 and not observed.fixed_k_pods
    if (
        tuning
        and observed.drafting
        and acceptance_rate(decision.state.evidence) is not None
        and level_cost(observed) is None
    ):
        return False, Cause("MetricsMissing", "no replica reports the cost of a draft level, so K holds")
    lacking = tuple(f"pod {pod.name}: no usable {name}" for pod in observed.ready for name in unmeasured(spec, pod))
    if lacking:
        return False, Cause("MetricsMissing", first_few(lacking))
    return True, Cause("Scraped", "every ready replica reports its metrics")


def _scaling(spec: Spec, decision: Decision) -> Verdict:
    """The condition ScalingLimited."""
    if decision.limit:
        return True, decision.limit
    if spec.autoscaling:
        return False, Cause("Autoscaling", "spec.replicas is unused while autoscaling is set")
    return False, Cause("Manual", "spec.replicas sets the count")
