"""Two local clusters whose endpoints spill over to each other."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import openai
import pytest

from specfleet_api import metrics
from tests.support.certificates import Authority
from tests.support.cluster import running_cluster
from tests.support.deployment import Resource, chart_values, eventually, on_cpu
from tests.support.endpoint_resource import EndpointResource, complete, put_secret, put_tls_secret, tenant

pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.timeout(900)]

TOKENS = 24


class Region:
    """A fleet, and an endpoint with TLS that has one tenant for clients and one for the other region."""

    def __init__(self, cluster, namespace, model):
        self.cluster = cluster
        self.namespace = namespace
        self.authority = Authority()
        put_tls_secret(cluster, namespace, self.authority.issue())
        self.chat = Resource(cluster, namespace, on_cpu(model, rollout={"unrouteDelay": "1s"}))
        listed = [tenant(cluster, namespace, name) for name in ("web", "other-region")]
        spec = {"tenants": listed, "tlsSecret": "tls", "holdTimeout": "10s"}
        self.llm = EndpointResource(cluster, namespace, spec, authority=self.authority)

    def wait(self):
        self.chat.condition("Ready")
        [self.ip] = self.llm.settled()
        put_tls_secret(self.cluster, self.namespace, self.authority.issue(self.ip))
        self.client = self.llm.client(self.ip, "key-of-web")

    def spill_to(self, other):
        data = {"SPECFLEET_API_KEY": "key-of-other-region", "ca.crt": other.authority.certificate}
        put_secret(self.cluster, self.namespace, "remote", data)
        self.llm.patch(spillover=[{"url": other.llm.url(other.ip), "apiKeySecret": "remote"}])

    def scale_to_nothing(self):
        self.chat.kubectl("scale", "specdep/chat", "--replicas=0")
        eventually(lambda: not self.chat.pods())

    def requests(self, **labels):
        return self.llm.total(metrics.ENDPOINT_REQUESTS, **labels)


@contextmanager
def load(regions):
    """Keeps whole and streamed requests going to each region, and fails if one does. Yields the replies' texts."""
    stop = threading.Event()
    texts = []

    def send(region, stream):
        while not stop.is_set():
            reply = complete(region.client, "chat", TOKENS, stream=stream)
            texts.append("".join(part.choices[0].text for part in (reply if stream else [reply])))

    with ThreadPoolExecutor(2 * len(regions)) as pool:
        senders = [pool.submit(send, region, stream) for region in regions for stream in (False, True)]
        try:
            yield texts
        finally:
            stop.set()
            for sender in senders:
                sender.result()


def test_a_fleet_that_is_scaled_to_nothing_fails_no_request_and_two_make_no_circle(cluster, namespace, tiny, tmp_path):
    with ExitStack() as stack:
        us = Region(cluster, namespace, tiny.target)
        eu = Region(
            stack.enter_context(running_cluster(tmp_path / "eu", ["operator.interval=1"])), "default", tiny.target
        )
        us.wait()
        eu.wait()
        processes = us.llm.processes()
        us.spill_to(eu)
        eu.spill_to(us)
        us.llm.condition("Stalled", reason="HostNotAllowed")
        stack.enter_context(chart_values(cluster, f"endpoint.allowedSpilloverHosts={{{eu.ip}:8000}}"))
        eu.cluster.local.up([f"endpoint.allowedSpilloverHosts={{{us.ip}:8000}}"])
        us.llm.settled()
        eu.llm.settled()
        assert us.llm.processes() == processes

        with load([us, eu]) as texts:
            eventually(lambda: us.requests(outcome="ok") > 4)
            us.scale_to_nothing()
            eventually(lambda: eu.requests(tenant="other-region", outcome="ok") > 8)
            us.chat.kubectl("scale", "specdep/chat", "--replicas=1")
            us.chat.until(lambda status: status["readyReplicas"] == 1)
            eu.scale_to_nothing()
            eventually(lambda: us.requests(tenant="other-region", outcome="ok") > 8)
        assert len(set(texts)) == 1

        us.scale_to_nothing()
        came_back = us.requests(tenant="other-region")
        went_out = eu.requests(tenant="other-region")
        with pytest.raises(openai.InternalServerError) as refusal:
            complete(us.client, "chat")
        assert refusal.value.status_code == 503
        assert eu.requests(tenant="other-region") > went_out
        assert us.requests(tenant="other-region") == came_back
