"""Makes the proposer for a draft model or a trained head."""

from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.interface import DeviceDrafter, Kernels
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.loader.rank import LoadedRank
from specfleet_engine.models.eagle import Eagle
from specfleet_engine.speculation.proposers.draft_model import DraftModelProposer
from specfleet_engine.speculation.proposers.draft_model_gpu import GpuDraftProposer
from specfleet_engine.speculation.proposers.eagle import EagleProposer
from specfleet_engine.speculation.proposers.hidden_states import HiddenStates, PagedStates, RecentStates
from specfleet_engine.speculation.proposers.medusa import MedusaProposer
from specfleet_engine.speculation.proposers.probe import BURST_TRIALS
from specfleet_engine.util.stats import Stats


def draft_model(kernels: Kernels, runner: ModelRunner, pool: PagePool, stats: Stats) -> DraftModelProposer:
    return (GpuDraftProposer if isinstance(kernels, DeviceDrafter) else DraftModelProposer)(runner, pool, stats)


def head_draft(loaded_rank: LoadedRank, pool: PagePool) -> tuple[DraftModelProposer, HiddenStates]:
    """The proposer, and where the target must leave its hidden states."""
    assert loaded_rank.head
    (tap, parts), cache = loaded_rank.head
    rest = loaded_rank.kernels, cache, loaded_rank.tokenizer.size, pool, loaded_rank.stats
    if isinstance(parts[0], Eagle):
        paged = PagedStates(tap.states, loaded_rank.models_and_caches[0][1])
        return EagleProposer(parts[0], paged, *rest), paged
    recent = RecentStates(tap.states, BURST_TRIALS + 1)
    return MedusaProposer(parts, recent, *rest), recent
