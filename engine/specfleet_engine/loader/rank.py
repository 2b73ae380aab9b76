"""Loads what one rank holds: its weights and its KV cache.

Every check that needs no weights comes before they are read. All ranks run this code, so their collective calls match.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from specfleet_api.generation import ModelInfo
from specfleet_api.settings import DraftQuantization, EngineSettings
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.distributed.channel import RankGroup
from specfleet_engine.distributed.collectives import Collectives
from specfleet_engine.kernels.interface import Kernels, KvCache
from specfleet_engine.kv.budget import PoolSize
from specfleet_engine.kv.offload import HostTier
from specfleet_engine.loader import memory_profile
from specfleet_engine.loader.backend_selection import MakeKernels, choose_kernels
from specfleet_engine.loader.head_source import Heads
from specfleet_engine.loader.kv_caches import pool_stats, view_pool
from specfleet_engine.loader.kv_quant_check import check_kv_formats
from specfleet_engine.loader.memory_plan import MemoryPlan, plan_memory
from specfleet_engine.loader.opened_models import OpenedModels, open_models
from specfleet_engine.loader.rank_agreement import check_same_configs, check_same_weights, joint_fingerprint
from specfleet_engine.loader.source import ModelSource, memory_errors
from specfleet_engine.models.kv_sizes import kv_cache
from specfleet_engine.models.llama import Llama
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from specfleet_engine.util.stats import Stats


@dataclass(frozen=True)
class LoadedRank:
    """Everything that one tensor-parallel rank keeps in memory. An engine without parallelism is a single rank."""

    kernels: Kernels
    process_group: Collectives | None
    models_and_caches: list[tuple[Llama, KvCache]]
    """The target, then the draft if this rank has it. The caches are views of the same memory."""
    tier: HostTier | None
    pool_size: PoolSize
    max_tokens: int
    """The most tokens in one forward pass."""
    weight_bytes: int
    stats: Stats
    info: ModelInfo
    tokenizer: Tokenizer
    eos_token_ids: frozenset[int]
    head: tuple[Heads, KvCache] | None = None
    """A trained head, in the draft's place. Only the leader has it."""
    head_bytes: int = 0
    """Its part of `weight_bytes`."""
    draft_source: ModelSource | None = None
    """Where the draft model came from, even if this rank holds none of it."""


def load_rank(
    settings: EngineSettings,
    read: Callable[[Path, torch.dtype], Weights] = Weights,
    return_attention_scores: bool = False,
    rank_group: RankGroup | None = None,
    quantization: DraftQuantization | None = None,
    *,
    make_kernels: MakeKernels = choose_kernels,
) -> LoadedRank:
    """Opens the models, plans their memory, and loads them. Raises `StartupError` for what cannot work.

    `read` opens a model's weights. `return_attention_scores` prepares for eviction by attention.
    `quantization` is given by a draft worker, whose only model takes the target's place.
    """
    opened = open_models(settings, return_attention_scores, rank_group, quantization, make_kernels)
    plan = plan_memory(settings, opened)
    return _load(settings, opened, plan, read=read, rank_group=rank_group)


def _load(
    settings: EngineSettings,
    opened: OpenedModels,
    plan: MemoryPlan,
    *,
    read: Callable[[Path, torch.dtype], Weights],
    rank_group: RankGroup | None,
) -> LoadedRank:
    """Reads the weights, checks them, and allocates the KV pool."""
    kernels = opened.kernels
    target = opened.target
    process_group = None
    if rank_group:
        process_group = Collectives(settings, rank_group, opened.device)
        check_same_configs(rank_group, settings, opened)

    weights = [read(source.folder, opened.dtype) for source in opened.local_sources]
    with memory_errors():
        models = [
            source.load(source_weights, kernels, process_group)
            for source, source_weights in zip(opened.local_sources, weights, strict=True)
        ]
        if settings.slots:
            models[0].enable_lora(settings.slots, settings.max_adapter_rank)
        # The ranks wait here for the slowest disk.
        fingerprint = joint_fingerprint(weights[0], target.full_config, rank_group)
        logits_fingerprint = joint_fingerprint(weights[0], replace(target.full_config, end_tokens=()), rank_group)
        if rank_group:
            check_same_weights(rank_group, models)
        check_kv_formats(settings, opened, models[0])
        heads = None
        if opened.head and opened.head.is_local:
            heads = opened.head.attach(models[0], target, kernels, opened.dtype, max_tokens=opened.max_tokens)

        if opened.free_gpu_bytes is not None and settings.kv_bytes is None:
            # The pool takes what the passes leave of the GPU, which only a run can show.
            peak_bytes = _profile(opened, plan, models, heads)
            plan = plan.with_working_memory(settings, opened, max(0, peak_bytes - plan.weight_bytes))
        pool_size = plan.pool_size
        if rank_group:
            pool_size = PoolSize(min(rank_group.all_gather_object(pool_size.pages)), pool_size.page_bytes)
        models_and_caches = list(_allocate_caches(opened, plan, models, pool_size.pages))
        target_cache = models_and_caches[0][1]
        stats = pool_stats(target_cache)
        tier = HostTier(kernels, target_cache, plan.host_tier, stats) if plan.host_tier else None

    eos_token_ids = (*target.config.end_tokens, target.tokenizer.eos_token_id)
    return LoadedRank(
        kernels=kernels,
        process_group=process_group,
        models_and_caches=models_and_caches,
        tier=tier,
        pool_size=pool_size,
        max_tokens=opened.max_tokens,
        weight_bytes=plan.weight_bytes,
        stats=stats,
        info=ModelInfo(settings.name, opened.max_len, fingerprint, logits_fingerprint=logits_fingerprint),
        tokenizer=target.tokenizer,
        eos_token_ids=frozenset(token for token in eos_token_ids if token is not None),
        head=(heads, _head_cache(opened, plan, target_cache.memory)) if heads else None,
        head_bytes=opened.head.weight_bytes(opened.dtype) if opened.head else 0,
        draft_source=opened.sources[1] if len(opened.sources) > 1 else None,
    )


def _profile(opened: OpenedModels, plan: MemoryPlan, models: list[Llama], heads: Heads | None) -> int:
    """Returns the peak of GPU memory while each model runs its largest pass over a cache of one page."""
    assert opened.free_gpu_bytes is not None

    def passes() -> Iterator[memory_profile.LargestPass]:
        for model, cache in _allocate_caches(opened, plan, models, pages=1):
            yield model, cache, opened.max_tokens
        if heads:
            for forward in heads.forwards:
                yield forward, _head_cache(opened, plan, _allocate_pages(opened, plan, pages=1)), heads.max_rows

    return memory_profile.profile_run(opened.kernels, passes(), opened.free_gpu_bytes)


def _allocate_pages(opened: OpenedModels, plan: MemoryPlan, pages: int) -> torch.Tensor:
    page_bytes = plan.pool_size.page_bytes
    return opened.kernels.allocate(pages * page_bytes).view(pages, page_bytes)


def _allocate_caches(
    opened: OpenedModels, plan: MemoryPlan, models: list[Llama], pages: int
) -> Iterator[tuple[Llama, KvCache]]:
    """Allocates one pool, and yields each model with its view of it."""
    memory = _allocate_pages(opened, plan, pages)
    for model, source, layout in zip(models, opened.local_sources, plan.layouts, strict=False):
        yield model, view_pool(source, memory, opened.dtype, opened.kv_dtype, layout=layout, max_len=opened.max_len)


def _head_cache(opened: OpenedModels, plan: MemoryPlan, memory: torch.Tensor) -> KvCache:
    assert opened.head
    page_tokens = plan.pool_size.page_tokens(plan.layouts[1].token_bytes)
    return kv_cache(
        opened.head.config.layer, memory, opened.dtype, page_tokens, opened.max_len, kv_dtype=opened.kv_dtype
    )
