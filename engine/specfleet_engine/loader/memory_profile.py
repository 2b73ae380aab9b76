"""Measures what the models take of a GPU's memory, with what PyTorch does not count: graphs, kernels and cuBLAS."""

import gc
from collections.abc import Iterable

import torch

from specfleet_engine.kernels.forward_batch import GREEDY, dummy_batch, pack_sampling
from specfleet_engine.kernels.interface import Forward, Kernels, KvCache

MARGIN_BYTES = 256 << 20
"""Added to the peak, because compiling again takes more: cuBLAS keeps a workspace for each stream that has captured."""

LargestPass = tuple[Forward, KvCache, int]
"""A model, its cache, and the most tokens that it takes in one pass."""


def free_bytes(device: torch.device) -> int:
    """Returns a GPU's free memory, after handing back all that PyTorch has cached."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def profile_run(kernels: Kernels, passes: Iterable[LargestPass], free_before_bytes: int) -> int:
    """Compiles each model, runs its largest pass, and frees what that took.

    Returns the most bytes of `free_before_bytes` that were in use at once, plus the margin.
    """
    device = kernels.device
    free_bytes(device)
    torch.cuda.reset_peak_memory_stats(device)
    programs = [(kernels.compile(model, cache, tokens), tokens) for model, cache, tokens in passes]
    for logits in (program(dummy_batch(min(tokens, kernels.max_scored_rows))) for program, tokens in programs):
        kernels.sample(logits, pack_sampling([GREEDY] * len(logits)), logits.shape[1], 1)()
    released_bytes = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    peak_bytes = free_before_bytes - torch.cuda.mem_get_info(device)[0] + released_bytes
    del programs, logits
    free_bytes(device)
    return peak_bytes + MARGIN_BYTES
