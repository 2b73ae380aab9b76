"""examples/scaling, on the real API server and under the real HPA controller."""

import json
from datetime import UTC, datetime

import pytest
import yaml

from tests.support.deployment import STAND_IN, Resource, eventually
from tests.support.monitoring import define, query
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples" / "scaling"


def example(name):
    return yaml.safe_load((EXAMPLES / name).read_text())


def test_every_example_applies(cluster, namespace):
    """The schema of ScaledObject is our own. It holds the fields that the example uses, as KEDA declares them."""
    spec = {
        "scaleTargetRef": {"apiVersion": str, "kind": str, "name": str},
        "triggers": [{"type": str, "metadata": ...}],
    }
    spec |= {"minReplicaCount": int, "maxReplicaCount": int}
    define(cluster, "keda.sh", "v1alpha1", "ScaledObject", "scaledobjects", {"spec": spec})
    applied = cluster.kubectl("-n", namespace, "apply", "--validate=strict", "-f", EXAMPLES)
    assert applied.count(" created") == len(list(EXAMPLES.iterdir()))

    for scaler in ("hpa.yaml", "keda.yaml"):
        target = example(scaler)["spec"]["scaleTargetRef"]
        path = f"/apis/{target['apiVersion']}/namespaces/{namespace}/{target['kind'].lower()}s/{target['name']}/scale"
        assert json.loads(cluster.kubectl("get", "--raw", path))["spec"]["replicas"] == 1


@pytest.mark.full
def test_the_hpa_follows_the_engines_requests_up_and_down(cluster, namespace):
    """The test plays the adapter: it runs the example's query, and serves the value as the external metrics API."""
    hpa = example("hpa.yaml")
    metric = hpa["spec"]["metrics"][0]["external"]["metric"]
    [rule] = yaml.safe_load(example("prometheus-adapter.yaml")["data"]["config.yaml"])["externalRules"]
    matchers = ",".join(f'{k}="{v}"' for k, v in (metric["selector"]["matchLabels"] | {"namespace": namespace}).items())
    expression = rule["metricsQuery"].replace("<<.LabelMatchers>>", matchers)
    fields = {"metricName": str, "timestamp": str, "value": str}
    define(cluster, "external.metrics.k8s.io", "v1beta1", "ExternalMetricValue", rule["name"]["as"], fields)

    def publish(when):
        def sample():
            found = query(cluster, expression)
            return found and when(float(found[0]["value"][1])) and found[0]["value"][1]

        value = {"metricName": metric["name"], "value": eventually(sample), "timestamp": datetime.now(UTC).isoformat()}
        head = {"apiVersion": "external.metrics.k8s.io/v1beta1", "kind": "ExternalMetricValue"}
        head["metadata"] = {"name": "chat", "labels": metric["selector"]["matchLabels"]}
        chat.kubectl("apply", "-f", "-", input=json.dumps(head | value))

    spec = STAND_IN
    chat = Resource(cluster, namespace, spec)
    chat.condition("Ready", timeout=180)
    with chat.traffic(chat.ips(), clients=32, max_tokens=200):
        publish(lambda requests: requests >= 28)
        keda = example("keda.yaml")["spec"]["triggers"][0]["metadata"]["query"]
        assert query(cluster, keda.replace("default", namespace)) and query(cluster, rule["seriesQuery"])
    chat.kubectl("apply", "-f", EXAMPLES / "hpa.yaml")
    chat.until(lambda status: status["readyReplicas"] == 2, timeout=180)
    chat.apply(spec)
    assert chat.get("specdep/chat")["spec"]["replicas"] == 2

    publish(lambda requests: requests == 0)
    at_once = {"spec": {"behavior": {"scaleDown": {"stabilizationWindowSeconds": 0}}}}
    chat.kubectl("patch", "hpa/chat", "--type=merge", "-p", json.dumps(at_once))
    chat.until(lambda status: status["replicas"] == 1)
    reasons = [event["message"] for event in chat.items("events", "--field-selector=reason=SuccessfulRescale")]
    assert any(f"New size: 2; reason: external metric {metric['name']}" in reason for reason in reasons), reasons
