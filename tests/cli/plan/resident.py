"""Sets a real server's resident memory beside the plan's figure: `python -m tests.cli.plan.resident MANIFEST`."""

import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from specfleet_api.resource import SpeculationMode
from specfleet_cli.plan.hardware import HardwareFlags
from specfleet_cli.plan.manifest import read_manifest
from specfleet_cli.plan.planner import PlanOptions, make_plan
from specfleet_engine.checkpoint.hub import fetch
from tests.support.server import Server, eventually

_CONTEXT = 256


def predicted_and_resident(spec, folder):
    """The prefix cache keeps each request's pages, so distinct prompts that outnumber the pool touch all of it."""
    plan = make_plan("chat", spec, PlanOptions(HardwareFlags(), acceptance=0.7, context=_CONTEXT))
    settings = plan.engine.layout.settings
    memory = plan.engine.memory
    for model in filter(None, (settings.model, settings.draft)):
        fetch(model)
    kv = plan.engine.layout.shards[0].kv
    capacity = memory.budget.pages // len(kv.groups) * memory.budget.page_tokens(kv.token_bytes)
    flags = [f"--dtype={settings.dtype}", f"--kv-size={settings.kv_size or '2Gi'}", *settings.to_args()[:-2]]
    if spec.speculation.mode != SpeculationMode.ADAPTIVE:
        flags += [f"--mode={spec.speculation.mode}", f"--k={spec.speculation.k}"]
    with Server(folder, settings.model, *flags) as server:
        eventually(lambda: server.process.poll() is not None or (folder / "stdout").read_text(), timeout_s=600)
        server.wait_ready()

        def ask(seed):
            prompt = " ".join(random.Random(seed).choices(["red", "cat", "sea", "old", "run"], k=_CONTEXT - 16))
            return server.complete(prompt, 16, timeout=600).usage.prompt_tokens

        with ThreadPoolExecutor(plan.capacities[0].plain) as clients:
            assert sum(clients.map(ask, range(capacity * 5 // 4 // _CONTEXT + 1))) > capacity
        leader = psutil.Process(server.process.pid)
        return memory, sum(each.memory_info().rss for each in (leader, *leader.children(recursive=True)))


if __name__ == "__main__":
    for name, spec, _ in read_manifest(Path(sys.argv[1]).read_bytes()):
        with tempfile.TemporaryDirectory() as scratch:
            memory, resident = predicted_and_resident(spec, Path(scratch))
        print(f"{name}: predicted {memory.total_bytes >> 20} MiB, resident {resident >> 20} MiB", flush=True)
