"""Rolls out five revisions of a real model under load, on the local cluster: `python -m benchmarks.rollout`.

The operator has its default interval, and each canary its default limits. It exits with 1 if a goal is missed.
"""

import argparse
import itertools
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import httpx
import torch
from safetensors.torch import load_file, save_file

from benchmarks.bits_per_byte import DAMAGE, SMOLLM2
from benchmarks.on_cluster import conclude, local_cluster
from specfleet_api import metrics
from specfleet_api.kube.conditions import is_ready
from specfleet_api.kube.labels import CANARY_LABEL
from specfleet_api.resource import GROUP, KIND, PLURAL, VERSION
from specfleet_cli.cluster.credentials import admin_client
from specfleet_cli.cluster.lifecycle import NAMESPACE, LocalCluster
from specfleet_engine.checkpoint.hub import fetch

_Result = TypeVar("_Result")

CLIENTS = 4
STOP_WITHIN_S = 60
_PATIENCE_S = 900
_RESOURCES = f"/apis/{GROUP}/{VERSION}/namespaces/default/{PLURAL}"
_SPEC = {
    "device": "cpu",
    "kvCache": {"size": "128Mi"},
    "resources": {"requests": {"cpu": 1, "memory": "1Gi"}},
    "gateway": {"replicas": 1},
    "rollout": {"unrouteDelay": "1s", "canary": {"weight": 50, "duration": "20s"}},
}


class Clients:
    """Ask one question after another, and never try a request again."""

    def __init__(self, address: str) -> None:
        self.answered = 0
        self.failed = 0
        self.wrong = 0
        self._url = f"http://{address}:8000/v1/completions"
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._send) for _ in range(CLIENTS)]
        for thread in self._threads:
            thread.start()

    def _send(self) -> None:
        with httpx.Client(timeout=120, trust_env=False) as http:
            while not self._stop.is_set():
                prompt = f"Fact {next(self._numbers)}: Rome is the capital of Italy, and Paris is the capital of"
                body = {"model": "chat", "prompt": prompt, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
                try:
                    text = http.post(self._url, json=body).raise_for_status().json()["choices"][0]["text"]
                except httpx.HTTPError:
                    text = None
                with self._lock:
                    self.answered += text is not None
                    self.failed += text is None
                    self.wrong += text is not None and "France" not in text

    def stop(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()


class Chat:
    """The resource, as a team would change and watch it."""

    def __init__(self, api: httpx.Client, model: str) -> None:
        self._api = api
        spec = _SPEC | {"target": {"model": model, "maxModelLen": 512}}
        manifest = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": {"name": "chat"}, "spec": spec}
        api.post(_RESOURCES, json=manifest).raise_for_status()
        until(lambda: is_ready(self.status()))

    def status(self) -> dict[str, Any]:
        """Empty until it describes the present spec."""
        found = self._api.get(f"{_RESOURCES}/chat").json()
        status: dict[str, Any] = found["status"]
        return status if status["observedGeneration"] == found["metadata"]["generation"] else {}

    def pods(self, selector: str, namespace: str = "default") -> list[Any]:
        return list(
            self._api.get(f"/api/v1/namespaces/{namespace}/pods", params={"labelSelector": selector}).json()["items"]
        )

    def change(self, model: str, quantization: str = "none") -> None:
        patch = {"spec": {"target": {"model": model, "quantization": quantization}}}
        headers = {"Content-Type": "application/merge-patch+json"}
        self._api.patch(f"{_RESOURCES}/chat", json=patch, headers=headers).raise_for_status()

    def verdict(self, label: str) -> str:
        """Waits for the fate of the present revision, and until its canary and any old pod have gone."""

        def decided() -> dict[str, str] | None:
            decisions = self.status().get("decisions", [])
            ours = [each for each in decisions if each["action"] in ("TryTarget", "PromoteTarget", "RollBack")]
            return ours[-1] if ours and ours[-1]["action"] != "TryTarget" else None

        decision = until(decided)
        until(lambda: not self.pods(CANARY_LABEL) and (decision["action"] == "RollBack" or is_ready(self.status())))
        print(f"{label}: {decision['action']}, {decision['reason']}", flush=True)
        return decision["action"]

    def canary_has_loaded(self) -> bool:
        for pod in self.pods(CANARY_LABEL):
            with suppress(httpx.HTTPError, KeyError):
                page = httpx.get(f"http://{pod['status']['podIP']}:8000/metrics", trust_env=False).text
                return f"\n{metrics.BITS_PER_BYTE}" in page
        return False

    def kill_the_operator(self) -> None:
        until(lambda: self.status().get("state", {}).get("revision", {}).get("candidate", {}).get("servedS", 0) > 5)
        [pod] = self.pods("app.kubernetes.io/component=operator", NAMESPACE)
        os.kill(int(pod["metadata"]["annotations"]["specfleet.dev/pid"]), signal.SIGKILL)


def until(check: Callable[[], _Result | None]) -> _Result:
    deadline = time.monotonic() + _PATIENCE_S
    while not (result := check()):
        if time.monotonic() > deadline:
            sys.exit(f"error: nothing has happened for {_PATIENCE_S} s")
        time.sleep(0.1)
    return result


def write_revisions(folder: Path, model: str) -> tuple[str, str]:
    """Returns a sound copy of the model, and a ruined one."""
    source = fetch(model)
    tensors = load_file(source / "model.safetensors")
    torch.manual_seed(0)
    for name, weights in {"sound": tensors, "ruined": DAMAGE["Layers shuffled"](tensors)}.items():
        (folder / name).mkdir()
        for file in source.glob("*.json"):
            shutil.copy(file, folder / name)
        save_file(weights, folder / name / "model.safetensors")
    return str(folder / "sound"), str(folder / "ruined")


def measure(cluster: LocalCluster, folder: Path) -> dict[str, Any]:
    large = str(fetch(SMOLLM2.format("360M")))
    small = str(fetch(SMOLLM2.format("135M")))
    sound, ruined = write_revisions(folder, SMOLLM2.format("360M"))
    chat = Chat(admin_client(cluster.layout), large)
    [gateway] = chat.pods("app.kubernetes.io/component=gateway")
    clients = Clients(gateway["status"]["podIP"])
    result: dict[str, Any] = {}
    try:
        chat.change(ruined)
        until(chat.canary_has_loaded)
        loaded_at = time.monotonic()
        result["ruined"] = chat.verdict("ruined")
        result["seconds_from_loaded_to_gone"] = round(time.monotonic() - loaded_at, 1)
        chat.change(sound)
        chat.kill_the_operator()
        result["sound"] = chat.verdict("sound, with the operator killed")
        chat.change(sound, "int8")
        result["quantised"] = chat.verdict("quantised")
        chat.change(small)
        result["smaller"] = chat.verdict("smaller")
        chat.change(large)
        result["slower"] = chat.verdict("slower")
    finally:
        clients.stop()
    return result | {"answered": clients.answered, "failed": clients.failed, "wrong": clients.wrong}


def goals(result: dict[str, Any]) -> dict[str, bool]:
    stopped = result["ruined"] == "RollBack" and result["seconds_from_loaded_to_gone"] < STOP_WITHIN_S
    passed = {result[name] for name in ("sound", "quantised", "smaller")} == {"PromoteTarget"}
    return {
        "no request failed, and no reply was wrong": result["failed"] == result["wrong"] == 0,
        f"ruined weights were gone within {STOP_WITHIN_S} s of loading": stopped,
        "the slower revision failed its canary": result["slower"] == "RollBack",
        "the sound, the quantised and the smaller one went through": passed,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="a file for the figures")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, local_cluster() as cluster:
        result = measure(cluster, Path(folder))
    conclude(result, goals(result), sharers=f"both revisions, the control plane and {CLIENTS} clients", file=args.json)


if __name__ == "__main__":
    main()
