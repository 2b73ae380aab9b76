"""Loads other draft models on one rank of an engine that is already serving."""

import gc
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch

from specfleet_api.settings import Backend, DraftQuantization, EngineSettings, StartupError
from specfleet_api.util.heap import trim_heap
from specfleet_api.util.quantity import format_bytes
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.interface import KvCache
from specfleet_engine.kernels.kv_layout import KvLayout
from specfleet_engine.loader import memory_profile
from specfleet_engine.loader.backend_selection import find_obstacle
from specfleet_engine.loader.draft import check_draft_model, fit_draft, shard_draft
from specfleet_engine.loader.draft_sources import DraftSources
from specfleet_engine.loader.kv_caches import source_layout, view_pool
from specfleet_engine.loader.rank import LoadedRank
from specfleet_engine.loader.source import ModelSource, memory_errors
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.llama import Llama
from specfleet_engine.util import host

FIRST_DRAFT = 1
"""The number of the draft that an engine starts with. The target is 0, and later drafts count upwards."""
_MARGIN_BYTES = 1 << 30
"""Kept free for the process itself on a CPU, for graphs on a GPU, and for the tensors that are being packed."""

DraftShape = tuple[ModelConfig, bool]


class DraftShard(NamedTuple):
    """What one rank holds of a draft. Without tensor parallelism, that is all of it."""

    model: Llama
    cache: KvCache
    size_bytes: int


def shape_of(source: ModelSource) -> DraftShape:
    """Returns a value that is equal for drafts that differ only in their weights, and so run equally fast."""
    # A tuned copy may be saved in another dtype or with its head apart, and is loaded into the same form.
    return replace(source.config, dtype=torch.float32, tied=False, end_tokens=()), source.int8


class DraftShards:
    """Fits draft models into one rank's memory and KV pool, and holds them by their numbers.

    Its methods raise `StartupError`. Any thread may call them, but only one at a time.
    """

    def __init__(self, settings: EngineSettings, loaded_rank: LoadedRank) -> None:
        # It keeps parts of `loaded_rank` only, because the whole would keep the first draft in memory.
        target, self._target_cache = loaded_rank.models_and_caches[0]
        self._settings = settings
        self._kernels = loaded_rank.kernels
        self._backend = loaded_rank.kernels.name.split()[0]
        self._process_group = loaded_rank.process_group
        self._pool_size = loaded_rank.pool_size
        self._tokenizer = loaded_rank.tokenizer
        self._max_tokens = loaded_rank.max_tokens
        self._max_len = loaded_rank.info.max_model_len
        tier_bytes = (settings.host_bytes or 0) // settings.local_ranks
        self.fixed_bytes = target.weight_bytes + self._target_cache.memory.numel() + tier_bytes
        """The memory that no swap can free."""
        self.sources = DraftSources(self._check, self._fit)
        self.loaded: dict[int, DraftShard] = {}
        self._caches: dict[DraftShape, KvCache] = {}
        """Drafts of one shape share a view of the pool, since a back end may keep each view that it has seen."""
        self._compiled_shapes: set[DraftShape] = set()

        source = loaded_rank.draft_source
        if source and settings.draft_choice:
            self.sources.remember(settings.draft_choice, source)
            for model, cache in loaded_rank.models_and_caches[1:]:
                self.loaded[FIRST_DRAFT] = DraftShard(model, cache, self._needed_bytes(source))
                self._caches[shape_of(source)] = cache
                self._compiled_shapes.add(shape_of(source))

    @property
    def held_bytes(self) -> int:
        """The memory of the drafts that are loaded."""
        return sum(shard.size_bytes for shard in list(self.loaded.values()))  # steps ask while a swap loads

    def fits_beside(self, source: ModelSource) -> bool:
        """Returns whether a draft can load while the others stay in memory. Raises if it cannot even without them."""
        needed_bytes = self._needed_bytes(source)
        free_bytes = self._free_bytes()
        left_bytes = free_bytes + self.held_bytes
        if needed_bytes > left_bytes:
            raise StartupError(
                f"it needs {format_bytes(needed_bytes)} of memory, and {format_bytes(max(0, left_bytes))} is left"
            )
        return needed_bytes + _MARGIN_BYTES <= free_bytes

    def load(self, number: int, source: ModelSource) -> DraftShard:
        """Reads this rank's weights, and compiles their kernels.

        It runs no pass and makes no collective call, so the ranks may serve meanwhile.
        """
        dtype = self._target_cache.dtype
        shape = shape_of(source)
        with self._on_own_device(), memory_errors():
            model = source.load(Weights(source.folder, dtype), self._kernels, self._process_group)
            if shape not in self._caches:
                self._caches[shape] = view_pool(
                    source,
                    self._target_cache.memory,
                    dtype,
                    self._settings.kv_dtype,
                    layout=self._layout(source),
                    max_len=self._max_len,
                )
            if shape not in self._compiled_shapes:
                self._precompile(model, self._caches[shape])
                self._compiled_shapes.add(shape)
        self.loaded[number] = DraftShard(model, self._caches[shape], self._needed_bytes(source))
        return self.loaded[number]

    def keep_only(self, numbers: Collection[int]) -> None:
        """Frees every other draft, to which nothing else may refer any more."""
        self.loaded = {number: shard for number, shard in self.loaded.items() if number in numbers}
        with self._on_own_device():
            gc.collect()
        trim_heap()

    def _check(self, quantization: DraftQuantization, draft: ModelConfig) -> None:
        check_draft_model(draft, self._target_cache.dtype, quantization)

    def _fit(self, source: ModelSource, quantization: DraftQuantization) -> None:
        """Makes the other checks that need no weights, and sets how the draft will be loaded."""
        shard_draft(source, self._settings.tensor_parallel)
        evicting = self._settings.eviction is not None
        fit_draft(
            source, self._tokenizer, self._kernels, quantization=quantization, max_len=self._max_len, evicting=evicting
        )
        with self._on_own_device():
            obstacle = find_obstacle(self._backend, self._kernels.device, [source.config])
        if obstacle:
            raise StartupError(f"the {self._backend} back end cannot run it: {obstacle}")
        if not self._pool_size.page_tokens(self._layout(source).token_bytes):
            raise StartupError("its KV for a token is larger than the pool's pages allow; start a new engine with it")

    def _precompile(self, model: Llama, cache: KvCache) -> None:
        """Has Triton compile on this thread what the model's first passes would otherwise compile between two steps."""
        if not (cache.memory.is_cuda and self._backend == Backend.CUDA):
            return
        from specfleet_engine.kernels.cuda.backend import CudaKernels  # A CPU host need not have Triton.
        from specfleet_engine.loader.precompile import precompile

        assert isinstance(self._kernels, CudaKernels)
        precompile(self._kernels, model, cache, max_tokens=self._max_tokens, vocabulary=self._tokenizer.size)

    def _on_own_device(self) -> AbstractContextManager[object]:
        """A new thread's current GPU is the first, whichever the rank uses."""
        memory = self._target_cache.memory
        return torch.cuda.device(memory.device) if memory.is_cuda else nullcontext()

    def _layout(self, source: ModelSource) -> KvLayout:
        return source_layout(source, self._target_cache.dtype, self._settings.kv_dtype, max_len=self._max_len)

    def _needed_bytes(self, source: ModelSource) -> int:
        """Returns the memory of the weights and, on a GPU, of the logits of the largest pass."""
        needed_bytes = source.weight_bytes(self._target_cache.dtype)
        if self._target_cache.memory.is_cuda:
            logits = source.config.logits
            gathered_logits = 2 * source.ranks * logits if source.ranks > 1 else 0
            scored_rows = min(self._max_tokens, self._kernels.max_scored_rows)
            needed_bytes += torch.float32.itemsize * scored_rows * (logits + gathered_logits)
        return needed_bytes

    def _free_bytes(self) -> int:
        if self._target_cache.memory.is_cuda:
            with self._on_own_device():
                return memory_profile.free_bytes(self._kernels.device)
        return host.memory_bytes() // self._settings.local_ranks - self.fixed_bytes - self.held_bytes
