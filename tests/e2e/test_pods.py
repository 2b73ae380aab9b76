"""The engines' pods on the real API server: admission, templates, evictions, caches and keys."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from specfleet_api import metrics
from tests.support import hub as hubs
from tests.support.deployment import NO_PODS, Resource, chart_values, eventually, ips, on_cpu, restarts, settled, total
from tests.support.rendering import USUAL, engine, pod

pytestmark = pytest.mark.slow

WAITING = NO_PODS | {"replicas": 1}
"""Its pod is made, and waits for a GPU."""
LONG_REPLY_TOKENS = 900
"""With the pause before each step, these outlast the delay before a pod is told to stop."""
PDB = "poddisruptionbudget/chat-engine"


def create(chat, kind, name, version="v1", **fields):
    body = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}
    chat.kubectl("create", "-f", "-", input=json.dumps(body))


def restrict(cluster, namespace):
    cluster.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")


def test_a_restricted_namespace_admits_a_pod_with_every_field_and_a_template_can_be_taken_back(cluster, namespace):
    restrict(cluster, namespace)
    fields = {"hubTokenSecret": "hub", "apiKeySecret": "api", "modelCache": {"claimName": "models"}}
    chat = Resource(cluster, namespace, WAITING | fields)
    assert '"models" not found' in chat.condition("Ready", "False", "Unschedulable")["message"]
    plain = chat.get("deployment/chat")["spec"]["template"]

    chat.patch(podTemplate=USUAL)
    (made,) = eventually(lambda: chat.items("pods", "-l", "team=search"))
    assert made["spec"]["nodeSelector"] == USUAL["spec"]["nodeSelector"]
    chat.patch(podTemplate=None)
    assert chat.until(lambda status: True)["decisions"] == []
    assert chat.get("deployment/chat")["spec"]["template"] == plain


def test_a_template_that_is_refused_stalls_with_the_cause_and_changes_nothing(cluster, namespace):
    chat = Resource(cluster, namespace, NO_PODS)
    chat.condition("Ready")
    before = chat.get("deployment/chat")["spec"]
    for fields, reason, cause in [
        ({"podTemplate": pod(serviceAccountName="admin")}, "PodTemplateNotAllowed", "engine.allowedServiceAccounts"),
        ({"modelCache": {"hostPath": "/var/models"}}, "HostPathNotAllowed", "engine.allowedHostPaths"),
        ({"podTemplate": pod(affinity={"nodeAfinity": {}})}, "ApplyRefused", "nodeAfinity"),
        ({"podTemplate": pod(nodeSelector={"gpu": True})}, "ApplyRefused", "nodeSelector.gpu"),
        ({"podTemplate": pod(tolerations=[{"operator": "Maybe"}])}, "ApplyRefused", "tolerations"),
        ({"podTemplate": pod(volumes=[{"name": "v", "emptyDir": {"sizeLimit": "big"}}])}, "ApplyRefused", "quantit"),
    ]:
        chat.apply(NO_PODS | fields)
        assert cause in chat.condition("Stalled", reason=reason, timeout=20)["message"]
        assert chat.get("deployment/chat")["spec"] == before
    for cache in ({}, {"claimName": "a", "hostPath": "/b"}):
        with pytest.raises(AssertionError, match="exactly one of claimName and hostPath"):
            chat.apply(NO_PODS | {"modelCache": cache})


def test_our_budget_gives_way_to_another_that_covers_the_pods(cluster, namespace):
    chat = Resource(cluster, namespace, NO_PODS)
    chat.condition("Ready")
    assert chat.get(PDB)["spec"]["selector"]
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"specfleet.dev/deployment": "chat"}}}
    create(chat, "PodDisruptionBudget", "chat", "policy/v1", spec=spec)
    chat.patch(speculation={"k": 2})  # or it is noticed only at the next full read
    chat.until(lambda status: "selector" not in chat.get(PDB)["spec"])
    chat.kubectl("delete", "poddisruptionbudget/chat")
    chat.patch(speculation={"k": 3})
    assert chat.until(lambda status: "selector" in chat.get(PDB)["spec"])["decisions"] == []


@pytest.fixture(scope="module")
def allowing(cluster, tmp_path_factory):
    """An operator that allows another hub, one account, and the folders under the path returned."""
    folder = tmp_path_factory.mktemp("node")
    lists = {"Env": "HF_ENDPOINT", "HostPaths": f"{folder}/*", "ServiceAccounts": "engine"}
    with chart_values(cluster, *(f"engine.allowed{name}={{{entry}}}" for name, entry in lists.items())):
        yield folder


@pytest.fixture
def hub(tiny):
    with hubs.Hub(tiny.target) as hub:
        yield hub


def from_hub(hub, **spec):
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DOWNLOAD_TIMEOUT": "300", "OMP_NUM_THREADS": "1"}
    template = engine(env=[{"name": name, "value": value} for name, value in env.items()])
    return on_cpu(hubs.MODEL, podTemplate=template, **spec)


def evict(chat, name):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{chat.namespace}/pods/{name}/eviction"
    answer = chat.kubectl("create", "--raw", path, "-f", "-", input=json.dumps(eviction), check=False)
    assert "Success" in answer or "disruption budget" in answer
    return "Success" in answer


@pytest.mark.full
def test_replicas_fill_one_cache_once_ask_for_the_key_and_are_evicted_one_at_a_time(cluster, namespace, allowing, hub):
    restrict(cluster, namespace)
    fields = {"modelCache": {"claimName": "models"}, "hubTokenSecret": "keys", "apiKeySecret": "keys", "replicas": 3}
    chat = Resource(cluster, namespace, from_hub(hub, **fields))
    create(chat, "Secret", "keys", stringData={"HF_TOKEN": hubs.TOKEN, "SPECFLEET_API_KEY": "sk-secret\n"})
    shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    folder = {"path": str(allowing / "claim"), "type": "DirectoryOrCreate"}
    create(chat, "PersistentVolume", namespace, spec=shared | {"capacity": {"storage": "1Gi"}, "hostPath": folder})
    request = {"volumeName": namespace, "resources": {"requests": {"storage": "1Gi"}}}
    create(chat, "PersistentVolumeClaim", "models", spec=shared | request)

    eventually(lambda: hub.asked.count(hubs.WEIGHTS) == 3)  # all want the weights, and none has them
    for ip in chat.ips():
        with httpx.Client(
            base_url=f"http://{ip}:8000", headers={"authorization": "Bearer sk-secret"}, trust_env=False, timeout=30
        ) as http:
            assert (http.get("/livez").status_code, http.post("/v1/completions", json={"prompt": "a"}).status_code) == (
                200,
                503,
            )
    hub.flowing.set()
    chat.condition("Ready", timeout=240)
    chat.condition("MetricsAvailable")
    assert [restarts(found) for found in chat.pods()] == [0] * 3
    hub.assert_each_file_was_sent_once()
    assert len(list((allowing / "claim/hub").rglob(hubs.WEIGHTS))) == 1

    assert "sk-secret" not in json.dumps(chat.pods())
    for ip in chat.ips():
        with pytest.raises(openai.AuthenticationError):
            chat.complete(ip)
        answer = chat.complete(ip, max_tokens=4, extra_headers={"Authorization": "Bearer sk-secret"})
        assert answer.usage.completion_tokens == 4

    first, second, _ = (found["metadata"]["name"] for found in chat.pods())
    eventually(lambda: evict(chat, first))
    assert not evict(chat, second)
    chat.until(lambda status: status["readyReplicas"] == 3 and first not in json.dumps(chat.pods()), timeout=240)
    hub.assert_each_file_was_sent_once()

    chat.patch(replicas=1)
    (last,) = eventually(lambda: len(pods := chat.pods()) == 1 and pods)
    eventually(lambda: evict(chat, last["metadata"]["name"]))
    chat.patch(replicas=0)
    cluster.kubectl("delete", "persistentvolume", namespace, "--wait=false")


@pytest.mark.full
def test_a_gated_model_stalls_until_its_token_is_given_and_then_fills_a_host_cache(cluster, namespace, allowing, hub):
    hub.flowing.set()
    spec = from_hub(hub, modelCache={"hostPath": str(allowing / "cache")})
    spec["podTemplate"]["spec"]["serviceAccountName"] = "engine"
    cluster.kubectl("-n", namespace, "create", "serviceaccount", "engine")
    chat = Resource(cluster, namespace, spec)
    assert "is gated" in chat.condition("Stalled", reason="EngineCannotStart", timeout=240)["message"]
    chat.patch(hubTokenSecret="hub")
    assert '"hub" not found' in chat.condition("Stalled", reason="ContainerCannotStart")["message"]
    create(chat, "Secret", "hub", stringData={"HF_TOKEN": hubs.TOKEN})
    chat.condition("Ready", timeout=240)
    assert len(list((allowing / "cache/hub").rglob(hubs.WEIGHTS))) == 1
    assert chat.pods()[0]["spec"]["serviceAccountName"] == "engine"


def test_too_little_memory_stalls_with_the_engines_message(cluster, namespace, tiny):
    chat = Resource(cluster, namespace, on_cpu(tiny.target, kvCache={"size": "100Ti"}))
    assert "memory" in chat.condition("Stalled", reason="EngineCannotStart", timeout=240)["message"]


def test_a_budget_that_has_the_name_of_ours_stands_in_for_it(cluster, namespace):
    cluster.kubectl("-n", namespace, "create", "pdb", "chat-engine", "--selector=a=b", "--min-available=1")
    chat = Resource(cluster, namespace, NO_PODS)
    chat.condition("Ready")
    assert chat.get(PDB)["spec"] == {"minAvailable": 1, "selector": {"matchLabels": {"a": "b"}}}
    chat.kubectl("delete", PDB)
    chat.patch(speculation={"k": 2})  # or it is noticed only at the next full read
    assert chat.until(lambda status: chat.get(PDB))["decisions"] == []


def test_a_mistyped_target_leaves_the_gateway_as_it_is(cluster, namespace):
    chat = Resource(cluster, namespace, NO_PODS | {"gateway": {"replicas": 1}})
    chat.condition("Ready")
    before = chat.get("deployment/chat-gateway")["metadata"]["generation"], chat.processes()
    chat.patch(target={"model": "org/modle"})
    chat.until(lambda status: "org/modle" in json.dumps(chat.get("deployment/chat")["spec"]))
    assert (chat.get("deployment/chat-gateway")["metadata"]["generation"], chat.processes()) == before


@pytest.mark.full
def test_with_default_settings_a_stopping_pod_finishes_its_reply_and_an_idle_one_goes(cluster, namespace, tiny):
    chat = Resource(cluster, namespace, on_cpu(tiny.target, speculation={"mode": "Disabled"}, gateway={}))
    settled(chat)
    engines = ips(chat, "engine")
    busy, idle = ips(chat, "gateway")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(chat.complete, busy, max_tokens=LONG_REPLY_TOKENS, stream=True)
        eventually(lambda: total(engines, metrics.RUNNING))
        chat.patch(replicas=0)
        chat.kubectl("delete", "pods", "-l", "app.kubernetes.io/component=gateway", "--wait=false")

        def stopping():
            found = (each for each in chat.pods() if "deletionTimestamp" in each["metadata"])
            return {each["status"].get("podIP"): each["metadata"]["deletionGracePeriodSeconds"] for each in found}

        grace_s = eventually(lambda: (found := stopping()).keys() >= {*engines, busy} and found)
        assert min(grace_s[ip] for ip in (*engines, busy)) > 5 * 60
        eventually(lambda: idle not in stopping())
        assert reply.result()[-1].choices[0].finish_reason == "length"
    eventually(lambda: not stopping())
