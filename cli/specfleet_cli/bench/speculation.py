"""How well the server speculated, from its counters before and after a level."""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from specfleet_api import metrics as names

_COUNTERS = (
    names.GENERATION_TOKENS,
    names.REQUEST_SUCCESS,
    names.DRAFTS,
    names.DRAFT_TOKENS,
    names.ACCEPTED_TOKENS,
    names.TRIALS,
    names.HITS,
)


@dataclass(frozen=True)
class Speculation:
    """None is unknown."""

    acceptance: float | None = None
    """Hits over trials, which only specfleet counts."""
    accepted_of_drafted: float | None = None
    tokens_per_step: float | None = None


def between(before: str, after: str) -> Speculation:
    """Takes two texts of `/metrics`."""
    start, end = _totals(before), _totals(after)
    # A labelled series may appear only with its first count.
    gained = {name: total - start.get(name, 0) for name, total in end.items()}
    if not start or not all(0 <= count < math.inf for count in gained.values()):  # a lost scrape, or a restart
        return Speculation()
    return Speculation(
        acceptance=_ratio(gained.get(names.HITS), gained.get(names.TRIALS)),
        accepted_of_drafted=_ratio(gained.get(names.ACCEPTED_TOKENS), gained.get(names.DRAFT_TOKENS)),
        tokens_per_step=_tokens_per_step(gained),
    )


def _tokens_per_step(gained: dict[str, float]) -> float | None:
    """Over all decoding steps. 1 + accepted / drafts would leave out the steps that drafted nothing."""
    if not {names.GENERATION_TOKENS, names.REQUEST_SUCCESS, names.ACCEPTED_TOKENS} <= gained.keys():
        return None
    decoded = gained[names.GENERATION_TOKENS] - gained[names.REQUEST_SUCCESS]  # a first token comes from prefill
    # A step gives a request its accepted tokens and one more, unless the reply ends among them.
    steps = max(decoded - gained[names.ACCEPTED_TOKENS], gained.get(names.DRAFTS, 0))
    return _ratio(decoded, steps) if decoded > 0 else None


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def _totals(text: str) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for line in text.splitlines():
        if line.startswith(_COUNTERS):
            with suppress(ValueError):
                for family in text_string_to_metric_families(line):
                    for sample in family.samples:
                        totals[sample.name] += sample.value
    return totals
