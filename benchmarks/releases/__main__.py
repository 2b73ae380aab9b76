"""Prints ratios of tokens a second, each the median over turns that alternate between the engines.

single  one request at a time, against the release that `--against` has installed
host    256 requests on a model so small that only the host counts, against that release and plain decoding
load    the default mode with a good draft and a random one, against plain decoding, with the prompts' time
"""

import argparse
import json
import os
import random
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.compare.weights import random_draft
from benchmarks.figures import markdown_table, spread
from benchmarks.host.language import save_tokenizer
from benchmarks.shapes import save_shape
from specfleet_cli.bench.prompts import read_prompts
from specfleet_engine.checkpoint.hub import fetch

_TINY_VOCABULARY = 512
_SHORT_CHARACTERS = 200
_WARM_UP = {"prompts": ["Count the days of the week, and say something about each. " * 60], "max_tokens": 16}
"""A long prompt, since the first use of each page of the KV pool is slow."""

Job = dict[str, Any]


class Worker:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process

    def run(self, job: Job) -> dict[str, float]:
        assert self._process.stdin and self._process.stdout
        print(json.dumps({"temperature": 0} | job), file=self._process.stdin, flush=True)
        rates: dict[str, float] = json.loads(self._process.stdout.readline())
        return rates


@contextmanager
def start(python: str, **settings: Any) -> Iterator[Worker]:
    command = [python, "-P", str(Path(__file__).with_name("worker.py")), json.dumps({"device": "cpu"} | settings)]
    environment = {
        name: value for name, value in os.environ.items() if python == sys.executable or name != "PYTHONPATH"
    }
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        yield Worker(process)


def take_turns(workers: list[Worker], jobs: list[Job], rate: str) -> list[list[float]]:
    """Returns each worker's rate in each job. Every other job, their order is reversed."""
    rates: dict[Worker, list[float]] = {worker: [] for worker in workers}
    for index, job in enumerate(jobs):
        for worker in workers[:: -1 if index % 2 else 1]:
            rates[worker].append(worker.run(job)[rate])
    return list(rates.values())


def ratios(ours: list[float], theirs: list[float]) -> list[float]:
    return [one / other for one, other in zip(ours, theirs, strict=True)]


def held_out(path: Path) -> dict[str, list[str]]:
    """The second half of each group. The engine is tuned on the first."""
    groups = defaultdict(list)
    for prompt in read_prompts(path):
        groups[prompt.group or "all"].append(prompt.messages[-1].content)
    return {group: texts[len(texts) // 2 :] for group, texts in groups.items()}


def single(args: argparse.Namespace) -> None:
    settings = {"model": args.model, "draft": args.draft, "dtype": "bfloat16", "kv_size": "2Gi"}
    rows = []
    medians = []
    with start(sys.executable, **settings) as ours, start(args.against, **settings) as theirs:
        take_turns([ours, theirs], [_WARM_UP], "whole")
        for group, texts in held_out(args.prompts).items():
            jobs = [{"prompts": [text], "max_tokens": 128} for text in texts[-args.rounds :]]
            new, old = take_turns([ours, theirs], jobs, "after_first")
            medians.append(median(ratios(new, old)))
            rows.append((group, f"{median(new):.1f}", f"{median(old):.1f}", spread(ratios(new, old), unit="x")))
    print(markdown_table(("Group", "This release", "The other", "Ratio"), rows))
    print(f"Geometric mean of the groups: {geometric_mean(medians):.2f}x")


def host(args: argparse.Namespace) -> None:
    rng = random.Random(0)
    jobs = [
        {
            "prompts": [rng.choices(range(_TINY_VOCABULARY), k=32) for _ in range(256)],
            "max_tokens": 90,
            "temperature": 1,
        }
        for _ in range(1 + args.rounds)
    ]
    with TemporaryDirectory() as folder, ExitStack() as stack:
        save_shape(Path(folder), "tiny", vocab_size=_TINY_VOCABULARY)
        save_tokenizer(Path(folder), _TINY_VOCABULARY)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
        settings = {"model": folder, "draft": folder, "threads": 1, "kv_size": "64Mi"}
        engines = [(sys.executable, "adaptive"), (sys.executable, "disabled"), (args.against, "adaptive")]
        workers = [stack.enter_context(start(python, mode=mode, **settings)) for python, mode in engines]
        ours, plain, theirs = (rates[1:] for rates in take_turns(workers, jobs, "whole"))
    row = (f"{median(ours):,.0f}", spread(ratios(ours, theirs), unit="x"), spread(ratios(ours, plain), unit="x"))
    print(markdown_table(("Default mode, tokens/s", "Against the other release", "Against plain"), [row]))


def load(args: argparse.Namespace) -> None:
    groups = held_out(args.prompts).values()
    texts = [text for group in groups for text in group if len(text) <= _SHORT_CHARACTERS]
    short = cycle(random.Random(0).sample(texts, len(texts)))
    settings = {"model": args.model, "dtype": "bfloat16", "kv_size": "2Gi"}
    drafts = [{"mode": "disabled"}, {"draft": args.draft}, {"draft": str(random_draft(fetch(args.draft)))}]
    with ExitStack() as stack:
        workers = [stack.enter_context(start(sys.executable, **settings, **draft)) for draft in drafts]
        take_turns(workers, [_WARM_UP], "whole")
        print(markdown_table(("Requests", "Plain, tokens/s", "Good draft", "Random draft"), []))
        for requests in args.requests:
            # A new salt keeps lookup and the prefix cache from gaining by a prompt that comes round again.
            jobs = [
                {"prompts": list(islice(short, requests)), "max_tokens": 32, "cache_salt": f"{requests} {turn}"}
                for turn in range(args.rounds)
            ]
            plain, *others = take_turns(workers, jobs, "whole")
            cells = (requests, f"{median(plain):.1f}", *(spread(ratios(rates, plain), unit="x") for rates in others))
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    sections = {section.__name__: section for section in (single, host, load)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("section", choices=sections)
    parser.add_argument("--against", default=sys.executable, help="a Python that has the other release installed")
    parser.add_argument("--prompts", type=Path, default=Path("cli/specfleet_cli/bench/prompts.jsonl"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, nargs="+", default=[4, 16, 64])
    args = parser.parse_args()
    sections[args.section](args)


if __name__ == "__main__":
    main()
