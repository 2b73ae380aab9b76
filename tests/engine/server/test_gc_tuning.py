"""What the cycle collector walks in a process that serves, and what the process gives back."""

import asyncio
import gc

import psutil
import pytest
import torch

from specfleet_api.policy import Policy
from specfleet_api.settings import DraftQuantization, EngineSettings
from specfleet_engine.server import main
from specfleet_engine.server.draft_worker import main as draft_worker_main
from specfleet_gateway.util.gc_tuning import trim_while_idle


@pytest.fixture
def collector():
    before = gc.get_threshold()
    gc.unfreeze()
    yield
    gc.unfreeze()
    gc.set_threshold(*before)


@pytest.mark.parametrize(
    "load",
    [
        lambda settings: main._load(settings, Policy()),
        lambda settings: draft_worker_main.load(settings, DraftQuantization.NONE, None, None),
    ],
    ids=["engine", "draft worker"],
)
def test_it_skips_the_imports_but_can_free_a_model(collector, tiny, load):
    loaded = load(EngineSettings(tiny.target, device="cpu", kv_size="8Mi", threads=1))
    walked = set(map(id, gc.get_objects()))
    assert id(loaded) in walked and id(vars(torch)) not in walked
    assert gc.get_threshold()[0] == 10_000


async def test_freed_memory_goes_back_to_the_system_once_the_engine_is_idle():
    process = psutil.Process()
    blocks = [b"x" * (32 << 10) + bytes([number % 256]) for number in range(4096)]  # too small for a mapping each
    del blocks[::2]  # holes between live blocks, which free() keeps
    before = process.memory_info().rss
    idle = False
    asked = asyncio.Event()

    def is_idle():
        asked.set()
        return idle

    async def freed_bytes():
        asked.clear()
        await asked.wait()
        return before - process.memory_info().rss

    trimmer = asyncio.create_task(trim_while_idle(is_idle, interval_s=0))
    assert await freed_bytes() < 16 << 20
    idle = True
    assert await freed_bytes() > 32 << 20
    trimmer.cancel()
