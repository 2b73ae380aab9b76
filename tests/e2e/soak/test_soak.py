"""Traffic through the gateway while faults strike. `make soak` runs it for 20 minutes."""

import os
import random
import time
from collections import Counter, defaultdict
from contextlib import suppress

import httpx
import psutil
import pytest

from specfleet_api import metrics
from specfleet_cli.cluster.lifecycle import LocalCluster
from tests.e2e.soak.faults import Faults, component, process_of
from tests.e2e.soak.traffic import KINDS, MAX_LEN, Traffic, catalogue
from tests.support.cluster import Cluster
from tests.support.deployment import Resource, eventually, ips, on_cpu, samples, settled, total

SECONDS = 60 * float(os.environ.get("SPECFLEET_SOAK_MINUTES", 2))
SEED = int(os.environ.get("SPECFLEET_SOAK_SEED", 0))
CLIENTS = 16
MAX_MEMORY_GROWTH = 1.05
EXERCISED = (metrics.PREFIX_HITS, metrics.SWAPPED_IN, metrics.ACCEPTED_TOKENS)
GAUGES = {
    "engine": (metrics.KV_USAGE, metrics.RUNNING, metrics.WAITING),
    "draft": (metrics.WORKER_KV_USAGE, metrics.WORKER_SEQUENCES),
    "gateway": (metrics.OPEN, metrics.HELD),
}
NOTHING_HELD = {name: 0 for names in GAUGES.values() for name in names}

pytestmark = [pytest.mark.slow, pytest.mark.full, pytest.mark.timeout(SECONDS + 900)]


@pytest.fixture
def cluster(tmp_path):
    local = LocalCluster(tmp_path / "cluster")
    local.up(["operator.interval=1"], gpus=0, attached=True)
    yield Cluster(local)
    local.down()


class Watch:
    """Samples the fleet while the faults strike: its replicas, decisions, pod templates, memory and counters."""

    def __init__(self, faults):
        self.faults = faults
        self.replicas = set()
        self.actions = set()
        self.templates = defaultdict(set)
        self.bytes = defaultdict(int)
        self.counts = defaultdict(int)
        """The most that any process of a component has held, and that any engine has counted."""

    def for_seconds(self, seconds):
        until = time.monotonic() + seconds
        while True:
            self._sample()
            if time.monotonic() >= until:
                return
            time.sleep(min(2, max(0, until - time.monotonic())))

    def _sample(self):
        self.replicas.add(self.faults.chat.get("deployment/chat")["spec"]["replicas"])
        self.actions.update(each["action"] for each in self.faults.chat.status.get("decisions", []))
        for pod in self.faults.pods():
            with suppress(psutil.NoSuchProcess, httpx.HTTPError):
                if process := process_of(pod):
                    self.bytes[component(pod)] = max(self.bytes[component(pod)], process.memory_info().rss)
                    self.templates[component(pod)].add(pod["metadata"]["labels"]["pod-template-hash"])
                    for name in EXERCISED if component(pod) == "engine" else ():
                        self.counts[name] = max(self.counts[name], total([pod["status"]["podIP"]], name))


def held(chat):
    """Each gauge's sum over the ready pods. One that no pod reports is missing."""
    sums = Counter()
    for pod in filter(process_of, chat.pods()):
        with suppress(httpx.HTTPError):
            for name in GAUGES[component(pod)]:
                for sample in samples(pod["status"]["podIP"], name):
                    sums[name] += sample.value
    return dict(sums)


def test_no_request_is_lost_or_changed_and_nothing_leaks(cluster, tiny):
    spec = on_cpu(
        tiny.target,
        kvCache={"size": "512Ki", "hostOffload": {"size": "2Mi"}},
        autoscaling={"minReplicas": 1, "maxReplicas": 2, "kvUsageTarget": 0.2, "scaleDownDelay": "15s"},
        gateway={"replicas": 1},
    )
    spec["target"]["maxModelLen"] = MAX_LEN
    spec["draft"] = {"model": tiny.draft, "pool": {"replicas": 1, "kvSize": "2Mi"}}
    chat = Resource(cluster, "default", spec)
    cases = catalogue(tiny.target, SEED)
    settled(chat)
    [gateway] = ips(chat, "gateway")
    faults = Faults(chat, tiny, random.Random(SEED))
    traffic = Traffic(f"http://{gateway}:8000", cases, SEED)
    watch = Watch(faults)
    schedule = faults.schedule(rounds=max(1, int(SECONDS / 240)))
    began = time.monotonic()

    with traffic.flowing(CLIENTS):
        watch.for_seconds(max(25, 0.1 * SECONDS))
        warm = dict(watch.bytes)
        for place, name in enumerate(schedule, 1):
            print(f"{time.monotonic() - began:5.0f} s  {name}", flush=True)
            getattr(faults, name)()
            watch.for_seconds(began + SECONDS * (0.2 + 0.65 * place / len(schedule)) - time.monotonic())
        watch.for_seconds(began + SECONDS - time.monotonic())

    print(f"requests: {dict(traffic.outcomes)}; resumed: {total([gateway], metrics.RESUMED):.0f}")
    print(f"replicas: {watch.replicas}; the most on one engine: {dict(watch.counts)}")
    print(f"the operator's actions: {sorted(watch.actions)}")
    assert traffic.problems == []
    refused = sum(count for kind, count in traffic.outcomes.items() if kind.startswith("refused"))
    assert traffic.outcomes.keys() >= KINDS.keys() and refused < 0.2 * traffic.outcomes.total()
    assert total([gateway], metrics.RESUMED) and all(watch.counts[name] for name in EXERCISED) and 2 in watch.replicas

    def all_free(within_s):
        eventually(lambda: held(chat) == NOTHING_HELD, within_s, lambda: held(chat))

    all_free(120)  # before a replica can take its leak away with it
    eventually(lambda: len(chat.pods()) == 3, 300, lambda: chat.status)
    settled(chat)
    all_free(30)
    watch.for_seconds(0)
    growth = {name: round(watch.bytes[name] / size, 3) for name, size in warm.items()}
    print(f"peak resident memory, over that after warm-up: {growth}")
    assert {name for name, seen in watch.templates.items() if len(seen) > 1} == {"engine", "draft"}
    assert len(growth) == 4 and max(growth.values()) <= MAX_MEMORY_GROWTH
