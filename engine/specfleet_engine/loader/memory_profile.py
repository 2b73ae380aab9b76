"""Measures what the models take of a GPU's memory, with what PyTorch does not count: graphs, kernels and cuBLAS."""

import gc
from collections.abc import Iterable
from itertools import chain

import torch

from specfleet_engine.kernels.forward_batch import GREEDY, dummy_batch
from specfleet_engine.kernels.interface import Forward, Kernels, KvCache

MARGIN_BYTES = 256 << 20
"""Compiling again takes a little more: cuBLAS keeps a workspace for each stream that has captured."""


def free_bytes(device: torch.device) -> int:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def profile_run(
    kernels: Kernels,
    models: Iterable[tuple[Forward, KvCache]],
    max_tokens: int,
    free_before: int,
    smaller: Iterable[tuple[Forward, KvCache, int]] = (),
) -> int:
    """Compiles each model and runs its largest pass. Gives the most bytes taken from `free_before`, and frees them.

    The `smaller` models each have their own most tokens.
    """
    device = kernels.device
    free_bytes(device)
    torch.cuda.reset_peak_memory_stats(device)
    sized = chain(((model, cache, max_tokens) for model, cache in models), smaller)
    programs = [(kernels.compile(model, cache, tokens), tokens) for model, cache, tokens in sized]
    for logits in (program(dummy_batch(tokens)) for program, tokens in programs):
        kernels.sample(logits, [GREEDY] * len(logits), logits.shape[1], 1)
    given_back = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    peak = free_before - torch.cuda.mem_get_info(device)[0] + given_back
    del programs, logits
    free_bytes(device)
    return peak + MARGIN_BYTES
