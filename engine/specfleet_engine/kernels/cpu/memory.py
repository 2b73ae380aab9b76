"""Host memory on huge pages, for weights, activations and the KV pool."""

import contextlib
import mmap

import torch

_HUGE_PAGE_BYTES = 2 << 20
_SLAB_BYTES = 256 << 20
"""The least that an `Arena` asks the system for at once."""


def allocate(size_bytes: int) -> torch.Tensor:
    """Returns zeroed bytes that take up memory only once touched. Huge pages save TLB misses on long reads."""
    memory = mmap.mmap(-1, size_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE_BYTES
    with contextlib.suppress(AttributeError, OSError):  # the system has no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE, start, size_bytes)
    return whole[start : start + size_bytes]


class Arena:
    """A bump allocator that lays weights end to end, so that small ones share huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size_bytes: int) -> torch.Tensor:
        if size_bytes > len(self._free):
            self._free = allocate(max(size_bytes, _SLAB_BYTES))
        taken = self._free[:size_bytes]
        self._free = self._free[size_bytes:]
        return taken
