"""The arithmetic of the ledger's figures."""

from datetime import UTC, datetime

from specfleet_api.savings import FIGURE_LIMIT, Amount

HOUR_S = 3600


def rounded(figure: float) -> float:
    """Fine enough that a pass's few seconds lose nothing that shows, and within what the status may hold."""
    return round(min(max(figure, -FIGURE_LIMIT), FIGURE_LIMIT), 8) + 0.0  # the sum turns -0.0 into 0.0


def money(hours: float, price: float | None, before: float | None = 0) -> float | None:
    return None if price is None else rounded((before or 0) + hours * price)


def plus(amount: Amount, hours: float, price: float | None) -> Amount:
    return Amount(device_hours=rounded(amount.device_hours + hours), money=money(hours, price, amount.money))


def moment(time_s: float) -> datetime:
    return datetime.fromtimestamp(round(time_s, 3), UTC)
