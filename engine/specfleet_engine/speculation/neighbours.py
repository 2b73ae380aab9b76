"""Keeps a request from paying much for its neighbours' drafts.

A longer step delays every request, though only some gain from it. So the requests that are behind get draft nodes
first, and the step is no longer than the least fortunate can bear.
"""

from typing import NamedTuple

import numpy as np

from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.util.arrays import Floats, Ints

_TOLERATED_LAG_TOKENS = 0.5
_TOLERATED_LAG_SHARE = 0.03
_WEIGHT_PER_LAG_TOKEN = 4
_MAX_WEIGHT = 8
_MAX_LAG_TOKENS = 2
_MAX_LAG_SHARE = 0.4
"""No request falls further behind plain decoding than two tokens and this share of its output."""
_OBJECTIVE_SHARE = 0.9
"""Drafts may use up this share of a time per token that is promised. The rest is for prompts, which stall a step."""
_CATCH_UP_SHARE = 0.5
"""While a request is late, drafts may take this share of the time by which a plain step would beat the objective."""


class Allowance(NamedTuple):
    """What a step's decoding sequences can bear."""

    token_values: Floats
    """What one token of each counts for. It is never above 1, so that the batch as a whole still gains."""
    spare_s: float
    """How much longer than a plain step this one may be."""


def allowance(
    sequences: list[Sequence], output_tokens: Ints, *, plain_step_s: float, objective_s: float, now: float
) -> Allowance:
    """`objective_s` is the time per output token that is promised, or 0.

    weight = 8 if it is late, else min(8, 1 + 4 * (lag beyond half a token and 3% of the output))
    value = min(1, weight / mean weight)
    """
    lags = np.array([sequence.lag_tokens for sequence in sequences])
    excess = np.maximum(lags - _TOLERATED_LAG_SHARE * output_tokens - _TOLERATED_LAG_TOKENS, 0)
    weights = np.minimum(1 + _WEIGHT_PER_LAG_TOKEN * excess, _MAX_WEIGHT)
    spare_s = plain_step_s * max(0, _MAX_LAG_TOKENS + float((_MAX_LAG_SHARE * output_tokens - lags).min()))
    if objective_s:
        token_s = _OBJECTIVE_SHARE * objective_s
        slack_s = np.array([_next_token_due_at(sequence, token_s, now) for sequence in sequences]) - now - plain_step_s
        weights[slack_s < 0] = _MAX_WEIGHT
        if token_s > plain_step_s:  # otherwise only drafts can meet the objective
            spare_s = min(spare_s, max(float(slack_s.min()), _CATCH_UP_SHARE * (token_s - plain_step_s)))
    return Allowance(np.minimum(weights * (len(weights) / weights.sum()), 1), spare_s)


def _next_token_due_at(sequence: Sequence, token_s: float, now: float) -> float:
    if sequence.first_token_at is None:
        return now + token_s
    return sequence.first_token_at + token_s * (sequence.output_tokens + 1 - sequence.first_token_count)
