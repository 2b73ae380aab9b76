"""Builds `status.learning` and the condition Learning. No I/O."""

from collections.abc import Iterator

from specfleet_api.resource import Control, Learning, Spec, SpeculationMode
from specfleet_api.status import LearningPhase, LearningStatus
from specfleet_operator.causes import Cause
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.learning import round_tokens
from specfleet_operator.policy.state import PolicyState


def learning_status(settings: Learning, state: PolicyState) -> LearningStatus:
    learning = state.learning
    return LearningStatus(
        phase=_phase(state),
        version=learning.serving,
        new_tokens=int(learning.tokens),
        round_tokens=round_tokens(settings, learning),
        versions=list(learning.history),
    )


def learning_verdict(spec: Spec, observed: Observation, state: PolicyState, refusal: str | None) -> tuple[bool, Cause]:
    """The condition Learning. `refusal` is why the API server has refused the trainer Job."""
    assert spec.learning
    obstacle = learning_trouble(spec, observed, state, refusal) or _chosen_pause(spec, spec.learning, observed)
    if obstacle:
        return False, obstacle
    phase = _phase(state)
    task = state.learning.task
    message = f"version {state.learning.serving} serves"
    if state.trial and phase is LearningPhase.TRIAL:
        message += f", and version {state.trial.version} is on trial"
    elif task and task.version:
        message += f", and version {task.version} is being trained"
    elif state.learning.awaits_trial:
        message += f", and version {state.learning.best} waits for its trial, which needs traffic"
    return True, Cause(phase.value, message)


def learning_trouble(spec: Spec, observed: Observation, state: PolicyState, refusal: str | None) -> Cause | None:
    """The first fault that keeps a resource from learning. Answers do not need learning, so it stalls nothing."""
    return next(_faults(spec, spec.learning, observed, state, refusal), None) if spec.learning else None


def _phase(state: PolicyState) -> LearningPhase:
    if state.trial and not state.trial.is_named:
        return LearningPhase.TRIAL
    task = state.learning.task
    return LearningPhase.TRAINING if task and task.version else LearningPhase.COLLECTING


def _faults(
    spec: Spec, settings: Learning, observed: Observation, state: PolicyState, refusal: str | None
) -> Iterator[Cause]:
    learning = state.learning
    if observed.store_problem:
        yield Cause("StoreMissing", f"{observed.store_problem}, so the engines run without it")
    if observed.store_unbound:
        yield Cause(
            "StoreMissing", f"the claim {settings.store.claim_name} is not bound, so the engines run without it"
        )
    if refusal:
        yield Cause("TrainerRefused", refusal)
    if observed.trainer and observed.trainer.waiting:
        yield Cause("TrainerPending", f"the trainer's pod does not start: {observed.trainer.waiting}")
    if learning.sync_failure:
        yield Cause("StoreFailing", f"the store cannot be synced: {learning.sync_failure}")
    for pod in observed.drafting:
        capture = pod.reading.capture
        attempt = pod.reading.attempt
        if capture and capture.state == "failing":
            yield Cause("StoreFailing", f"pod {pod.name} loses its samples: {capture.reason}")
        if attempt and attempt.error and attempt.draft.learned:
            yield Cause("StoreFailing", f"pod {pod.name} cannot load {attempt.draft}: {attempt.error}")
        if pod.lacks_version:
            problem = f"pod {pod.name} could not read version {learning.serving}, and serves with the base draft"
            yield Cause("StoreFailing", f"{problem}; delete it to try again at once")
    if learning.failure and not _chosen_pause(spec, settings, observed):
        yield Cause("TrainFailed", learning.failure)
    pin = settings.pinned_version
    if pin and learning.adopted and pin not in learning.stored:
        stored = ", ".join(map(str, (0, *learning.stored)))
        yield Cause("UnknownVersion", f"pinnedVersion is {pin}, and the store has only the versions {stored}")


def _chosen_pause(spec: Spec, settings: Learning, observed: Observation) -> Cause | None:
    """What in the spec keeps a resource from learning."""
    if observed.has_trained_head:
        return Cause("TrainedHead", "the draft is a trained head, which cannot be tuned, so nothing is captured")
    if settings.pinned_version is not None:
        return Cause("Pinned", f"pinnedVersion is {settings.pinned_version}, so no other is trained")
    if spec.speculation.mode is SpeculationMode.DISABLED:
        return Cause("Disabled", "speculation.mode is Disabled, so nothing is trained")
    if spec.control is not Control.ACTIVE:
        return Cause(spec.control.value, f"control is {spec.control}, so nothing is trained")
    return None
