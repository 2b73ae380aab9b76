"""Keeps alerts in a resource's status. They are state, so a repeated or a late message adds nothing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from specfleet_api.kube.salvage import salvage
from specfleet_api.resource import KIND
from specfleet_api.status import Alert, AlertAction, Status
from specfleet_operator.kube.client import ApiError, KubeClient

KEPT_ALERTS = 32
"""The most alerts in one status."""
_ATTEMPTS = 10
"""How often a write that meets a conflict is tried."""


@dataclass(frozen=True)
class Notification:
    """What one message says of one alert."""

    fingerprint: str
    name: str
    action: AlertAction
    starts_at: datetime
    ended_at: datetime | None
    expiry: timedelta
    """How long the alert counts unless it is repeated."""

    @property
    def latest(self) -> datetime:
        """The last moment at which it shows the alert to have fired."""
        return max(self.starts_at, self.ended_at or self.starts_at)


def merge_alerts(stored: Sequence[Alert], notifications: Sequence[Notification], now: datetime) -> list[Alert]:
    """The stored alerts that have not expired, updated by the notifications that say something new."""
    alerts = {alert.fingerprint: alert for alert in stored if now < alert.expires_at}
    for notification in notifications:
        known = alerts.get(notification.fingerprint)
        if known is None or _is_news(notification, known):
            alerts[notification.fingerprint] = Alert(
                fingerprint=notification.fingerprint,
                name=notification.name,
                action=notification.action,
                starts_at=max(notification.latest, known.starts_at) if known else notification.latest,
                expires_at=now + notification.expiry,
                resolved=notification.ended_at is not None,
            )
    return _bounded([*alerts.values()])


def _is_news(notification: Notification, known: Alert) -> bool:
    """Whether the notification is later than what is stored, and not a copy that has been delayed.

    Two Prometheus replicas give one firing two starts, so only an end tells one firing from the next. A resolved
    entry therefore keeps its end as `starts_at`: the time after which a new firing must start.
    """
    if known.resolved:
        return notification.latest > known.starts_at
    return notification.ended_at is None or notification.latest >= known.starts_at


def _bounded(alerts: list[Alert]) -> list[Alert]:
    """Keeps at most `KEPT_ALERTS`.

    Firing alerts come first, and the actions take turns, so that a flood of one cannot push out another.
    """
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


async def store_alerts(kube: KubeClient, namespace: str, name: str, notifications: Sequence[Notification] = ()) -> bool:
    """Adds the notices and drops what has expired or is invalid. Returns whether the resource exists."""
    for _ in range(_ATTEMPTS):
        manifest = await kube.get(KIND, namespace, name)
        if manifest is None:
            return False
        status, damage = salvage(Status, {"alerts": manifest.get("status", {}).get("alerts")})
        stored = status.alerts or []
        alerts = merge_alerts(stored, notifications, datetime.now(UTC).replace(microsecond=0))
        try:
            if damage or alerts != stored:
                await kube.set_alerts(manifest, [alert.to_manifest() for alert in alerts])
            return True
        except ApiError as error:
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise
    raise ApiError(HTTPStatus.CONFLICT, f"{namespace}/{name} kept changing while its alerts were being stored")
