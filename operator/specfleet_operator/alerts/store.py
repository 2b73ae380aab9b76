"""Keeps alerts in a resource's status. They are state, so a repeated or a late message adds nothing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from specfleet_api.resource import KIND, Alert, AlertAction, Status
from specfleet_operator.kube.client import ApiError, Kube

KEPT_ALERTS = 32
_ATTEMPTS = 10


@dataclass(frozen=True)
class Notice:
    """What one message says of one alert."""

    fingerprint: str
    name: str
    action: AlertAction
    starts_at: datetime
    ended_at: datetime | None
    lasts: timedelta

    @property
    def latest(self) -> datetime:
        """The last moment at which it shows the alert to have fired."""
        return max(self.starts_at, self.ended_at or self.starts_at)


def merge(stored: Sequence[Alert], notices: Sequence[Notice], now: datetime) -> list[Alert]:
    alerts = {alert.fingerprint: alert for alert in stored if now < alert.expires_at}
    for notice in notices:
        known = alerts.get(notice.fingerprint)
        if known is None or _is_news(notice, known):
            alerts[notice.fingerprint] = Alert(
                fingerprint=notice.fingerprint,
                name=notice.name,
                action=notice.action,
                starts_at=max(notice.latest, known.starts_at) if known else notice.latest,
                expires_at=now + notice.lasts,
                resolved=notice.ended_at is not None,
            )
    return _bounded([*alerts.values()])


def _is_news(notice: Notice, known: Alert) -> bool:
    """Two Prometheus replicas give one firing two starts, so only an end tells one firing from the next.

    A resolved entry therefore keeps its end as `starts_at`: the time after which a new firing must start.
    """
    if known.resolved:
        return notice.latest > known.starts_at
    return notice.ended_at is None or notice.latest >= known.starts_at


def _bounded(alerts: list[Alert]) -> list[Alert]:
    """Firing alerts come first, and the actions take turns, so that a flood of one cannot push out another."""
    alerts.sort(key=lambda alert: (alert.starts_at, alert.fingerprint))
    taken: Counter[AlertAction] = Counter()
    ranks: dict[str, tuple[bool, float]] = {}
    for alert in alerts:
        taken[alert.action] += not alert.resolved
        ranks[alert.fingerprint] = (
            (True, -alert.expires_at.timestamp()) if alert.resolved else (False, taken[alert.action])
        )
    kept = set(sorted(ranks, key=ranks.__getitem__)[:KEPT_ALERTS])
    return [alert for alert in alerts if alert.fingerprint in kept]


async def store(kube: Kube, namespace: str, name: str, notices: Sequence[Notice] = ()) -> bool:
    """Adds the notices and drops what has expired. Returns whether the resource exists."""
    for _ in range(_ATTEMPTS):
        manifest = await kube.get(KIND, namespace, name)
        if manifest is None:
            return False
        stored = Status.model_validate({"alerts": manifest.get("status", {}).get("alerts")}).alerts or []
        alerts = merge(stored, notices, datetime.now(UTC).replace(microsecond=0))
        try:
            if alerts != stored:
                await kube.set_alerts(manifest, [alert.to_manifest() for alert in alerts])
            return True
        except ApiError as error:
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise
    raise ApiError(HTTPStatus.CONFLICT, f"{namespace}/{name} kept changing while its alerts were being stored")
