"""SpeculativeEndpoint on the local cluster."""

import json
import socket
import ssl

import openai
import pytest
import yaml

from tests.support.adapters import save_adapter
from tests.support.certificates import Authority, Pair
from tests.support.deployment import NO_PODS, STAND_IN, SYSTEM, Resource, eventually, leader, manifest, on_cpu
from tests.support.endpoint_resource import EndpointResource, complete, put_secret, put_tls_secret, tenant
from tests.support.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

KEY = "SPECFLEET_API_KEY"
CRD = "speculativeendpoints.specfleet.dev"


def dry_run(cluster, spec, name="llm"):
    path = "/apis/specfleet.dev/v1alpha1/namespaces/default/speculativeendpoints"
    body = json.loads(manifest(name, spec, "SpeculativeEndpoint"))
    return cluster.api.post(path, json=body, params={"dryRun": "All", "fieldValidation": "Strict"})


def tenants(*names, **fields):
    return {
        "selector": {},
        "tenants": [{"name": name, "apiKeySecret": f"{'k' * 249}-{i}"} | fields for i, name in enumerate(names)],
    }


def spill_to(*urls):
    return {"selector": {}, "spillover": [{"url": url} for url in urls]}


def test_the_api_server_refuses_bad_input_and_says_what_to_write(cluster):
    refused = [
        ({}, "spec.selector: Required"),
        ({"selector": {"team": "support"}}, "unknown field"),
        ({"selector": {"matchLabels": {"team": "two words"}}}, "matchLabels.team"),
        ({"selector": {"matchExpressions": [{"key": "team", "operator": "In"}]}}, "In and NotIn need values"),
        ({"selector": {"matchExpressions": [{"key": "a b", "operator": "Exists"}]}}, "write a label's key"),
        (tenants("a", "a"), "Duplicate value"),
        (tenants("a", "b", apiKeySecret="one"), "an apiKeySecret of its own"),
        (tenants("Team A"), "lower-case letters"),
        (tenants("a", tokensPerMinute=0), "greater than or equal to 1"),
        (spill_to("https://eu.example.com@other.example.com"), "no user, path or /v1"),
        (spill_to("https://eu.example.com/v1"), "no user, path or /v1"),
        (spill_to("https://eu.example.com:70000"), "no user, path or /v1"),
        (spill_to("eu.example.com"), "such as https://"),
        ({"selector": {}, "holdTimeout": "5 minutes"}, "write a duration"),
        ({"selector": {}, "resources": {"limits": {"nvidia.com/gpu": 1}}}, "only cpu, memory"),
    ]
    for spec, message in refused:
        assert message in dry_run(cluster, spec).json()["message"]
    assert "at most 54" in dry_run(cluster, {"selector": {}}, "a" * 55).json()["message"]
    largest = tenants(*(f"{'t' * 59}-{i}" for i in range(256))) | spill_to(
        "http://[::1]:8000/", "https://EU.example.com"
    )
    assert dry_run(cluster, largest, "a" * 54).is_success
    assert dry_run(cluster, largest | {"tenants": largest["tenants"][:128]}).is_success


def test_server_side_apply_can_empty_the_selector(cluster, namespace):
    for selector in ({"matchLabels": {"team": "support"}}, {}):
        text = manifest("llm", {"selector": selector, "replicas": 1}, "SpeculativeEndpoint")
        cluster.kubectl("-n", namespace, "apply", "--server-side", "-f", "-", input=text)
        assert cluster.get("-n", namespace, "specep/llm")["spec"]["selector"] == selector


def test_only_an_author_who_can_change_deployments_lets_in_a_further_key(cluster, namespace):
    endpoints = f"/apis/specfleet.dev/v1alpha1/namespaces/{namespace}/speculativeendpoints"
    web, batch = ({"name": name, "apiKeySecret": f"{name}-key"} for name in ("web", "batch"))

    def grant(resource, verbs):
        cluster.kubectl("-n", namespace, "create", "role", resource, f"--resource={resource}", f"--verb={verbs}")
        cluster.kubectl("-n", namespace, "create", "rolebinding", resource, f"--role={resource}", "--user=author")

    def create(**spec):
        body = json.loads(manifest("new", {"selector": {}} | spec, "SpeculativeEndpoint"))
        return cluster.api.post(endpoints, json=body, params={"dryRun": "All"}, headers={"Impersonate-User": "author"})

    def patch(**spec):
        headers = {"Impersonate-User": "author", "Content-Type": "application/merge-patch+json"}
        return cluster.api.patch(f"{endpoints}/llm", json={"spec": spec}, params={"dryRun": "All"}, headers=headers)

    def is_refused(reply):
        return reply.status_code == 403 and "needs the right to patch speculativedeployments" in reply.text

    EndpointResource(cluster, namespace, {"selector": {"matchLabels": {"team": "a"}}, "tenants": [web, batch]})
    grant("specep", "create,patch")
    eventually(lambda: is_refused(create(tenants=[web])))
    assert is_refused(patch(tenants=[web, batch | {"apiKeySecret": "mine"}]))
    assert is_refused(patch(selector={"matchLabels": {"team": "b"}}))
    for reply in (create(), patch(tenants=[]), patch(tenants=[batch | {"priority": 5}]), patch(replicas=3)):
        assert reply.is_success, reply.text

    grant("specdep", "patch")
    eventually(lambda: create(tenants=[web]).is_success)
    assert patch(selector={"matchLabels": {"team": "b"}}).is_success


def test_members_follow_the_selector_and_a_refused_spec_still_revokes(cluster, namespace):
    def label(name, value):
        path = f"/apis/specfleet.dev/v1alpha1/namespaces/{namespace}/speculativedeployments/{name}"
        patch = {"metadata": {"labels": {"team": value}}}
        cluster.request("PATCH", path, json=patch, headers={"Content-Type": "application/merge-patch+json"})

    listed = [tenant(cluster, namespace, name) for name in ("web", "batch")]
    llm = EndpointResource(cluster, namespace, {"selector": {"matchLabels": {"team": "support"}}, "tenants": listed})
    llm.condition("Ready", "False", "NothingSelected")
    Resource(cluster, namespace, NO_PODS)
    label("chat", "support")
    [ip] = llm.settled()
    assert (llm.status["url"], llm.status["models"]) == (
        f"http://llm-endpoint.{namespace}.svc:8000",
        ["chat", "org/model"],
    )
    assert {model.id for model in llm.client(ip, "key-of-web").models.list()} == {"chat", "org/model"}
    processes = llm.processes()

    path = f"/apis/specfleet.dev/v1alpha1/namespaces/{namespace}/speculativeendpoints/llm"
    emptied = {"spec": {"tenants": None}}
    refusal = cluster.api.patch(path, json=emptied, headers={"Content-Type": "application/merge-patch+json"})
    assert "write tenants: [] to let nobody in" in refusal.json()["message"]

    llm.patch(tenants=listed[:1], podTemplate={"spec": {"hostNetwork": True}})
    assert "hostNetwork may not be set" in llm.condition("Stalled", reason="PodTemplateNotAllowed")["message"]
    llm.wait_until_admitted(admitted=["key-of-web"], refused=["key-of-batch", "-"])
    label("chat", None)
    llm.until(lambda status: not status["deployments"])
    assert llm.processes() == processes


def served_certificate(ip, authority):
    context = authority.client_context()
    with socket.create_connection((ip, 8000)) as plain, context.wrap_socket(plain, server_hostname="localhost") as tls:
        return tls.getpeercert(binary_form=True)


@pytest.mark.full
def test_two_deployments_and_an_adapter_serve_through_rotation_and_renewal(cluster, namespace, tiny, tmp_path):
    put_secret(cluster, namespace, "own-key", {KEY: "only-for-chat"})
    spec = on_cpu(tiny.target, apiKeySecret="own-key")
    spec["target"] |= {"servedName": "big", "adapters": [{"name": "sql", "model": save_adapter(tmp_path, tiny.target)}]}
    chat = Resource(cluster, namespace, spec)
    spec = on_cpu(tiny.draft)
    spec["target"]["servedName"] = "little"
    small = Resource(cluster, namespace, spec, "small")
    authority = Authority()
    listed = [tenant(cluster, namespace, "web", tokensPerMinute=10**6), {"name": "late", "apiKeySecret": "late-key"}]
    llm = EndpointResource(
        cluster, namespace, {"tenants": listed, "tlsSecret": "tls", "replicas": 2}, authority=authority
    )
    assert "tlsSecret" in llm.condition("Ready", "False", "SecretMissing")["message"]
    first = authority.issue()
    put_tls_secret(cluster, namespace, first)
    chat.condition("Ready")
    small.condition("Ready")
    ips = llm.settled()
    processes = llm.processes()
    assert llm.status["models"] == ["big", "chat", "little", "small", "sql"]
    assert llm.status["url"].startswith("https://")
    assert "tenant late cannot get in: the Secret late-key does not exist" in llm.condition("Degraded")["message"]

    def direct(resource, model, key):
        http = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"http://{resource.ips()[0]}:8000/v1", api_key=key, http_client=http)
        return complete(client, model).choices[0].text

    expected = {model: direct(chat, model, "only-for-chat") for model in ("chat", "big", "sql")}
    expected["little"] = direct(small, "little", "-")
    assert len(set(expected.values())) == 3
    for ip in ips:
        client = llm.client(ip, "key-of-web")
        eventually(lambda client=client: {model.id for model in client.models.list()} >= expected.keys())
        assert {model: complete(client, model).choices[0].text for model in expected} == expected
        assert not llm.admits(ip, "only-for-chat")

    put_secret(cluster, namespace, "late-key", {KEY: "\ufeffkey-of-late\r\n"})
    put_secret(cluster, namespace, "web-key", {KEY: "new-key", f"{KEY}_PREVIOUS": "key-of-web"})
    llm.wait_until_admitted(admitted=["key-of-late", "new-key", "key-of-web"])
    put_secret(cluster, namespace, "web-key", {KEY: "new-key"})
    llm.wait_until_admitted(admitted=["new-key"], refused=["key-of-web"])

    second = authority.issue()
    stream = complete(llm.client(ips[0], "new-key"), "big", 400, stream=True, stream_options={"include_usage": True})
    next(stream)
    put_tls_secret(cluster, namespace, second)
    eventually(lambda: {served_certificate(ip, authority) for ip in ips} == {second.der}, 45)
    assert list(stream)[-1].usage.completion_tokens == 400
    put_tls_secret(cluster, namespace, Pair(first.certificate, second.key))
    assert "is not the certificate's" in llm.condition("Degraded", reason="CertificateRefused")["message"]
    assert {served_certificate(ip, authority) for ip in ips} == {second.der}
    with pytest.raises(ssl.SSLCertVerificationError):
        served_certificate(ips[0], Authority())

    small.kubectl("delete", "specdep", "small")
    llm.until(lambda status: status["deployments"] == ["chat"])
    assert llm.settled() == ips
    with pytest.raises(openai.NotFoundError):
        complete(llm.client(ips[0], "new-key"), "little")
    assert llm.processes() == processes


@pytest.mark.full
def test_a_request_that_an_endpoint_holds_wakes_a_deployment_at_zero(cluster, namespace, tiny):
    scaling = {"minReplicas": 0, "maxReplicas": 1, "scaleDownDelay": "2s"}
    spec = on_cpu(tiny.target, autoscaling=scaling, gateway={"replicas": 1}, rollout={"unrouteDelay": "1s"})
    chat = Resource(cluster, namespace, spec)
    llm = EndpointResource(cluster, namespace, {})
    [ip] = llm.settled()
    chat.condition("Ready", reason="ScaledToZero", timeout=240)
    eventually(lambda: not chat.items("pods", "-l", "app.kubernetes.io/component=engine"))
    before = len(chat.status["decisions"])
    assert complete(llm.client(ip), "chat").usage.completion_tokens == 8
    # The load takes longer than the scaleDownDelay, and only the endpoint knows of the request.
    woken = chat.status["decisions"][before:]
    assert woken[0]["action"] == "ScaleUp" and "requests held" in woken[0]["reason"]
    assert [each["action"] for each in woken].count("ScaleUp") == 1
    chat.condition("Ready", reason="ScaledToZero")


@pytest.mark.full
def test_the_status_names_members_that_cannot_serve_and_hosts_that_are_not_allowed(cluster, namespace):
    put_secret(cluster, namespace, "own-key", {KEY: "only-for-chat"})
    Resource(cluster, namespace, NO_PODS | {"apiKeySecret": "own-key"})
    Resource(cluster, namespace, STAND_IN, "old")  # Like an engine of release 0.2.0, it knows nothing of tenants.
    llm = EndpointResource(cluster, namespace, {})
    [ip] = llm.settled()
    assert "deployment chat is left out" in llm.condition("Degraded", reason="MemberNeedsKey")["message"]
    assert "chat" not in {model.id for model in llm.client(ip).models.list()}
    assert "chat" not in str(llm.get("role", "llm-endpoint")["rules"])

    llm.patch(tenants=[tenant(cluster, namespace, "web")])
    assert "deployment old has pods" in llm.condition("Degraded", reason="MemberTooOld")["message"]
    assert llm.status["deployments"] == ["chat", "old"]

    with socket.create_server(("127.0.0.1", 0)) as ours:
        url = f"http://127.0.0.1:{ours.getsockname()[1]}"
        llm.patch(spillover=[{"url": url}])
        assert url in llm.condition("Stalled", reason="HostNotAllowed")["message"]
        assert "spillover" not in llm.config()

    llm.kubectl("delete", "specep", "llm")
    eventually(lambda: not llm.items("secrets,services,deployments,roles,pdb", "-l", "specfleet.dev/endpoint"))


@pytest.mark.full
@pytest.mark.parametrize("lacking", ["crd", "rights"])
def test_deployments_are_served_without_the_crd_or_the_rights_to_it(cluster, namespace, lacking):
    kind, name = ("crd", CRD) if lacking == "crd" else ("clusterrole", "specfleet-operator")
    whole = cluster.get(kind, name)
    whole["metadata"] = {key: whole["metadata"][key] for key in ("name", "labels", "annotations")}
    if lacking == "crd":
        cluster.kubectl("delete", kind, name)
    else:
        rules = [rule for rule in whole["rules"] if rule["resources"] != ["speculativeendpoints"]]
        cluster.kubectl("replace", "-f", "-", input=json.dumps(whole | {"rules": rules}))
    try:
        cluster.kubectl("-n", SYSTEM, "delete", "pod", leader(cluster)["metadata"]["name"])
        Resource(cluster, namespace, NO_PODS).condition("Ready")
        operator = leader(cluster)["metadata"]["name"]
        assert "cannot list SpeculativeEndpoints" in cluster.kubectl("-n", SYSTEM, "logs", operator)
    finally:
        cluster.kubectl("create" if lacking == "crd" else "replace", "-f", "-", input=json.dumps(whole))
        cluster.kubectl("wait", f"crd/{CRD}", "--for=condition=Established")
    eventually(lambda: "speculativeendpoints" in cluster.kubectl("api-resources"))
    EndpointResource(cluster, namespace, {}).until(lambda status: status["deployments"] == ["chat"])
    assert leader(cluster)["metadata"]["name"] == operator


def test_the_examples_are_accepted(cluster):
    documents = [each for file in ROOT.glob("examples/endpoint/*") for each in yaml.safe_load_all(file.read_text())]
    known = [each for each in documents if each["kind"] not in ("HTTPRoute", "Certificate")]
    printed = cluster.kubectl(
        "create", "--dry-run=server", "--validate=strict", "-f", "-", input=yaml.safe_dump_all(known)
    )
    assert printed.count("created") == 4
