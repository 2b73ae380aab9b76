"""How far bfloat16 logits are from float32's, in each CPU build and in transformers.

python -m benchmarks.precision TEXT_FILE
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from specfleet_engine.checkpoint.hub import fetch
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.cpu.backend import CpuKernels
from specfleet_engine.kernels.cpu.library import usable_variants
from specfleet_engine.kernels.forward_batch import GREEDY, ForwardBatch, SequenceSlice
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.models.kv_sizes import kv_cache, kv_token_bytes
from specfleet_engine.models.registry import load_model
from specfleet_engine.util import host

TOKENS = 256


def transformers_logits(folder: Path, tokens: list[int], dtype: torch.dtype) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        return torch.Tensor.float(model(torch.tensor([tokens])).logits[0])


def specfleet_logits(folder: Path, tokens: list[int], build: str) -> torch.Tensor:
    config = read_config(folder)
    kernels = CpuKernels(build, host.cores())
    dtype = torch.bfloat16
    count = len(tokens)
    page = kernels.allocate(TOKENS * kv_token_bytes(config, dtype)).view(1, -1)
    cache = kv_cache(config, page, dtype, page_tokens=TOKENS, positions=TOKENS)
    run = kernels.compile(load_model(config, Weights(folder, dtype), kernels), cache, TOKENS)
    seq_slice = SequenceSlice(
        [0],
        0,
        tokens=tokens,
        positions=[*range(count)],
        context_len=count,
        masks=[],
        sampling_metadata=[GREEDY] * count,
    )
    return run(ForwardBatch.of([seq_slice]))[:, : config.vocabulary].clone()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help=f"its first {TOKENS} tokens are used")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    args = parser.parse_args()
    folder = fetch(args.model)
    text = args.text.read_text(encoding="utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(folder)(text, truncation=True, max_length=TOKENS)["input_ids"]
    exact = transformers_logits(folder, tokens, torch.float32)
    print("| In bfloat16 | Relative error of the logits | Same best token |\n|---|---|---|")
    for name in (*usable_variants(), "transformers"):
        logits = (
            transformers_logits(folder, tokens, torch.bfloat16)
            if name == "transformers"
            else specfleet_logits(folder, tokens, name)
        )
        same = (logits.argmax(1) == exact.argmax(1)).sum()
        print(f"| {name} | {(logits - exact).norm() / exact.norm():.2%} | {same} of {len(tokens)} |", flush=True)


if __name__ == "__main__":
    main()
