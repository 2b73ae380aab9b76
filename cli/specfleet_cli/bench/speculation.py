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
class SpeculationStats:
    """The server's speculative decoding statistics over one level. None means unknown."""

    acceptance: float | None = None
    """First-choice hits / verified positions. Only specfleet counts these."""
    accepted_of_drafted: float | None = None
    """Accepted tokens / drafted tokens, which vLLM calls the acceptance rate."""
    tokens_per_step: float | None = None
    """The mean number of tokens that a request gets from one decoding step."""


def stats_between(before: str, after: str) -> SpeculationStats:
    """Computes the statistics from two scrapes of `/metrics`."""
    start = _totals(before)
    end = _totals(after)
    # A labelled series may appear only with its first count.
    increases = {name: total - start.get(name, 0) for name, total in end.items()}
    if not start or not all(0 <= count < math.inf for count in increases.values()):  # a lost scrape, or a restart
        return SpeculationStats()
    return SpeculationStats(
        acceptance=_ratio(increases.get(names.HITS), increases.get(names.TRIALS)),
        accepted_of_drafted=_ratio(increases.get(names.ACCEPTED_TOKENS), increases.get(names.DRAFT_TOKENS)),
        tokens_per_step=_tokens_per_step(increases),
    )


def _tokens_per_step(increases: dict[str, float]) -> float | None:
    """Averages over all decoding steps. `1 + accepted / drafts` would omit the steps that drafted nothing."""
    if not {names.GENERATION_TOKENS, names.REQUEST_SUCCESS, names.ACCEPTED_TOKENS} <= increases.keys():
        return None
    decoded = increases[names.GENERATION_TOKENS] - increases[names.REQUEST_SUCCESS]  # a first token comes from prefill
    # A step gives a request its accepted tokens and one more, unless the reply ends among them.
    steps = max(decoded - increases[names.ACCEPTED_TOKENS], increases.get(names.DRAFTS, 0))
    return _ratio(decoded, steps) if decoded > 0 else None


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def _totals(text: str) -> dict[str, float]:
    """Sums each counter over its labels. Lines are parsed one by one, so that a malformed one loses only itself."""
    totals: dict[str, float] = defaultdict(float)
    for line in text.splitlines():
        if line.startswith(_COUNTERS):
            with suppress(ValueError):
                for family in text_string_to_metric_families(line):
                    for sample in family.samples:
                        totals[sample.name] += sample.value
    return totals
