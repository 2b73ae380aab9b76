"""Acceptance collapses under load and returns, for a fixed K, for plain decoding and under the operator."""

import asyncio
import random
import tempfile
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.control.prompts import RUSSIAN
from benchmarks.control.rig import Rig, engines, meanwhile
from benchmarks.control.sections import save_ascii_only
from benchmarks.figures import spread
from specfleet_api.policy import Mode, Policy
from specfleet_api.settings import EngineSettings
from specfleet_cli.bench.plot import line_plot

PHASES = ("before", "collapse", "after")
FIXED = "fixed K = 5"
PLAIN = "plain decoding"
OURS = "specfleet"
POLICIES = {FIXED: Policy(Mode.FIXED, 5), PLAIN: Policy(Mode.DISABLED, 0), OURS: Policy()}
_BESIDE_FIXED = "plain decoding, beside fixed K"
_CLIENTS = 4
_WINDOWS_A_PHASE = 3


class Reply(NamedTuple):
    began_s: float
    token_ms: float


async def meltdown(settings: EngineSettings, args: Namespace) -> None:
    """p99 time per output token through a collapse and a recovery, each --seconds long. It writes --plot."""
    rounds: dict[str, list[list[Reply]]] = {name: [] for name in (FIXED, _BESIDE_FIXED, PLAIN, OURS)}
    # A shared machine's speed drifts by more than the policies differ, so each runs beside plain decoding, at once.
    pairs = [(FIXED, _BESIDE_FIXED), *((OURS, PLAIN)[:: -1 if round_ % 2 else 1] for round_ in range(args.rounds))]

    async def play(rig: Rig, name: str) -> None:
        await rig.set_policy(policy := POLICIES[PLAIN if name == _BESIDE_FIXED else name])
        async with meanwhile(*([rig.operate(policy.k)] if name == OURS else [])):
            rounds[name].append(await _replay(rig, args, len(rounds[name])))

    with tempfile.TemporaryDirectory() as folder:
        save_ascii_only(str(settings.draft), Path(folder))
        async with engines(replace(settings, draft=folder), replicas=2) as both, meanwhile(both.rotate_cores()):
            for pair in pairs:
                print(f"{' and '.join(pair)}:", flush=True)
                await asyncio.gather(*(play(both.only(index), name) for index, name in enumerate(pair)))
    _print_table(rounds, args.seconds)
    _plot({name: rounds[name] for name in POLICIES}, args.seconds, args.plot)


async def _replay(rig: Rig, args: Namespace, round_: int) -> list[Reply]:
    """In a round, each policy meets the same requests. Their lengths differ, so that clients fall out of step."""
    replies = []
    began = time.monotonic()

    async def client(number: int) -> None:
        rngs = [random.Random(f"{round_} {number} {phase}") for phase in PHASES]
        while (phase := int((at := time.monotonic() - began) / args.seconds)) < len(PHASES):
            rng = rngs[phase]
            lost = PHASES[phase] == "collapse"
            # Sampled, since a greedy reply in Russian soon repeats itself, and lookup would hide the collapse.
            sampling = {"temperature": 0.8, "seed": rng.getrandbits(31)} if lost else {}
            prompt = rng.choice(RUSSIAN if lost else args.prompts)
            tokens = round(args.tokens * rng.uniform(0.7, 1))
            speed = await rig.ask(rig.pods[0], prompt, tokens, chat=not lost, ignore_eos=True, **sampling)
            replies.append(Reply(at, 1e3 / speed.rate))

    await asyncio.gather(*map(client, range(_CLIENTS)))
    return replies


def _p99s(rounds: list[list[Reply]], start_s: float, width_s: float) -> np.ndarray:
    """For each round, of the requests that began in the stretch."""
    cells = ([reply.token_ms for reply in each if start_s <= reply.began_s < start_s + width_s] for each in rounds)
    return np.array([np.percentile(cell, 99) if cell else np.nan for cell in cells])


def _print_table(rounds: dict[str, list[list[Reply]]], phase_s: float) -> None:
    print(f"| p99 ms per output token | {' | '.join(PHASES)} | after, second half | requests |\n|{'---|' * 6}")
    p99s = {name: [_p99s(each, at * phase_s, phase_s) for at in (0, 1, 2, 2.5)] for name, each in rounds.items()}
    for name, cells in p99s.items():
        row = (spread(ms, 0) for ms in cells)
        print(f"| {name} | {' | '.join(row)} | {sum(map(len, rounds[name]))} |")
    for name, plain in ((FIXED, _BESIDE_FIXED), (OURS, PLAIN)):
        ratios = np.array(p99s[name]) / np.array(p99s[plain])
        print(f"| {name} over plain | {' | '.join(spread(each, unit='x') for each in ratios)} | |")


def _plot(rounds: dict[str, list[list[Reply]]], phase_s: float, path: Path) -> None:
    width = phase_s / _WINDOWS_A_PHASE
    starts = [window * width for window in range(len(PHASES) * _WINDOWS_A_PHASE)]
    series = {
        name: [(at + width / 2, float(np.nanmedian(_p99s(each, at, width)))) for at in starts]
        for name, each in rounds.items()
    }
    title = f"The draft fails from {phase_s:g} s to {2 * phase_s:g} s"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(line_plot(series, title=title, x_label="Request start, s", y_label="p99 ms per output token"))
