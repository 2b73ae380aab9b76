"""Lends out CUDA streams that nothing else in the process uses.

`torch.cuda.Stream()` hands out the same 32 streams in turn, also to NCCL and to the host KV tier. That will not do for
a capture: a graph holds the address of its stream's cuBLAS workspace, and PyTorch frees that workspace when any graph
that was captured on the stream is destroyed.
"""

import ctypes
from collections import defaultdict

import torch

_NON_BLOCKING = 1
"""CU_STREAM_NON_BLOCKING. Without it, another thread's work on the default stream would break a capture."""

_idle: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)
"""By device. Streams are never destroyed, since PyTorch's allocator keeps the memory that it has cached for them."""


def take_stream() -> torch.cuda.Stream:
    """Returns a stream of the current device, which is the caller's alone until `release_stream`."""
    try:
        return _idle[torch.cuda.current_device()].pop()
    except IndexError:
        return _create_stream()


def release_stream(stream: torch.cuda.Stream) -> None:
    """Takes back a stream whose graphs have all been destroyed. It takes no lock, so a finaliser may call it."""
    _idle[stream.device.index].append(stream)


def _create_stream() -> torch.cuda.Stream:
    """Asks the driver, because PyTorch's binding of the runtime can create only blocking streams."""
    torch.cuda.current_stream().synchronize()  # makes the device's context current on this thread
    handle = ctypes.c_void_p()
    code = ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING)
    if code:
        raise RuntimeError(f"cannot create a CUDA stream (driver error {code})")
    return torch.cuda.ExternalStream(handle.value)
