"""Replaces the parts of a stored state that cannot be used, so that no stored value can stop a resource's passes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from specfleet_api.kube.salvage import Damage
from specfleet_api.status import Status
from specfleet_operator.kube.manifests import annotation
from specfleet_operator.kube.names import DRAFT_ANNOTATION, SETTINGS_ANNOTATION
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.state import Change, Decision, PolicyState

_NAMED = 3
"""The most invalid values that one decision names."""


@dataclass(frozen=True)
class Recovered:
    """A state that can be used, and what was decided from it."""

    state: PolicyState
    decision: Decision
    reset: Change | None
    """What had to be reset, if anything."""


def decide_from_stored(
    decide: Callable[[PolicyState], Decision],
    status: Status,
    observed: Observation,
    *,
    now: float,
    damage: Sequence[Damage] = (),
) -> Recovered:
    """Decides from the valid parts of the stored state. `damage` is what was invalid in the rest of the status.

    Values that are valid one by one may still make `decide` raise, and then the part to blame is reset. If no reset
    helps, the state is not at fault and the error is raised.
    """
    state, invalid = PolicyState.salvage(status, now)
    state = _with_template_digests(state, observed)
    problems = [*(f"status.{each}" for each in damage), *(f"status.state.{each}" for each in invalid)]
    try:
        return Recovered(state, decide(state), _describe(problems))
    except Exception as error:
        for path, reset in _resets(state):
            usable = _with_template_digests(reset, observed)
            problem = f"{path} raised {type(error).__name__}: {str(error)[:200]}"
            with suppress(Exception):
                return Recovered(usable, decide(usable), _describe([*problems, problem]))
        raise


def _describe(problems: list[str]) -> Change | None:
    if not problems:
        return None
    more = f"; and {len(problems) - _NAMED} more" if len(problems) > _NAMED else ""
    return Change("ResetState", f"reset what could not be used: {'; '.join(problems[:_NAMED])}{more}")


def _resets(state: PolicyState) -> list[tuple[str, PolicyState]]:
    """The state without each of its parts in turn, and then without all, each with the path of what it lacks."""
    fresh = PolicyState()
    parts = [
        (f"status.state.{field.alias}", state.replace(**{name: getattr(fresh, name)}))
        for name, field in PolicyState.model_fields.items()
    ]
    return [*parts, ("status.state", fresh)]


def _with_template_digests(state: PolicyState, observed: Observation) -> PolicyState:
    """Fills in, from the live pod template, the two digests whose loss would replace every pod."""
    template = observed.children.get("Deployment", {}).get("spec", {}).get("template", {})
    if "metadata" not in template:
        return state
    return state.replace(
        pod_settings=state.pod_settings or annotation(template, SETTINGS_ANNOTATION),
        swap=state.swap.replace(restart=state.swap.restart or annotation(template, DRAFT_ANNOTATION)),
    )
