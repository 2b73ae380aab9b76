"""How messages from Alertmanager become the alerts in a status."""

import itertools
from datetime import UTC, datetime, timedelta

import pytest

from specfleet_api.status import AlertAction
from specfleet_operator.alerts.store import KEPT_ALERTS, Notification, merge_alerts


def at(minute):
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(minutes=minute)


def notification(began, ended=None, fingerprint="f", action=AlertAction.SCALE_UP):
    return Notification(fingerprint, "Busy", action, at(began), ended and at(ended), timedelta(minutes=15))


def deliver(*timed):
    stored = []
    for minute, sent in timed:
        stored = merge_alerts(stored, [sent], at(minute))
    return stored


@pytest.mark.parametrize(
    ("history", "latest", "resolved"),
    [
        ([notification(0)], 0, False),
        ([notification(0), notification(0, 2)], 2, True),
        ([notification(0), notification(1), notification(0, 2)], 2, True),
        ([notification(0), notification(0, 2), notification(3)], 3, False),
        ([notification(0, 2), notification(3), notification(3, 4)], 4, True),
    ],
)
def test_copies_in_any_order_leave_the_same_alert(history, latest, resolved):
    for order in itertools.permutations(history * 2):
        [alert] = deliver(*((5, sent) for sent in order))
        assert (alert.starts_at, alert.resolved) == (at(latest), resolved)


def test_an_end_counts_although_another_prometheus_saw_an_earlier_start():
    [alert] = deliver((2, notification(1)), (6, notification(0, 5)), (7, notification(1)))
    assert alert.resolved


@pytest.mark.parametrize("began", [-1, 0, 1])
def test_an_alert_lasts_from_its_last_repeat_whatever_start_that_gives(began):
    stored = deliver((0, notification(0)), (10, notification(began)))
    assert merge_alerts(stored, [], at(24))[0].firing(at(24).timestamp())
    assert merge_alerts(stored, [], at(25)) == []


def test_an_alert_that_was_resolved_by_mistake_returns_after_the_expiry():
    repeats = [(minute, notification(0)) for minute in range(2, 17)]
    assert deliver((1, notification(0, 1)), *repeats[:-1])[0].resolved
    assert not deliver((1, notification(0, 1)), *repeats)[0].resolved


def test_a_flood_is_bounded_and_pushes_out_neither_another_action_nor_its_own_first():
    flood = [notification(number / 100, fingerprint=f"pod-{number}") for number in range(200)]
    others = [notification(4, action=AlertAction.FALLBACK), notification(0, 1, fingerprint="ended")]
    stored = merge_alerts([], flood + others, at(5))
    assert {alert.fingerprint for alert in stored} == {"f", *(f"pod-{number}" for number in range(KEPT_ALERTS - 1))}
    assert merge_alerts(stored, flood[::-1], at(5)) == stored
