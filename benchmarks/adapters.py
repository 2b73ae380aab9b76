"""Throughput of a batch whose requests use four LoRA adapters, against the same engine's base model.

python -m benchmarks.adapters PROMPTS.jsonl
"""

import argparse
import time
import uuid
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks import machine
from benchmarks.figures import markdown_table, spread
from specfleet_api.generation import Chat, Message
from specfleet_cli.bench.prompts import read_prompts
from specfleet_engine.llm import LLM

_ADAPTERS = 4
_SHORT_CHARACTERS = 200
_UPDATE_STD = 1e-3
"""The weights of each adapter's B. They are small, so that replies and acceptance stay like the base model's."""


def save_adapters(model: str, rank: int, root: Path) -> dict[str, Path]:
    """Has PEFT write random adapters to every matrix of the model's layers."""
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    adapted = get_peft_model(base, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))
    folders = {f"adapter-{index}": root / str(index) for index in range(_ADAPTERS)}
    for folder in folders.values():
        for name, weight in adapted.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=_UPDATE_STD)
        adapted.save_pretrained(str(folder))
    return folders


def tokens_per_second(llm: LLM, chats: list[Chat], names: list[str], max_tokens: int) -> float:
    """Runs the chats at once, with the prompts' time. No turn finds another's prefixes or replies."""
    started = time.perf_counter()
    llm.generate(chats, model=names, cache_salt=uuid.uuid4().hex, temperature=0, max_tokens=max_tokens, ignore_eos=True)
    return len(chats) * max_tokens / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", help="without one, decoding is plain")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--requests", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args()
    print(machine.describe())
    texts = [prompt.messages[-1].content for prompt in read_prompts(args.prompts)]
    chats = [Chat((Message("user", text),)) for text in texts if len(text) <= _SHORT_CHARACTERS]
    with TemporaryDirectory() as root:
        adapters = save_adapters(args.target, args.rank, Path(root))
        mode = "adaptive" if args.draft else "disabled"
        llm = LLM(args.target, draft=args.draft, mode=mode, adapters=adapters, max_model_len=512, kv_size="2Gi")
    rows = []
    unused = cycle(chats)
    for requests in args.requests:
        sides = {"base": [""] * requests, "mixed": list(islice(cycle(adapters), requests))}
        ratios = []
        for pair in range(-1, args.pairs):  # The first pair only warms up.
            batch = list(islice(unused, requests))
            order = sorted(sides, reverse=pair % 2 == 1)
            rates = {side: tokens_per_second(llm, batch, sides[side], args.max_tokens) for side in order}
            ratios.append(rates["mixed"] / rates["base"])
        rows.append([requests, spread(ratios[1:])])
    print(markdown_table(["Requests", "Four adapters / base model"], rows))


if __name__ == "__main__":
    main()
