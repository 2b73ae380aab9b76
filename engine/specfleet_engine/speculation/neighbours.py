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
"""Lag up to half a token and this share of a request's output is chance, and earns it no weight."""
_WEIGHT_PER_LAG_TOKEN = 4
_MAX_WEIGHT = 8
"""The cap keeps one request with a useless draft from taking all value from a large batch's tokens."""
_MAX_LAG_TOKENS = 2
_MAX_LAG_SHARE = 0.4
"""No request falls further behind plain decoding than two tokens and this share of its output."""
_STALL_MARGIN = 1.5
"""Prompts stall some requests more than others, so plain decoding's pace counts this many times the mean stall."""
_HEADROOM_SHARE = 0.75
"""Drafts may use up this share of the time by which plain decoding's pace beats the objective."""
_CATCH_UP_SHARE = 0.5
"""While a request is late, drafts may take this share of what they otherwise may."""


class Allowance(NamedTuple):
    """What a step's decoding sequences can bear."""

    token_values: Floats
    """What one token of each counts for. It is never above 1, so that the batch as a whole still gains."""
    spare_s: float
    """How much longer than a plain step this one may be."""
    late: bool
    """Whether a request is behind an objective that plain decoding would meet. The draft then reads no prompt."""


def allowance(
    sequences: list[Sequence], output_tokens: Ints, *, plain_step_s: float, objective_s: float, now: float
) -> Allowance:
    """Weighs the sequences, and bounds the step. `objective_s` is the time per output token that is promised, or 0.

    weight = 8 if it is late, else min(8, 1 + 4 * (lag beyond half a token and 3% of the output))
    value = min(1, weight / mean weight)
    spare time = plain step * the least of (2 + 0.4 * output - lag), and no more than would make a request late
    plain pace = plain step + 1.5 * the batch's time per token that neither plain steps nor drafts account for
    late = slower than min(objective, plain pace + 0.75 * (objective - plain pace))
    """
    lags = np.array([sequence.lag_tokens for sequence in sequences])
    excess = np.maximum(lags - _TOLERATED_LAG_SHARE * output_tokens - _TOLERATED_LAG_TOKENS, 0)
    weights = np.minimum(1 + _WEIGHT_PER_LAG_TOKEN * excess, _MAX_WEIGHT)
    spare_s = plain_step_s * max(0, _MAX_LAG_TOKENS + float((_MAX_LAG_SHARE * output_tokens - lags).min()))
    late = False
    if objective_s:
        elapsed_s, tokens = np.array([_since_first_token(sequence, now) for sequence in sequences]).T
        stalls_s = max(0, float((elapsed_s - plain_step_s * (tokens + lags)).sum()))
        plain_pace_s = plain_step_s + _STALL_MARGIN * stalls_s / max(1, tokens.sum())
        headroom_s = _HEADROOM_SHARE * (objective_s - plain_pace_s)
        token_s = min(objective_s, plain_pace_s + headroom_s)
        slack_s = token_s * (tokens + 1) - elapsed_s - plain_step_s
        weights[slack_s < 0] = _MAX_WEIGHT
        if headroom_s > 0:  # otherwise only drafts can meet the objective
            spare_s = min(spare_s, max(float(slack_s.min()), _CATCH_UP_SHARE * headroom_s))
            late = bool(slack_s.min() < 0)
    return Allowance(np.minimum(weights * (len(weights) / weights.sum()), 1), spare_s, late)


def _since_first_token(sequence: Sequence, now: float) -> tuple[float, int]:
    """The seconds and the tokens since its first chunk."""
    if sequence.first_token_at is None:
        return 0, 0
    return now - sequence.first_token_at, sequence.output_tokens - sequence.first_token_count
