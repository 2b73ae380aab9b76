"""Builds an engine from its settings."""

import logging
import weakref
from collections.abc import Callable
from pathlib import Path

import torch

from specfleet_api.settings import EngineSettings
from specfleet_api.util.quantity import format_bytes
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.core.engine import Engine
from specfleet_engine.core.verifier import Verifier
from specfleet_engine.executor.leader import Leader
from specfleet_engine.executor.mirror import mirrored
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.interface import ModelBackend
from specfleet_engine.kv.eviction_policies import EVICTION_POLICIES
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.loader.rank import LoadedRank, load_rank
from specfleet_engine.loader.source import memory_errors
from specfleet_engine.scheduling.compaction import KvBudget
from specfleet_engine.scheduling.evictor import Evictor
from specfleet_engine.speculation.draft_loader import DraftLoader
from specfleet_engine.speculation.proposers.factory import draft_model, head_draft
from specfleet_engine.speculation.speculator import Speculator

log = logging.getLogger(__name__)


def load_engine(
    settings: EngineSettings,
    read: Callable[[Path, torch.dtype], Weights] = Weights,
    *,
    return_attention_scores: bool = False,
    leader: Leader | None = None,
) -> Engine:
    """`read` opens a model's weights. `return_attention_scores` prepares for eviction by attention.

    With tensor parallelism and no `leader`, it starts the other ranks, and they end when the engine is collected.
    """
    if settings.tensor_parallel > 1 and (read is not Weights or return_attention_scores):
        raise ValueError(
            "the other ranks load from the settings alone, so they cannot follow `read` or `return_attention_scores`"
        )
    if settings.tensor_parallel == 1 or leader:
        return _assemble(settings, load_rank(settings, read, return_attention_scores, leader), leader)
    leader = Leader(settings)
    try:
        engine = load_engine(settings, leader=leader)
    except BaseException:
        leader.close()
        raise
    weakref.finalize(engine, leader.close)
    return engine


def _assemble(settings: EngineSettings, loaded_rank: LoadedRank, leader: Leader | None) -> Engine:
    kernels, budget, stats, tokenizer = (
        loaded_rank.kernels,
        loaded_rank.budget,
        loaded_rank.stats,
        loaded_rank.tokenizer,
    )
    sharded: ModelBackend = mirrored(loaded_rank, leader) if leader else kernels
    with memory_errors():
        runners = [
            ModelRunner(
                model, sharded if model.config.ranks > 1 else kernels, cache, loaded_rank.max_tokens, tokenizer.size
            )
            for model, cache in loaded_rank.models_and_caches
        ]
    log.info(
        "Loaded %s of weights on the %s back end%s. The KV pool of %s holds %d tokens.",
        format_bytes(loaded_rank.weight_bytes),
        *(kernels.name, f", as the first of {settings.tensor_parallel} ranks" if leader else ""),
        *(format_bytes(budget.pages * budget.page_bytes), budget.pages * stats.kv_page_tokens),
    )
    pool, target, proposer, states = PagePool(budget.pages, loaded_rank.tier), runners[0], None, None
    if loaded_rank.head:
        with memory_errors():
            proposer, states = head_draft(loaded_rank, pool)
    elif settings.draft:
        proposer = draft_model(kernels, runners[1], pool, stats)
    speculator = Speculator(target.costs, proposer)
    kv_budget = KvBudget(settings.kv_budget, settings.kv_ratio or 0)
    evictor = Evictor(target, EVICTION_POLICIES[settings.eviction], kv_budget, stats) if settings.eviction else None
    scorer = Verifier(target, evictor, states)
    engine = Engine(settings, loaded_rank.info, tokenizer, loaded_rank.eos_token_ids, pool, scorer, speculator, stats)
    engine.drafts = None if leader or loaded_rank.head else DraftLoader(settings, loaded_rank, pool)
    return engine
