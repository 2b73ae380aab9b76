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
from specfleet_engine.kernels.forward_batch import GREEDY, ForwardBatch, SequenceSlice
from specfleet_engine.loader.source import quantise
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.models.kv_sizes import kv_cache, kv_token_bytes
from specfleet_engine.models.registry import load_model
from specfleet_engine.util import host

CHUNK_TOKENS = 512
"""As llama-perplexity does, each chunk is read afresh and its second half is scored."""
GGUF_TYPES = {Quantization.NONE: "bf16", **weights.GGUF_TYPES}


def specfleet_perplexity(folder: Path, chunks: torch.Tensor, kind: Quantization) -> float:
    kernels = CpuKernels(usable_variants()[-1], host.cores())
    dtype = torch.bfloat16
    config, int8 = quantise(read_config(folder), kind, kernels.fast_int8)
    page = kernels.allocate(CHUNK_TOKENS * kv_token_bytes(config, dtype)).view(1, -1)
    cache = kv_cache(config, page, dtype, page_tokens=CHUNK_TOKENS, positions=CHUNK_TOKENS)
    run = kernels.compile(load_model(config, Weights(folder, dtype), kernels, int8=int8), cache, CHUNK_TOKENS)
    losses = []
    sampling_metadata = [GREEDY] * (CHUNK_TOKENS // 2)
    for chunk in chunks:
        logits = run(
            ForwardBatch.of(
                [
                    SequenceSlice(
                        [0],
                        0,
                        tokens=chunk.tolist(),
                        positions=[*range(CHUNK_TOKENS)],
                        context_len=CHUNK_TOKENS,
                        masks=[],
                        sampling_metadata=sampling_metadata,
                    )
                ]
            )
        )
        losses.append(functional.cross_entropy(logits[:-1, : config.vocabulary], chunk[CHUNK_TOKENS // 2 + 1 :]).item())
    return math.exp(sum(losses) / len(losses))


def llama_cpp_perplexity(folder: Path, text: Path, chunks: int, gguf_type: str) -> float:
    files = ["--model", str(weights.gguf(folder, gguf_type)), "--file", str(text), "--offline", "--no-escape"]
    sizes = f"--threads {host.cores()} -c {CHUNK_TOKENS} -b {CHUNK_TOKENS} --chunks {chunks}".split()
    done = subprocess.run([install.llama_program("perplexity"), *files, *sizes], capture_output=True, text=True)
    found = re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)
    if not found:
        raise SystemExit(f"llama-perplexity gave no figure:\n{done.stderr[-2000:]}")
    return float(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="UTF-8 with no BOM and LF line ends, which both sides read alike")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--chunks", type=int, default=12, help=f"of {CHUNK_TOKENS} tokens")
    parser.add_argument("--kinds", nargs="+", type=Quantization, default=[*Quantization])
    args = parser.parse_args()
    folder = fetch(args.model)
    text = args.text.read_bytes().decode()
    if text.startswith("\ufeff") or "\r" in text:
        parser.error(f"{args.text} has a BOM or CRLF, which llama-perplexity would score as text")
    tokens = AutoTokenizer.from_pretrained(folder)(text, verbose=False)["input_ids"][: args.chunks * CHUNK_TOKENS]
    if len(tokens) < args.chunks * CHUNK_TOKENS or args.chunks < 2:
        parser.error(f"it needs two chunks or more, and {args.text} has {len(tokens) // CHUNK_TOKENS} of {args.chunks}")
    print("| Weights | specfleet | llama.cpp | Difference |\n|---|---|---|---|")
    for kind in args.kinds:
        own = specfleet_perplexity(folder, torch.tensor(tokens).view(-1, CHUNK_TOKENS), kind)
        beside = "| |"
        gguf_type = GGUF_TYPES.get(kind)
        if gguf_type:
            peer = llama_cpp_perplexity(folder, args.text, args.chunks, gguf_type)
            beside = f"{peer:.3f} in {gguf_type.upper()} | {own / peer - 1:+.2%} |"
        print(f"| {kind} | {own:.3f} | {beside}", flush=True)


if __name__ == "__main__":
    main()
