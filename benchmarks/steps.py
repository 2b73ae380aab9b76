"""Where a speculating step's time goes, and what a pass costs by its size.

python -m benchmarks.steps PROMPTS.jsonl
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import machine
from benchmarks.compare.prompts import HeldOut
from specfleet_api.generation import Chat, Request, Sampling
from specfleet_api.settings import Device, Dtype, EngineSettings
from specfleet_cli.bench.prompts import Prompt
from specfleet_engine.checkpoint.hub import fetch
from specfleet_engine.core.build import load_engine
from specfleet_engine.core.engine import Engine
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.forward_batch import GREEDY, ForwardBatch, SequenceSlice

SIZES = (1, 4, 8, 12, 16, 24, 32, 64)
CONTEXT_TOKENS = 128


class Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.calls: Counter[str] = Counter()
        self.running = False

    def watch(self, owner: object, method: str, label: Callable[[Any], str]) -> None:
        """Times a method, under the label that its first argument gives."""
        real = getattr(owner, method)

        def timed(first: Any, *rest: Any) -> Any:
            started = time.perf_counter()
            result = real(first, *rest)
            if self.running:
                name = label(first)
                self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - started
                self.calls[name] += 1
            return result

        setattr(owner, method, timed)


def show_parts(engine: Engine, draft: ModelRunner, prompts: list[Prompt]) -> None:
    clock = Clock()
    steps = 0
    seconds = 0.0
    clock.watch(engine.runner, "logits", lambda _: "The target's pass")
    clock.watch(draft, "logits", lambda batch: "Draft passes" if batch[0].sampling_metadata else "The draft's prefill")
    clock.watch(draft._kernels, "sample", lambda _: "Sampling")
    clock.watch(draft._kernels, "move", lambda _: "Moving accepted KV")
    for number, prompt in enumerate(prompts):
        sampling = Sampling(temperature=0, max_tokens=128)
        engine.add(sequence := engine.prepare(Request("a", Chat(prompt.messages), sampling, cache_salt=str(number))))
        while engine.busy:
            clock.running = sequence.decoding
            started = time.perf_counter()
            engine.step()
            steps = steps + clock.running
            seconds = seconds + clock.running * (time.perf_counter() - started)
    clock.running = False
    print("| Part | ms a step | Share | Calls a step |\n|---|---|---|---|")
    for name, spent in (clock.seconds | {"Python": seconds - sum(clock.seconds.values())}).items():
        print(f"| {name} | {1e3 * spent / steps:.1f} | {spent / seconds:.0%} | {clock.calls[name] / steps:.1f} |")
    nodes = engine.stats.draft_tokens
    tokens = engine.stats.generation_tokens - len(prompts)
    print(f"\nA step verifies {nodes / steps:.1f} draft nodes and gives {tokens / steps:.2f} tokens.\n")


def pass_ms(runner: ModelRunner, size: int) -> float:
    end = CONTEXT_TOKENS + size
    pages = [*range(end // runner.page_tokens + 1)]
    positions = [*range(CONTEXT_TOKENS, end)]
    forward_batch = ForwardBatch.of(
        [SequenceSlice(pages, CONTEXT_TOKENS, positions, positions, end, [], [GREEDY] * size)]
    )
    started = time.perf_counter()
    runner.logits(forward_batch)
    return 1e3 * (time.perf_counter() - started)


def show_passes(**runners: ModelRunner) -> None:
    print(f"| ms, by tokens in the pass | {' | '.join(map(str, SIZES))} |\n|---|{'---|' * len(SIZES)}")
    rounds = [{name: [*map(partial(pass_ms, runner), SIZES)] for name, runner in runners.items()} for _ in range(15)]
    for name in runners:
        columns = zip(*(times[name] for times in rounds), strict=True)
        print(f"| {name} | {' | '.join(f'{median(column):.1f}' for column in columns)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="a prompt file, best with a `group` on each line")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    prompts = HeldOut(args.prompts, fetch(args.model)).one_of_each_group(0)
    engine = load_engine(EngineSettings(args.model, draft=args.draft, dtype=Dtype.BFLOAT16, device=Device.CPU))
    assert engine.speculator.draft
    print(f"{machine.describe()}\n")
    show_parts(engine, engine.speculator.draft.runner, prompts)
    show_passes(Target=engine.runner, Draft=engine.speculator.draft.runner)


if __name__ == "__main__":
    main()
