"""Routing by prefix against round robin, on the local cluster, with three real engines and two gateways."""

import asyncio
import json
import random
import uuid
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp

from benchmarks.figures import spread
from benchmarks.on_cluster import local_cluster
from benchmarks.path.support import Reply, chat, metric, session
from specfleet_api import metrics
from specfleet_api.kube.labels import COMPONENT_LABEL
from specfleet_api.resource import GROUP, KIND, VERSION
from specfleet_cli.cluster.lifecycle import LocalCluster

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS = 15
TURNS = 6
_WORDS = ("river", "stone", "market", "window", "garden", "letter", "winter", "music", "table", "forest", "island")
_SPEC = {
    "target": {"model": MODEL, "maxModelLen": 2048},
    "device": "cpu",
    "replicas": 3,
    "kvCache": {"size": "120Mi"},
    "speculation": {"mode": "Disabled"},
}


def _words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS, k=count))


def _urls(cluster: LocalCluster, component: str) -> list[str]:
    pods = json.loads(cluster.kubectl("get", "pods", f"--selector={COMPONENT_LABEL}={component}", "--output=json"))
    return [f"http://{p['status']['podIP']}:8000" for p in pods["items"] if "deletionTimestamp" not in p["metadata"]]


async def _route_by(cluster: LocalCluster, folder: Path, routing: str) -> list[str]:
    """Rolls the gateways to a routing policy, and returns their URLs."""
    spec = _SPEC | {"gateway": {"routing": routing}}
    manifest = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": {"name": "chat"}, "spec": spec}
    (folder / "chat.json").write_text(json.dumps(manifest))
    cluster.kubectl("apply", f"--filename={folder / 'chat.json'}")
    await asyncio.sleep(5)
    for condition in ("Ready", "Reconciling=False"):
        cluster.kubectl("wait", "specdep/chat", f"--for=condition={condition}", "--timeout=170s")
    await asyncio.sleep(5)  # The old gateways drain.
    return _urls(cluster, "gateway")


async def _converse(http: aiohttp.ClientSession, gateways: list[str], seed: int) -> list[Reply]:
    """One request at a time. Each turn of the conversations comes in a new order, each request through any gateway."""
    rng = random.Random(seed)
    salt = uuid.uuid4().hex
    replies = []
    system = {"role": "system", "content": _words(rng, 150)}
    conversations = [[system] for _ in range(CONVERSATIONS)]
    for turn in range(TURNS):
        for messages in rng.sample(conversations, CONVERSATIONS):
            messages.append({"role": "user", "content": _words(rng, 15 if turn else 500)})
            body: dict[str, Any] = {"max_tokens": 12, "ignore_eos": True, "cache_salt": salt}
            replies.append(await chat(http, rng.choice(gateways), messages, **body))
            messages.append({"role": "assistant", "content": replies[-1].text})
    return replies


async def _measure_hot_prefix(http: aiohttp.ClientSession, gateways: list[str], engines: list[str]) -> None:
    """Prints how the replicas share many clients that all have one system prompt."""
    system = {"role": "system", "content": _words(random.Random(0), 800)}
    before = [await metric(http, url, metrics.REQUEST_SUCCESS) for url in engines]
    await chat(http, gateways[0], [system], max_tokens=1)

    async def client(number: int) -> None:
        for turn in range(5):
            messages = [system, {"role": "user", "content": f"Question {number}.{turn}"}]
            await chat(http, gateways[number % len(gateways)], messages, max_tokens=32, ignore_eos=True)

    await asyncio.gather(*map(client, range(24)))
    after = [await metric(http, url, metrics.REQUEST_SUCCESS) for url in engines]
    print("One hot prefix, 24 clients: the replicas served", [int(b - a) for a, b in zip(before, after, strict=True)])


async def run(folder: Path, rounds: int) -> None:
    ratios = []
    with local_cluster() as cluster:
        async with session() as http:
            for seed in range(rounds):
                medians = []
                for routing in ("RoundRobin", "Prefix"):
                    gateways = await _route_by(cluster, folder, routing)
                    replies = await _converse(http, gateways, seed)
                    medians.append(median(reply.first_s for reply in replies))
                    cached = sum(reply.usage["prompt_tokens_details"]["cached_tokens"] for reply in replies)
                    share = cached / sum(reply.usage["prompt_tokens"] for reply in replies)
                    print(f"{routing}: first token {1e3 * medians[-1]:.0f} ms, {share:.0%} from the cache", flush=True)
                ratios.append(medians[0] / medians[1])
            engines = _urls(cluster, "engine")
            held = sum(reply.usage["total_tokens"] for reply in replies[-CONVERSATIONS:])
            print(f"{held} tokens in all; a replica holds {await metric(http, engines[0], metrics.KV_CAPACITY):.0f}")
            print(f"Round robin's median over ours: {spread(ratios)}", flush=True)
            await _measure_hot_prefix(http, gateways, engines)
