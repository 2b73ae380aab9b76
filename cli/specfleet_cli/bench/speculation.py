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
    increases = _increases(before, after)
    return SpeculationStats(
        acceptance=_ratio(increases.get(names.HITS), increases.get(names.TRIALS)),
        accepted_of_drafted=_ratio(increases.get(names.ACCEPTED_TOKENS), increases.get(names.DRAFT_TOKENS)),
        tokens_per_step=_ratio(_decoded_tokens(increases), _decoding_steps(increases)),
    )


def mean_k_between(before: str, after: str) -> float | None:
    """Computes the tokens drafted for a request in a decoding step, with 0 for the steps that drafted nothing."""
    increases = _increases(before, after)
    return _ratio(increases.get(names.DRAFT_TOKENS), _decoding_steps(increases))


def _increases(before: str, after: str) -> dict[str, float]:
    """Returns how far each counter rose, or nothing after a lost scrape or a restart."""
    start = _totals(before)
    # A labelled series may appear only with its first count.
    increases = {name: total - start.get(name, 0) for name, total in _totals(after).items()}
    return increases if start and all(0 <= count < math.inf for count in increases.values()) else {}


def _decoded_tokens(increases: dict[str, float]) -> float | None:
    """Counts all tokens but the first of each request, which comes from prefill."""
    if not {names.GENERATION_TOKENS, names.REQUEST_SUCCESS} <= increases.keys():
        return None
    return increases[names.GENERATION_TOKENS] - increases[names.REQUEST_SUCCESS]


def _decoding_steps(increases: dict[str, float]) -> float | None:
    """Counts each request's decoding steps. The counter of drafts omits those that drafted nothing."""
    decoded = _decoded_tokens(increases)
    if decoded is None or decoded <= 0 or names.ACCEPTED_TOKENS not in increases:
        return None
    # A step gives a request its accepted tokens and one more, unless the reply ends among them.
    return max(decoded - increases[names.ACCEPTED_TOKENS], increases.get(names.DRAFTS, 0))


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
