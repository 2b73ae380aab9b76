"""`Kernels` on the C library."""

import ctypes
import weakref
from array import array
from itertools import chain, starmap

import torch

from specfleet_engine.kernels.cpu import library
from specfleet_engine.kernels.cpu.library import FORMATS, Kind, Op
from specfleet_engine.kernels.cpu.packing import Packed, Packer
from specfleet_engine.kernels.cpu.program import Program, address, describe
from specfleet_engine.kernels.forward_batch import SamplingMetadata, TopK
from specfleet_engine.kernels.interface import Forward, KvCache
from specfleet_engine.kernels.quantised import Weight

WIDTH_MULTIPLE = 32
HEAD_MULTIPLE = 16
"""The kernels have no remainder loops: a model's widths and head size must be multiples of these."""


class CpuKernels:
    device = torch.device("cpu")
    prefill_tokens = 384
    fast_int8 = True

    def __init__(self, variant: str, threads: int) -> None:
        self.name = f"cpu ({variant})"
        self._library = library.load(variant)
        self._packer = Packer(self._library)
        self._spare = torch.empty(0)
        self._team = self._library.specfleet_team_start(threads)
        if not self._team:
            raise MemoryError("no memory for the CPU threads")
        # Not at exit: another thread may still be inside a pass then.
        weakref.finalize(self, self._library.specfleet_team_stop, self._team).atexit = False

    def allocate(self, size_bytes: int) -> torch.Tensor:
        return library.allocate(size_bytes)

    def pack(self, weight: Weight, *, int8: bool, gated: bool = False) -> Packed:
        return self._packer.pack(weight, int8, gated)

    def stack(self, matrices: list[Packed]) -> list[Packed]:
        return matrices

    def compile(self, forward: Forward, cache: KvCache, max_tokens: int) -> Program:
        return Program(forward, cache, max_tokens, self._library.specfleet_staged_floats, self._run)

    def sample(
        self, logits: torch.Tensor, sampling_metadata: list[SamplingMetadata], vocabulary: int, width: int
    ) -> list[TopK]:
        size = len(sampling_metadata) * width
        tokens, probabilities = array("q", [0]) * size, array("d", [0.0]) * size
        choices = library.Choices(vocabulary, width, address(tokens), address(probabilities))
        settings = (library.Draw * len(sampling_metadata))(*starmap(library.Draw, sampling_metadata))
        if self._spare.numel() < logits.numel():
            self._spare = torch.empty(logits.numel())
        op = Op(Kind.DRAW, x_width=logits.stride(0), x=logits.data_ptr(), y=self._spare.data_ptr())
        op.weight, op.extra = ctypes.addressof(settings), ctypes.addressof(choices)
        self._run((Op * 1)(op), library.Pass(len(sampling_metadata)))
        return [
            TopK(tokens[i : i + width].tolist(), probabilities[i : i + width].tolist()) for i in range(0, size, width)
        ]

    def move(self, cache: KvCache, pages: list[int], moves: list[tuple[int, int]]) -> None:
        table, slots = array("q", pages), array("q", chain.from_iterable(moves))
        self._library.specfleet_move(describe(cache), cache.layers, address(table), address(slots), len(moves))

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
        form = FORMATS[values.dtype]
        self._library.specfleet_copy_page(describe(cache), cache.layers, page, values.data_ptr(), form, write)

    def _run(self, ops: "ctypes.Array[Op]", step: library.Pass) -> None:
        if not self._library.specfleet_run(self._team, ops, len(ops), ctypes.byref(step)):
            raise MemoryError("no memory for a pass")
