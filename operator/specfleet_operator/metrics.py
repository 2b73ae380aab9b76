"""The operator's own metrics."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from specfleet_api.resource import latency_s
from specfleet_operator.policy.state import PolicyState

if TYPE_CHECKING:
    from specfleet_operator.controller.work_queue import Loop

_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_OF_RESOURCE = ("namespace", "speculativedeployment")

PASSES = Counter("specfleet_operator_passes", "Passes over a resource.", ["result"], registry=None)
PASS_SECONDS = Histogram("specfleet_operator_pass_seconds", "How long a pass took.", buckets=_BUCKETS_S, registry=None)
LATENESS = Histogram(
    "specfleet_operator_pass_lateness_seconds",
    "How long after it was due a pass began.",
    buckets=_BUCKETS_S,
    registry=None,
)
WRITES = Counter("specfleet_operator_writes", "Write requests to the API server.", ["kind"], registry=None)
ALERT_REQUESTS = Counter("specfleet_operator_alert_requests", "Requests to /alerts.", ["code"], registry=None)


def registry(loop: "Loop") -> CollectorRegistry:
    # A series that first appears at 1 shows no increase.
    for result in ("ok", "error"):
        PASSES.labels(result)
    for code in (200, 400, 401, 403, 413, 422, 503):
        ALERT_REQUESTS.labels(code)
    made = CollectorRegistry()
    ProcessCollector(registry=made)
    for collector in (PASSES, PASS_SECONDS, LATENESS, WRITES, ALERT_REQUESTS, _LoopCollector(loop)):
        made.register(collector)
    return made


class _LoopCollector(Collector):
    """Reads the loop at each scrape, so a deleted resource, or a lost lead, leaves no series behind."""

    def __init__(self, loop: "Loop") -> None:
        self._loop = loop

    def collect(self) -> Iterator[Metric]:
        loop = self._loop
        yield GaugeMetricFamily("specfleet_operator_leader", "1 if this process runs the passes.", loop.leading)
        yield GaugeMetricFamily("specfleet_operator_resources", "Resources that it runs passes over.", len(loop.held))
        yield GaugeMetricFamily(
            "specfleet_operator_oldest_pass_age_seconds",
            "The longest time since any resource's last pass began.",
            loop.oldest_pass_age_s,
        )
        yield from self._of_resources()

    def _of_resources(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"specfleet_deployment_{name}", text, labels=[*_OF_RESOURCE, *labels])

        replicas = gauge("replicas", "Pods that exist and are not stopping.")
        ready = gauge("ready_replicas", "Pods that can serve.")
        desired = gauge("desired_replicas", "The replicas that the operator asks for.")
        k = gauge("k", "The draft depth in force. 0 in fallback.")
        fallback_below = gauge("fallback_below", "The acceptance rate in spec.speculation.fallbackBelow.")
        slo = gauge("slo_seconds", "The objectives in spec.slo.", "objective")
        decisions = CounterMetricFamily(
            "specfleet_deployment_decisions", "Decisions.", labels=[*_OF_RESOURCE, "action"]
        )
        for reporter in self._loop.held:
            if (deployment := reporter.record.current) is None:
                continue
            spec, status = deployment.spec, deployment.status
            labels = [deployment.metadata.namespace, deployment.metadata.name]
            wanted = PolicyState.recall(status).scale.replicas
            for family, value in (
                (replicas, status.replicas),
                (ready, status.ready_replicas),
                (desired, spec.replicas if wanted is None else wanted),
                (k, status.speculation.k if status.speculation else None),
                (fallback_below, spec.speculation.fallback_below),
            ):
                if value is not None:
                    family.add_metric(labels, value)
            for objective, latency in spec.slo or ():
                if latency:
                    slo.add_metric([*labels, objective], latency_s(latency))
            for action, count in reporter.decided.items():
                decisions.add_metric([*labels, action], count)
        yield from (replicas, ready, desired, k, fallback_below, slo, decisions)
