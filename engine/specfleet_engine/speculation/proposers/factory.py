"""Makes the proposer for a loaded draft model or trained head."""

from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.interface import DeviceDrafter, Kernels
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.loader.rank import LoadedRank
from specfleet_engine.models.dflash import DFlash
from specfleet_engine.models.medusa import MedusaHead
from specfleet_engine.speculation.proposers.dflash import DFlashProposer
from specfleet_engine.speculation.proposers.dflash_passes import BlockRunner
from specfleet_engine.speculation.proposers.draft_model import DraftModelProposer
from specfleet_engine.speculation.proposers.draft_model_gpu import GpuDraftProposer
from specfleet_engine.speculation.proposers.eagle import EagleProposer
from specfleet_engine.speculation.proposers.head import HeadRunner
from specfleet_engine.speculation.proposers.hidden_states import HiddenStates, PagedStates, RecentStates
from specfleet_engine.speculation.proposers.medusa import MedusaProposer
from specfleet_engine.speculation.proposers.probe import PROBE_TOKENS
from specfleet_engine.util.stats import Stats


def draft_model(kernels: Kernels, runner: ModelRunner, pool: PagePool, stats: Stats) -> DraftModelProposer:
    """The proposer that suits the back end."""
    if isinstance(kernels, DeviceDrafter):
        return GpuDraftProposer(runner, pool, stats)
    return DraftModelProposer(runner, pool, stats)


def head_draft(rank: LoadedRank, pool: PagePool) -> tuple[DraftModelProposer, HiddenStates]:
    """The proposer for the rank's trained head, and the store in which the target must save its hidden states."""
    assert rank.head
    (tap, heads), head_cache = rank.head
    vocabulary = rank.tokenizer.size
    first = heads[0]
    if isinstance(first, MedusaHead):
        runners = [HeadRunner(head, rank.kernels, head_cache, vocabulary) for head in heads]
        recent = RecentStates(tap.states, max_states=PROBE_TOKENS + 1)
        return MedusaProposer(runners, recent, pool, rank.stats), recent
    _, target_cache = rank.models_and_caches[0]
    paged = PagedStates(tap.states, target_cache)
    if isinstance(first, DFlash):
        return DFlashProposer(BlockRunner(first, rank.kernels, head_cache, vocabulary), paged, pool, rank.stats), paged
    runner = HeadRunner(first, rank.kernels, head_cache, vocabulary)
    return EagleProposer(runner, first.outputs, paged, pool=pool, stats=rank.stats), paged
