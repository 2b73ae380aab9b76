"""Loads another draft model beside a running engine."""

import gc
from collections.abc import Callable

import torch

from specfleet_api.settings import DraftChoice, EngineSettings, StartupError
from specfleet_api.util.quantity import format_bytes
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.loader import memory_profile
from specfleet_engine.loader.backend_selection import find_obstacle
from specfleet_engine.loader.rank import LoadedRank
from specfleet_engine.loader.source import Source, check_same_tokens, memory_errors, open_source, quantise
from specfleet_engine.models.llama import Llama
from specfleet_engine.speculation.proposers.draft_model import DraftModelProposer
from specfleet_engine.speculation.proposers.factory import draft_model
from specfleet_engine.util import host

_MARGIN_BYTES = 1 << 30
"""For the process itself on a CPU, for graphs on a GPU, and for the tensors that are being packed."""


class DraftLoader:
    """Its methods raise `StartupError`. Any one thread may call them."""

    def __init__(self, settings: EngineSettings, loaded_rank: LoadedRank, pool: PagePool) -> None:
        # Not the resident itself, which would keep the first draft in memory.
        self._kernels, self._budget, self._tokenizer = loaded_rank.kernels, loaded_rank.budget, loaded_rank.tokenizer
        self._stats, self._max_tokens, self._pool = loaded_rank.stats, loaded_rank.max_tokens, pool
        target, self._cache = loaded_rank.models_and_caches[0]
        self._kv_dtype, self._max_len = settings.kv_dtype, loaded_rank.info.max_model_len
        self._evicting = settings.eviction is not None
        target_bytes = target.weight_bytes
        self._fixed_bytes = target_bytes + self._cache.memory.numel() + (settings.host_bytes or 0)
        self.held_bytes = loaded_rank.weight_bytes - target_bytes
        """The weights of the draft in force."""

    def open(self, choice: DraftChoice) -> Source:
        """Downloads it, and makes every check that needs no weights."""
        source = open_source(choice.model, choice.revision)
        check_same_tokens(self._tokenizer, source.tokenizer)
        if self._evicting:
            source.whole = source.whole.within_window()
        source.whole, source.int8 = quantise(source.whole, choice.quantization, self._kernels.fast_int8)
        backend = self._kernels.name.split()[0]
        if obstacle := find_obstacle(backend, self._kernels.device, [source.config]):
            raise StartupError(f"the {backend} back end cannot run it: {obstacle}")
        if not self._page_tokens(source):
            raise StartupError("its KV for a token is larger than the pool's pages allow; start a new engine with it")
        if (size := self._size_bytes(source)) > (room := self._room_bytes() + self.held_bytes):
            raise StartupError(f"it needs {format_bytes(size)} of memory, and {format_bytes(max(0, room))} is left")
        return source

    def fits_beside(self, source: Source) -> bool:
        return self._size_bytes(source) + _MARGIN_BYTES <= self._room_bytes()

    def read(self, source: Source) -> Callable[[], DraftModelProposer | None]:
        """Gives the last part of the work, which times the model between two steps. That needs a free page."""
        gc.collect()  # a draft that has made way
        with memory_errors():
            model = Llama(source.config, Weights(source.folder, self._cache.dtype), self._kernels, source.int8)
        sizes = self._page_tokens(source), min(self._max_len, source.config.max_positions)
        cache = source.config.cache(self._cache.memory, self._cache.dtype, *sizes, self._kv_dtype)

        def start() -> DraftModelProposer | None:
            if not self._pool.make_room(1):
                return None
            page = self._pool.take()
            try:
                with memory_errors():
                    runner = ModelRunner(model, self._kernels, cache, self._max_tokens, self._tokenizer.size, page)
            finally:
                self._pool.release(page)
            self.held_bytes = self._size_bytes(source)
            return draft_model(self._kernels, runner, self._pool, self._stats)

        return start

    def _page_tokens(self, source: Source) -> int:
        return self._budget.page_tokens(source.config.token_bytes(self._cache.dtype, self._kv_dtype))

    def _size_bytes(self, source: Source) -> int:
        logits_bytes = torch.float32.itemsize * self._max_tokens * source.config.vocabulary * self._cache.memory.is_cuda
        return source.config.weight_bytes(self._cache.dtype, source.int8) + logits_bytes

    def _room_bytes(self) -> int:
        if self._cache.memory.is_cuda:
            return memory_profile.free_bytes(self._kernels.device)
        return host.memory_bytes() - self._fixed_bytes - self.held_bytes
