"""An engine's throughput under the operator, over that of an engine left alone: adaptive, at maxK.

A shared machine's speed drifts by more than the two differ. So two engines serve the same requests at the same time, on
one core each. Two processes also differ in speed, so all is played twice, with their roles exchanged. In a play, one
operator runs through the scenarios from the spec's default K, and each scenario inherits the K that the last one left.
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
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.control.prompts import GROUPS, RUSSIAN
from benchmarks.control.rig import Rig, engines, meanwhile
from benchmarks.control.sections import save_ascii_only
from benchmarks.figures import markdown_table
from specfleet_api.policy import Policy
from specfleet_api.settings import EngineSettings

_REPLY_TOKENS = 32
_CROWD = 8
_SHORT_POOL_MODEL_LEN = 256
_ABORT_S = 1
"""The time that an engine gets to drop the requests that the end of a phase has cut off."""


class Phase(NamedTuple):
    """One kind of traffic."""

    waves: tuple[int, ...]
    """A turn sends so many requests at once, waits for them, and goes on to the next number."""
    prompts: Sequence[str] | None = None
    """By default, those of --group."""
    length: float = 0.5
    """In one play, as a multiple of --seconds."""


class Scenario(NamedTuple):
    phases: tuple[Phase, ...]
    short_pool: bool = False


SCENARIOS = {
    "crowd": Scenario((Phase((_CROWD,)),)),
    "hard": Scenario((Phase((1,), GROUPS["translation"]),)),
    "easy": Scenario((Phase((1,)),)),
    "collapse": Scenario((Phase((1,), length=0.25), Phase((1,), RUSSIAN, length=0.75), Phase((1,), length=1))),
    "short-pool": Scenario((Phase((_CROWD,)),), short_pool=True),
    "bursts": Scenario((Phase((_CROWD, 1, 1)),), short_pool=True),
}
"""A crowd comes first and easy prompts follow hard ones, so that a K which they had lowered would cost the most."""


class Turn(NamedTuple):
    """One set of requests, on both engines."""

    operated_s: float
    alone_s: float
    k: int
    """The operator's, as the turn began."""


Play = dict[str, list[Turn]]
"""By scenario."""


async def alone(settings: EngineSettings, args: Namespace) -> None:
    """Throughput under the operator over that of an engine left alone, in each scenario. It takes 9 * --seconds."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        save_ascii_only(str(settings.draft), Path(folder))
        roomy = replace(settings, draft=folder)
        short = replace(settings, kv_size=args.kv_size, max_model_len=_SHORT_POOL_MODEL_LEN)
        for short_pool, engine in ((False, roomy), (True, short)):
            names = [name for name, each in SCENARIOS.items() if name in args.only and each.short_pool == short_pool]
            if not names:
                continue
            async with engines(engine, replicas=2) as both, meanwhile(both.rotate_cores()):
                rigs = [both.only(0), both.only(1)]
                # The first request is slow under any policy.
                await asyncio.gather(*(_serve(rig, Phase((1,)), args, number=0) for rig in rigs))
                plays = [await _play(operated, left, names, args) for operated, left in (rigs, rigs[::-1])]
            rows += [_row(name, [play[name] for play in plays]) for name in names]
    print(markdown_table(["Scenario", "Turns", "Geometric mean", "In each play", "The operator's K"], rows))


async def _play(operated: Rig, left: Rig, names: Sequence[str], args: Namespace) -> Play:
    play: Play = {}
    await left.set_policy(left.settings.policy)
    async with meanwhile(operated.operate(Policy.k)):
        for name in names:
            print(f"{name}:", flush=True)
            play[name] = []
            for phase in SCENARIOS[name].phases:
                play[name] += await _take_turns(operated, left, phase, args)
            print(f"  {_ratio(play[name]):.3f}x over {len(play[name])} turns", flush=True)
    return play


async def _take_turns(operated: Rig, left: Rig, phase: Phase, args: Namespace) -> list[Turn]:
    """Returns the turns that both engines have served. Neither waits, which would give the other its bandwidth."""
    seconds: dict[Rig, list[float]] = {operated: [], left: []}
    depths = []

    async def keep_serving(rig: Rig) -> None:
        for number in count():
            if rig is operated:
                depths.append(rig.policy.k)
            seconds[rig].append(await _serve(rig, phase, args, number))

    await asyncio.sleep(_ABORT_S)
    async with meanwhile(*map(keep_serving, seconds)):
        await asyncio.sleep(phase.length * args.seconds)
        turns = max(1, *map(len, seconds.values()))
        while min(map(len, seconds.values())) < turns:
            await asyncio.sleep(0.05)
    return list(map(Turn, seconds[operated], seconds[left], depths))


def _row(name: str, plays: Sequence[Sequence[Turn]]) -> list[object]:
    ratios = [_ratio(turns) for turns in plays]
    turns_by_k = Counter(turn.k for turns in plays for turn in turns)
    return [
        name,
        turns_by_k.total(),
        f"{geometric_mean(ratios):.3f}x",
        " and ".join(f"{ratio:.3f}x" for ratio in ratios),
        ", ".join(f"{k} in {turns / turns_by_k.total():.0%}" for k, turns in turns_by_k.most_common()),
    ]


def _ratio(turns: Sequence[Turn]) -> float:
    return sum(turn.alone_s for turn in turns) / sum(turn.operated_s for turn in turns)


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
