"""When the promoted version meets an earlier one again.

An earlier version's figures are from other traffic, so they can only call for a trial, and never for a revert.
"""

from specfleet_operator.policy.learning_state import MAX_BACKOFF, LearningState

RECHECK_S = 600
"""The least time between two such trials. Without a new fall in acceptance, it doubles with each."""


def note_fall(learning: LearningState) -> LearningState:
    """The traffic has changed, and the version before or the base draft may suit it better."""
    return learning.replace(rivals=(learning.previous, 0) if learning.previous else (0,))


def due_rival(learning: LearningState, now: float) -> int | None:
    """The version that is to be tried now, if any."""
    waited_s = now - learning.checked_at
    rivals = [each for each in learning.rivals if each in (0, *learning.stored) and each != learning.promoted]
    if rivals and waited_s >= RECHECK_S:
        return rivals[0]
    is_doubtful = learning.fallen or _is_behind_parent(learning)
    return learning.previous if is_doubtful and waited_s >= RECHECK_S * 2**learning.rechecks else None


def note_trial(learning: LearningState, rival: int, *, tried: bool, now: float) -> LearningState:
    """A rival whose trial lacked traffic or a node keeps its place."""
    rivals = tuple(each for each in learning.rivals if each != rival or not tried)
    return learning.replace(rivals=rivals, rechecks=min(MAX_BACKOFF, learning.rechecks + 1), checked_at=now)


def _is_behind_parent(learning: LearningState) -> bool:
    parent = learning.figures(learning.previous)
    rate = learning.recent_acceptance
    if parent is None or rate is None:
        return False
    return rate < (parent.acceptance_rate or 0) or (learning.recent.speedup or 0) < (parent.speedup or 0)
