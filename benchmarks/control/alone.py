"""An engine's throughput under the operator, over its throughput when it is left alone: adaptive, at maxK.

A shared machine's speed drifts by more than the two differ. So they take short turns on one engine, in pairs that serve
the same requests, and in alternating order. One operator runs through all of an engine's scenarios, from the spec's
default K, so each scenario inherits the K that the last one left. It sees the counts of both turns, and its policy is
in force only in its own.
"""

import asyncio
import tempfile
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from benchmarks.control.prompts import GROUPS, RUSSIAN
from benchmarks.control.rig import Rig, engines, meanwhile
from benchmarks.control.sections import save_ascii_only
from benchmarks.figures import markdown_table, median_interval, spread
from specfleet_api.policy import Policy
from specfleet_api.settings import EngineSettings

_REPLY_TOKENS = 32
_CROWD = 8
_SHORT_POOL_MODEL_LEN = 256


class Phase(NamedTuple):
    """One kind of traffic."""

    waves: tuple[int, ...]
    """A turn sends so many requests at once, waits for them, and goes on to the next number."""
    prompts: Sequence[str] | None = None
    """By default, those of --group."""
    length: float = 1
    """As a multiple of --seconds."""


class Scenario(NamedTuple):
    phases: tuple[Phase, ...]
    short_pool: bool = False


SCENARIOS = {
    "crowd": Scenario((Phase((_CROWD,)),)),
    "hard": Scenario((Phase((1,), GROUPS["translation"]),)),
    "easy": Scenario((Phase((1,)),)),
    "collapse": Scenario((Phase((1,), length=0.25), Phase((1,), RUSSIAN, length=0.75), Phase((1,)))),
    "short-pool": Scenario((Phase((_CROWD,)),), short_pool=True),
    "bursts": Scenario((Phase((_CROWD, 1, 1)),), short_pool=True),
}
"""A crowd comes first and easy prompts follow hard ones, so that a K which they had lowered would cost the most."""


class Pair(NamedTuple):
    """Two turns on the same requests."""

    operated_s: float
    alone_s: float
    k: int
    """The operator's, as its turn began."""


async def alone(settings: EngineSettings, args: Namespace) -> None:
    """Throughput under the operator over that of an engine left alone, in each scenario. It takes 7 * --seconds."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        save_ascii_only(str(settings.draft), Path(folder))
        roomy = replace(settings, draft=folder)
        short = replace(settings, kv_size=args.kv_size, max_model_len=_SHORT_POOL_MODEL_LEN)
        for short_pool, engine in ((False, roomy), (True, short)):
            names = [name for name, each in SCENARIOS.items() if name in args.only and each.short_pool == short_pool]
            if not names:
                continue
            async with engines(engine) as rig:
                await _serve(rig, Phase((1,)), args, number=0)  # the first request is slow under any policy
                async with meanwhile(rig.operate(Policy.k)):
                    rows += [await _measure(rig, name, args) for name in names]
    header = ["Scenario", "Pairs", "Median (95% interval)", "Median (range)", "Over all turns", "The operator's K"]
    print(markdown_table(header, rows))


async def _measure(rig: Rig, name: str, args: Namespace) -> list[str]:
    """Runs a scenario, and returns its row. A loss in a few pairs shows only in the ratio over all turns."""
    print(f"{name}:", flush=True)
    pairs = [pair for phase in SCENARIOS[name].phases for pair in await _take_turns(rig, phase, args)]
    ratios = [pair.alone_s / pair.operated_s for pair in pairs]
    overall = sum(pair.alone_s for pair in pairs) / sum(pair.operated_s for pair in pairs)
    turns_by_k = Counter(pair.k for pair in pairs)
    held = ", ".join(f"{k} in {turns / len(pairs):.0%}" for k, turns in turns_by_k.most_common())
    median = median_interval(ratios, 3, "x")
    print(f"  {median} over {len(pairs)} pairs", flush=True)
    return [name, str(len(pairs)), median, spread(ratios, unit="x"), f"{overall:.3f}x", held]


async def _take_turns(rig: Rig, phase: Phase, args: Namespace) -> list[Pair]:
    """Runs the number of pairs that comes nearest to filling the phase. Each set of requests gets both orders."""
    pairs = []
    started = time.monotonic()
    for index in count():
        seconds = {}
        for left_alone in (True, False) if index % 2 else (False, True):
            await rig.leave_alone(left_alone)
            if not left_alone:
                k = rig.policy.k
            seconds[left_alone] = await _serve(rig, phase, args, number=index // 2)
        pairs.append(Pair(operated_s=seconds[False], alone_s=seconds[True], k=k))
        if time.monotonic() - started + sum(seconds.values()) / 2 > phase.length * args.seconds:
            break
    return pairs


async def _serve(rig: Rig, phase: Phase, args: Namespace, number: int) -> float:
    """Sends the phase's set of requests that has this number. Returns the seconds that they took, prompts included."""
    prompts = phase.prompts or args.prompts
    seeds = count(number * sum(phase.waves))
    chat = prompts is not RUSSIAN
    # A greedy reply in Russian soon repeats itself, and lookup would hide the collapse.
    temperature = 0 if chat else 0.8

    async def ask(seed: int) -> None:
        prompt = prompts[seed % len(prompts)]
        await rig.ask(rig.pods[0], prompt, _REPLY_TOKENS, chat, ignore_eos=True, temperature=temperature, seed=seed)

    started = time.monotonic()
    for requests in phase.waves:
        await asyncio.gather(*(ask(next(seeds)) for _ in range(requests)))
    return time.monotonic() - started
