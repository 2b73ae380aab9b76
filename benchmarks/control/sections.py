"""Each section prints its figures as it goes."""

import asyncio
import shutil
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from benchmarks.control.prompts import RUSSIAN
from benchmarks.control.rig import Rig, Speed, engines, meanwhile
from specfleet_api.policy import Mode, Policy
from specfleet_api.settings import EngineSettings

_PATIENCE_S = 90


async def _settled(rig: Rig, args: Namespace, k: int, seconds: float) -> Policy:
    print(f"{args.group}, from K = {k}, for {seconds:g} s:", flush=True)
    await rig.set_policy(Policy(k=k))
    async with meanwhile(rig.operate(k), rig.keep_asking(cycle(args.prompts), args.tokens)):
        await asyncio.sleep(seconds)
    last = f"last change at {rig.decisions[-1][0]:.0f} s" if rig.decisions else "no change"
    print(f"  K = {rig.policy.k}; {last}", flush=True)
    return rig.policy


async def settle(settings: EngineSettings, args: Namespace) -> None:
    """K from 1 and from 16, and then its speed beside each fixed K, in turns on the same prompts."""
    async with engines(settings) as rig:
        policies = {f"operator, from {k}": await _settled(rig, args, k, args.seconds) for k in (1, 16)}
        policies |= {f"fixed {k}": Policy(Mode.FIXED, k) for k in args.fixed}
        speeds = {policy: Speed() for policy in policies.values()}
        for turn, prompt in enumerate(islice(cycle(args.prompts), args.rounds)):
            for policy in list(speeds)[:: -1 if turn % 2 else 1]:
                await rig.set_policy(policy)
                speed = await rig.ask(rig.pods[0], prompt, args.tokens)
                speeds[policy].tokens += speed.tokens
                speeds[policy].seconds += speed.seconds
    best = max(speed.rate for policy, speed in speeds.items() if policy.mode is Mode.FIXED)
    print(f"{'policy':20}  K  tokens/s  over the best fixed K")
    for name, policy in policies.items():
        print(f"{name:20} {policy.k:2} {speeds[policy].rate:9.1f} {speeds[policy].rate / best:9.2f}")


async def steady(settings: EngineSettings, args: Namespace) -> None:
    """Changes in the ten minutes after K has had its time to settle."""
    async with engines(settings) as rig:
        await _settled(rig, args, Policy.k, args.seconds + args.steady_seconds)
    changes = sum(at > args.seconds for at, _ in rig.decisions)
    print(f"changes in the {args.steady_seconds:g} s after the first {args.seconds:g} s: {changes}")


async def collapse(settings: EngineSettings, args: Namespace) -> None:
    """From a change of the traffic until every replica reports fallback, and then a K again."""
    with tempfile.TemporaryDirectory() as folder:
        save_ascii_only(str(settings.draft), Path(folder))
        async with engines(replace(settings, draft=folder), replicas=2) as rig, meanwhile(rig.operate(Policy.k)):
            for _ in range(args.rounds):
                async with meanwhile(rig.keep_asking(cycle(args.prompts), args.tokens)):
                    await asyncio.sleep(args.seconds / 3)
                    if not all(await rig.depths()):
                        raise SystemExit("the draft already rests before the collapse; choose other models")
                async with meanwhile(rig.keep_asking(cycle(RUSSIAN), args.tokens, chat=False)):
                    print(f"fallback on both replicas: {await _until(rig, lambda k: k == 0)}", flush=True)
                    await asyncio.sleep(args.seconds / 6)
                async with meanwhile(rig.keep_asking(cycle(args.prompts), args.tokens)):
                    print(f"recovery on both replicas: {await _until(rig, bool)}", flush=True)


async def _until(rig: Rig, holds: Callable[[int | None], bool]) -> str:
    started = time.monotonic()
    while not all(map(holds, await rig.depths())):
        if time.monotonic() - started > _PATIENCE_S:
            return f"not within {_PATIENCE_S} s"
        await asyncio.sleep(0.5)
    return f"after {time.monotonic() - started:.1f} s"


def save_ascii_only(draft: str, folder: Path) -> None:
    """The draft with no embedding for tokens outside ASCII. It is as good as ever at code, and lost in Russian."""
    from safetensors.torch import load_file, save_file
    from transformers import AutoTokenizer

    from specfleet_engine.checkpoint.hub import fetch

    source = fetch(draft)
    tokenizer = AutoTokenizer.from_pretrained(source)
    foreign = [token for token in range(len(tokenizer)) if not tokenizer.decode([token]).isascii()]
    for path in source.glob("*.json"):
        shutil.copy(path, folder)
    for path in source.glob("*.safetensors"):
        weights = load_file(path)
        for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
            weights[name][foreign] = weights[name].mean(dim=0)
        save_file(weights, folder / path.name, {"format": "pt"})
