"""What a resource's adapters must do under either runtime, with PEFT as the oracle."""

import shutil

import httpx
import pytest
import torch

from tests.support.adapters import peft_greedy, peft_model, save_adapter
from tests.support.deployment import Resource, eventually, ips, kill, pods, restarts
from tests.support.waiting import PATIENCE_S

PROMPT = list(range(40, 50))
TOKENS = 16


@torch.no_grad()
def peft_scores(model, adapter):
    """The log probabilities of the greedy reply. Its text has stray bytes, which the runtimes show differently."""
    [reply] = peft_greedy(model, adapter, [PROMPT], TOKENS)
    logits = peft_model(model, adapter)(torch.tensor([[*PROMPT, *reply]])).logits[0, len(PROMPT) - 1 : -1]
    return pytest.approx(logits.log_softmax(1).max(1).values.tolist(), abs=1e-3)


def change_adapters_while_serving(cluster, namespace, spec, folder, patience_s=PATIENCE_S):
    model = spec["target"]["model"]
    first, second = (save_adapter(folder / f"adapter-{seed}", model, seed) for seed in range(2))
    dora = save_adapter(folder / "dora", model, use_dora=True)
    http = httpx.Client(timeout=120, trust_env=False)

    def ask(ip, name):
        body = {"model": name, "prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
        return http.post(f"http://{ip}:8000/v1/completions", json=body | {"logprobs": 0})

    def scores(ip, name):
        reply = ask(ip, name).raise_for_status().json()
        assert reply["model"] == name
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    def offered(ip):
        return {card["id"] for card in http.get(f"http://{ip}:8000/v1/models").json()["data"]} - {model, "chat"}

    def listing(**folders):
        return spec["target"] | {"adapters": [{"name": name, "model": path} for name, path in folders.items()]}

    expected = {each: peft_scores(model, each) for each in (None, first, second)}
    chat = Resource(cluster, namespace, spec | {"target": listing(sql=first), "gateway": {"replicas": 1}})
    chat.condition("Ready", timeout=patience_s)
    [gateway] = ips(chat, "gateway")
    [engine] = ips(chat, "engine")
    processes = chat.processes()
    assert (scores(gateway, "sql"), scores(gateway, model)) == (expected[first], expected[None])
    assert (offered(gateway), ask(gateway, "legal").status_code) == ({"sql"}, 404)

    chat.patch(target=listing(sql=second, legal=first))
    chat.condition("AdaptersLoaded")
    assert chat.decided("SetAdapters") == "added legal; replaced sql"
    eventually(lambda: offered(gateway) == {"sql", "legal"})
    assert (scores(gateway, "sql"), scores(gateway, "legal")) == (expected[second], expected[first])

    chat.patch(target=listing(sql=dora))
    message = chat.condition("Degraded", reason="AdapterFailed")["message"]
    assert "adapter sql, and keeps its earlier version" in message and "DoRA" in message
    assert chat.warning("AdapterFailed") == message
    chat.condition("Ready")
    assert (scores(gateway, "sql"), ask(gateway, "legal").status_code) == (expected[second], 404)
    assert chat.processes() == processes

    kill(pods(chat, "engine")[0])
    eventually(lambda: restarts(pods(chat, "engine")[0]))

    def first_answer():
        try:
            status = ask(engine, "sql").status_code
        except httpx.TransportError:
            return None
        return status != 503 and status

    assert eventually(first_answer, patience_s) == 200
    assert scores(gateway, "sql") == expected[second]

    chat.patch(target=listing(sql=second))
    chat.condition("AdaptersLoaded", timeout=patience_s)
    eventually(lambda: '"required": true' in str(chat.items("configmaps")))
    shutil.rmtree(second)
    chat.patch(target=listing(sql=second) | {"adapterSlots": 2})
    assert second in chat.condition("Stalled", timeout=patience_s)["message"]
    assert scores(gateway, "sql") == expected[second]
    http.close()
