"""What the launcher must do on any build of vLLM. The server's model is named `chat`, and its largest K is 4."""

import contextlib
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

from specfleet_api import metrics
from specfleet_api.adapters import ADAPTERS_ENV
from specfleet_operator.runtimes.pages import parse_vllm
from specfleet_store.tenants import KNOWS_TENANTS_HEADER, Tenant, gateway_token
from specfleet_vllm.cache_scope import tenant_salt
from tests.support.adapters import peft_greedy, save_adapter
from tests.support.tiny_models import save_model
from tests.support.waiting import eventually

FLAGS = [
    "--host=127.0.0.1",
    "--enforce-eager",
    "--dtype=float32",
    "--kv-cache-memory-bytes=50000000",
    "--block-size=32",
]
KEY = {"Authorization": "Bearer the-api-key"}
TOKEN = {"Authorization": "Bearer the-control-token"}
GATEWAY = {"Authorization": f"Bearer {gateway_token('the-control-token')}"}
VARIABLES = {
    "SPECFLEET_API_KEY": "the-api-key",
    "SPECFLEET_CONTROL_TOKEN": "the-control-token",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_ENABLE_RESPONSES_API_STORE": "1",
}
"""The secrets, and the switches for the routes that change a server."""


@contextlib.contextmanager
def serving(command, variables, log, transport=None):
    """Starts the launcher, and yields a client and the process once it is healthy."""
    client = httpx.Client(base_url="http://127.0.0.1:8000", timeout=None, transport=transport)
    with log.open("w") as file, client:
        server = subprocess.Popen(command, env=variables | VARIABLES, stdout=file, stderr=file)
        try:
            eventually(lambda: is_healthy(client, server), timeout_s=500, explain=log.read_text, pause_s=1)
            yield client, server
        finally:
            server.terminate()
            print(log.read_text())
    assert not re.search("the-api-key|the-control-token", log.read_text())


def is_healthy(client, server):
    assert server.poll() is None
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def check_routes(client):
    paths = client.get("/openapi.json", headers=KEY).json()["paths"]
    routes = {(method.upper(), path) for path, methods in paths.items() for method in methods}
    assert {path for method, path in routes if client.request(method, path).status_code != 401} == {
        "/health",
        "/metrics",
    }
    closed = {path for method, path in routes if client.request(method, path, headers=KEY).status_code == 403}
    assert closed >= {"/sleep", "/pause", "/collective_rpc", "/scale_elastic_ep", "/v1/load_lora_adapter"}
    assert not {path for path in closed if re.search("completions|messages|responses|tokenize|models", path)}
    assert client.post("/reset_prefix_cache", headers=TOKEN).is_success
    assert client.get("/livez").is_success


def check_policy(client):
    assert 'specfleet_speculation_k{model_name="chat"} 4.0' in client.get("/metrics").text
    assert client.put("/specfleet/policy", headers=TOKEN, json={"mode": "fixed", "k": 1}).status_code == 204
    assert 'specfleet_speculation_k{model_name="chat"} 1.0' in client.get("/metrics").text


def check_savings(client):
    """The draft is the target itself, so all its tokens are accepted, and it takes half the pool and a little more."""
    body = {"model": "chat", "prompt": "Once", "max_tokens": 24, "temperature": 0, "ignore_eos": True}
    assert client.post("/v1/completions", headers=KEY, json=body).is_success
    reading = parse_vllm(client.get("/metrics").text)
    assert 0.5 < reading.draft_kv_share < 0.52
    savings = reading.savings
    assert savings.draft_saved_s > 0 and 0 < savings.draft_spent_s < savings.busy_s
    assert savings.lookup_saved_s == savings.lookup_spent_s == 0


def check_cache_scope(client):
    def hits():
        return float(re.search(r"^vllm:prefix_cache_hits_total\S* (.*)", client.get("/metrics").text, re.M)[1])

    def is_cached(path, body):
        before = hits()
        assert client.post(path, headers=KEY, json={"model": "chat", **body}).is_success
        return hits() > before

    text = "A secret. " * 40
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    bodies = {
        "/v1/completions": lambda name: {"prompt": text, "max_tokens": 1, "user": name},
        "/v1/chat/completions": lambda name: {**chat, "safety_identifier": name},
        "/v1/responses": lambda name: {"input": text, "max_output_tokens": 1, "prompt_cache_key": name},
        "/v1/messages": lambda name: {**chat, "metadata": {"user_id": name}},
    }
    for path, body in bodies.items():
        assert [is_cached(path, body(name)) for name in ("ann", "bob", "ann")] == [False, False, True], path


def as_tenant(name, priority=0):
    return GATEWAY | Tenant(name, priority).headers()


def check_tenants(client):
    def is_cached(path, body, headers):
        def hits():
            return re.search(r"^vllm:prefix_cache_hits_total\S* (.*)", client.get("/metrics").text, re.M)[1]

        before = hits()
        client.post(path, headers=headers, json={"model": "chat", **body}).raise_for_status()
        return hits() != before

    assert KNOWS_TENANTS_HEADER in client.get("/health", headers=GATEWAY).headers
    assert f"\n{metrics.KNOWS_TENANTS}{{" in client.get("/metrics").text
    bodies = {
        "/v1/completions": {"prompt": "One secret. " * 6, "max_tokens": 1},
        "/v1/messages": {"messages": [{"role": "user", "content": "Two secrets. " * 6}], "max_tokens": 1},
        "/v1/chat/completions/batch": {"messages": [[{"role": "user", "content": "Three. " * 9}]], "max_tokens": 1},
    }
    senders = [as_tenant("a"), as_tenant("b"), KEY, as_tenant("a", priority=3)]
    for path, body in bodies.items():
        assert [is_cached(path, body, headers) for headers in senders] == [False, False, False, True], path
    spelled = bodies["/v1/completions"] | {"cache_salt": tenant_salt("a", None)}
    assert not any(is_cached("/v1/completions", spelled, headers) for headers in (KEY, as_tenant("b")))

    body = {"model": "chat", "input": "Hello", "max_output_tokens": 1}
    stored = client.post("/v1/responses", headers=as_tenant("a"), json=body).json()["id"]
    found = [client.get(f"/v1/responses/{stored}", headers=headers).status_code for headers in senders]
    assert found == [200, 404, 404, 200]
    later = body | {"previous_response_id": stored}
    assert client.post("/v1/responses", headers=as_tenant("b"), json=later).status_code == 404


def check_a_better_priority_passes_a_full_queue(client):
    """The server must have `--max-num-seqs=2 --max-num-queued-reqs=4`."""
    body = {"prompt": "Hello", "max_tokens": 1500, "ignore_eos": True, "stream": True}
    with contextlib.ExitStack() as flood:
        for _ in range(4):
            flood.enter_context(client.stream("POST", "/v1/completions", headers=as_tenant("batch", 9), json=body))
        eventually(lambda: re.search(r"^vllm:num_requests_waiting\S* 2", client.get("/metrics").text, re.M))
        short = {"prompt": "Hello", "max_tokens": 2}
        assert not client.post("/v1/completions", headers=as_tenant("batch", 9), json=short).is_success
        assert client.post("/v1/completions", headers=as_tenant("chat", -1), json=short).is_success
        eventually(lambda: re.search(r"^vllm:num_preemptions_total\S* 1", client.get("/metrics").text, re.M))


def stored_samples(store):
    files = sorted(store.glob("samples/*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()[1:]]


def check_capture(client, store, tokenizer):
    """The server must have `--capture=store`. Each prompt holds a label in brackets, by which its sample is found."""

    def post(path, label, headers=KEY, **fields):
        text = f"[{label}]"
        chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 3}
        body = {
            "/v1/completions": {"prompt": text, "max_tokens": 3},
            "/v1/responses": {"input": text, "max_output_tokens": 3},
            "/v1/chat/completions/batch": chat | {"messages": [chat["messages"]]},
        }.get(path, chat)
        response = client.post(path, headers=headers, json={"model": "chat", "temperature": 0, **body, **fields})
        assert response.is_success, response.text
        return response

    def captured():
        found = {}
        for sample in stored_samples(store):
            for label in re.findall(r"\[(.+)\]", tokenizer.decode(sample["prompt"])):
                found.setdefault(label, []).append(sample)
        return found

    paths = ["/v1/completions", "/v1/chat/completions", "/v1/chat/completions/batch"]
    paths += ["/v1/responses", "/v1/messages", "/invocations"]
    for path in paths:
        post(path, f"salted {path}", cache_salt="salt")
        post(path, path, user="ann")
        post(path, f"unstored {path}", store=False, stream=path == "/v1/chat/completions")
    post("/v1/completions", "tenant", as_tenant("a"))
    post("/v1/completions", "salted tenant", as_tenant("a"), cache_salt="salt")
    endless = {"prompt": "[abandoned]", "max_tokens": 400, "ignore_eos": True, "stream": True}
    with client.stream("POST", "/v1/completions", headers=KEY, json=endless) as reply:
        next(reply.iter_lines())
    eventually(lambda: re.search(r"^vllm:num_requests_running\S* 0", client.get("/metrics").text, re.M))

    sampled = {"n": 2, "temperature": 1, "seed": 1, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
    streamed = [[], []]
    for event in re.findall(r"data: (\{.*)", post("/v1/chat/completions", "streamed", stream=True, **sampled).text):
        for choice in json.loads(event)["choices"]:
            streamed[choice["index"]] += choice.get("token_ids") or []
    [choice] = post("/v1/completions", "last", return_token_ids=True).json()["choices"]

    eventually(lambda: "last" in captured())
    samples = captured()
    assert samples.keys() == {*paths, "tenant", "streamed", "last"}
    assert sorted(sample["reply"] for sample in samples["streamed"]) == sorted(streamed)
    assert [sample["temperature"] for sample in samples["streamed"]] == [1, 1]
    [last] = samples["last"]
    assert (last["prompt"], last["reply"]) == (choice["prompt_token_ids"], choice["token_ids"])
    origin = json.loads(next(store.glob("samples/*.jsonl")).read_text().splitlines()[0])
    assert origin["target"] == tokenizer.name_or_path
    assert list(origin["pieces"].values()) == tokenizer.convert_ids_to_tokens(list(map(int, origin["pieces"]))) != []
    page = client.get("/metrics").text
    assert 'specfleet_capture_info{model_name="chat",reason="",state="on"} 1.0' in page
    assert 'specfleet_capture_lost_tokens_total{model_name="chat"} 0.0' in page
    assert re.search(r"^specfleet_captured_tokens_total\S* [1-9]", page, re.M)


def check_drain(client, server, *, tokens):
    body = {"prompt": "Hello", "max_tokens": tokens, "ignore_eos": True, "stream": True, "temperature": 0}
    body["stream_options"] = {"include_usage": True}
    with client.stream("POST", "/v1/completions", headers=KEY, json=body) as reply:
        server.terminate()
        eventually(lambda: client.get("/health").status_code == 503)
        refused = client.post("/v1/completions", headers=KEY, json=body)
        assert (refused.status_code, refused.headers["connection"]) == (503, "close")
        *_, usage, done = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
    assert (json.loads(usage)["usage"]["completion_tokens"], done) == (tokens, "[DONE]")


LORA_FLAGS = ["--enable-lora", "--max-loras=2", "--max-lora-rank=8"]


def check_adapters(client, model, adapters):
    """The server has started with the first of two adapters as `sql`. The others cannot be served."""
    first, second, pickled, broken = adapters
    prompt = list(range(10, 80))  # It fills two blocks of the prefix cache.
    expected = {each: peft_greedy(model, each, [prompt], 24)[0] for each in (None, first, second)}
    assert len(set(expected.values())) == 3

    def body(name, tokens=24):
        greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return {"model": name, "prompt": prompt, "max_tokens": tokens} | greedy

    def reply(name):
        answer = client.post("/v1/completions", headers=KEY, json=body(name)).raise_for_status().json()
        assert answer["model"] == name
        return tuple(answer["choices"][0]["token_ids"])

    def states():
        samples = (
            each for family in text_string_to_metric_families(client.get("/metrics").text) for each in family.samples
        )
        labels = [sample.labels for sample in samples if sample.name == metrics.ADAPTER]
        return {(each["name"], each["model"], each["state"]): each["error"] for each in labels}

    def set_adapters(**folders):
        listed = [{"name": name, "model": folder} for name, folder in folders.items()]
        assert client.put("/specfleet/adapters", headers=KEY, json=listed).status_code == 403
        assert client.put("/specfleet/adapters", headers=TOKEN, json=listed).status_code == 204
        eventually(lambda: not any(state == "loading" for *_, state in states()))

    assert (reply("sql"), reply("chat")) == (expected[first], expected[None])

    with client.stream("POST", "/v1/completions", headers=KEY, json=body("sql", 300) | {"stream": True}) as running:
        lines = running.iter_lines()
        events = [next(lines)]
        # vLLM would give an adapter that is named after a kind of content to every chat that has such content.
        set_adapters(sql=second, text=first, old=pickled, **broken)
        with ThreadPoolExecutor() as pool:
            mixed = list(pool.map(reply, ["sql", "text", "chat"]))
        events += lines
    streamed = [json.loads(event[6:])["choices"][0]["token_ids"] for event in events if event.startswith("data: {")]
    assert tuple(chain(*streamed)) == peft_greedy(model, first, [prompt], 300)[0]
    assert mixed == [expected[second], expected[first], expected[None]]
    assert "pickle" in states()["old", pickled, "failed"]
    for name, cause in {"nan": "NaN", "narrow": "hidden size of 32, not 64", "long": "vLLM failed"}.items():
        assert cause in states()[name, broken[name], "failed"]
    cards = client.get("/v1/models", headers=KEY).json()["data"]
    assert {card["id"]: card["parent"] for card in cards} == {"chat": None, "sql": "chat", "text": "chat"}
    assert all(card["root"] == card["id"] for card in cards)
    chat = {
        "model": "chat",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        "max_tokens": 1,
    }
    assert client.post("/v1/chat/completions", headers=KEY, json=chat).json()["model"] == "chat"

    set_adapters(sql=pickled)
    assert reply("sql") == expected[second]
    assert client.post("/v1/completions", headers=KEY, json=body("text")).status_code == 404


def save_adapters(folder, model):
    """The adapters for `check_adapters`, and the variable with which a server starts on the first."""
    first, second, pickled = (save_adapter(folder / f"adapter-{seed}", model, seed) for seed in range(3))
    Path(pickled, "adapter_model.safetensors").rename(Path(pickled, "adapter_model.bin"))
    broken = {
        "nan": save_adapter(folder / "nan", model),
        "narrow": save_adapter(folder / "narrow", save_model(folder / "narrow-model", hidden_size=32)),
        "long": save_adapter(folder / "long", save_model(folder / "long-model", head_dim=32, intermediate_size=256)),
    }
    weights = Path(broken["nan"], "adapter_model.safetensors")
    save_file({name: tensor / 0 for name, tensor in load_file(weights).items()}, weights)
    return (first, second, pickled, broken), {ADAPTERS_ENV: json.dumps([{"name": "sql", "model": first}])}
