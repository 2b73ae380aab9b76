"""What each gateway process costs, in front of a stand-in engine."""

import asyncio
import json
import resource
import time
from pathlib import Path
from statistics import median

import aiohttp
import psutil

from benchmarks.figures import spread
from benchmarks.path.support import PORTS, Server, chat, metric, server, session
from specfleet_api import metrics

STREAMS = 2000
_PROMPT = [{"role": "user", "content": "word " * 400}]
_AS_IN_A_POD = "import specfleet_gateway.router.discovery; from specfleet_cli.main import app; app()"
"""Starts the gateway with the Kubernetes client imported, so that its memory is that of a pod."""


async def run(folder: Path, rounds: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    async with (
        session() as http,
        server(folder, http, "-m", "benchmarks.path.stand_in") as engine,
        server(folder, http, "-c", _AS_IN_A_POD, "gateway", *PORTS, f"--engine={engine.grpc}") as gateway,
    ):
        for name, measure in (("first chunk", _first_chunk_s), ("later chunk", _later_chunk_s)):
            added = [1e3 * await measure(http, engine, gateway) for _ in range(rounds)]
            print(f"Milliseconds added to a {name}, at the median: {spread(added)}", flush=True)
        rates = [await _chunks_per_cpu_s(http, gateway) for _ in range(rounds)]
        print(f"Chunks for a second of the gateway's CPU: {spread(rates, 0)}")
        await _measure_open_streams(http, gateway)


async def _first_chunk_s(http: aiohttp.ClientSession, *servers: Server) -> float:
    """Returns the delay that the second server adds to a first chunk."""
    pairs = [
        [(await chat(http, each.url, _PROMPT, max_tokens=1, seed=0)).first_s for each in servers] for _ in range(500)
    ]
    direct, routed = map(median, zip(*pairs, strict=True))
    return routed - direct


async def _later_chunk_s(http: aiohttp.ClientSession, *servers: Server) -> float:
    """Returns the delay that the second server adds to a later chunk. A chunk's text is the time of its making."""
    delays = []
    body = {"prompt": "a", "max_tokens": 300, "seed": 5, "stream": True}
    for each in servers:
        async with http.post(f"{each.url}/v1/completions", json=body) as reply:
            arrivals = [(time.perf_counter(), line) async for line in reply.content if line.startswith(b"data: {")]
        delays.append(median(at - float(json.loads(line[6:])["choices"][0]["text"]) for at, line in arrivals))
    return delays[1] - delays[0]


async def _chunks_per_cpu_s(http: aiohttp.ClientSession, gateway: Server) -> float:
    process = psutil.Process(gateway.pid)
    before = sum(process.cpu_times()[:2])
    await asyncio.gather(*(chat(http, gateway.url, _PROMPT, max_tokens=500, seed=0) for _ in range(64)))
    return 64 * 500 / (sum(process.cpu_times()[:2]) - before)


async def _measure_open_streams(http: aiohttp.ClientSession, gateway: Server) -> None:
    streams = []
    most_open = 0.0
    most_bytes = 0
    for _ in range(STREAMS):
        streams.append(asyncio.create_task(chat(http, gateway.url, _PROMPT, max_tokens=30, seed=1000)))
        await asyncio.sleep(0.002)
    while not all(stream.done() for stream in streams):
        most_open = max(most_open, await metric(http, gateway.url, metrics.OPEN))
        most_bytes = max(most_bytes, psutil.Process(gateway.pid).memory_info().rss)
        await asyncio.sleep(0.5)
    assert all(stream.result().usage["completion_tokens"] == 30 for stream in streams)
    print(f"{most_open:.0f} open streams, each with a chunk a second: at most {most_bytes >> 20} MiB resident")
