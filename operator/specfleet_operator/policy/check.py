"""Sets the limit on a target's bits per byte, which each pod scores on a built-in text before it serves."""

from specfleet_api.policy import WORST_BITS_PER_BYTE
from specfleet_api.resource import Spec
from specfleet_operator.causes import Cause
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy.revision import revision_id
from specfleet_operator.policy.revision_state import Revision, RevisionState

MARGIN = 1.0
FACTOR = 1.5
"""limit = max(score + MARGIN, FACTOR * score). A tenth of the size at 4 bits adds about 0.6, and ruin 1.4 or more."""
UNSCORED_LIMIT = 2.2
"""The limit beside a serving revision that has no score, as in pods of an older release."""


def track(spec: Spec, observed: Observation, state: RevisionState) -> RevisionState:
    """Records that the revision of the spec in force serves, and its score."""
    in_force = revision_id(spec)
    if state.serving and state.serving.id != in_force:  # The manifest has changed before a promotion was carried out.
        # If instead every record of the spec in force was deleted, an unchecked revision keeps the limit at least.
        unchecked = Revision(id=in_force, bits_per_byte=baseline(state))
        known = state.previous if state.previous and state.previous.id == in_force else unchecked
        state = state.replace(serving=known.replace(reverted=False), previous=None)
    pods = [pod for pod in observed.ready if pod.current]
    scores = [pod.reading.bits_per_byte for pod in pods if pod.reading.bits_per_byte is not None]
    if scores:
        return state.replace(serving=Revision(id=in_force, bits_per_byte=rounded(min(scores))))
    return state.replace(serving=Revision(id=in_force)) if pods and not state.serving else state


def rounded(score: float) -> float:
    return round(min(score, WORST_BITS_PER_BYTE), 3)


def baseline(state: RevisionState) -> float | None:
    """The score that a new revision is compared with. One that was promoted unscored may never have started."""
    scores = (revision.bits_per_byte for revision in (state.serving, state.previous) if revision)
    return next((score for score in scores if score is not None), None)


def candidate_limit(state: RevisionState) -> float:
    score = baseline(state)
    return UNSCORED_LIMIT if score is None else _limit(score)


def serving_limit(spec: Spec, observed: Observation, state: RevisionState) -> float:
    """The limit for the replicas, where 0 is none. It keeps out one whose copy of the weights is damaged.

    They all read one limit, so while pods of the revision before may restart, it must let those through as well.
    """
    if state.serving is None or state.serving.bits_per_byte is None or spec.rollout.accept == revision_id(spec):
        return 0
    score = state.serving.bits_per_byte
    is_changing = state.serving.id != revision_id(spec)  # A promotion is recorded one pass before it is in force.
    if state.previous and (is_changing or not all(pod.current for pod in observed.pods)):
        score = max(score, state.previous.bits_per_byte or 0)  # Pods without a score pass any limit.
    return _limit(score)


def _limit(score: float) -> float:
    return round(max(score + MARGIN, FACTOR * score), 2)


def is_over(pod: Pod, limit: float) -> bool:
    return limit > 0 and (pod.reading.bits_per_byte or 0) > limit


def describe(score: float | None, state: RevisionState) -> str:
    """A new revision's score beside the serving one's."""
    if score is None:
        return "it reports no score"
    old = baseline(state)
    beside = "the serving revision has no score" if old is None else f"the serving revision scores {old:.2f}"
    return f"it scores {score:.2f} bits per byte, {beside}, and the limit is {candidate_limit(state):.2f}"


def withheld_replica(spec: Spec, observed: Observation, limit: float) -> Cause | None:
    """Why a replica of the revision in force does not begin to serve, if its score is the cause."""
    pod = next((pod for pod in observed.pods if pod.current and pod.reading.withheld and is_over(pod, limit)), None)
    if pod is None:
        return None
    return Cause(
        "CheckFailed",
        f"pod {pod.name} scores {pod.reading.bits_per_byte:.2f} bits per byte, over the limit of {limit:.2f} that"
        " this revision's earlier pods set. Restore the weights or the settings and delete the pod, or set"
        f" rollout.accept: {revision_id(spec)}",
    )
