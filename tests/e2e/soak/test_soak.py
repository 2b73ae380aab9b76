"""Traffic through the gateway while faults strike. `make soak` runs it for 20 minutes.

The faults replace every engine, and a leak with it. So a second resource gets the same kinds of traffic and no fault.
"""

import os
import random
import re
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
import pytest

from specfleet_api import metrics
from specfleet_cli.cluster.lifecycle import LocalCluster
from specfleet_gateway.util.gc_tuning import TRIM_INTERVAL_S
from tests.e2e.soak.faults import Faults, component, process_of
from tests.e2e.soak.slow_clients import STALLS
from tests.e2e.soak.traffic import HEAVY, KINDS, LONG_LEN, MAX_LEN, Catalogue, Traffic, flowing
from tests.support.cluster import Cluster
from tests.support.deployment import Resource, eventually, ips, on_cpu, pods, samples, settled, total

SECONDS = 60 * float(os.environ.get("SPECFLEET_SOAK_MINUTES", 2))
SEED = int(os.environ.get("SPECFLEET_SOAK_SEED", 0))
CLIENTS = 16
STEADY_CLIENTS = 3
"""For each way in to the steady engine: its gateway, and its own port."""
MAX_MEMORY_GROWTH = 1.05
SPARE_THREADS = 8
"""Pools start their threads as they need them."""
SPARE_DESCRIPTORS = 4
"""For the probes and scrapes that happen to be open."""
EXERCISED = (metrics.PREFIX_HITS, metrics.SWAPPED_IN, metrics.ACCEPTED_TOKENS)
GAUGES = {
    "engine": (metrics.KV_USAGE, metrics.RUNNING, metrics.WAITING),
    "draft": (metrics.WORKER_KV_USAGE, metrics.WORKER_SEQUENCES),
    "gateway": (metrics.OPEN, metrics.HELD),
}

pytestmark = [pytest.mark.slow, pytest.mark.full, pytest.mark.timeout(SECONDS + 1800)]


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
        self._seen = set()

    def during(self, fault):
        """Deals a fault that may replace pods, whose peaks would otherwise go with them."""
        with ThreadPoolExecutor(1) as pool:
            dealt = pool.submit(fault)
            while not dealt.done():
                self.for_seconds(1)
        dealt.result()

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
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError, httpx.HTTPError):
                if process := process_of(pod):
                    self.bytes[component(pod)] = max(self.bytes[component(pod)], self._peak_bytes(process))
                    self.templates[component(pod)].add(pod["metadata"]["labels"]["pod-template-hash"])
                    for name in EXERCISED if component(pod) == "engine" else ():
                        self.counts[name] = max(self.counts[name], total([pod["status"]["podIP"]], name))

    def _peak_bytes(self, process):
        """The kernel's record since the process was first seen ready. A heavy request's peak is too brief to sample."""
        folder = Path(f"/proc/{process.pid}")
        if process not in self._seen:
            self._seen.add(process)
            (folder / "clear_refs").write_text("5")  # forgets the peak of loading
        peak = re.search(r"VmHWM:\s*(\d+) kB", (folder / "status").read_text())
        return 1024 * int(peak[1]) if peak else 0  # A process that is exiting has none.


def held(chat):
    """Each gauge's sum over the ready pods. One that no pod reports is missing."""
    sums = Counter()
    for pod in filter(process_of, chat.pods()):
        with suppress(httpx.HTTPError):
            for name in GAUGES[component(pod)]:
                for sample in samples(pod["status"]["podIP"], name):
                    sums[name] += sample.value
    return dict(sums)


def wait_until_free(chat, components, within_s):
    """Waits until these components hold no page and no request."""
    nothing = {name: 0 for each in components for name in GAUGES[each]}
    eventually(lambda: held(chat) == nothing, within_s, lambda: held(chat))


class Holdings(NamedTuple):
    """What an engine's process holds while it has no request."""

    pid: int
    memory_bytes: int
    threads: int
    descriptors: int

    @classmethod
    def of(cls, steady):
        wait_until_free(steady, ("engine", "gateway"), 120)
        time.sleep(2 * TRIM_INTERVAL_S)  # Until then, what malloc has kept would hide a leak or look like one.
        [process] = map(process_of, pods(steady, "engine"))
        return cls(process.pid, process.memory_info().rss, process.num_threads(), process.num_fds())

    def within(self, before):
        return (
            self.pid == before.pid
            and self.memory_bytes <= MAX_MEMORY_GROWTH * before.memory_bytes
            and self.threads <= before.threads + SPARE_THREADS
            and self.descriptors <= before.descriptors + SPARE_DESCRIPTORS
        )


def deploy(cluster, tiny):
    """Returns the resource that the faults strike, and the steady one."""
    common = {"kvCache": {"size": "512Ki", "hostOffload": {"size": "2Mi"}}, "gateway": {"replicas": 1}}
    autoscaling = {"minReplicas": 1, "maxReplicas": 2, "kvUsageTarget": 0.2, "scaleDownDelay": "15s"}
    spec = on_cpu(tiny.target, **common, autoscaling=autoscaling)
    spec["target"]["maxModelLen"] = LONG_LEN
    spec["draft"] = {"model": tiny.draft, "pool": {"replicas": 1, "kvSize": "2Mi"}}
    steady_spec = on_cpu(tiny.target, tiny.draft, **common)
    steady_spec["target"]["maxModelLen"] = MAX_LEN
    cluster.kubectl("create", "namespace", "steady")
    return Resource(cluster, "default", spec), Resource(cluster, "steady", steady_spec)


def test_no_request_is_lost_or_changed_and_nothing_leaks(cluster, tiny):
    chat, steady = deploy(cluster, tiny)
    catalogue = Catalogue(tiny.target, SEED)
    settled(chat)
    settled(steady)
    [gateway] = ips(chat, "gateway")
    faults = Faults(chat, tiny, catalogue, random.Random(SEED))
    steady_traffics = [Traffic(ip, catalogue, SEED, STEADY_CLIENTS) for ip in steady.ips()]
    traffics = [Traffic(gateway, catalogue, SEED, CLIENTS), *steady_traffics]
    watch = Watch(faults)
    schedule = faults.schedule(rounds=max(1, int(SECONDS / 240)))

    # The warm-up fills every bounded buffer once, those of stalled and slow clients too. What grows after it is a leak.
    watch.for_seconds(0)
    with flowing(traffics):
        watch.during(faults.shorten)
        watch.for_seconds(max(10, 0.1 * SECONDS))
    # A heavy request holds the most when all of its choices run at once, as on a replica that has just started.
    eventually(lambda: len(pods(chat, "engine")) == 1, 300, lambda: chat.status)
    traffics[0].send_each_heavy()
    watch.for_seconds(0)
    warm = dict(watch.bytes)
    print(f"peak bytes after warm-up: {warm}")
    warm_holdings = Holdings.of(steady)

    began = time.monotonic()
    with flowing(traffics):
        for place, name in enumerate(schedule, 1):
            watch.for_seconds(max(5, began + 0.75 * SECONDS * place / len(schedule) - time.monotonic()))
            print(f"{time.monotonic() - began:5.0f} s  {name}; peak bytes so far {dict(watch.bytes)}", flush=True)
            if name == "shorten":
                watch.during(faults.shorten)
            else:
                getattr(faults, name)()
        watch.for_seconds(max(10, began + 0.9 * SECONDS - time.monotonic()))

    for traffic in traffics:
        print(f"requests to {traffic.ip}: {dict(traffic.outcomes)}")
    print(f"resumed: {total([gateway], metrics.RESUMED):.0f}; replicas: {watch.replicas}")
    print(f"the most on one engine: {dict(watch.counts)}")
    print(f"the operator's actions: {sorted(watch.actions)}")
    print(f"the steady engine after warm-up: {warm_holdings}; at the end: {Holdings.of(steady)}")
    problems = [problem for traffic in traffics for problem in traffic.problems]
    assert not problems, "\n".join(problems[:30])
    for traffic in traffics:
        refused = sum(count for kind, count in traffic.outcomes.items() if kind.startswith("refused"))
        assert traffic.outcomes.keys() >= {*KINDS, *HEAVY, *STALLS}
        assert refused <= (0 if traffic in steady_traffics else 0.2 * traffic.outcomes.total())
    assert total([gateway], metrics.RESUMED) and all(watch.counts[name] for name in EXERCISED) and 2 in watch.replicas
    assert faults.outlasted_rollouts
    eventually(lambda: Holdings.of(steady).within(warm_holdings), 30, lambda: (warm_holdings, Holdings.of(steady)))

    wait_until_free(chat, GAUGES, 120)  # before a replica can take its leak away with it
    eventually(lambda: len(chat.pods()) == 3, 300, lambda: chat.status)
    settled(chat)
    wait_until_free(chat, GAUGES, 30)
    watch.for_seconds(0)
    growth = {name: round(watch.bytes[name] / size, 3) for name, size in warm.items()}
    print(f"peak resident memory, over that after warm-up: {growth}")
    assert {name for name, seen in watch.templates.items() if len(seen) > 1} == {"engine", "draft"}
    assert len(growth) == 4 and max(growth.values()) <= MAX_MEMORY_GROWTH
