"""What the conditions of every kind of resource have in common. No I/O."""

from datetime import UTC, datetime
from typing import TypeVar

from specfleet_api.resource import Metadata
from specfleet_api.status import BaseStatus, Condition
from specfleet_operator.causes import Cause
from specfleet_operator.status.obstacles import Obstacle, Outlook

_Status = TypeVar("_Status", bound=BaseStatus)

PATIENCE_S = 600
"""How long a passing failure may keep a resource from being Ready before it is Stalled."""
FINE = Cause("AsExpected", "")

Verdict = tuple[bool | None, Cause]
"""Whether a condition holds, where None is unknown, and why."""


def failed_status(metadata: Metadata, previous: _Status, failure: Cause, *, now: float) -> _Status:
    """The status after a pass that could not finish. It needs no spec and no state, since either may be at fault."""
    verdicts: dict[str, Verdict]
    if is_lasting(Obstacle.of(failure), previous, now):
        verdicts = stalled(failure)
    else:
        verdicts = {"Reconciling": (True, failure), "Stalled": (False, FINE), "Degraded": (True, failure)}
        if previous.observed_generation != metadata.generation or not holding_condition(previous, "Ready"):
            verdicts["Ready"] = (False, failure)
    made = conditions(verdicts, metadata, previous, now)
    merged = {condition.type: condition for condition in (*previous.conditions, *made)}
    return previous.model_copy(update={"observed_generation": metadata.generation, "conditions": [*merged.values()]})


def conditions(verdicts: dict[str, Verdict], metadata: Metadata, previous: BaseStatus, now: float) -> list[Condition]:
    """Each keeps its transition time while its status stays the same. Degraded starts again with each new reason."""
    made = []
    before = {condition.type: condition for condition in previous.conditions}
    for kind, (holds, cause) in verdicts.items():
        status = "Unknown" if holds is None else str(holds)
        since = datetime.fromtimestamp(int(now), UTC)
        old = before.get(kind)
        if old and old.status == status and kind != "Degraded":
            since = old.last_transition_time
        elif old and (old.status, old.reason) == (status, cause.reason):
            since = min(since, old.last_transition_time)  # a time in the future would put off the stall
        made.append(
            Condition(
                type=kind,
                status=status,  # type: ignore[arg-type]
                reason=cause.reason,
                message=cause.message,
                last_transition_time=since,
                observed_generation=metadata.generation,
            )
        )
    return made


def first_few(messages: tuple[str, ...]) -> str:
    return "; ".join(messages[:3]) + (f"; and {len(messages) - 3} more" if len(messages) > 3 else "")


def stalled(cause: Cause) -> dict[str, Verdict]:
    return {"Ready": (False, cause), "Reconciling": (False, cause), "Stalled": (True, cause), "Degraded": (True, cause)}


def holding_condition(status: BaseStatus, kind: str, reason: str | None = None) -> Condition | None:
    holding = (each for each in status.conditions if (each.type, each.status) == (kind, "True"))
    return next((each for each in holding if reason in (None, each.reason)), None)


def has_persisted(obstacle: Obstacle, previous: BaseStatus, now: float) -> bool:
    degraded = holding_condition(previous, "Degraded", obstacle.cause.reason)
    return degraded is not None and now - degraded.last_transition_time.timestamp() >= PATIENCE_S


def is_lasting(obstacle: Obstacle, previous: BaseStatus, now: float) -> bool:
    if obstacle.outlook is Outlook.LASTING:
        return True
    if not has_persisted(obstacle, previous, now):
        return False
    # A stall holds through each new attempt, or it would come and go with them.
    return obstacle.outlook is Outlook.FAILING or bool(holding_condition(previous, "Stalled", obstacle.cause.reason))
