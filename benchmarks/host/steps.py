"""The host's time in a step, by phase, and the share of the time that the device is busy."""

import gc
import time
from collections import defaultdict
from typing import Any, NamedTuple

from benchmarks.gpu.timing import heading, show
from benchmarks.host.rig import DEFAULT, PLAIN, Rig

PHASES = ("schedule", "lookup", "draft", "size", "verify", "commit", "text", "learn", "other")


class Window(NamedTuple):
    """From the moment when all requests decode until the first ends. It includes the draft's reading of the prompts."""

    steps: int
    tokens: int
    wall_s: float
    busy_s: float
    host_s: dict[str, float]


class PhaseTimer:
    """Times the stages of an engine's step, each without those that it calls and without waits for the device."""

    def __init__(self, rig: Rig) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._ledger = rig.ledger
        self._inner_s = 0.0
        engine = rig.engine
        speculator = engine.speculator
        self._time("schedule", engine.scheduler, "schedule")
        self._time("lookup", speculator.proposers[0], "propose")
        self._time("draft", speculator.draft, "propose")
        self._time("size", speculator, "propose")
        self._time("verify", engine.verifier, "verify")
        self._time("commit", engine.scheduler, "commit")
        self._time("text", engine.output_processor, "make_chunks")
        self._time("learn", speculator, "update")
        self._time("other", engine, "step")

    def _time(self, phase: str, owner: object, method: str) -> None:
        work = getattr(owner, method)

        def timed(*arguments: Any, **keywords: Any) -> Any:
            outer_s = self._inner_s
            self._inner_s = 0
            began = time.perf_counter() - self._ledger.away_s
            result = work(*arguments, **keywords)
            spent_s = time.perf_counter() - self._ledger.away_s - began
            self.seconds[phase] += spent_s - self._inner_s
            self._inner_s = outer_s + spent_s
            return result

        setattr(owner, method, timed)


def measure(rig: Rig, timer: PhaseTimer, prompts: list[tuple[int, ...]]) -> Window:
    engine = rig.engine
    rig.submit(prompts, rig.sampling)
    while not all(sequence.decoding for sequence in engine.scheduler.sequences.values()):
        engine.step()
    engine.overlap.run()
    timer.seconds.clear()
    busy_s = rig.ledger.busy_s
    began = time.perf_counter()
    steps = 0
    tokens = engine.stats.generation_tokens
    while len(engine.scheduler.sequences) == len(prompts):
        engine.step()
        steps += 1
    wall_s = time.perf_counter() - began
    engine.overlap.run()
    window = Window(
        steps, engine.stats.generation_tokens - tokens, wall_s, rig.ledger.busy_s - busy_s, dict(timer.seconds)
    )
    for request_id in list(engine.scheduler.sequences):
        engine.abort(request_id)
    return window


def report(rig: Rig, loads: list[int], title: str, timer: PhaseTimer | None = None) -> None:
    timer = timer or PhaseTimer(rig)
    gc.freeze()  # as the server does
    columns = ("Host", *PHASES, "Step", "Tokens a request", "Device busy", "Tokens/s", "Against plain")
    heading(f"Milliseconds for a step, {title}", "Requests", "Mode", *columns)
    for requests in loads:
        prompts = rig.cached_prompts(requests)
        rates = []
        for name, policy in (("plain", PLAIN), ("default", DEFAULT)):
            rig.engine.set_policy(policy)
            window = measure(rig, timer, prompts)
            rates.append(window.tokens / window.wall_s)
            times = [sum(window.host_s.values()), *(window.host_s.get(phase, 0) for phase in PHASES), window.wall_s]
            show(
                *(requests, name, *(f"{1e3 * seconds / window.steps:.2f}" for seconds in times)),
                f"{window.tokens / window.steps / requests:.2f}",
                f"{window.busy_s / window.wall_s:.1%}",
                f"{rates[-1]:,.0f}",
                f"{rates[-1] / rates[0]:.2f}x",
            )
    gc.unfreeze()
