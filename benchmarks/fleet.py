"""One operator holds a fleet on the local cluster's real API server: `python -m benchmarks.fleet`.

The chart installs the operator, with its default values. Each resource has one stand-in engine under steady traffic.
It exits with 1 if a goal is missed.
"""

import argparse
import asyncio
import itertools
import re
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.on_cluster import conclude, local_cluster
from benchmarks.stand_ins import MODEL, POLICY, StandIns
from specfleet_api.resource import GROUP, KIND, PLURAL, VERSION
from specfleet_cli.cluster.agent.api import Api
from specfleet_cli.cluster.credentials import admin_tls, server_url
from specfleet_cli.cluster.lifecycle import NAMESPACE, LocalCluster

INTERVAL_S = 5
LATE_S = 1
"""A pass is on time if it scrapes its pod within this of one interval after the last."""
MEMORY_MIB = 300
_CHILDREN = ("deployments", "services", "configmaps", "secrets", "poddisruptionbudgets", "pods")
_WRITES = ("POST", "PUT", "PATCH", "APPLY", "DELETE")
_RESOURCES = f"/apis/{GROUP}/{VERSION}/namespaces/default/{PLURAL}"
_SPEC = {
    "target": {"model": MODEL},
    "draft": {"model": "org/draft"},
    "speculation": {"maxK": POLICY.k},
    "autoscaling": {},
    "slo": {"timeToFirstToken": "150ms", "timePerOutputToken": f"{POLICY.time_per_output_token_s}s"},
}


@dataclass(frozen=True)
class Counts:
    """The operator's and the API server's counters at one time."""

    operator: Counter[tuple[str, ...]]
    """By metric and label values."""
    child_writes: float
    """As the API server counts them, with those that change nothing."""
    at: float


def _samples(page: str) -> list[Any]:
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def _count(cluster: LocalCluster, ip: str) -> Counts:
    served = re.findall(r"^apiserver_request_total.*\n", cluster.kubectl("get", "--raw=/metrics"), re.MULTILINE)
    writes = sum(
        sample.value
        for sample in _samples("".join(served))
        if sample.labels["resource"] in _CHILDREN and sample.labels["verb"] in _WRITES
    )
    page = httpx.get(f"http://{ip}:8080/metrics", timeout=60, trust_env=False).text
    at = time.monotonic()
    return Counts(Counter({(s.name, *s.labels.values()): s.value for s in _samples(page)}), writes, at)


async def _until_settled(api: Api, stand_ins: StandIns, count: int) -> None:
    def settled(resource: dict[str, Any]) -> bool:
        conditions = {c["type"]: c["status"] for c in resource["status"].get("conditions", [])}
        return conditions.items() >= {"Ready": "True", "MetricsAvailable": "True", "Reconciling": "False"}.items()

    async with asyncio.timeout(900):
        while len(stand_ins.scraped_at) < count or not all(map(settled, (await api.call("GET", _RESOURCES))["items"])):
            await asyncio.sleep(INTERVAL_S)


async def measure(cluster: LocalCluster, count: int, window_s: float) -> dict[str, float]:
    """Creates `count` resources, waits until they are ready, and watches the operator for `window_s`."""
    [pod] = cluster.get("pods", f"--namespace={NAMESPACE}")["items"]
    ip = pod["status"]["podIP"]
    pid = pod["metadata"]["annotations"]["specfleet.dev/pid"]
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=admin_tls(cluster.layout)))
    api = Api(server_url(cluster.layout), session)
    stand_ins = StandIns(api, gpus=count)
    async with session, asyncio.TaskGroup() as tasks:
        node = tasks.create_task(stand_ins.run())
        began = time.monotonic()
        for number in range(count):
            resource = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": {"name": f"model-{number}"}}
            await api.call("POST", _RESOURCES, resource | {"spec": _SPEC})
        await _until_settled(api, stand_ins, count)
        ready_s = time.monotonic() - began
        print(f"{count} resources were ready after {ready_s:.0f} s; watching for {window_s:g} s", file=sys.stderr)
        await asyncio.sleep(2 * INTERVAL_S)
        before = await asyncio.to_thread(_count, cluster, ip)
        await asyncio.sleep(window_s)
        after = await asyncio.to_thread(_count, cluster, ip)
        peak = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
        node.cancel()
    assert peak
    grown = after.operator - before.operator
    span_s = after.at - before.at
    # With the window's ends, so that a resource which has no pass at all shows.
    scrapes = [
        [before.at, *(t for t in ts if before.at < t < after.at), after.at] for ts in stand_ins.scraped_at.values()
    ]
    passes = grown["specfleet_operator_pass_seconds_count",]
    return {
        "resources": count,
        "seconds_until_ready": ready_s,
        "window_s": span_s,
        "passes": passes,
        "failed_passes": grown["specfleet_operator_passes_total", "error"],
        "mean_pass_ms": 1000 * grown["specfleet_operator_pass_seconds_sum",] / max(passes, 1),
        "passes_over_1_s": passes - grown["specfleet_operator_pass_seconds_bucket", "1.0"],
        "longest_gap_s": max(b - a for times in scrapes for a, b in itertools.pairwise(times)),
        "cores": grown["process_cpu_seconds_total",] / span_s,
        "peak_mib": int(peak[1]) / 1024,
        "child_writes": after.child_writes - before.child_writes,
        "status_writes_per_s": grown["specfleet_operator_writes_total", KIND] / span_s,
    }


def goals(result: dict[str, float]) -> dict[str, bool]:
    return {
        f"every pass within {LATE_S} s of its time": result["longest_gap_s"] <= INTERVAL_S + LATE_S,
        "no pass failed": result["failed_passes"] == 0,
        f"under {MEMORY_MIB} MiB, start-up included": result["peak_mib"] < MEMORY_MIB,
        "no write to a child": result["child_writes"] == 0,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resources", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=120, help="how long to watch the settled fleet")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    args = parser.parse_args()
    if args.resources < 1 or args.seconds < 2 * INTERVAL_S:
        parser.error(f"--resources must be 1 or more, and --seconds {2 * INTERVAL_S} or more")
    with local_cluster() as cluster:
        result = asyncio.run(measure(cluster, args.resources, args.seconds))
    conclude(result, goals(result), sharers="the operator, the control plane and the stand-ins", file=args.json)


if __name__ == "__main__":
    main()
