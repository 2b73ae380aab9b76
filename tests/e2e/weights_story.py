"""What models from a bucket and a registry must do under either runtime, with transformers and PEFT as the oracles."""

import json

import httpx

from specfleet_store.weights.variables import REGISTRY_AUTH_ENV
from tests.e2e.adapter_story import PROMPT, TOKENS, peft_scores
from tests.support.adapters import save_adapter
from tests.support.deployment import Resource, eventually, ips
from tests.support.faulty_proxy import FaultyProxy
from tests.support.model_stores import docker_config

NAME = "chat-large"
PATIENCE_S = 600


def apply_secret(cluster, namespace, name, values):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values}
    cluster.kubectl("-n", namespace, "apply", "-f", "-", input=json.dumps(secret))


def with_cache(cluster, namespace, spec):
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "models"}}
    claim["spec"] = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    cluster.kubectl("-n", namespace, "apply", "-f", "-", input=json.dumps(claim))
    return spec | {"modelCache": {"claimName": "models"}}


def _ask(ip, name, **fields):
    body = {"model": name, "prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    return httpx.post(f"http://{ip}:8000/v1/completions", json=body | fields, timeout=120, trust_env=False)


def scores(ip, name):
    reply = _ask(ip, name).raise_for_status().json()
    assert reply["model"] == name
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def _cards(ip):
    """Each model's root and parent, by its id."""
    cards = httpx.get(f"http://{ip}:8000/v1/models", trust_env=False).raise_for_status().json()["data"]
    return {card["id"]: (card.get("root"), card.get("parent")) for card in cards}


def serve_under_one_name(cluster, namespace, spec, folder, *, minio, registry):
    """`spec` names folders, which are put into the stores. Returns the resource."""
    model = spec["target"]["model"]
    first, second = (save_adapter(folder / f"adapter-{seed}", model, seed) for seed in range(2))
    adapters = [{"name": "sql", "model": registry.push(first)}]
    target = spec["target"] | {"model": minio.upload(model), "servedName": NAME, "adapters": adapters}
    spec = spec | {"target": target, "draft": spec["draft"] | {"model": registry.push(spec["draft"]["model"])}}
    apply_secret(cluster, namespace, "store", minio.environment | {REGISTRY_AUTH_ENV: docker_config(registry.host)})
    spec = with_cache(cluster, namespace, spec | {"storageSecret": "store", "gateway": {"replicas": 1}})

    chat = Resource(cluster, namespace, spec | {"replicas": 0})
    [gateway] = eventually(lambda: ips(chat, "gateway"))
    chat.kubectl("rollout", "status", "deployment/chat-gateway", "--timeout=240s")
    eventually(lambda: _cards(gateway).keys() == {NAME, "chat", "sql"}, 30, lambda: _cards(gateway))
    assert "s3://" not in str(_cards(gateway)) + _ask(gateway, "other").text

    chat.patch(replicas=1)
    chat.until(lambda status: status.get("readyReplicas"), PATIENCE_S)
    [engine] = ips(chat, "engine")
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    for ip in (engine, gateway):
        assert (scores(ip, NAME), scores(ip, "sql")) == (peft_scores(model, None), peft_scores(model, first))
        assert _cards(ip) == {NAME: (NAME, None), "chat": (NAME, None), "sql": ("sql", NAME)}
        assert _ask(ip, target["model"]).status_code == 404
        body = {"model": NAME, "messages": [{"role": "user", "content": [picture]}]}
        errors = [httpx.post(f"http://{ip}:8000/v1/chat/completions", json=body, trust_env=False), _ask(ip, "other")]
        for error in [*errors, _ask(ip, NAME, prompt=PROMPT * 1000)]:
            assert error.is_client_error and not any(word in error.text for word in ("bucket-", "versions/")), (
                error.text
            )

    processes = chat.processes()
    chat.patch(target={"adapters": [{"name": "sql", "model": f"{target['model']}-lora"}]})
    assert "has no object there" in chat.condition("Degraded", reason="AdapterFailed")["message"]
    chat.patch(target={"adapters": [{"name": "sql", "model": minio.upload(second)}]})
    chat.condition("AdaptersLoaded")
    assert scores(gateway, "sql") == peft_scores(model, second)
    assert chat.processes() == processes
    return chat


def fail_with_clear_causes(cluster, namespace, spec, *, minio):
    """A wrong key lasts, and a cut download passes by itself. `serve_under_one_name` has a missing object."""
    url = minio.upload(spec["target"]["model"])
    spec = with_cache(cluster, namespace, spec | {"target": spec["target"] | {"model": url}})

    def start(name, **changes):
        apply_secret(cluster, namespace, name, minio.environment | changes)
        return Resource(cluster, namespace, spec | {"storageSecret": name}, name=name)

    with FaultyProxy(minio.host) as proxy:
        proxy.total_bytes = 50_000
        cut = start("cut", AWS_ENDPOINT_URL=f"http://{proxy.host}")
        wrong = start("wrong", AWS_SECRET_ACCESS_KEY="wrong-secret")

        message = wrong.condition("Stalled", reason="EngineCannotStart", timeout=PATIENCE_S)["message"]
        assert f"cannot fetch model {url}" in message and "check AWS_SECRET_ACCESS_KEY" in message
        assert "wrong-secret" not in json.dumps(wrong.status)
        wrong.patch(replicas=0)  # Its restarts would slow the other down.

        message = cut.condition("Degraded", reason="DownloadFailed", timeout=PATIENCE_S)["message"]
        assert "was cut, at byte 50,000 of model.safetensors" in message
        cut.condition("Stalled", "False")

        # The next try hangs in the middle, and is stopped there.
        proxy.holds = True
        eventually(lambda: proxy.held and _parts(cluster), PATIENCE_S)
        cut.patch(replicas=0)
        eventually(lambda: not cut.pods())
        assert not _parts(cluster)


def _parts(cluster):
    return list(cluster.dir.rglob("hub/specfleet/*/parts/*"))
