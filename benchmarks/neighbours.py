"""Simulates what requests whose drafts fail pay for their neighbours' drafts, with and without a latency objective.

Real tiny models choose the tokens, and a clock charges each pass what a large model would take. The host's time is
free. The target speaks two languages, and the draft knows only one. Some requests are in the other.
"""

import argparse
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.host.language import save_tokenizer
from specfleet_api.generation import Request, Sampling
from specfleet_api.policy import Mode, Policy
from specfleet_api.settings import Device, DraftQuantization, Dtype, EngineSettings
from specfleet_engine.core.build import load_engine
from specfleet_engine.core.engine import Engine
from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.forward_batch import ForwardBatch
from specfleet_engine.speculation.proposers.draft_model import DraftModelProposer

_LANGUAGE_TOKENS = 256
"""The first so many tokens are the language that the draft knows, and as many again are the other."""
_DRAFT_NOISE = 0.005
_REPLY_TOKENS = (64, 128)


@dataclass
class Clock:
    now_s: float = 0

    def __call__(self) -> float:
        return self.now_s


class Outcome(NamedTuple):
    per_token_s: list[float]
    """Each measured request's mean time per token after its first chunk."""
    tokens_per_s: float


def save_models(folder: Path) -> EngineSettings:
    """Writes a target that stays in its prompt's language, and a draft that is mostly right in the first language."""
    config = AutoConfig.for_model(
        "llama",
        vocab_size=2 * _LANGUAGE_TOKENS,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    weights = model.state_dict()
    _separate_languages(weights)
    model.save_pretrained(folder / "target")
    for weight in weights.values():
        weight.add_(_DRAFT_NOISE * torch.randn_like(weight))
    foreign = weights["lm_head.weight"][_LANGUAGE_TOKENS:]
    foreign.copy_(foreign.roll(1, 0))
    _separate_languages(weights)
    model.save_pretrained(folder / "draft")
    for name in ("target", "draft"):
        save_tokenizer(folder / name, config.vocab_size)
    return EngineSettings(
        str(folder / "target"),
        draft=str(folder / "draft"),
        draft_quantization=DraftQuantization.NONE,
        dtype=Dtype.FLOAT32,
        device=Device.CPU,
        threads=1,
        kv_size="64Mi",
    )


def _separate_languages(weights: dict[str, torch.Tensor]) -> None:
    """Makes the first channel carry a token's language, untouched by the layers, to the logits."""
    signs = torch.tensor([1.0, -1.0]).repeat_interleave(_LANGUAGE_TOKENS)  # [vocabulary]
    weights["model.embed_tokens.weight"][:, 0] = 0.2 * signs
    weights["lm_head.weight"][:, 0] = 1000 * signs
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[0] = 0


def charged_engine(settings: EngineSettings, clock: Clock, cheap_tokens: int) -> Engine:
    """An engine whose target takes 80 ms for one token, 90 ms for `cheap_tokens`, and 260 ms for four times as many."""
    engine = load_engine(settings, clock=clock, host_timer=lambda: 0)
    draft = engine.speculator.draft
    assert isinstance(draft, DraftModelProposer)
    _charge(engine.runner, CostCurve([1, cheap_tokens, 4 * cheap_tokens], [0.08, 0.09, 0.26]), clock)
    _charge(draft.runner, CostCurve([1, cheap_tokens // 2, 4 * cheap_tokens], [0.004, 0.005, 0.02]), clock)
    draft.probe_timer.clock = clock
    return engine


def _charge(runner: ModelRunner, curve: CostCurve, clock: Clock) -> None:
    logits = runner.logits

    def charged_logits(forward_batch: ForwardBatch) -> torch.Tensor:
        clock.now_s += curve.seconds(PassSize.of(forward_batch))
        return logits(forward_batch)

    vars(runner.costs).update(vars(curve), observe=lambda *_: None)  # in place, since the engine's parts share it
    vars(runner).update(logits=charged_logits)


def traffic(seed: int, *, failing_every: int, prompt_tokens: int) -> Iterator[Request]:
    rng = random.Random(seed)
    for index in count():
        first = _LANGUAGE_TOKENS if index % failing_every == 0 else 0
        prompt = tuple(rng.choices(range(first, first + _LANGUAGE_TOKENS), k=prompt_tokens))
        sampling = Sampling(0.3, max_tokens=rng.randint(*_REPLY_TOKENS), seed=rng.getrandbits(31), ignore_eos=True)
        yield Request(str(index), prompt, sampling)


def serve(engine: Engine, clock: Clock, requests: Iterator[Request], *, batch: int, measured: int) -> Outcome:
    """Keeps `batch` requests running, until the first `measured` have ended."""
    started_at = clock()
    first_chunk_at: dict[int, float] = {}
    later_tokens: dict[int, int] = {}
    per_token_s: dict[int, float] = {}
    tokens = 0
    vacancies = batch
    while len(per_token_s) < measured:
        for request in islice(requests, vacancies):
            engine.add(engine.prepare(request))
        chunks = engine.step()
        vacancies = sum(bool(chunk.finish_reason) for chunk in chunks)
        for chunk in chunks:
            index = int(chunk.request_id)
            tokens += len(chunk.token_ids)
            if index in first_chunk_at:
                later_tokens[index] += len(chunk.token_ids)
            else:
                first_chunk_at[index] = clock()
                later_tokens[index] = 0
            if chunk.finish_reason and index < measured:
                per_token_s[index] = (clock() - first_chunk_at[index]) / later_tokens[index]
    return Outcome([per_token_s[index] for index in range(measured)], tokens / (clock() - started_at))


def row(name: str, outcome: Outcome, plain: Outcome, objectives_s: list[float]) -> str:
    per_token_s = np.array(outcome.per_token_s)
    cells = [
        name,
        *(f"{(per_token_s > objective_s).mean():.1%}" for objective_s in objectives_s),
        f"{(per_token_s / plain.per_token_s).max():.2f}x",
        f"{outcome.tokens_per_s:.0f} ({outcome.tokens_per_s / plain.tokens_per_s:.2f}x)",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32, help="the requests that run at once")
    parser.add_argument("--requests", type=int, default=100, help="the requests that are measured")
    parser.add_argument("--failing-every", type=int, default=5, help="one request in so many has drafts that fail")
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--cheap-tokens", type=int, default=128, help="a pass of so many costs little more than of one")
    parser.add_argument("--objectives-ms", type=float, nargs="+", default=[90, 100], help="times per output token")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    objectives_s = [objective_ms / 1000 for objective_ms in options.objectives_ms]
    policies = {"Plain": Policy(Mode.DISABLED, 0), "Adaptive": Policy(k=16)}
    for objective_s in objectives_s:
        policies[f"Adaptive, told {1000 * objective_s:g} ms"] = Policy(k=16, time_per_output_token_s=objective_s)

    outcomes = {}
    with TemporaryDirectory() as folder:
        settings = save_models(Path(folder))
        for name, policy in policies.items():
            clock = Clock()
            engine = charged_engine(settings, clock, options.cheap_tokens)
            engine.set_policy(policy)
            requests = traffic(options.seed, failing_every=options.failing_every, prompt_tokens=options.prompt_tokens)
            outcomes[name] = serve(engine, clock, requests, batch=options.batch, measured=options.requests)

    plain = outcomes["Plain"]
    print(f"Simulated: {options.requests} requests, {options.batch} at once, 1 in {options.failing_every} failing.")
    print(f"Plain decoding takes at most {1000 * max(plain.per_token_s):.0f} ms a token.\n")
    misses = [f"Miss {objective_ms:g} ms" for objective_ms in options.objectives_ms]
    columns = ["Policy", *misses, "Worst slowdown", "Tokens/s"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, outcome in outcomes.items():
        print(row(name, outcome, plain, objectives_s))


if __name__ == "__main__":
    main()
