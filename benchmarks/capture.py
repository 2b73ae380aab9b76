"""Measures what `--capture` costs in throughput, in about five minutes: `python -m benchmarks.capture`.

Two servers take turns at short waves of the same greedy requests, which cost the most to capture. Two processes can
differ in speed by more than capture does, so the capturing server also runs each wave with `store: false`. Since a
noisy host hides a small cost either way, the CPU time of capture's own work is measured apart as well.
"""

import argparse
import asyncio
import random
import tempfile
import time
import uuid
from collections.abc import Callable
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import aiohttp
import numpy as np
import torch
from transformers import AutoConfig

from benchmarks import command, machine
from benchmarks.figures import markdown_table
from benchmarks.path.support import PORTS, SPECFLEET, chat, metric, server, session
from specfleet_api import metrics
from specfleet_cli.bench.errors import BenchError
from specfleet_engine.kernels.cpu.backend import CpuKernels
from specfleet_engine.kernels.cpu.library import usable_variants
from specfleet_engine.kernels.forward_batch import GREEDY, pack_sampling
from specfleet_engine.sampling.top_tokens import TOP_TOKENS, TopTokens
from specfleet_store.recorder import Recorder
from specfleet_store.samples import Origin, Sample

_TOPICS = ("tides", "vaccines", "inflation", "compilers", "glaciers", "jazz", "bread", "rainbows", "chess", "bees")
_REPLY_TOKENS = 32
_FLUSH_WAIT_S = 90


class Arm(NamedTuple):
    """One way to serve a wave."""

    url: str
    store: bool | None = None


class CpuCost(NamedTuple):
    row_s: float
    """What the sampler takes longer for a row's top tokens. Each verified draft token is a row too."""
    token_s: float
    """To keep, convert and write one token of a reply, with one of its prompt."""


def cpu_cost(vocabulary: int, folder: Path) -> CpuCost:
    """Times capture's own work on one thread, as the least of many runs."""
    kernels = CpuKernels(usable_variants()[-1], threads=1)
    logits = 3 * torch.randn(_REPLY_TOKENS, -(-vocabulary // 64) * 64)  # the sampler reads whole vectors
    sampling = pack_sampling([GREEDY] * _REPLY_TOKENS)
    rows = kernels.sample(logits, sampling, vocabulary, TOP_TOKENS)().rows()
    reply = [row.tokens[0] for row in rows]
    recorder = Recorder(str(folder), Origin("", {}), ratio=1, retention_s=3600, max_bytes=1 << 30)

    def record() -> None:
        top_tokens = TopTokens(first=0)
        for position, row in enumerate(rows):
            top_tokens.record(position, [row])
        recorder.add(Sample(reply, reply, 0, *top_tokens.rows(len(reply))))
        recorder.flush()

    def least_s(work: Callable[[], object]) -> float:
        runs = []
        for _ in range(100):
            began = time.thread_time()
            work()
            runs.append(time.thread_time() - began)
        return min(runs) / _REPLY_TOKENS

    narrow_s = least_s(lambda: kernels.sample(logits, sampling, vocabulary, 1))
    wide_s = least_s(lambda: kernels.sample(logits, sampling, vocabulary, TOP_TOKENS))
    return CpuCost(wide_s - narrow_s, least_s(record))


async def wave(http: aiohttp.ClientSession, arm: Arm, prompts: list[str]) -> tuple[float, list[str]]:
    """Returns the tokens a second, and the texts. Each request has an end user of its own, so none reuses another."""
    body = {"max_tokens": _REPLY_TOKENS, "ignore_eos": True, "store": arm.store}
    began = time.perf_counter()
    replies = await asyncio.gather(
        *(chat(http, arm.url, [{"role": "user", "content": text}], user=uuid.uuid4().hex, **body) for text in prompts)
    )
    return len(prompts) * _REPLY_TOKENS / (time.perf_counter() - began), [reply.text for reply in replies]


async def rounds(http: aiohttp.ClientSession, arms: list[Arm], concurrency: int, seconds: float) -> np.ndarray:
    """Returns tokens a second, [rounds, arms]. The arms run in each of their orders in turn."""
    orders = list(permutations(arms))
    speeds = []
    deadline = time.monotonic() + seconds
    while len(speeds) < 2 or time.monotonic() < deadline:
        topics = random.Random(len(speeds)).choices(_TOPICS, k=concurrency)
        prompts = [f"Explain {topic} to a child of {5 + index}." for index, topic in enumerate(topics)]
        waves = {arm: await wave(http, arm, prompts) for arm in orders[len(speeds) % len(orders)]}
        if any(texts != waves[arms[0]][1] for _, texts in waves.values()):
            raise BenchError("the texts differ with and without capture")
        speeds.append([waves[arm][0] for arm in arms])
    return np.array(speeds)


def ratios(speeds: np.ndarray) -> list[str]:
    """The first arm's speed over each other's: the median of the rounds, with its 95% bootstrap interval."""
    cells = []
    for paired in (speeds[:, :1] / speeds[:, 1:]).T:
        medians = np.median(np.random.default_rng(0).choice(paired, (2000, len(paired))), axis=1)
        low, high = np.percentile(medians, [2.5, 97.5])
        cells.append(f"{np.median(paired):.3f} ({low:.3f} to {high:.3f})")
    return cells


async def check_captured(http: aiohttp.ClientSession, url: str, tokens: int) -> None:
    deadline = time.monotonic() + _FLUSH_WAIT_S
    while (captured := await metric(http, url, metrics.CAPTURED_TOKENS)) != tokens:
        if time.monotonic() > deadline:
            raise BenchError(f"the server has captured {captured:.0f} tokens, and not {tokens}")
        await asyncio.sleep(0.5)


async def measure(options: argparse.Namespace, folder: Path) -> None:
    # A fixed K gives every arm the same steps.
    serve = [*SPECFLEET, "serve", options.model, *PORTS, "--device=cpu", "--kv-size=1Gi", "--max-model-len=1024"]
    serve += [f"--draft={options.draft}", "--mode=fixed", "--k=3"] if options.draft else ["--mode=disabled"]
    async with (
        session() as http,
        server(folder, http, *serve) as plain,
        server(folder, http, *serve, f"--capture={folder / 'store'}") as capturing,
    ):
        arms = [Arm(capturing.url), Arm(plain.url), Arm(capturing.url, store=False)]
        for arm in arms[1:]:
            await wave(http, arm, ["Warm up."] * max(options.concurrency))
        seconds = options.seconds / len(options.concurrency)
        speeds = {count: await rounds(http, arms, count, seconds) for count in options.concurrency}
        await check_captured(http, capturing.url, sum(_REPLY_TOKENS * n * len(each) for n, each in speeds.items()))
        tokens, drafted, accepted = [
            await metric(http, capturing.url, name)
            for name in (metrics.GENERATION_TOKENS, metrics.DRAFT_TOKENS, metrics.ACCEPTED_TOKENS)
        ]

    cost = cpu_cost(AutoConfig.from_pretrained(options.model).vocab_size, folder / "scratch")
    rows_per_token = (tokens - accepted + drafted) / tokens
    token_s = cost.token_s + rows_per_token * cost.row_s
    table = []
    for count, each in speeds.items():
        speed = np.median(each[:, 0])
        table.append([count, len(each), f"{speed:.1f}", *ratios(each), f"{token_s * speed:.3%}"])
    pooled = np.concatenate(list(speeds.values()))
    table.append(["All", len(pooled), "", *ratios(pooled), ""])
    header = ["Requests", "Rounds", "Tokens/s", "Over no `--capture`", "Over `store: false`", "Capture's CPU time"]
    print(markdown_table(header, table))
    print(
        f"\nCapture takes {1e6 * token_s:.1f} µs of CPU a token: {1e6 * cost.row_s:.1f} µs in the sampler for each of "
        f"{rows_per_token:.1f} rows, and {1e6 * cost.token_s:.1f} µs to keep and write it."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="the target")
    add("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="empty for plain decoding")
    add("--concurrency", type=command.count, nargs="+", default=[1, 4, 8], help="the requests in a wave")
    add("--seconds", type=command.count, default=240, help="the time for all waves")
    options = parser.parse_args()
    print(f"{machine.describe()}, commit {command.commit()}\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(options, Path(folder)))


if __name__ == "__main__":
    command.run(main)
