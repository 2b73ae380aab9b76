"""Compiles a model's Triton kernels without running them, so that another thread can go on serving.

A copy of the model on the meta device makes every launch that the real one will. Its tensors have no memory, so
nothing can be written to a KV page or to a buffer that is in use.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from specfleet_engine.distributed.collectives import Collectives
from specfleet_engine.kernels.cuda.backend import CudaKernels
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.cuda.sampling import MAX_TOP_K, Sampler
from specfleet_engine.kernels.interface import KvCache
from specfleet_engine.models.llama import Llama

_META = torch.device("meta")
_SWITCH_INTERVAL_S = 0.0002
"""How long a step waits for the GIL meanwhile. It gives the GIL up at every launch, and Python's default is 5 ms."""

OnLaunch = Callable[[Any, tuple[int, ...], tuple[object, ...], dict[str, object]], None]
"""Takes the arguments of `DeviceInfo.run`."""


def precompile(kernels: CudaKernels, model: Llama, cache: KvCache, *, max_tokens: int, vocabulary: int) -> None:
    """Compiles and loads, on the current GPU, each kernel that runs `model` or samples below `vocabulary` from it."""
    with _short_switch_interval():
        trace_launches(kernels, model, cache, _compile, max_tokens=max_tokens, vocabulary=vocabulary)


def trace_launches(
    kernels: CudaKernels, model: Llama, cache: KvCache, on_launch: OnLaunch, *, max_tokens: int, vocabulary: int
) -> None:
    """Calls `on_launch` for those kernels, with meta tensors. It uses no GPU, and makes no collective call."""
    gpu = kernels.device_info
    tracer = _Tracer(_META, gpu.capability, gpu.processors, gpu.shared_bytes, on_launch=on_launch)
    meta_model = copy.copy(model)
    vars(meta_model).update({name: _to_meta(value) for name, value in vars(model).items()})
    meta_cache = replace(cache, memory=_to_meta(cache.memory), rope=_to_meta(cache.rope))
    program = CudaKernels(tracer, max_tokens, kernels.vocabulary).compile(meta_model, meta_cache, max_tokens)
    for shape in program.shapes:
        program.run_graph_body(shape)
        program.compute_logits(shape.rows)

    logits = tracer.empty(1, model.config.ranks * model.config.logits)
    integers = tracer.empty(1, dtype=torch.int64)
    sampler = Sampler(tracer, 1, kernels.vocabulary)
    for width in (1, MAX_TOP_K.value):
        sampler(logits, integers, vocabulary, width, truncate=True, records=integers)


@dataclass(frozen=True)
class _Tracer(DeviceInfo):
    """Hands each launch to a function, and runs nothing."""

    on_launch: OnLaunch

    def run(self, kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], constants: dict[str, object]) -> None:
        self.on_launch(kernel, grid, args, constants)

    def gemm(self, x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
        pass


class _SilentGroup(NamedTuple):
    """Implements `ProcessGroup` without communicating."""

    rank: int
    size: int

    def all_reduce(self, x: torch.Tensor) -> None:
        pass

    def all_gather(self, x: torch.Tensor, into: torch.Tensor) -> None:
        pass


def _to_meta(value: Any) -> Any:
    """Copies a part of a model to the meta device. A tensor keeps its strides and its offset."""
    if isinstance(value, torch.Tensor):
        storage = torch.empty(value.untyped_storage().nbytes() // value.itemsize, dtype=value.dtype, device=_META)
        return storage.as_strided(value.shape, value.stride(), value.storage_offset())
    if isinstance(value, Collectives):
        return _SilentGroup(value.rank, value.size)
    if isinstance(value, list):
        return [_to_meta(item) for item in value]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(_to_meta, value))
    return value


class _Pointer:
    """What Triton reads of a tensor to specialise a kernel: its type, and the alignment of its address."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype = tensor.dtype
        self._offset_bytes = int(tensor.storage_offset()) * tensor.itemsize

    def data_ptr(self) -> int:
        return self._offset_bytes  # PyTorch aligns every allocation


def _compile(kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], constants: dict[str, object]) -> None:
    def argument(value: object) -> object:
        return _Pointer(value) if isinstance(value, torch.Tensor) else value

    keywords = {name: argument(value) for name, value in constants.items()}
    compiled = kernel.warmup(*map(argument, args), grid=grid, **keywords)
    _ = compiled[grid]  # Indexing builds the launcher with the C compiler, and loads the kernel. It launches nothing.


@contextmanager
def _short_switch_interval() -> Iterator[None]:
    before_s = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    try:
        yield
    finally:
        sys.setswitchinterval(before_s)
