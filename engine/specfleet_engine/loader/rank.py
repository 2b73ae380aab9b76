"""Loads what one rank holds: weights and KV. Every check that needs no weights comes before they are read.

All ranks run this code, so their exchanges match.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from specfleet_api.generation import ModelInfo
from specfleet_api.settings import DraftQuantization, EngineSettings, KvDtype, StartupError
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.distributed.channel import RankGroup
from specfleet_engine.distributed.collectives import Collectives
from specfleet_engine.kernels.interface import Kernels, KvCache
from specfleet_engine.kv.budget import PoolSize, plan_host, plan_pool
from specfleet_engine.kv.eviction_policies import EVICTION_POLICIES
from specfleet_engine.kv.offload import HostTier
from specfleet_engine.loader import kv_quant_check, memory_profile
from specfleet_engine.loader.backend_selection import choose_device, choose_kernels, pass_tokens
from specfleet_engine.loader.head_source import Heads, HeadSource, open_head
from specfleet_engine.loader.model_settings import dtype_for, evictable, full_layers
from specfleet_engine.loader.rank_agreement import check_alike, check_same_weights, joint_fingerprint
from specfleet_engine.loader.source import Source, check_same_tokens, check_target, memory_errors, open_source, quantise
from specfleet_engine.models.hf_config import HeadFound
from specfleet_engine.models.llama import Llama
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from specfleet_engine.util.stats import Stats


@dataclass(frozen=True)
class LoadedRank:
    kernels: Kernels
    process_group: Collectives | None
    models_and_caches: list[tuple[Llama, KvCache]]
    """The target, then the draft if this rank has it."""
    tier: HostTier | None
    budget: PoolSize
    max_tokens: int
    weight_bytes: int
    stats: Stats
    info: ModelInfo
    tokenizer: Tokenizer
    eos_token_ids: frozenset[int]
    head: tuple[Heads, KvCache] | None = None
    """A trained head, in the draft's place."""


def load_rank(
    settings: EngineSettings,
    read: Callable[[Path, torch.dtype], Weights] = Weights,
    return_attention_scores: bool = False,
    rank_group: RankGroup | None = None,
    quantization: DraftQuantization | None = None,
) -> LoadedRank:
    """`quantization` is for a draft worker, whose only model takes the target's place."""
    device = choose_device(settings, rank_group.local_rank if rank_group else 0)
    if quantization is None:
        check_target(settings.model)
    target, draft, head = _open_models(settings, return_attention_scores)
    sources = [target, draft] if draft else [target]
    # A draft that cannot be sharded is the leader's alone.
    held = [source for source in sources if source.ranks > 1 or not (rank_group and rank_group.rank)]
    free_bytes = memory_profile.free_bytes(device) if device.type == "cuda" else None
    with memory_errors():
        configs = [source.config for source in sources] + ([head.config.layer] if head else [])
        kernels = choose_kernels(settings, device, configs)
    if draft:
        check_same_tokens(target.tokenizer, draft.tokenizer)
        draft.whole, draft.int8 = quantise(draft.whole, settings.draft_quantization, kernels.fast_int8)
    target.whole, target.int8 = quantise(target.whole, quantization or settings.quantization, kernels.fast_int8)
    dtype = dtype_for(settings, target.config)
    max_len, max_tokens = settings.max_model_len or target.config.max_positions, pass_tokens(settings, device)
    if max_len > target.config.max_positions:
        raise StartupError(f"the maximum model length is {max_len}, but the model has {target.config.max_positions}")
    target.full_layers = full_layers(settings, target.config)
    target.return_attention_scores = return_attention_scores or bool(
        settings.eviction and EVICTION_POLICIES[settings.eviction]().window != 0
    )
    weight_bytes = sum(source.config.weight_bytes(dtype, source.int8) for source in held)
    if head:
        head.quantise(settings.draft_quantization, kernels.fast_int8)
        weight_bytes += head.weight_bytes(dtype)
    token_bytes = _token_bytes(sources, head, dtype, settings.kv_dtype)
    budget = plan_pool(settings, device, weight_bytes, token_bytes, max_len, 0, free_bytes)
    page_tokens = budget.page_tokens(token_bytes[0])
    host = plan_host(settings, target.config, dtype, token_bytes[0], page_tokens)
    process_group = Collectives(settings, rank_group, device) if rank_group else None
    if rank_group:
        check_alike(rank_group, kernels, settings, sources)

    def caches(budget: PoolSize) -> Iterator[tuple[Llama, KvCache]]:
        memory = kernels.allocate(budget.pages * budget.page_bytes).view(budget.pages, budget.page_bytes)
        for model, source, size in zip(models, held, token_bytes, strict=False):
            sizes = budget.page_tokens(size), min(max_len, model.config.max_positions)
            yield (
                model,
                model.config.cache(
                    memory, dtype, *sizes, settings.kv_dtype, source.full_layers, source.return_attention_scores
                ),
            )

    def head_cache(memory: torch.Tensor) -> KvCache:
        assert head
        return head.config.layer.cache(memory, dtype, budget.page_tokens(token_bytes[1]), max_len, settings.kv_dtype)

    weights = [read(source.folder, dtype) for source in held]
    with memory_errors():
        models = [
            Llama(source.whole, opened, kernels, source.int8, process_group if source.ranks > 1 else None)
            for source, opened in zip(held, weights, strict=True)
        ]
        fingerprint = joint_fingerprint(weights[0], target.whole, rank_group)  # ranks wait here for the slowest disk
        if rank_group:
            check_same_weights(rank_group, models)
        _check_formats(settings, target, models[0], kernels, dtype, min(max_len, max_tokens))
        heads = head.attach(models[0], kernels, dtype, target.tokenizer.size, max_tokens) if head else None
        if free_bytes is not None and settings.kv_bytes is None:
            smaller = (
                (part, head_cache(kernels.allocate(budget.page_bytes).view(1, -1)), len(part.inputs))
                for part in (heads.parts if heads else ())
            )
            peak = memory_profile.profile_run(
                kernels, caches(PoolSize(1, budget.page_bytes)), max_tokens, free_bytes, smaller
            )
            working_bytes = max(0, peak - weight_bytes)
            budget = plan_pool(settings, device, weight_bytes, token_bytes, max_len, working_bytes, free_bytes)
        if rank_group:
            budget = PoolSize(min(rank_group.collect(budget.pages)), budget.page_bytes)
        models_and_caches, stats = list(caches(budget)), Stats(budget.pages, page_tokens)
        tier = HostTier(kernels, models_and_caches[0][1], *host, stats) if host else None
    info = ModelInfo(settings.model, max_len, fingerprint)
    eos_token_ids = frozenset(
        token for token in (*target.config.end_tokens, target.tokenizer.end_token) if token is not None
    )
    tokenizer, attached = target.tokenizer, (heads, head_cache(models_and_caches[0][1].memory)) if heads else None
    return LoadedRank(
        kernels,
        process_group,
        models_and_caches,
        tier,
        budget,
        max_tokens,
        weight_bytes,
        stats,
        info,
        tokenizer,
        eos_token_ids,
        attached,
    )


def _open_models(
    settings: EngineSettings, return_attention_scores: bool
) -> tuple[Source, Source | None, HeadSource | None]:
    target = open_source(settings.model, settings.revision)
    draft, head = _open_draft(settings, target, return_attention_scores)
    target.ranks = settings.tensor_parallel
    if return_attention_scores or settings.eviction:
        target.whole = evictable(settings, target.whole)
        if draft:
            draft.whole = draft.whole.within_window()
    if draft and target.ranks in draft.whole.splits:
        draft.ranks = target.ranks
    return target, draft, head


def _token_bytes(sources: list[Source], head: HeadSource | None, dtype: torch.dtype, kv_dtype: KvDtype) -> list[int]:
    """What a token takes of the target's pages, then of the draft's or the head's."""
    sizes = [source.config.token_bytes(dtype, kv_dtype, source.full_layers) for source in sources]
    if head:
        return [sizes[0] + head.config.state_bytes(dtype), head.config.layer.token_bytes(dtype, kv_dtype)]
    return sizes


def _open_draft(
    settings: EngineSettings, target: Source, return_attention_scores: bool
) -> tuple[Source | None, HeadSource | None]:
    try:
        return open_source(settings.draft, settings.draft_revision) if settings.draft else None, None
    except HeadFound as found:
        folder, kind = found.folder, found.kind
    return None, open_head(folder, kind, target.whole, settings, return_attention_scores)


def _check_formats(
    settings: EngineSettings, target: Source, model: Llama, kernels: Kernels, dtype: torch.dtype, most_tokens: int
) -> None:
    formats = [(settings.host_offload_dtype, frozenset[int]()), (settings.kv_dtype, target.full_layers)]
    for kind, layers in dict.fromkeys(formats):  # every rank in the same order
        if kind != KvDtype.AUTO:
            tokens = target.tokenizer.encode(kv_quant_check.TEXT)[: min(kv_quant_check.MOST_TOKENS, most_tokens)]
            nats = kv_quant_check.divergence(model, kernels, dtype, tokens, kind, layers)
            kv_quant_check.report(nats, kind, len(tokens), kv_quant_check.key_biases(model, layers))
