"""Builds the operator's `/metrics`: its counters, and gauges of the work queue and of each resource."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from specfleet_api.resource import Metadata, SpeculativeDeployment
from specfleet_api.status import BaseStatus
from specfleet_api.util.duration import latency_s
from specfleet_operator import metrics
from specfleet_operator.controller.endpoint_reconcile import EndpointReconciler
from specfleet_operator.controller.reconcile import Reconciler
from specfleet_operator.controller.savings_metrics import savings_metrics
from specfleet_operator.controller.work_queue import WorkQueue
from specfleet_operator.policy.state import PolicyState

_RESOURCE_LABELS = ("namespace", "speculativedeployment")
_CONDITIONS = ("Ready", "Stalled", "Degraded")
_CONDITION_HELP = "1 if the condition Ready, Stalled or Degraded is true, and else 0."


def build_registry(queue: WorkQueue[Reconciler], endpoints: WorkQueue[EndpointReconciler]) -> CollectorRegistry:
    # A series that first appears at 1 shows no increase, so each starts at 0.
    for result in ("ok", "error"):
        metrics.PASSES.labels(result)
    for code in (200, 400, 401, 403, 413, 422, 503):
        metrics.ALERT_REQUESTS.labels(code)
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    for collector in (metrics.PASSES, metrics.PASS_SECONDS, metrics.LATENESS, metrics.WRITES, metrics.ALERT_REQUESTS):
        registry.register(collector)
    registry.register(_QueueCollector(queue, endpoints))
    return registry


class _QueueCollector(Collector):
    """Reads the work queue at each scrape, so a deleted resource, or a lost lead, leaves no series behind."""

    def __init__(self, queue: WorkQueue[Reconciler], endpoints: WorkQueue[EndpointReconciler]) -> None:
        self._queue = queue
        self._endpoints = endpoints

    def collect(self) -> Iterator[Metric]:
        queue = self._queue
        yield GaugeMetricFamily("specfleet_operator_leader", "1 if this process runs the passes.", queue.leading)
        yield GaugeMetricFamily(
            "specfleet_operator_resources",
            "Resources that it runs passes over.",
            len(queue.reconcilers) + len(self._endpoints.reconcilers),
        )
        yield GaugeMetricFamily(
            "specfleet_operator_oldest_pass_age_seconds",
            "The longest time since any resource's last pass began.",
            max(queue.oldest_pass_age_s, self._endpoints.oldest_pass_age_s),
        )
        yield from self._resource_metrics()
        yield self._endpoint_conditions()

    def _endpoint_conditions(self) -> Metric:
        labels = ["namespace", "speculativeendpoint", "condition", "reason"]
        family = GaugeMetricFamily("specfleet_endpoint_condition", _CONDITION_HELP, labels=labels)
        for reconciler in self._endpoints.reconcilers:
            endpoint = reconciler.cache.current
            if endpoint:
                _add_conditions(family, endpoint.metadata, reconciler.failures.status or endpoint.status)
        return family

    def _resource_metrics(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"specfleet_deployment_{name}", text, labels=[*_RESOURCE_LABELS, *labels])

        replicas = gauge("replicas", "Pods that exist and are not stopping.")
        ready = gauge("ready_replicas", "Pods that can serve.")
        desired = gauge("desired_replicas", "The replicas that the operator asks for.")
        k = gauge("k", "The draft depth in force. 0 in fallback.")
        fallback_below = gauge("fallback_below", "The acceptance rate in spec.speculation.fallbackBelow.")
        slo = gauge("slo_seconds", "The objectives in spec.slo.", "objective")
        version = gauge("draft_version", "The learned version of the draft that serves. 0 is the base draft.")
        acceptance = gauge("draft_acceptance", "Each version's acceptance rate when it last served.", "version")
        speedup = gauge("draft_speedup", "Each version's speed over plain decoding's when it last served.", "version")
        condition = gauge("condition", _CONDITION_HELP, "condition", "reason")
        decisions = CounterMetricFamily(
            "specfleet_deployment_decisions", "Decisions.", labels=[*_RESOURCE_LABELS, "action"]
        )
        ledgers = []
        for reconciler in self._queue.reconcilers:
            deployment = reconciler.cache.current
            if deployment is None:
                continue
            _add_conditions(condition, deployment.metadata, reconciler.failures.status or deployment.status)
            if not isinstance(deployment, SpeculativeDeployment):
                continue
            labels = [deployment.metadata.namespace, deployment.metadata.name]
            status = deployment.status
            spec = deployment.spec
            if status.savings:
                ledgers.append((labels, status.savings))
            wanted = PolicyState.load(status).scale.replicas
            for family, value in (
                (replicas, status.replicas),
                (ready, status.ready_replicas),
                (desired, spec.replicas if wanted is None else wanted),
                (k, status.speculation.k if status.speculation else None),
                (fallback_below, spec.speculation.fallback_below),
                (version, status.learning.version if status.learning else None),
            ):
                if value is not None:
                    family.add_metric(labels, value)
            for each_version in status.learning.versions if status.learning else ():
                for family, value in ((acceptance, each_version.acceptance_rate), (speedup, each_version.speedup)):
                    if value is not None:
                        family.add_metric([*labels, str(each_version.version)], value)
            for objective, latency in spec.slo or ():
                if latency:
                    slo.add_metric([*labels, objective], latency_s(latency))
            for action, count in reconciler.status_writer.decision_counts.items():
                decisions.add_metric([*labels, action], count)
        yield from (
            replicas,
            ready,
            desired,
            k,
            fallback_below,
            slo,
            version,
            acceptance,
            speedup,
            condition,
            decisions,
        )
        yield from savings_metrics(ledgers, _RESOURCE_LABELS, time.time())


def _add_conditions(family: GaugeMetricFamily, metadata: Metadata, status: BaseStatus) -> None:
    found = {each.type: each for each in status.conditions}
    for kind in _CONDITIONS:
        each = found.get(kind)
        holds = each is not None and each.status == "True"
        family.add_metric([metadata.namespace, metadata.name, kind, each.reason if each else "AsExpected"], holds)
