"""An endpoint's usage, from its pods through Prometheus to the dashboard."""

import pytest

from tests.support.certificates import Authority
from tests.support.deployment import Resource, eventually, on_cpu
from tests.support.endpoint_resource import EndpointResource, complete, put_tls_secret, tenant
from tests.support.monitoring import empty_queries, query

pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.timeout(600)]


def test_the_dashboard_shows_the_tenants_of_an_endpoint_with_tls(cluster, namespace, tiny):
    authority = Authority()
    put_tls_secret(cluster, namespace, authority.issue())
    chat = Resource(cluster, namespace, on_cpu(tiny.target))
    spec = {"tenants": [tenant(cluster, namespace, "web")], "tlsSecret": "tls"}
    llm = EndpointResource(cluster, namespace, spec, authority=authority)
    chat.condition("Ready")
    [ip] = llm.settled()
    client = llm.client(ip, "key-of-web")

    def empty():
        return empty_queries(cluster, namespace, of_tenants=True)

    assert len(empty()) == 4
    eventually(lambda: complete(client, "chat") and not empty(), explain=empty)
    of_llm = f'namespace="{namespace}", speculativeendpoint="llm"'
    assert query(cluster, f'specfleet_endpoint_reply_tokens_total{{{of_llm}, tenant="web"}} > 0')
    assert query(cluster, f'specfleet_endpoint_condition{{{of_llm}, condition="Ready"}} == 1')
