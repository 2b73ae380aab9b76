"""The prefix cache, the host tier and eviction on a real model. Each run measures one section."""

import argparse
import gc
import statistics
import time
import uuid
from dataclasses import replace
from pathlib import Path

from benchmarks import machine
from benchmarks.figures import spread
from specfleet_api.generation import Request, Sampling
from specfleet_api.settings import Device, EngineSettings, KvDtype
from specfleet_cli.bench.text import read_text
from specfleet_engine.checkpoint.hub import fetch
from specfleet_engine.core.build import load_engine
from specfleet_engine.core.engine import Engine
from specfleet_engine.kv.eviction_policies import EVICTION_POLICIES
from specfleet_engine.kv.pool import PageKey, PageKind
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.models.kv_sizes import kv_token_bytes
from specfleet_engine.scheduling.compaction import KvBudget
from specfleet_engine.scheduling.evictor import Evictor


def serve(
    engine: Engine, prompts: list[list[int]], tokens: int, at_once: int, salt: str = ""
) -> tuple[float, list[list[int]], int]:
    """The seconds taken, each request's tokens, and the most pages in use once a first token has come."""
    sampling = Sampling(0, max_tokens=tokens, ignore_eos=True)
    salt = salt or uuid.uuid4().hex
    started = time.perf_counter()
    most = 0
    sequences = [engine.prepare(Request(str(i), tuple(p), sampling, cache_salt=salt)) for i, p in enumerate(prompts)]
    waiting = sequences[::-1]
    while waiting or engine.busy:
        while waiting and engine.stats.running + engine.stats.waiting < at_once:
            engine.add(waiting.pop())
        if engine.step():
            most = max(most, engine.pool.pages - engine.pool.free)
    return time.perf_counter() - started, [sequence.tokens for sequence in sequences], most


def prefix(settings: EngineSettings, text: str, rounds: int) -> None:
    """The first token of a 2,000-token prompt: cold, from the pool, and from the host tier."""
    for kind in (KvDtype.AUTO, KvDtype.INT8):
        tiers = {"kv_size": "512Mi", "host_offload": "1Gi", "host_offload_dtype": kind}
        engine = load_engine(replace(settings, max_model_len=2048, **tiers))
        prompt = [engine.tokenizer.encode(text)[:2000]]
        pool = engine.pool
        seconds = {"cold": [serve(engine, prompt, 1, 1, "salt")[0]], "pool": [], f"host, {kind}": []}
        for _ in range(rounds):
            seconds["pool"].append(serve(engine, prompt, 1, 1, "salt")[0])
            for page in [pool.take() for _ in range(pool.pages)]:  # other prefixes, which a fetch must save first
                pool.release(pool.cache_page(page, PageKey(PageKind.TARGET, uuid.uuid4().bytes)))
            seconds[f"host, {kind}"].append(serve(engine, prompt, 1, 1, "salt")[0])
        assert engine.stats.swapped_in == rounds * (1999 // engine.stats.kv_page_tokens)
        for name, each in seconds.items():
            print(f"{name:12} {spread(each, unit=' s')} {seconds['cold'][0] / statistics.median(each):5.0f}x")
        del engine, pool
        gc.collect()


def eviction(settings: EngineSettings, text: str, rounds: int) -> None:
    """Two requests that each run to four times a budget of 128 tokens."""
    engine = load_engine(replace(settings, max_model_len=1024), return_attention_scores=True)
    tokens = engine.tokenizer.encode(text)
    stats = engine.stats
    for name, rule in EVICTION_POLICIES.items():
        engine.set_evictor(Evictor(engine.runner, rule, KvBudget(128), stats))
        before = replace(stats)
        _, _, most = serve(engine, [tokens[:128], tokens[1000:1128]], 384, 2)
        share = (stats.compaction_seconds - before.compaction_seconds) / (stats.decode_seconds - before.decode_seconds)
        accepted = stats.accepted_tokens - before.accepted_tokens
        print(f"{name:14} compaction {share:.2%} of step time; at most {most} pages; {accepted} of 768 tokens drafted")


def overload(settings: EngineSettings, text: str, rounds: int) -> None:
    """Sixteen requests of 32 + 96 tokens in a pool for four: four at a time, then all at once."""
    config = read_config(fetch(settings.model))
    size = 4 * 128 * kv_token_bytes(config, config.dtype)
    engine = load_engine(replace(settings, max_model_len=128, kv_size=str(size), host_offload=str(4 * size)))
    tokens = engine.tokenizer.encode(text)
    tier = engine.pool.tier
    wanted = None
    prompts = [tokens[200 * index : 200 * index + 32] for index in range(16)]
    cases = {"just fits": (4, None), "4x, host tier": (16, tier), "4x, recomputed": (16, None)}
    rates: dict[str, list[float]] = {name: [] for name in cases}
    for turn in range(rounds):
        for name in list(cases)[:: -1 if turn % 2 else 1]:
            at_once, engine.pool.tier = cases[name]
            before = engine.stats.preemptions
            seconds, replies, _ = serve(engine, prompts, 96, at_once)
            assert replies == (wanted := wanted or replies), f"{name} changed a reply"
            rates[name].append(16 * 96 / seconds)
            print(f"{name:15} {rates[name][-1]:5.1f} tokens/s, {engine.stats.preemptions - before} preemptions")
    for name, each in rates.items():
        ratios = [rate / fitting for rate, fitting in zip(each, rates["just fits"], strict=True)]
        print(f"{name:15} {spread(ratios, unit='x')}, same replies")


def main() -> None:
    sections = {section.__name__: section for section in (prefix, eviction, overload)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=sections)
    parser.add_argument("text", type=Path, help="running text of 4,000 tokens or more")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{machine.describe()}; {args.model} with {args.draft}", flush=True)
    settings = EngineSettings(args.model, draft=args.draft, device=Device.CPU)
    sections[args.section](settings, read_text(args.text)[:30_000], args.rounds)


if __name__ == "__main__":
    main()
