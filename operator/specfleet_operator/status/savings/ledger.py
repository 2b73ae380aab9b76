"""Adds a stretch of time to the ledger, and prices it."""

from specfleet_api.savings import Amount, Savings, Window
from specfleet_operator.status.savings import history
from specfleet_operator.status.savings.figures import HOUR_S, moment, money, plus, rounded
from specfleet_operator.status.savings.speculation import Credits

WINDOW_S = 300
"""Idle time makes up for busy time within this long. Replicas are not added for less."""
_NO_CREDITS = Credits()


def advance(savings: Savings, now: float, credits: Credits = _NO_CREDITS) -> Savings:
    """Counts up to `now`. The devices and the price are those last seen, since they held until this pass saw others."""
    meter = savings.meter
    holding = meter.holding
    start_s = min(savings.until.timestamp(), now)
    elapsed_s = now - start_s

    window, overflow_s = _judge_overflow(meter.window, elapsed_s, holding.replicas + holding.rollouts, credits)
    pool_s = elapsed_s * holding.draft_pool
    training_s = elapsed_s * holding.training
    seconds = {
        "used": elapsed_s * holding.total,
        "rollouts": elapsed_s * holding.rollouts,
        "draft_pool": pool_s,
        "training": training_s,
        "draft": credits.draft_s - pool_s,
        "lookup": credits.lookup_s,
        "learning": credits.learning_s - training_s,
        "avoided": overflow_s - pool_s - training_s,
        "against_peak": elapsed_s * holding.below_peak,
    }
    price = savings.hourly_price
    amounts = {name: plus(getattr(savings, name), each_s / HOUR_S, price) for name, each_s in seconds.items()}

    figures = {name: seconds[name] / HOUR_S for name in ("used", "draft", "lookup", "learning", "against_peak")}
    if price is not None:
        figures["cost"] = figures["used"] * price
    period_s, periods = history.extend(savings, figures, start_s, now)
    meter = meter.model_copy(update={"window": window})
    counted = {"until": moment(now), "period_seconds": period_s, "history": periods, "meter": meter}
    return _with_totals(savings.model_copy(update=amounts | counted))


def set_price(savings: Savings, price: float | None) -> Savings:
    """A new price holds from now on. The first also values all earlier hours, and none takes all money away."""
    had_price = savings.hourly_price is not None
    savings = savings.model_copy(update={"hourly_price": price})
    if had_price == (price is not None):
        return savings
    amounts = {name: plus(Amount(), each.device_hours, price) for name, each in savings if isinstance(each, Amount)}
    periods = [period.model_copy(update={"cost": money(period.used, price)}) for period in savings.history]
    return _with_totals(savings.model_copy(update=amounts | {"history": periods}))


def _judge_overflow(window: Window, elapsed_s: float, devices: float, credits: Credits) -> tuple[Window, float]:
    """Adds a stretch to the open window, or to a new one. Returns that, and by how much the overflow has grown."""
    left_s = WINDOW_S - window.seconds
    if left_s <= 0:
        window = Window()
    elif window.seconds and elapsed_s > WINDOW_S:
        # A quiet resource is counted seldom. Only as much of the quiet as fills the window makes up for its work.
        _, closing_s = _judge_overflow(window, left_s, devices, _NO_CREDITS)
        following, growth_s = _judge_overflow(Window(), elapsed_s - left_s, devices, credits)
        return following, closing_s + growth_s
    extended = Window(
        seconds=rounded(window.seconds + elapsed_s),
        capacity=rounded(window.capacity + elapsed_s * devices),
        busy=rounded(window.busy + credits.busy_s),
        saved=rounded(window.saved + credits.saved_s),
    )
    return extended, _overflow_s(extended) - _overflow_s(window)


def _overflow_s(window: Window) -> float:
    """The part of the saved time that would not have fitted into the time in which the engines were idle."""
    return max(0, window.saved - max(0, window.capacity - window.busy))


def _with_totals(savings: Savings) -> Savings:
    """Derives the total and the headroom, so that the parts add up whatever the rounding."""
    parts = (savings.draft, savings.lookup, savings.learning)
    hours = rounded(sum(part.device_hours for part in parts))
    worth = None if savings.hourly_price is None else rounded(sum(part.money or 0 for part in parts))
    headroom = Amount(
        device_hours=rounded(hours - savings.avoided.device_hours),
        money=None if worth is None else rounded(worth - (savings.avoided.money or 0)),
    )
    return savings.model_copy(update={"device_hours": hours, "money": worth, "headroom": headroom})
