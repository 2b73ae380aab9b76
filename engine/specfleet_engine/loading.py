"""Builds an engine from its settings."""

import logging
import weakref
from collections.abc import Callable
from pathlib import Path

import torch

from specfleet_api.quantity import format_bytes
from specfleet_api.settings import EngineSettings
from specfleet_engine.draft_loader import DraftLoader
from specfleet_engine.drafts import draft_model, head_draft
from specfleet_engine.engine import Engine
from specfleet_engine.kernels.interface import Stepping
from specfleet_engine.kv.compaction import Allowance
from specfleet_engine.kv.eviction import Evictor
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.kv.rules import RULES
from specfleet_engine.models.checkpoint import Weights
from specfleet_engine.models.source import memory_errors
from specfleet_engine.parallel.leader import Leader
from specfleet_engine.parallel.mirror import mirrored
from specfleet_engine.resident import Resident, load_resident
from specfleet_engine.runner import Runner
from specfleet_engine.speculation.speculator import Speculator
from specfleet_engine.target import Target

log = logging.getLogger(__name__)


def load_engine(
    settings: EngineSettings,
    read: Callable[[Path, torch.dtype], Weights] = Weights,
    *,
    tallied: bool = False,
    leader: Leader | None = None,
) -> Engine:
    """`read` opens a model's weights. `tallied` prepares for eviction by attention, whatever the settings ask for.

    With tensor parallelism and no `leader`, it starts the other ranks, and they end when the engine is collected.
    """
    if settings.tensor_parallel > 1 and (read is not Weights or tallied):
        raise ValueError("the other ranks load from the settings alone, so they cannot follow `read` or `tallied`")
    if settings.tensor_parallel == 1 or leader:
        return _assemble(settings, load_resident(settings, read, tallied, leader), leader)
    leader = Leader(settings)
    try:
        engine = load_engine(settings, leader=leader)
    except BaseException:
        leader.close()
        raise
    weakref.finalize(engine, leader.close)
    return engine


def _assemble(settings: EngineSettings, resident: Resident, leader: Leader | None) -> Engine:
    kernels, budget, stats, codec = resident.kernels, resident.budget, resident.stats, resident.codec
    sharded: Stepping = mirrored(resident, leader) if leader else kernels
    with memory_errors():
        runners = [
            Runner(model, sharded if model.config.ranks > 1 else kernels, cache, resident.max_tokens, codec.size)
            for model, cache in resident.views
        ]
    log.info(
        "Loaded %s of weights on the %s back end%s. The KV pool of %s holds %d tokens.",
        format_bytes(resident.weight_bytes),
        *(kernels.name, f", as the first of {settings.tensor_parallel} ranks" if leader else ""),
        *(format_bytes(budget.pages * budget.page_bytes), budget.pages * stats.kv_page_tokens),
    )
    pool, target, proposer, states = PagePool(budget.pages, resident.tier), runners[0], None, None
    if resident.head:
        with memory_errors():
            proposer, states = head_draft(resident, pool)
    elif settings.draft:
        proposer = draft_model(kernels, runners[1], pool, stats)
    speculator = Speculator(target.costs, proposer)
    allowance = Allowance(settings.kv_budget, settings.kv_ratio or 0)
    evictor = Evictor(target, RULES[settings.eviction], allowance, stats) if settings.eviction else None
    scorer = Target(target, evictor, states)
    engine = Engine(settings, resident.info, codec, resident.ends, pool, scorer, speculator, stats)
    engine.drafts = None if leader or resident.head else DraftLoader(settings, resident, pool)
    return engine
