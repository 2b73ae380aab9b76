"""The share of the time that the device is busy while the real HTTP server streams every reply."""

import asyncio
import json
import sys
import time
from typing import NamedTuple

from prometheus_client import CollectorRegistry

from benchmarks.gpu.timing import heading, show
from benchmarks.host.rig import DEFAULT, PLAIN, Rig
from specfleet_engine.server.async_engine import EngineGenerator
from specfleet_engine.server.metrics import RequestMetrics
from specfleet_gateway.server.listeners import FrontEnd
from specfleet_gateway.util.gc_tuning import tune_gc
from specfleet_gateway.util.gil import share_gil

_POLL_S = 0.02
_MODEL = "model"


class _Counters(NamedTuple):
    wall_s: float
    loop_s: float
    busy_s: float
    tokens: float


def report(rig: Rig, loads: list[int], title: str) -> None:
    share_gil()
    tune_gc()
    columns = ("Event loop busy", "Device busy", "Tokens/s", "Against plain")
    heading(f"With streaming over HTTP, {title}", "Requests", "Mode", *columns)
    asyncio.run(_serve(rig, loads))


async def _serve(rig: Rig, loads: list[int]) -> None:
    registry = CollectorRegistry()
    generator = EngineGenerator(rig.settings, lambda: rig.engine, RequestMetrics(registry, _MODEL))
    front = FrontEnd(generator, registry, aliases=(_MODEL,), host="127.0.0.1", port=0, grpc_port=0, api_key=None)
    await front.start()
    generator.start()
    await generator.loaded
    await front.set_serving(True)
    port = int(front.url.rpartition(":")[2])
    for requests in loads:
        prompts = await asyncio.wrap_future(
            generator.between_steps(lambda _, count=requests: rig.cached_prompts(count))
        )  # type: ignore[misc]
        rates = []
        for name, policy in (("plain", PLAIN), ("default", DEFAULT)):
            await generator.set_policy(policy)
            wall_s, loop_s, busy_s, tokens = await _measure(rig, port, prompts)
            rates.append(tokens / wall_s)
            shares = (f"{seconds / wall_s:.1%}" for seconds in (loop_s, busy_s))
            show(requests, name, *shares, f"{rates[-1]:,.0f}", f"{rates[-1] / rates[0]:.2f}x")
            while rig.engine.busy:
                await asyncio.sleep(_POLL_S)
    await generator.drain()
    await front.close()


async def _measure(rig: Rig, port: int, prompts: list[tuple[int, ...]]) -> _Counters:
    """What the counters gain from the last request's first token until the first request's last."""
    stats = rig.engine.stats
    body = {
        "model": _MODEL,
        "stream": True,
        "temperature": rig.sampling.temperature,
        "max_tokens": rig.sampling.max_tokens,
    }
    all_started = stats.prompt_tokens + sum(map(len, prompts))
    command = (sys.executable, "-m", "benchmarks.host.client", str(port))
    client = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE)
    running = asyncio.create_task(
        client.communicate(json.dumps([body | {"prompt": each} for each in prompts]).encode())
    )
    samples = []
    while not samples or stats.running == len(prompts):
        if running.done():
            raise RuntimeError("the client ended before all its requests were running")
        if stats.prompt_tokens >= all_started:
            samples.append(
                _Counters(time.perf_counter(), time.thread_time(), rig.ledger.busy_s, stats.generation_tokens)
            )
        await asyncio.sleep(_POLL_S)
    client.kill()
    await running
    return _Counters(*(last - first for first, last in zip(samples[0], samples[-1], strict=True)))
