"""A decoding pass of the cpu back end over a long context, for each KV format.

python -m benchmarks.kv_decode

The model has SmolLM2-1.7B's shapes and random weights. The formats share it, and take turns in alternating order.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import torch

from benchmarks import machine
from benchmarks.shapes import RandomWeights, save_shape
from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.cpu.backend import CpuKernels
from specfleet_engine.kernels.cpu.library import usable_variants
from specfleet_engine.kernels.forward_batch import GREEDY, ForwardBatch, SequenceSlice
from specfleet_engine.kernels.interface import BLOCK_TOKENS
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.models.kv_sizes import kv_cache, kv_token_bytes
from specfleet_engine.models.llama import Llama
from specfleet_engine.util import host

_SMOLLM2 = {"vocab_size": 49152, "num_hidden_layers": 24, "num_key_value_heads": 32}
"""Where it differs from the shape 1B."""


class RepeatedWeights(RandomWeights):
    """Generates each shape once, which is quicker. Packing still gives every matrix its own memory."""

    def __init__(self) -> None:
        super().__init__(torch.bfloat16, torch.device("cpu"))
        self._generated = functools.cache(functools.partial(super().read, ""))

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return self._generated(*shape)


def timer(kernels: CpuKernels, model: Llama, kind: KvDtype, seq_slice: SequenceSlice) -> Callable[[], float]:
    """Fills a cache, and gives a function that times one pass over it."""
    config = model.config
    pages = len(seq_slice.pages)
    memory = kernels.allocate(pages * BLOCK_TOKENS * kv_token_bytes(config, torch.bfloat16, kind)).view(pages, -1)
    cache = kv_cache(
        config,
        memory,
        torch.bfloat16,
        BLOCK_TOKENS,
        pages * BLOCK_TOKENS,
        kind,
        return_attention_scores=bool(seq_slice.observed_tokens),
    )
    kernels.write_page(cache, 0, torch.randn(cache.page_shape).bfloat16())
    memory[1:] = memory[0]
    run = kernels.compile(model, cache, len(seq_slice.tokens))
    forward_batch = ForwardBatch.of([seq_slice])

    def seconds() -> float:
        started = time.perf_counter()
        run(forward_batch)
        return time.perf_counter() - started

    seconds()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context", type=int, default=4000, help="cached tokens")
    parser.add_argument("--tokens", type=int, default=1, help="tokens in the pass; more than one stands for a draft")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--attention-scores", action="store_true", help="return attention scores, as eviction needs")
    options = parser.parse_args()

    torch.set_num_threads(1)
    kernels = CpuKernels(usable_variants()[-1], host.cores())
    with TemporaryDirectory() as folder:
        model = Llama(read_config(save_shape(Path(folder), "1B", **_SMOLLM2)), RepeatedWeights(), kernels)
    start = options.context
    size = options.tokens
    pages = list(range(-(-(start + size) // BLOCK_TOKENS)))
    positions = list(range(start, start + size))
    seq_slice = SequenceSlice(
        pages,
        start,
        tokens=[0] * size,
        positions=positions,
        context_len=start + size,
        masks=[],
        sampling_metadata=[GREEDY] * size,
        observed_tokens=size if options.attention_scores else 0,
    )
    timers = {kind: timer(kernels, model, kind, seq_slice) for kind in KvDtype}
    times: dict[KvDtype, list[float]] = {kind: [] for kind in KvDtype}
    for turn in range(options.rounds):
        for kind in list(KvDtype)[:: -1 if turn % 2 else 1]:
            times[kind].append(timers[kind]())

    print(f"{kernels.name} on {machine.describe()}: {size} after {start:,} tokens, {options.rounds} rounds\n")
    print("| Cache | Median pass | Against bfloat16 in the same round: median (quartiles) |\n|---|---|---|")
    for kind, seconds in times.items():
        low, middle, high = quantiles(ours / full for ours, full in zip(seconds, times[KvDtype.AUTO], strict=True))
        name = "bfloat16" if kind == KvDtype.AUTO else kind
        print(f"| {name} | {1000 * median(seconds):.1f} ms | {middle:.3f} ({low:.3f} to {high:.3f}) |")


if __name__ == "__main__":
    main()
