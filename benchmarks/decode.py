"""One request at a time on one engine, with speculation and without, in turns.

python -m benchmarks.decode PROMPTS.jsonl
"""

import argparse
import resource
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean

from benchmarks import machine
from specfleet_api.generation import Chat, Request, Sampling
from specfleet_api.policy import Mode, Policy
from specfleet_api.settings import Device, Dtype, EngineSettings
from specfleet_cli.bench.prompts import read_prompts
from specfleet_engine.checkpoint.hub import fetch
from specfleet_engine.core.build import load_engine
from specfleet_engine.core.engine import Engine
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.models.kv_sizes import kv_token_bytes

GIB = 1 << 30
POOL_BYTES = 2 * GIB


@dataclass
class Totals:
    """Everything after each request's first token."""

    tokens: int = 0
    steps: int = 0
    seconds: float = 0
    keys: int = 0
    output: list[int] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def decode(engine: Engine, policy: Policy, request: Request, totals: Totals) -> None:
    engine.set_policy(policy)
    engine.add(sequence := engine.prepare(request))
    while not sequence.output_tokens:
        engine.step()
    started = time.perf_counter()
    while engine.busy:
        totals.keys += len(sequence.tokens)
        totals.tokens += len(engine.step()[0].token_ids)
        totals.steps += 1
    totals.seconds += time.perf_counter() - started
    totals.output += sequence.tokens[sequence.prompt_tokens :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="a prompt file, best with a `group` on each line")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mode", type=Mode, default=Mode.ADAPTIVE)
    parser.add_argument("--k", type=int, help="by default, 16 when adaptive and 4 when fixed")
    parser.add_argument("--per-group", type=int, default=3, help="how many of each group's first prompts to use")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    groups = defaultdict(list)
    for each in read_prompts(args.prompts):
        groups[each.group or "all"].append(Chat(each.messages))
    engine = load_engine(
        EngineSettings(args.model, draft=args.draft, dtype=Dtype.BFLOAT16, device=Device.CPU, kv_size=str(POOL_BYTES))
    )
    policies = [Policy(Mode.DISABLED, 0), EngineSettings(args.model, mode=args.mode, k=args.k).policy]
    bandwidth = machine.bandwidth()
    results = []
    print(f"{machine.describe()}\n{'group':12} plain tok/s  speculating  ratio  tokens/step  acceptance  same output")
    for group, prompts in groups.items():
        plain, fast = pair = Totals(), Totals()
        hits = engine.stats.hits
        trials = engine.stats.trials
        for prompt in prompts[: args.per_group]:
            policies.reverse()
            for policy in policies:
                sampling = Sampling(temperature=0, max_tokens=args.max_tokens)
                request = Request("bench", prompt, sampling, cache_salt=uuid.uuid4().hex)
                decode(engine, policy, request, plain if policy.mode == Mode.DISABLED else fast)
        results.append(pair)
        acceptance = (engine.stats.hits - hits) / max(1, engine.stats.trials - trials)
        print(
            f"{group:12} {plain.rate:11.2f} {fast.rate:12.2f} {fast.rate / plain.rate:6.2f}"
            f" {fast.tokens / fast.steps:12.2f} {acceptance:11.2f}  {plain.output == fast.output}",
            flush=True,
        )

    bandwidth = max(bandwidth, machine.bandwidth())
    config = read_config(fetch(args.model))
    read = sum(
        plain.steps * 2 * config.matrix_weights + plain.keys * kv_token_bytes(config, config.dtype)
        for plain, _ in results
    )
    share = read / sum(plain.seconds for plain, _ in results) / bandwidth
    weights = sum(path.stat().st_size for m in (args.model, args.draft) for path in fetch(m).glob("*.safetensors"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"speed-up, geometric mean of the groups: {geometric_mean(f.rate / p.rate for p, f in results):.2f}")
    print(f"plain decoding: {share:.0%} of the bandwidth limit ({bandwidth / 1e9:.1f} GB/s), at 16 bits a weight")
    print(f"peak memory: {peak / GIB:.2f} GiB, for {weights / GIB:.2f} GiB of checkpoints and a 2 GiB pool")


if __name__ == "__main__":
    main()
