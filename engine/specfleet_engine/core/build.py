"""Builds an engine from its settings."""

import logging
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import torch

from specfleet_api.settings import EngineSettings
from specfleet_api.util.quantity import format_bytes
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.core.adapter_library import AdapterLibrary
from specfleet_engine.core.engine import Engine
from specfleet_engine.core.input_processor import InputProcessor
from specfleet_engine.core.overlap import Overlap
from specfleet_engine.core.step_metrics import StepMetrics
from specfleet_engine.core.verifier import Verifier
from specfleet_engine.executor.adapter_ranks import AdapterRanks
from specfleet_engine.executor.leader import Leader
from specfleet_engine.executor.mirror import mirror_tier, mirrored
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.host.library import host
from specfleet_engine.kernels.interface import ModelBackend
from specfleet_engine.kv.eviction_policies import EVICTION_POLICIES
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.loader.backend_selection import MakeKernels, choose_kernels
from specfleet_engine.loader.peft_adapter import fetch_adapter
from specfleet_engine.loader.rank import LoadedRank, load_rank
from specfleet_engine.loader.source import memory_errors
from specfleet_engine.scheduling.adapter_slots import AdapterSlots
from specfleet_engine.scheduling.compaction import KvBudget
from specfleet_engine.scheduling.evictor import Evictor
from specfleet_engine.scheduling.policy import FairPolicy
from specfleet_engine.scheduling.scheduler import Scheduler
from specfleet_engine.scheduling.sequence_errors import SequenceErrors
from specfleet_engine.scheduling.step_limit import StepLimit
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
    make_kernels: MakeKernels = choose_kernels,
    clock: Callable[[], float] = time.perf_counter,
    host_timer: Callable[[], float] = time.thread_time,
) -> Engine:
    """Loads the models, and assembles an engine around them.

    `read` opens a model's weights, and `make_kernels` gives the back end. `return_attention_scores` prepares for
    eviction by attention, even if the settings ask for none. `clock` times the steps, and `host_timer` each caller's
    grammars and log probabilities. With tensor parallelism and no `leader`, this starts the other ranks, which end
    when the engine is garbage collected.
    """
    host()  # It raises if it is missing, before the models are loaded.
    if settings.tensor_parallel > 1 and (read, make_kernels, return_attention_scores) != (
        Weights,
        choose_kernels,
        False,
    ):
        raise ValueError(
            "the other ranks load from the settings alone,"
            " so they cannot follow `read`, `make_kernels` or `return_attention_scores`"
        )
    if settings.tensor_parallel == 1 or leader:
        # The adapters are small, so a wrong one is found before the target downloads.
        adapters = {choice.name: fetch_adapter(choice) for choice in settings.adapters}
        rank = load_rank(settings, read, return_attention_scores, leader, make_kernels=make_kernels)
        engine = _assemble(settings, rank, leader, clock=clock, host_timer=host_timer)
        for name, files in adapters.items():
            engine.adapters.offer(name, engine.adapters.read(files))
        return engine
    leader = Leader(settings)
    try:
        engine = load_engine(settings, leader=leader, clock=clock, host_timer=host_timer)
    except BaseException:
        leader.close()
        raise
    weakref.finalize(engine, leader.close)
    return engine


def _assemble(
    settings: EngineSettings,
    rank: LoadedRank,
    leader: Leader | None,
    *,
    clock: Callable[[], float],
    host_timer: Callable[[], float],
) -> Engine:
    if leader and rank.tier:
        mirror_tier(rank.tier, leader)
    runners = _make_runners(rank, leader)
    _log_sizes(settings, rank)
    target = runners[0]
    pool = PagePool(rank.pool_size.pages, rank.tier)

    draft = None
    hidden_states = None
    if rank.head:
        with memory_errors():
            draft, hidden_states = head_draft(rank, pool)
    elif settings.draft:
        draft = draft_model(rank.kernels, runners[1], pool, rank.stats)

    errors = SequenceErrors()
    places = min(settings.max_sequences, target.max_tokens)
    step_limit = StepLimit(target.costs, target.prefill_tokens, clock)
    policy = FairPolicy(places=places, pages=pool.pages, step_limit=step_limit, timer=host_timer, clock=clock)
    overlap = Overlap(rank.kernels.asynchronous)
    speculator = Speculator(target.costs, draft, max_k=settings.max_k, errors=errors, clock=clock, defer=overlap.defer)
    scheduler = Scheduler(pool, target, policy, stats=rank.stats, errors=errors, clock=clock)
    adapter_ranks = AdapterRanks(rank.models_and_caches[0][0], leader) if settings.slots else None
    draft_loader = None if rank.head else DraftLoader(settings, rank, pool, first=draft, leader=leader)
    engine = Engine(
        info=rank.info,
        tokenizer=rank.tokenizer,
        input_processor=InputProcessor(rank.info, rank.tokenizer, rank.eos_token_ids, settings.prefix_caching),
        pool=pool,
        scheduler=scheduler,
        speculator=speculator,
        verifier=Verifier(target, hidden_states, overlap, cheap_top_k=rank.kernels.cheap_top_k),
        metrics=StepMetrics(rank.stats, pool, speculator, target.costs, draft_kv_share=_kv_share(rank, draft_loader)),
        overlap=overlap,
        draft_loader=draft_loader,
        adapters=AdapterLibrary(rank.info, adapter_ranks),
        adapter_slots=AdapterSlots(scheduler, adapter_ranks, rank.stats),
    )
    if settings.eviction:
        kv_budget = KvBudget(settings.kv_budget, settings.kv_ratio or 0)
        engine.set_evictor(Evictor(target, EVICTION_POLICIES[settings.eviction], kv_budget, rank.stats))
    engine.set_policy(settings.policy)
    return engine


def _kv_share(rank: LoadedRank, draft_loader: DraftLoader | None) -> Callable[[], float | None]:
    """Gives 1 - the tokens that the pool holds / those that it could hold with the draft's memory.

    A draft's own KV lies in free pages, and takes no room. A head's hidden states do.
    """
    pool_bytes = rank.pool_size.pages * rank.pool_size.page_bytes
    layout = rank.models_and_caches[0][1].layout
    kv_bytes = pool_bytes * (1 - layout.state_bytes / (layout.token_bytes * len(layout.groups)))
    head_bytes = rank.head_bytes

    def share() -> float | None:
        draft_bytes = draft_loader.shards.held_bytes if draft_loader else head_bytes
        return 1 - kv_bytes / (pool_bytes + draft_bytes) if draft_bytes else None

    return share


def _make_runners(rank: LoadedRank, leader: Leader | None) -> list[ModelRunner]:
    """A runner for the target, then one for the draft model if there is one."""
    runners = []
    with memory_errors():
        for number, (model, cache) in enumerate(rank.models_and_caches):
            backend: ModelBackend = rank.kernels
            if leader and rank.process_group and model.config.ranks > 1:
                backend = mirrored(rank.kernels, rank.process_group, leader, number)
            runners.append(ModelRunner(model, backend, cache, rank.max_tokens, rank.tokenizer.size))
    return runners


def _log_sizes(settings: EngineSettings, rank: LoadedRank) -> None:
    log.info(
        "Loaded %s of weights on the %s back end%s. The KV pool of %s holds %d tokens.",
        format_bytes(rank.weight_bytes),
        rank.kernels.name,
        f", as the first of {settings.tensor_parallel} ranks" if settings.tensor_parallel > 1 else "",
        format_bytes(rank.pool_size.pages * rank.pool_size.page_bytes),
        rank.stats.kv_tokens,
    )
