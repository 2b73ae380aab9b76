"""A SpeculativeEndpoint in front of real vLLM, and of the bundled engine beside it."""

import httpx
import pytest

from specfleet_api import metrics
from tests.e2e.vllm.models import on_vllm
from tests.support.deployment import Resource, eventually, on_cpu
from tests.support.endpoint_resource import EndpointResource, complete, put_secret, tenant

pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.vllm]


def test_members_of_both_runtimes_serve_a_tenant_who_has_neither_ones_key(cluster, namespace, generated):
    put_secret(cluster, namespace, "own-key", {"SPECFLEET_API_KEY": "only-for-engines"})
    members = []
    for name, spec in (
        ("stock", on_vllm(generated.target)),
        ("bundled", on_cpu(generated.target, kvCache={"size": "64Mi"})),
    ):
        spec["target"]["servedName"] = f"on-{name}"
        members.append(Resource(cluster, namespace, spec | {"apiKeySecret": "own-key"}, name))
    llm = EndpointResource(cluster, namespace, {"tenants": [tenant(cluster, namespace, "web")]})
    for member in members:
        member.condition("Ready", timeout=600)
    [ip] = llm.settled()
    assert llm.status["models"] == ["bundled", "on-bundled", "on-stock", "stock"]

    client = llm.client(ip, "key-of-web")
    [text] = {complete(client, model).choices[0].text for model in llm.status["models"]}
    assert "".join(chunk.choices[0].text for chunk in complete(client, "stock", stream=True)) == text
    eventually(lambda: llm.total(metrics.ENDPOINT_REPLY_TOKENS, tenant="web", deployment="stock") == 3 * 8)
    assert "Degraded" not in {condition["type"] for condition in llm.status["conditions"]}
    direct = f"http://{members[0].ips()[0]}:8000/v1/models"
    assert httpx.get(direct, headers={"Authorization": "Bearer key-of-web"}, trust_env=False).status_code == 401
