"""A user's view of one SpeculativeEndpoint on the local cluster."""

import base64
import json

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from specfleet_api.kube.conditions import is_ready
from tests.support.deployment import Resource, addresses_of, eventually

EVERYTHING = {"selector": {}, "replicas": 1, "unrouteDelay": "1s"}
"""The spec of an endpoint in front of all of its namespace's deployments."""


def put_secret(cluster, namespace, name, data):
    """Creates the Secret, or replaces all of its data."""
    encoded = {key: base64.b64encode(text.encode()).decode() for key, text in data.items()}
    secrets = f"/api/v1/namespaces/{namespace}/secrets"
    secret = {"metadata": {"name": name}, "data": encoded}
    if cluster.api.post(secrets, json=secret).status_code == 409:
        cluster.request("PUT", f"{secrets}/{name}", json=secret)


def put_tls_secret(cluster, namespace, pair):
    put_secret(cluster, namespace, "tls", {"tls.crt": pair.certificate, "tls.key": pair.key})


def complete(client, model, max_tokens=8, **options):
    return client.completions.create(
        model=model,
        prompt=[40, 41, 42],
        max_tokens=max_tokens,
        temperature=0,
        extra_body={"ignore_eos": True},
        **options,
    )


def tenant(cluster, namespace, name, **fields):
    """Makes the Secret NAME-key, which holds the API key `key-of-NAME`. Returns the entry of `spec.tenants`."""
    put_secret(cluster, namespace, f"{name}-key", {"SPECFLEET_API_KEY": f"key-of-{name}"})
    return {"name": name, "apiKeySecret": f"{name}-key"} | fields


class EndpointResource(Resource):
    """Applies a SpeculativeEndpoint, whose spec starts from `EVERYTHING`. Clients dial its pods."""

    KIND = "SpeculativeEndpoint"
    LABEL = "specfleet.dev/endpoint"

    def __init__(self, cluster, namespace, spec, name="llm", *, authority=None):
        """`authority` is that of its tlsSecret, from tests/support/certificates.py."""
        self.authority = authority
        super().__init__(cluster, namespace, EVERYTHING | spec, name)

    def settled(self):
        """Waits until every pod serves the present spec, and returns their addresses."""
        self.until(lambda status: {"Ready": "True", "Reconciling": "False"}.items() <= _states(status).items())
        return self.ips()

    def ips(self):
        return addresses_of(pod for pod in self.pods() if is_ready(pod["status"]))

    def config(self):
        """The file that the operator has written for the pods."""
        return json.loads(base64.b64decode(self.get("secret", f"{self.name}-endpoint")["data"]["config.json"]))

    def url(self, ip):
        return f"{'https' if self.authority else 'http'}://{ip}:8000"

    def client(self, ip, key="-"):
        """An openai client that retries nothing, and opens a connection for each request."""
        # The pods' addresses are not known when the certificate is made, so only its issuer is checked.
        context = self.authority.client_context() if self.authority else False
        if context:
            context.check_hostname = False
        http = openai.DefaultHttpxClient(trust_env=False, verify=context, headers={"Connection": "close"})
        return openai.OpenAI(base_url=f"{self.url(ip)}/v1", api_key=key, max_retries=0, http_client=http, timeout=120)

    def admits(self, ip, key):
        try:
            self.client(ip, key).models.list()
        except openai.AuthenticationError:
            return False
        return True

    def wait_until_admitted(self, *, admitted=(), refused=()):
        """Waits, for less long than the kubelet's own refresh takes, until every pod treats the keys so."""
        wanted = dict.fromkeys(admitted, True) | dict.fromkeys(refused, False)
        for ip in eventually(self.ips):
            eventually(
                lambda ip=ip: {key: self.admits(ip, key) for key in wanted} == wanted,
                45,
                lambda: json.dumps(self.status, indent=1),
            )

    def total(self, name, **labels):
        """A metric's sum over the pods, and over the series that have these labels."""
        pages = [httpx.get(f"http://{ip}:9090/metrics", trust_env=False).text for ip in self.ips()]
        samples = (each for page in pages for family in text_string_to_metric_families(page) for each in family.samples)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def _states(status):
    return {condition["type"]: condition["status"] for condition in status["conditions"]}
