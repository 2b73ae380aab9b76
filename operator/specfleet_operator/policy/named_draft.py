"""Puts a draft that the spec names on trial before it takes over. It takes over whatever the verdict is."""

from specfleet_api.resource import Control, Spec, SpeculationMode
from specfleet_api.settings import DraftChoice
from specfleet_operator.kube.manifests import digest
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.draft_swap import target_key
from specfleet_operator.policy.learning_state import Purpose, Trial
from specfleet_operator.policy.state import Change, PolicyState
from specfleet_operator.policy.trial import advance, has_traffic
from specfleet_operator.runtimes.base import Capability
from specfleet_operator.runtimes.registry import RUNTIMES


def follow(spec: Spec, observed: Observation, state: PolicyState, now: float) -> tuple[PolicyState, Change | None]:
    """Starts, runs and ends that trial. Call it before the state records the spec's models."""
    can_try = (
        spec.control is Control.ACTIVE
        and spec.speculation.mode is not SpeculationMode.DISABLED
        and (state.runtime, state.target) == (spec.runtime, spec.target.at_start)
    )
    wanted = state.learning.version_of(spec.draft.choice) if spec.draft and can_try and not spec.pool else None
    trial = state.trial
    if trial is None or not trial.is_named:
        started = _start(spec, observed, state, wanted, now) if wanted else None
        return state.replace(trial=started or trial), None
    if trial.challenger != wanted:
        return state.replace(trial=None), None
    trial, verdict = advance(trial, observed, now)
    if verdict is None:
        return state.replace(trial=trial), None
    change = Change("JudgeDraft", f"beside {trial.incumbent}, the spec's draft {wanted} {verdict.reason}")
    return state.replace(trial=None, swap=state.swap.replace(judged=_key(trial.incumbent, trial.challenger))), change


def _start(spec: Spec, observed: Observation, state: PolicyState, wanted: DraftChoice, now: float) -> Trial | None:
    swaps = Capability.SWAP_DRAFT in RUNTIMES[spec.runtime].capabilities
    old = state.swap.serving if swaps and state.swap.basis == target_key(spec) else state.fixed_draft
    if old is None or not has_traffic(observed, state.evidence, now):
        return None
    incumbent = state.learning.version_of(old.choice)
    if incumbent == wanted or state.swap.judged == _key(incumbent, wanted):
        return None
    trial = Trial(purpose=Purpose.NAMED, challenger=wanted, incumbent=incumbent, began_at=now, decoded_at=now)
    if swaps:
        canary = next((pod for pod in observed.drafting if pod.reading.draft == wanted), None)
        return trial.replace(pod=canary.name, restarts=canary.restarts) if canary else None
    has_room = spec.rollout.max_surge > 0 and not state.unload.active
    return trial.replace(takes_turns=False) if has_room else None


def _key(incumbent: DraftChoice, challenger: DraftChoice) -> str:
    return digest([vars(incumbent), vars(challenger)])
