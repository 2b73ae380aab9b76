"""Plain decoding, a draft in the engine, and a draft in a worker, in turns on the same prompts. Lookup is off."""

import asyncio
import random
import time
from itertools import cycle
from pathlib import Path

from benchmarks.figures import spread
from benchmarks.path.support import PORTS, SPECFLEET, chat, metric, server, session
from specfleet_api import metrics
from specfleet_cli.bench.prompts import read_prompts
from specfleet_cli.bench.workload import BUILT_IN

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SERVE = (*SPECFLEET, "serve", TARGET, *PORTS, "--max-model-len=2048", "--kv-size=1Gi", "--no-lookup")
_TOKENS = 96


async def run(folder: Path, rounds: int) -> None:
    texts = [prompt.messages[-1].content for prompt in read_prompts(BUILT_IN)]
    prompts = [text for text in texts if len(text) < 400]
    unseen = cycle(random.Random(0).sample(prompts, len(prompts)))
    async with (
        session() as http,
        server(folder, http, *SPECFLEET, "draft", DRAFT, *PORTS, "--kv-size=256Mi") as worker,
        server(folder, http, *_SERVE, "--mode=disabled") as plain,
        server(folder, http, *_SERVE, f"--draft={DRAFT}") as local,
        server(folder, http, *_SERVE, f"--draft-worker={worker.grpc}") as remote,
    ):

        async def speed(url: str, batch: list[str], at_once: int) -> tuple[float, list[str]]:
            """Returns the tokens per second, and the replies."""
            began = time.perf_counter()
            replies = []
            for first in range(0, len(batch), at_once):
                conversations = [[{"role": "user", "content": prompt}] for prompt in batch[first : first + at_once]]
                replies += await asyncio.gather(
                    *(chat(http, url, messages, max_tokens=_TOKENS) for messages in conversations)
                )
            tokens = sum(reply.usage["completion_tokens"] for reply in replies)
            return tokens / (time.perf_counter() - began), [reply.text for reply in replies]

        warm = [next(unseen)]
        for engine in (plain, local, remote):
            await speed(engine.url, warm, 1)
        for at_once in (1, 4):
            rates = []
            for _ in range(rounds):
                batch = [next(unseen) for _ in range(max(2, at_once))]
                results = [await speed(engine.url, batch, at_once) for engine in (plain, local, remote)]
                assert results[0][1] == results[1][1] == results[2][1], "the texts differ"
                rates.append([rate for rate, _ in results])
            local_gain, remote_gain = (spread([rate[index] / rate[0] for rate in rates]) for index in (1, 2))
            base = spread([rate[0] for rate in rates], 1)
            print(f"{at_once} at once: plain {base} tokens/s, local {local_gain}, remote {remote_gain}", flush=True)
        print(f"Deadlines missed: {await metric(http, remote.url, metrics.LATE_DRAFTS):.0f}")
