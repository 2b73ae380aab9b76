"""Loads another draft model beside a running engine, and makes its proposer."""

import gc
from collections.abc import Callable

import torch

from specfleet_api.settings import DraftChoice, DraftQuantization, EngineSettings, StartupError
from specfleet_api.util.quantity import format_bytes
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.loader import memory_profile
from specfleet_engine.loader.backend_selection import find_obstacle
from specfleet_engine.loader.draft import fit_draft
from specfleet_engine.loader.draft_sources import DraftSources
from specfleet_engine.loader.rank import LoadedRank
from specfleet_engine.loader.source import ModelSource, memory_errors
from specfleet_engine.speculation.proposers.draft_model import DraftModelProposer
from specfleet_engine.speculation.proposers.factory import draft_model
from specfleet_engine.util import host

_MARGIN_BYTES = 1 << 30
"""Kept free for the process itself on a CPU, for graphs on a GPU, and for the tensors that are being packed."""


class DraftLoader:
    """Fits a new draft model into the memory and the KV pool of an engine that is already serving.

    Its methods raise `StartupError`. Any thread may call them, but only one at a time, except for `open`.
    """

    def __init__(self, settings: EngineSettings, loaded_rank: LoadedRank, pool: PagePool) -> None:
        # It keeps parts of `loaded_rank` only, because the whole would keep the first draft in memory.
        target, self._target_cache = loaded_rank.models_and_caches[0]
        self._kernels = loaded_rank.kernels
        self._pool_size = loaded_rank.pool_size
        self._tokenizer = loaded_rank.tokenizer
        self._stats = loaded_rank.stats
        self._max_tokens = loaded_rank.max_tokens
        self._max_len = loaded_rank.info.max_model_len
        self._pool = pool
        self._kv_dtype = settings.kv_dtype
        self._evicting = settings.eviction is not None
        self._fixed_bytes = target.weight_bytes + self._target_cache.memory.numel() + (settings.host_bytes or 0)
        """The memory that no swap can free."""
        self.held_bytes = loaded_rank.weight_bytes - target.weight_bytes
        """The memory of the draft that is serving."""
        self._sources = DraftSources(self._fit)

    def open(self, choice: DraftChoice, store_location: str | None = None) -> ModelSource:
        """Downloads a draft, and makes every check that needs no weights."""
        return self._sources.open(choice, store_location)

    def _fit(self, source: ModelSource, quantization: DraftQuantization) -> None:
        fit_draft(source, self._tokenizer, self._kernels, quantization=quantization, evicting=self._evicting)
        backend = self._kernels.name.split()[0]
        obstacle = find_obstacle(backend, self._kernels.device, [source.config])
        if obstacle:
            raise StartupError(f"the {backend} back end cannot run it: {obstacle}")
        if not self._page_tokens(source):
            raise StartupError("its KV for a token is larger than the pool's pages allow; start a new engine with it")

    def fits_beside(self, source: ModelSource) -> bool:
        """Returns whether the new draft can load while the old one is still in memory. Raises if it never can."""
        needed_bytes = self._needed_bytes(source)
        left_bytes = self._free_bytes() + self.held_bytes
        if needed_bytes > left_bytes:
            raise StartupError(
                f"it needs {format_bytes(needed_bytes)} of memory, and {format_bytes(max(0, left_bytes))} is left"
            )
        return self._needed_bytes(source) + _MARGIN_BYTES <= self._free_bytes()

    def read(self, source: ModelSource) -> Callable[[], DraftModelProposer | None]:
        """Loads the weights, and returns a function to call between two steps, which makes the proposer.

        That function times the model, for which it needs a free page. It returns None while there is none.
        """
        gc.collect()  # Frees an old draft that was dropped to make room.
        dtype = self._target_cache.dtype
        with memory_errors():
            model = source.load(Weights(source.folder, dtype), self._kernels)
        cache = source.cache(
            self._target_cache.memory,
            dtype,
            self._kv_dtype,
            page_tokens=self._page_tokens(source),
            max_len=self._max_len,
        )

        def make_proposer() -> DraftModelProposer | None:
            if not self._pool.make_room(1):
                return None
            page = self._pool.take()
            try:
                with memory_errors():
                    runner = ModelRunner(model, self._kernels, cache, self._max_tokens, self._tokenizer.size, page)
            finally:
                self._pool.release(page)
            self.held_bytes = self._needed_bytes(source)
            return draft_model(self._kernels, runner, self._pool, self._stats)

        return make_proposer

    def _page_tokens(self, source: ModelSource) -> int:
        return self._pool_size.page_tokens(source.token_bytes(self._target_cache.dtype, self._kv_dtype))

    def _needed_bytes(self, source: ModelSource) -> int:
        """Returns the memory of the weights and, on a GPU, of the logits of the largest pass."""
        needed_bytes = source.weight_bytes(self._target_cache.dtype)
        if self._target_cache.memory.is_cuda:
            needed_bytes += torch.float32.itemsize * self._max_tokens * source.config.vocabulary
        return needed_bytes

    def _free_bytes(self) -> int:
        if self._target_cache.memory.is_cuda:
            return memory_profile.free_bytes(self._kernels.device)
        return host.memory_bytes() - self._fixed_bytes - self.held_bytes
