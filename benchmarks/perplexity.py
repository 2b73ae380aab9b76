"""Perplexity of a target that is rounded at load, beside llama.cpp's at the same width.

python -m benchmarks.perplexity TEXT_FILE
"""

import argparse
import math
import re
import subprocess
from pathlib import Path

import torch
from torch.nn import functional
from transformers import AutoTokenizer

from benchmarks.compare import install, weights
from specfleet_api.settings import Quantization
from specfleet_engine.checkpoint.hub import fetch
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.cpu.backend import CpuKernels
from specfleet_engine.kernels.cpu.library import usable_variants
from specfleet_engine.kernels.forward_batch import SamplingMetadata, SequenceSlice
from specfleet_engine.loader.source import quantise
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.models.llama import Llama
from specfleet_engine.util import host

CHUNK = 512
"""As llama-perplexity does, each chunk is read afresh and its second half is scored."""
GGUF_TYPES = {Quantization.NONE: "bf16", **weights.GGUF_TYPES}


def ours(folder: Path, chunks: torch.Tensor, kind: Quantization) -> float:
    kernels, dtype = CpuKernels(usable_variants()[-1], host.cores()), torch.bfloat16
    config, int8 = quantise(read_config(folder), kind, kernels.fast_int8)
    page = kernels.allocate(CHUNK * config.token_bytes(dtype)).view(1, -1)
    cache = config.cache(page, dtype, page_tokens=CHUNK, positions=CHUNK)
    run = kernels.compile(Llama(config, Weights(folder, dtype), kernels, int8), cache, CHUNK)
    losses, sampling_metadata = [], [SamplingMetadata(0, 1, 0, 0)] * (CHUNK // 2)
    for chunk in chunks:
        logits = run([SequenceSlice([0], 0, chunk.tolist(), [*range(CHUNK)], CHUNK, [], sampling_metadata)])
        losses.append(functional.cross_entropy(logits[:-1, : config.vocabulary], chunk[CHUNK // 2 + 1 :]).item())
    return math.exp(sum(losses) / len(losses))


def theirs(folder: Path, text: Path, chunks: int, gguf_type: str) -> float:
    files = ["--model", str(weights.gguf(folder, gguf_type)), "--file", str(text), "--offline", "--no-escape"]
    sizes = f"--threads {host.cores()} -c {CHUNK} -b {CHUNK} --chunks {chunks}".split()
    done = subprocess.run([install.llama_program("perplexity"), *files, *sizes], capture_output=True, text=True)
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)):
        raise SystemExit(f"llama-perplexity gave no figure:\n{done.stderr[-2000:]}")
    return float(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="UTF-8 with no BOM and LF line ends, which both sides read alike")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--chunks", type=int, default=12, help=f"of {CHUNK} tokens")
    parser.add_argument("--kinds", nargs="+", type=Quantization, default=[*Quantization])
    args = parser.parse_args()
    folder, text = fetch(args.model), args.text.read_bytes().decode()
    if text.startswith("\ufeff") or "\r" in text:
        parser.error(f"{args.text} has a BOM or CRLF, which llama-perplexity would score as text")
    tokens = AutoTokenizer.from_pretrained(folder)(text, verbose=False)["input_ids"][: args.chunks * CHUNK]
    if len(tokens) < args.chunks * CHUNK or args.chunks < 2:
        parser.error(f"it needs two chunks or more, and {args.text} has {len(tokens) // CHUNK} of {args.chunks}")
    print("| Weights | specfleet | llama.cpp | Difference |\n|---|---|---|---|")
    for kind in args.kinds:
        own, beside = ours(folder, torch.tensor(tokens).view(-1, CHUNK), kind), "| |"
        if gguf_type := GGUF_TYPES.get(kind):
            peer = theirs(folder, args.text, args.chunks, gguf_type)
            beside = f"{peer:.3f} in {gguf_type.upper()} | {own / peer - 1:+.2%} |"
        print(f"| {kind} | {own:.3f} | {beside}", flush=True)


if __name__ == "__main__":
    main()
