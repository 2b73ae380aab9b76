"""Times whole decoding steps of a full batch, since ramps would outweigh the few steps that a CPU has time for."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from specfleet_cli.bench.client import Client, error_message, refusal
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.request import RequestOptions, stream_events

LEAST_STEPS = 2


class Chunk(NamedTuple):
    tokens: int
    arrived_s: float


@dataclass(frozen=True)
class Window:
    tokens: int
    seconds: float


class Steps:
    """The chunks of a batch. Each engine step sends one to every running request, in no fixed order."""

    def __init__(self, requests: int) -> None:
        self._chunks: list[list[Chunk]] = [[] for _ in range(requests)]

    def add(self, request: int, chunk: Chunk) -> None:
        self._chunks[request].append(chunk)

    def window(self, least_tokens: int) -> Window | None:
        """Returns the whole steps since the last request joined, once they hold enough tokens.

        The step in which it joined read its prompt, so that one only starts the clock.
        """
        if not all(self._chunks):
            return None
        joined_s = max(chunks[0].arrived_s for chunks in self._chunks)
        tails = [chunks[_nearest(chunks, joined_s) :] for chunks in self._chunks]
        steps = min(map(len, tails)) - 1
        tokens = sum(chunk.tokens for tail in tails for chunk in tail[1 : steps + 1])
        if steps < LEAST_STEPS or tokens < least_tokens:
            return None
        return Window(tokens, fmean(tail[steps].arrived_s - tail[0].arrived_s for tail in tails))


async def time_window(client: Client, texts: Sequence[str], options: RequestOptions, tokens_each: int) -> Window:
    """Decodes all texts at once until they average `tokens_each` timed tokens, and then hangs up, which aborts them."""
    body = {"model": options.model, "prompt": texts, "max_tokens": options.max_tokens, **options.extra}
    body |= {"temperature": 0, "ignore_eos": True, "stream": True, "return_token_ids": True}
    steps = Steps(len(texts))
    async with asyncio.timeout(options.timeout_s), await client.post("/v1/completions", body) as response:
        if response.status != 200:
            raise BenchError(await refusal(response))
        async with aclosing(stream_events(response)) as events:
            async for data in events:
                event = json.loads(data)
                if "choices" not in event:
                    raise BenchError(f"error in the stream: {error_message(event)}")
                [choice] = event["choices"]
                if choice.get("finish_reason"):
                    break
                steps.add(choice["index"], Chunk(len(choice["token_ids"]), time.perf_counter()))
                if window := steps.window(tokens_each * len(texts)):
                    response.close()
                    return window
    raise BenchError(f"a reply ended before {len(texts)} requests had run together for long enough; raise --kv-gib")


def _nearest(chunks: list[Chunk], time_s: float) -> int:
    return min(range(len(chunks)), key=lambda index: abs(chunks[index].arrived_s - time_s))
