"""Processor time and memory for a usual job and for ten times as much, on the local cluster."""

import asyncio
import base64
import json
import re
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import psutil

from benchmarks.on_cluster import local_cluster
from benchmarks.path.routing import MODEL
from benchmarks.path.support import chat, session
from specfleet_api.kube.labels import COMPONENT_LABEL
from specfleet_api.resource import GROUP, KIND, VERSION
from specfleet_cli.cluster.lifecycle import NAMESPACE

_SPEC = {"target": {"model": MODEL}, "device": "cpu", "gateway": {"replicas": 1}, "kvCache": {"size": "256Mi"}}


async def _send_chats(http: aiohttp.ClientSession, url: str, words: int = 8, stops: int = 0, streams: int = 1) -> None:
    messages = [{"role": "user", "content": " river" * words}]
    body: dict[str, Any] = {"max_tokens": 32, "ignore_eos": True, "stop": [f" the {n}" * 100 for n in range(stops)]}
    await asyncio.gather(*(chat(http, url, messages, cache_salt=uuid.uuid4().hex, **body) for _ in range(streams)))


async def _send_alerts(http: aiohttp.ClientSession, url: str, token: str, alerts: int) -> None:
    labels = {"namespace": "default", "speculativedeployment": "chat", "specfleet_action": "scale-up"}
    sent = {"status": "firing", "labels": labels, "startsAt": "2026-01-01T00:00:00Z"}
    body = {"alerts": [sent | {"fingerprint": uuid.uuid4().hex} for _ in range(alerts)]}
    async with http.post(url, json=body, headers={"Authorization": f"Bearer {token}"}, raise_for_status=True):
        pass


async def _cost(pids: list[int], job: Callable[[], Awaitable[None]]) -> tuple[float, float]:
    """Returns the CPU seconds of the job, and the MiB by which the processes' peak passed what they held before."""

    def memory_mib(field: str) -> float:
        pages = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
        return sum(int(re.findall(rf"{field}:\s*(\d+)", page)[0]) for page in pages) / 1024

    def seconds() -> float:
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)

    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    held_mib = memory_mib("VmRSS")
    spent_s = seconds()
    await job()
    return seconds() - spent_s, memory_mib("VmHWM") - held_mib


async def run(folder: Path, rounds: int) -> None:
    with local_cluster() as cluster:
        manifest = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": {"name": "chat"}, "spec": _SPEC}
        cluster.kubectl("apply", "--filename=-", input=json.dumps(manifest))
        for condition in ("Ready", "Reconciling=False"):
            cluster.kubectl("wait", "specdep/chat", f"--for=condition={condition}", "--timeout=170s")
        pods = {p["metadata"]["labels"][COMPONENT_LABEL]: p for p in cluster.get("pods", "--all-namespaces")["items"]}
        pids = {name: int(pod["metadata"]["annotations"]["specfleet.dev/pid"]) for name, pod in pods.items()}
        ips = {name: pod["status"]["podIP"] for name, pod in pods.items()}
        token = base64.b64decode(cluster.get("secret/specfleet-alerts", "-n", NAMESPACE)["data"]["token"]).decode()
        async with session() as http:
            send_chats = partial(_send_chats, http, f"http://{ips['gateway']}:8000")
            serving = [pids["gateway"], pids["engine"]]
            alert = partial(_send_alerts, http, f"http://{ips['operator']}:8080/alerts", token)
            await send_chats()
            print("| Job | Sizes | CPU seconds | Most MiB added |\n|---|---|---|---|")
            for name, usual, job, busy in (
                ("words", 500, send_chats, serving),
                ("stops", 6, send_chats, serving),
                ("streams", 8, send_chats, serving),
                ("alerts", 300, alert, [pids["operator"]]),
            ):
                sizes = usual, 10 * usual
                costs = [[await _cost(busy, partial(job, **{name: size})) for _ in range(rounds)] for size in sizes]
                times = ", ".join(f"{median(seconds for seconds, _ in each):.2f}" for each in costs)
                added = ", ".join(f"{max(mib for _, mib in each):.0f}" for each in costs)
                print(f"| {name} | {sizes[0]}, {sizes[1]} | {times} | {added} |", flush=True)
