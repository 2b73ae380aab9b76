"""Makes the proposer for a draft model or a trained head."""

from specfleet_engine.kernels.interface import Grower, Kernels
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.models.eagle import Eagle
from specfleet_engine.resident import Resident
from specfleet_engine.runner import Runner
from specfleet_engine.speculation.beam import BeamDraft
from specfleet_engine.speculation.draft_model import DraftModel
from specfleet_engine.speculation.eagle_draft import EagleDraft
from specfleet_engine.speculation.medusa_draft import MedusaDraft
from specfleet_engine.speculation.probe import BURST_TRIALS
from specfleet_engine.speculation.states import PagedStates, RecentStates, States
from specfleet_engine.stats import Stats


def draft_model(kernels: Kernels, runner: Runner, pool: PagePool, stats: Stats) -> DraftModel:
    return (BeamDraft if isinstance(kernels, Grower) else DraftModel)(runner, pool, stats)


def head_draft(resident: Resident, pool: PagePool) -> tuple[DraftModel, States]:
    """The proposer, and where the target must leave its hidden states."""
    assert resident.head
    (tap, parts), cache = resident.head
    rest = resident.kernels, cache, resident.codec.size, pool, resident.stats
    if isinstance(parts[0], Eagle):
        paged = PagedStates(tap.states, resident.views[0][1])
        return EagleDraft(parts[0], paged, *rest), paged
    recent = RecentStates(tap.states, BURST_TRIALS + 1)
    return MedusaDraft(parts, recent, *rest), recent
