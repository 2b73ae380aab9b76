"""KV offload: a tier in host memory for the target's pages that leave the pool."""

import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from specfleet_api.settings import KvDtype, StartupError
from specfleet_engine.kernels.interface import Kernels, KvCache
from specfleet_engine.kernels.kv_formats import HeadFormat
from specfleet_engine.kv.budget import HostTierSize
from specfleet_engine.kv.pool import PageKey
from specfleet_engine.util.stats import Stats


class HostTier:
    """An LRU cache of a fixed number of pages in host memory. It implements the pool's `Tier`.

    In the format `auto` it copies the part of a page that the target uses. In any other, it quantises the values.
    """

    def __init__(self, kernels: Kernels, cache: KvCache, size: HostTierSize, stats: Stats) -> None:
        self._kernels = kernels
        self._cache = cache
        self._stats = stats
        self._format = None if size.kv_dtype == KvDtype.AUTO else HeadFormat(size.kv_dtype, cache.dtype, cache.head_dim)
        self._stream = torch.cuda.Stream() if cache.memory.is_cuda else None
        size_bytes = size.pages * size.page_bytes
        memory = self._allocate_pinned(size_bytes) if self._stream else kernels.allocate(size_bytes)
        self._memory = memory.view(size.pages, size.page_bytes)
        self._host_pages: OrderedDict[PageKey, int] = OrderedDict()
        """Where each key's content is, least recently used first."""
        self._empty = list(reversed(range(size.pages)))
        self.pages = size.pages
        self.protected: set[PageKey] = set()
        stats.host_pages = size.pages

    def holds(self, key: PageKey) -> bool:
        if key in self._host_pages:
            self._host_pages.move_to_end(key)
        return key in self._host_pages

    def __contains__(self, key: PageKey) -> bool:
        return key in self._host_pages

    def save(self, key: PageKey, page: int) -> None:
        if self.holds(key):  # A page that was loaded from here may still have its copy.
            return
        if self._empty:
            host_page = self._empty.pop()
        elif next(iter(self._host_pages)) in self.protected:
            return
        else:
            _, host_page = self._host_pages.popitem(last=False)
        self._host_pages[key] = host_page
        self.copy_out(host_page, page, key.group)
        self._stats.swapped_out += 1
        self._stats.host_used = len(self._host_pages)

    def load(self, key: PageKey, page: int) -> None:
        self.copy_in(self._host_pages[key], page, key.group)
        self.protected.discard(key)
        self._host_pages.move_to_end(key, last=False)  # The pool has the page again, so this copy is the first to go.
        self._stats.swapped_in += 1

    def copy_out(self, host_page: int, page: int, group: int) -> None:
        """Starts to copy a page of the pool, which holds this group of layers, to the host."""
        with self._on_copy_stream():
            stored = self._cache.memory[page, : self._memory.shape[1]]
            if self._format:
                stored = self._format.pack(self._kernels.read_page(self._cache.groups[group], page)).flatten()
            self._memory[host_page, : len(stored)].copy_(stored, non_blocking=True)

    def copy_in(self, host_page: int, page: int, group: int) -> None:
        """Starts to copy a page from the host into the pool."""
        cache = self._cache.groups[group]
        stored = self._memory[host_page]
        with self._on_copy_stream():
            if self._format:
                shape = torch.Size((*cache.page_shape[:-1], self._format.size_bytes))
                heads = stored[: shape.numel()].to(cache.memory.device, non_blocking=True).view(shape)
                self._kernels.write_page(cache, page, self._format.unpack(heads))
            else:
                cache.memory[page, : len(stored)].copy_(stored, non_blocking=True)

    def discard(self, key: PageKey) -> None:
        if key in self._host_pages:
            self._empty.append(self._host_pages.pop(key))
            self._stats.host_used = len(self._host_pages)

    def wait(self) -> None:
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)

    @contextmanager
    def _on_copy_stream(self) -> Iterator[None]:
        """Orders a copy after all work so far. On a GPU it runs on its own stream, beside the passes that follow."""
        self._kernels.flush()
        if not self._stream:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield

    def _allocate_pinned(self, size_bytes: int) -> torch.Tensor:
        """Allocates page-locked memory. PyTorch's own allocator for that would round the size up to a power of two."""
        memory = torch.empty(size_bytes, dtype=torch.uint8)
        runtime = torch.cuda.cudart()
        code = int(runtime.cudaHostRegister(memory.data_ptr(), size_bytes, 0))
        if code:
            raise StartupError(f"cannot pin the host tier's memory (CUDA error {code}); lower its size")
        weakref.finalize(self, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False
        return memory
