"""When the promoted version meets an earlier one again.

An earlier version's figures are from other traffic, so they can only call for a trial, and never for a revert.
"""

from specfleet_operator.policy.learning_state import MAX_BACKOFF, LearningState

RECHECK_S = 600
"""Such trials are at least RECHECK_S * 2 ^ rechecks apart."""


def note_fall(learning: LearningState) -> LearningState:
    """The traffic has changed, and the version before or the base draft may suit it better."""
    return learning.replace(rivals=(learning.previous, 0) if learning.previous else (0,), rechecks=0)


def due_rival(learning: LearningState, now: float) -> int | None:
    """The version that is to be tried now, if any."""
    if now - learning.checked_at < RECHECK_S * 2**learning.rechecks:
        return None
    rivals = [each for each in learning.rivals if each in (0, *learning.stored) and each != learning.promoted]
    if rivals:
        return rivals[0]
    return learning.previous if learning.fallen or _is_behind_parent(learning) else None


def note_trial(learning: LearningState, rival: int, *, tried: bool, now: float) -> LearningState:
    """The wait doubles, unless a verdict has made way for another rival. One that got no verdict goes to the back."""
    others = tuple(each for each in learning.rivals if each != rival)
    rivals = (*others, rival) if rival in learning.rivals and not tried else others
    rechecks = learning.rechecks if tried and others else min(MAX_BACKOFF, learning.rechecks + 1)
    return learning.replace(rivals=rivals, rechecks=rechecks, checked_at=now)


def _is_behind_parent(learning: LearningState) -> bool:
    parent = learning.figures(learning.previous)
    rate = learning.recent_acceptance
    if parent is None or rate is None:
        return False
    return rate < (parent.acceptance_rate or 0) or (learning.recent.speedup or 0) < (parent.speedup or 0)
