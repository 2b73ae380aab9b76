"""Splits requests between a canary, which is the new revision of a rollout, and the stable replicas."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import TypeVar

from specfleet_api.cache_scope import shared_part
from specfleet_api.generation import Chat, Request
from specfleet_api.split import SplitOutcome
from specfleet_gateway.router.load_balancer import is_saturated
from specfleet_gateway.router.replica import Replica

_R = TypeVar("_R", bound=Replica)


def percentile_of(parts: Iterable[str]) -> float:
    """Places a conversation in [0, 100), evenly, and alike in every gateway. Those below the weight are the canary's.

    The parts are its end user and its opening: all up to the first message that is not a system message. Either alone
    would put all of an application on one side, if it names one user or has one system prompt. A bare prompt has no
    such end, so it counts whole, or not at all if there is an end user.
    """
    hasher = hashlib.blake2b(digest_size=6)
    for part in parts:
        hasher.update(part.encode(errors="surrogatepass"))
        hasher.update(b"\xff")
    return 100 * int.from_bytes(hasher.digest()) / 2**48


def request_percentile(request: Request) -> float:
    prompt = request.prompt
    if not isinstance(prompt, Chat):
        return percentile_of([request.end_user or str(prompt)])
    opening = prompt.messages[: len(shared_part(prompt).messages) + 1]
    return percentile_of([request.end_user, *(message.content for message in opening)])


class Side:
    """Keeps one request on its side of the split, for as long as a replica there can take it."""

    def __init__(self, percentile: float | None) -> None:
        """A request without a `percentile` belongs to the stable side."""
        self._percentile = percentile
        self._replica: Replica | None = None
        self._has_fallback = False
        self._has_fallen_back = False
        self._was_rejected = False
        self._stable_only = False

    def narrow(self, replicas: Sequence[_R]) -> list[_R]:
        """Returns those on the request's side, out of all the replicas that could take it.

        A full canary sheds requests to the stable side, but never the reverse, which would raise its share.
        """
        stable = [replica for replica in replicas if replica.is_stable]
        canaries = [replica for replica in replicas if replica.canary_weight]
        self._has_fallback = bool(stable)
        if self._stable_only or not canaries:
            return stable
        if not stable:
            return canaries
        if self._has_fallen_back or not self._belongs_to(canaries):
            return stable
        return stable if all(map(is_saturated, canaries)) and not all(map(is_saturated, stable)) else canaries

    def note_attempt(self, replica: Replica) -> None:
        self._replica = replica

    def note_rejection(self, replica: Replica | None = None) -> None:
        """The replica that had the request last calls it invalid, or the one that is given would."""
        replica = replica or self._replica
        if replica and replica.canary_weight and self._belongs_to([replica]):
            self._was_rejected = True

    def count_answer(self, serving: Iterable[Replica], model: str) -> None:
        """Call it once, when a good reply begins. Only a gateway sees the old revision take what the new cannot."""
        canaries = [replica for replica in serving if replica.canary_weight]
        if not (canaries and self._replica) or self._percentile is None:
            return
        if self._on_canary:
            outcome = SplitOutcome.CANARY
        elif model and self._replica.answers_to(model) and not any(each.answers_to(model) for each in canaries):
            outcome = SplitOutcome.UNKNOWN_MODEL
        else:
            outcome = SplitOutcome.REJECTED if self._was_rejected else SplitOutcome.STABLE
        canaries[0].split_outcomes[outcome] += 1

    def note_first_token(self) -> None:
        """A fingerprint only samples the weights, so it cannot vouch for a canary to go on with a stable reply."""
        self._stable_only = not self._on_canary

    def fall_back(self) -> bool:
        """Moves the request to the stable side, if a canary had it last and a stable replica could take it."""
        if not (self._on_canary and self._has_fallback):
            return False
        self._has_fallen_back = True
        return True

    @property
    def _on_canary(self) -> bool:
        return self._replica is not None and not self._replica.is_stable

    def _belongs_to(self, canaries: Iterable[Replica]) -> bool:
        return self._percentile is not None and self._percentile < max(each.canary_weight or 0 for each in canaries)
