"""Ends an engine whose step hangs, which vLLM's `/health` never notices."""

import asyncio
import multiprocessing
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from specfleet_vllm import failures

_ROUNDS = 30
"""The limit passes in this many waits. A process that was suspended as a whole loses only one of them."""


async def watch(app: Any, *, limit_s: float, notes: Path) -> None:
    """Kills the engine of vLLM's `app` once it is stuck. vLLM then fails its probes and its requests, and exits."""
    # The engine answers this between two steps, and at once while it is idle.
    await until_stuck(app.state.engine_client.is_paused, limit_s)
    failures.note(TimeoutError(f"a step has taken over {limit_s:g} s (VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS)"), notes)
    for process in multiprocessing.active_children():
        process.kill()


async def until_stuck(ask: Callable[[], Awaitable[object]], limit_s: float) -> None:
    """Asks again and again, and returns when a question has had no answer for `limit_s`. An error is an answer."""
    round_s = limit_s / _ROUNDS
    unanswered_rounds = 0
    while unanswered_rounds < _ROUNDS:
        if not unanswered_rounds:
            answer = asyncio.gather(ask(), return_exceptions=True)
        await asyncio.sleep(round_s)
        unanswered_rounds = 0 if answer.done() else unanswered_rounds + 1
