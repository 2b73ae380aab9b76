"""Real vLLM, Prometheus and Alertmanager, with the chart's own rules, route and dashboard."""

import pytest

from specfleet_api import metrics
from tests.e2e.vllm.clients import HOT, Load, endpoints
from tests.e2e.vllm.models import on_vllm
from tests.support import vllm
from tests.support.cluster import running_cluster
from tests.support.deployment import Resource, eventually, total
from tests.support.monitoring import SHORT_TIMERS, empty_queries, firing

pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.timeout(1200), pytest.mark.vllm]

BUNDLED_ONLY = (
    metrics.TIER_USAGE,
    metrics.SWAPPED_OUT,
    metrics.SWAPPED_IN,
    metrics.EVICTED_TOKENS,
    metrics.COMPACTION_SECONDS,
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with running_cluster(folder, SHORT_TIMERS, monitoring=True, vllm_env=vllm.environment()) as cluster:
        yield cluster


def test_the_dashboard_shows_a_vllm_pod_and_an_alert_rests_its_draft(cluster, namespace, generated):
    def empty():
        return [query for query in empty_queries(cluster, namespace) if not any(name in query for name in BUNDLED_ONLY)]

    slo = {"timeToFirstToken": "60s", "timePerOutputToken": "60s"}
    # Under Adaptive from the start, the operator would fall back before the alert fired.
    fields = {"speculation": {"mode": "Fixed", "k": 2}, "slo": slo, "autoscaling": {"maxReplicas": 1}}
    chat = Resource(cluster, namespace, on_vllm(generated.target, generated.draft, **fields))
    chat.condition("Ready", timeout=600)
    load = Load(chat, expected={})
    load.temperature = HOT
    with load.running(clients=1):
        chat.until(lambda status: ("SpecfleetLowAcceptance", "fallback") in firing(status), timeout=180)
        chat.patch(speculation={"mode": "Adaptive"})
        assert "an alert asks for fallback" in chat.condition("Speculating", "False", "Fallback")["message"]
        eventually(lambda: total(endpoints(chat), metrics.K) == 0)
        eventually(lambda: not empty(), explain=empty)
