"""Builds a SpeculativeEndpoint's status from one pass. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass

from specfleet_api.certificates import CERTIFICATE_KEY, PRIVATE_KEY_KEY, pair_digest
from specfleet_api.endpoint_resource import EndpointSpec, EndpointStatus, SpeculativeEndpoint
from specfleet_api.kube.conditions import true_condition
from specfleet_api.settings import HTTP_PORT
from specfleet_operator.causes import Cause, Setback
from specfleet_operator.kube.endpoint_names import child_name, key_of, selector
from specfleet_operator.observe.endpoint_snapshot import EndpointObservation
from specfleet_operator.render.endpoint import url_scheme
from specfleet_operator.render.endpoint_config import BuiltConfig
from specfleet_operator.status.conditions import (
    FINE,
    Verdict,
    conditions,
    first_few,
    has_persisted,
    holding_condition,
    is_lasting,
    stalled,
)
from specfleet_operator.status.obstacles import Obstacle, pod_obstacle

_SLOW_REFRESH_S = 180
"""By now a kubelet would have refreshed a pod's Secrets even if it had not been asked."""
_MEMBER_REASONS = ("NothingSelected", "MemberPending", "MemberNeedsKey", "MemberUnreadable")


@dataclass(frozen=True)
class EndpointOutcome:
    """What came of applying an endpoint's children."""

    stall: Cause | None = None
    lagging: tuple[str, ...] = ()
    """The pods that have yet to show the newest config and certificate."""
    lag_s: float = 0


def wanted_certificate(spec: EndpointSpec, observed: EndpointObservation) -> str | None:
    """The digest of the pair in `tlsSecret`, if it has one."""
    data = observed.secrets.get(spec.tls_secret or "") or {}
    if not data.keys() >= {CERTIFICATE_KEY, PRIVATE_KEY_KEY}:
        return None
    return pair_digest(data[CERTIFICATE_KEY], data[PRIVATE_KEY_KEY])


def build_endpoint_status(
    endpoint: SpeculativeEndpoint,
    observed: EndpointObservation,
    built: BuiltConfig,
    outcome: EndpointOutcome,
    *,
    now: float,
) -> EndpointStatus:
    metadata = endpoint.metadata
    url = f"{url_scheme(endpoint.spec)}://{child_name(metadata.name)}.{metadata.namespace}.svc:{HTTP_PORT}"
    verdicts = stalled(outcome.stall) if outcome.stall else _health(endpoint, observed, built, outcome, now)
    if outcome.stall and built.problems:
        verdicts["Degraded"] = (True, _summary([outcome.stall, *built.problems]))
    return EndpointStatus(
        observed_generation=metadata.generation,
        conditions=conditions(verdicts, metadata, endpoint.status, now),
        url=url if key_of("Service") in observed.workload.children else None,
        deployments=[member.name for member in built.config.deployments],
        models=list(built.models),
        replicas=len(observed.pods),
        ready_replicas=sum(pod.ready for pod in observed.pods),
        selector=selector(metadata.name),
    )


def _health(
    endpoint: SpeculativeEndpoint,
    observed: EndpointObservation,
    built: BuiltConfig,
    outcome: EndpointOutcome,
    now: float,
) -> dict[str, Verdict]:
    """Ready means that a client can be served under this spec. A fault of one tenant or member is only Degraded."""
    spec = endpoint.spec
    previous = endpoint.status
    up_to_date = sum(pod.ready and pod.current for pod in observed.pods)
    pods_serve = up_to_date > 0 and all(pod.current for pod in observed.pods)
    pod_obstacles = sorted(_pod_obstacles(observed, now), key=lambda obstacle: obstacle.outlook)
    tls_problems = list(_tls_problems(spec, observed))

    blockers = [Obstacle.of(cause) for cause in _nothing_to_serve(spec, built)]
    if not pods_serve:
        blockers = [*map(Obstacle.of, tls_problems), *pod_obstacles, *blockers]
    if blockers and is_lasting(blockers[0], previous, now):
        return stalled(blockers[0].cause)

    progress = _progress(spec, observed, outcome, up_to_date)
    was_ready = holding_condition(previous, "Ready") and previous.observed_generation == endpoint.metadata.generation
    # A new key or member leaves Ready alone while it reaches the pods. A new spec is not Ready until it has.
    ready = pods_serve and not blockers and bool(was_ready or not outcome.lagging)
    does_without = ready and pod_obstacles and has_persisted(pod_obstacles[0], previous, now)
    pending = blockers[0].cause if blockers else progress
    verdicts: dict[str, Verdict] = {
        "Ready": (ready, Cause("Serving", _count(spec, up_to_date)) if ready else pending or FINE),
        "Reconciling": (pending is not None and not does_without, pending or FINE),
        "Stalled": (False, FINE),
    }
    troubles = [*(each.cause for each in (*blockers, *pod_obstacles)), *tls_problems, *built.problems]
    if outcome.lag_s > _SLOW_REFRESH_S:
        troubles.append(_lag(outcome))
    return verdicts | {"Degraded": (True, _summary(troubles))} if troubles else verdicts


def _summary(causes: list[Cause]) -> Cause:
    """The first one's reason, with the first few messages."""
    return Cause(causes[0].reason, first_few(tuple(dict.fromkeys(cause.message for cause in causes))))


def _nothing_to_serve(spec: EndpointSpec, built: BuiltConfig) -> Iterator[Cause]:
    """Why no request at all could be answered. `tenants: []` asks for just that."""
    config = built.config
    if not config.deployments:  # Only a member's requests spill over.
        yield next(problem for problem in built.problems if problem.reason in _MEMBER_REASONS)
    if spec.tenants and not any(tenant.key_digests for tenant in config.tenants):
        yield built.problems[0]  # The tenants' come first.


def _pod_obstacles(observed: EndpointObservation, now: float) -> Iterator[Obstacle]:
    obstacles = (pod_obstacle(pod, now) for pod in observed.pods if pod.current and not pod.ready)
    yield from filter(None, obstacles)
    live = observed.workload.children.get(key_of("Deployment"), {})
    refused = true_condition(live.get("status", {}), "ReplicaFailure")
    if refused:
        yield Obstacle.of(Cause("PodsRefused", refused.get("message", "")))


def _tls_problems(spec: EndpointSpec, observed: EndpointObservation) -> Iterator[Cause]:
    """A missing Secret may pass, since cert-manager makes it some time after its Certificate."""
    name = spec.tls_secret
    if name is None:
        return
    wanted = wanted_certificate(spec, observed)
    if observed.secrets.get(name) is None:
        yield Setback("SecretMissing", f"the Secret {name} of tlsSecret does not exist")
    elif wanted is None:
        yield Setback("KeyMissing", f"the Secret {name} of tlsSecret lacks {CERTIFICATE_KEY} or {PRIVATE_KEY_KEY}")
    for reading in filter(None, observed.readings.values()):
        if reading.certificate_problem and reading.certificate_digest == wanted:
            message = f"the Secret {name} of tlsSecret cannot be used, so the last good certificate serves"
            yield Cause("CertificateRefused", f"{message}: {reading.certificate_problem}")


def _progress(
    spec: EndpointSpec, observed: EndpointObservation, outcome: EndpointOutcome, up_to_date: int
) -> Cause | None:
    outdated = sum(not pod.current for pod in observed.pods)
    if outdated:
        return Cause("RollingOut", f"{_count(spec, up_to_date)}, and {outdated} of an older template remain")
    if up_to_date < spec.replicas:
        return Cause("Starting", _count(spec, up_to_date))
    return _lag(outcome) if outcome.lagging else None


def _lag(outcome: EndpointOutcome) -> Cause:
    pods = ", ".join(outcome.lagging[:3])
    return Cause("ConfigPending", f"the newest keys, members and certificate have yet to reach the pods {pods}")


def _count(spec: EndpointSpec, up_to_date: int) -> str:
    return f"{up_to_date} of {spec.replicas} pods are ready"
