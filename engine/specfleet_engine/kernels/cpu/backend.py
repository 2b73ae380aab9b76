"""The entry point of the cpu back end."""

import ctypes
import sys
import weakref
from array import array
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch

from specfleet_engine.kernels.cpu import library
from specfleet_engine.kernels.cpu.layer_cache import layer_caches
from specfleet_engine.kernels.cpu.library import FORMATS, Op, OpKind
from specfleet_engine.kernels.cpu.memory import allocate
from specfleet_engine.kernels.cpu.packing import Packed, Packer
from specfleet_engine.kernels.cpu.program import CpuProgram, address
from specfleet_engine.kernels.forward_batch import Choices
from specfleet_engine.kernels.interface import Forward, KvCache
from specfleet_engine.kernels.quantised import Weight
from specfleet_engine.util.arrays import Ints

WIDTH_MULTIPLE = 32
"""A model's widths must be multiples of this, since the kernels have no remainder loops."""
HEAD_MULTIPLE = 16
"""A model's head size must be a multiple of this, for the same reason."""


class CpuKernels:
    """Implements `Kernels` on one build of the C library, with a pool of `threads` threads."""

    device = torch.device("cpu")
    prefill_tokens = 384
    fast_int8 = True
    max_scored_rows = sys.maxsize
    asynchronous = False
    cheap_top_k = True

    def __init__(self, variant: str, threads: int) -> None:
        self.name = f"cpu ({variant})"
        self._library = library.load(variant)
        self._packer = Packer(self._library)
        self._scratch = torch.empty(0)
        self._thread_pool = self._library.specfleet_team_start(threads)
        if not self._thread_pool:
            raise MemoryError("no memory for the CPU threads")
        # The pool is not stopped at interpreter exit, when another thread may still be inside a pass.
        weakref.finalize(self, self._library.specfleet_team_stop, self._thread_pool).atexit = False

    def allocate(self, size_bytes: int) -> torch.Tensor:
        return allocate(size_bytes)

    def pack(self, weight: Weight, *, int8: bool, gated: bool = False) -> Packed:
        return self._packer.pack(weight, int8, gated)

    def stack(self, matrices: list[Packed]) -> list[Packed]:
        return matrices

    def compile(self, forward: Forward, cache: KvCache, max_tokens: int) -> CpuProgram:
        return CpuProgram(
            forward, cache, max_tokens, staged_floats=self._library.specfleet_staged_floats, run=self._run
        )

    def sample(self, logits: torch.Tensor, sampling: Ints, vocabulary: int, width: int) -> Callable[[], Choices]:
        sampling = np.ascontiguousarray(sampling)
        choices = Choices(np.empty((len(sampling), width), np.int64), np.empty((len(sampling), width)))
        output = library.SampleOutput(vocabulary, width, choices.tokens.ctypes.data, choices.probabilities.ctypes.data)
        if self._scratch.numel() < logits.numel():
            self._scratch = torch.empty(logits.numel())
        op = Op(OpKind.SAMPLE, x_width=logits.stride(0), x=logits.data_ptr(), y=self._scratch.data_ptr())
        op.weight = sampling.ctypes.data
        op.extra = ctypes.addressof(output)
        if len(sampling):
            self._run((Op * 1)(op), library.CBatch(len(sampling)))
        return lambda: choices

    def move(self, cache: KvCache, pages: Sequence[int], moves: list[tuple[int, int]]) -> None:
        table = array("q", pages)
        slots = array("q", chain.from_iterable(moves))
        assert max(slots, default=-1) < len(table) // len(cache.groups) * cache.page_tokens  # C checks no bounds
        self._library.specfleet_move(layer_caches(cache), cache.layers, address(table), address(slots), len(moves))

    def flush(self) -> None:
        pass

    def read_page(self, cache: KvCache, page: int) -> torch.Tensor:
        values = torch.empty(cache.page_shape, dtype=cache.dtype)
        self._copy_page(cache, page, values, write=False)
        return values

    def write_page(self, cache: KvCache, page: int, values: torch.Tensor) -> None:
        self._copy_page(cache, page, values.cpu().contiguous(), write=True)

    def _copy_page(self, cache: KvCache, page: int, values: torch.Tensor, write: bool) -> None:
        assert 0 <= page < len(cache.memory) and values.shape == cache.page_shape and values.is_floating_point()
        value_format = FORMATS[values.dtype]
        self._library.specfleet_copy_page(
            layer_caches(cache), cache.layers, page, values.data_ptr(), value_format, write
        )

    def _run(self, ops: "ctypes.Array[Op]", batch: library.CBatch) -> None:
        if not self._library.specfleet_run(self._thread_pool, ops, len(ops), ctypes.byref(batch)):
            raise MemoryError("no memory for a pass")
