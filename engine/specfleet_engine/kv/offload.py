"""The host tier: a fixed number of the target's pages outside the pool, least recently used out first."""

import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from specfleet_api.settings import KvDtype, StartupError
from specfleet_engine.kernels.interface import Kernels, KvCache
from specfleet_engine.kernels.kv_formats import HeadFormat
from specfleet_engine.kv.pool import PageKey
from specfleet_engine.util.stats import Stats


class HostTier:
    """With `kind` auto it keeps a page's leading `page_bytes` as they are. Otherwise it packs the values anew."""

    def __init__(self, kernels: Kernels, cache: KvCache, pages: int, page_bytes: int, kind: KvDtype, stats: Stats):
        self._kernels, self._cache, self._stats = kernels, cache, stats
        self._head = None if kind == KvDtype.AUTO else HeadFormat(kind, cache.dtype, cache.head_dim)
        self._stream = torch.cuda.Stream() if cache.memory.is_cuda else None
        memory = self._pinned(pages * page_bytes) if self._stream else kernels.allocate(pages * page_bytes)
        self._memory = memory.view(pages, page_bytes)
        self._places: OrderedDict[PageKey, int] = OrderedDict()
        self._blank = list(reversed(range(pages)))
        self.pages = stats.host_pages = pages
        self.wanted: set[PageKey] = set()

    def holds(self, key: PageKey) -> bool:
        """Asking counts as a use."""
        if key in self._places:
            self._places.move_to_end(key)
        return key in self._places

    def __contains__(self, key: PageKey) -> bool:
        return key in self._places

    def save(self, key: PageKey, page: int) -> None:
        """A page that came from here may still have its copy."""
        if self.holds(key) or (not self._blank and next(iter(self._places)) in self.wanted):
            return
        place = self._places[key] = self._blank.pop() if self._blank else self._places.popitem(last=False)[1]
        self.copy_out(place, page)
        self._stats.swapped_out += 1
        self._stats.host_used = len(self._places)

    def load(self, key: PageKey, page: int) -> None:
        self.copy_in(self._places[key], page)
        self.wanted.discard(key)
        self._places.move_to_end(key, last=False)  # the pool has it now, so this copy is the first to go
        self._stats.swapped_in += 1

    def copy_out(self, place: int, page: int) -> None:
        with self._aside():
            stored = self._cache.memory[page, : self._memory.shape[1]]
            if self._head:
                stored = self._head.pack(self._kernels.read_page(self._cache, page)).flatten()
            self._memory[place].copy_(stored, non_blocking=True)

    def copy_in(self, place: int, page: int) -> None:
        cache, stored = self._cache, self._memory[place]
        with self._aside():
            if self._head:
                heads = stored.to(cache.memory.device, non_blocking=True)
                heads = heads.view(cache.page_tokens, cache.layers, 2, cache.kv_heads, -1)
                self._kernels.write_page(cache, page, self._head.unpack(heads))
            else:
                cache.memory[page, : len(stored)].copy_(stored, non_blocking=True)

    def discard(self, key: PageKey) -> None:
        if key in self._places:
            self._blank.append(self._places.pop(key))
            self._stats.host_used = len(self._places)

    def wait(self) -> None:
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        self._kernels.flush()
        if not self._stream:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield

    def _pinned(self, size_bytes: int) -> torch.Tensor:
        """PyTorch's own pinned allocator would round the size up to a power of two."""
        memory, runtime = torch.empty(size_bytes, dtype=torch.uint8), torch.cuda.cudart()
        if code := int(runtime.cudaHostRegister(memory.data_ptr(), size_bytes, 0)):
            raise StartupError(f"cannot pin the host tier's memory (CUDA error {code}); lower its size")
        weakref.finalize(self, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False
        return memory
