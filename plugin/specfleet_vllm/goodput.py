"""Predicts the tokens per second that each draft length would give a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from specfleet_vllm.cost_model import CostModel, Vector, Work
from specfleet_vllm.step import RequestState

_MIN_GAIN_PER_TOKEN = 0.02
"""Each token of a draft's length must promise this share more goodput, since a run of hits flatters long drafts."""
_MIN_REMAINING_TOKENS = 16
"""A reply that has outlasted the typical one is expected to go on for this long, or for half its length."""


class Drafter(Enum):
    """What drafts, by what it needs at K = 0."""

    NGRAM = auto()
    """Nothing: it keeps no KV."""
    MODEL = auto()
    """Nothing for now: it can catch up later, from the tokens alone."""
    HEAD = auto()
    """One pass in every step. It reads the target's hidden states, which are gone afterwards."""

    def passes(self, length: int) -> int:
        return max(1, length) if self is Drafter.HEAD else length


@dataclass(frozen=True)
class Forecast:
    """A batch's steady state at each of some draft lengths, the first of which is 0."""

    lengths: list[int]
    tokens: Vector
    """The tokens that a step gives."""
    usable_drafts: Vector
    """At each position of a draft, the requests that would get a token there and have room for it."""
    step_s: Vector
    deviation_s: Vector
    """How uncertain `step_s` is, relative to the best known length's."""
    prefill_s_per_token: float
    """What the draft's own prefill adds to each output token, at any length above 0."""

    def best_length(self, at_most: int) -> int:
        """The length with the highest goodput."""
        allowed = sum(length <= at_most for length in self.lengths)
        return self.lengths[int(self._token_s(self.tokens)[:allowed].argmin())]

    def would_pay(self, acceptance_rate: float) -> bool:
        """Whether a draft with this acceptance rate would gain anything at this load."""
        survival = acceptance_rate ** np.arange(1, len(self.usable_drafts) + 1)
        tokens = self.tokens[0] + _sums_up_to(self.lengths, self.usable_drafts * survival)
        return bool(self._token_s(tokens).argmin())

    def level_cost(self) -> float:
        """What each level of the best draft adds to a step, as a share of a plain step."""
        drafting_s = self.step_s[1:] + self.tokens[1:] * self.prefill_s_per_token
        best = int((drafting_s / self.tokens[1:]).argmin())
        return max(0, float(drafting_s[best] / self.step_s[0] - 1) / self.lengths[best + 1])

    def _token_s(self, tokens: Vector) -> Vector:
        """The time per token at each length. An uncertain time counts as a deviation less, so that it gets tried."""
        hoped_s = np.maximum(self.step_s - self.deviation_s, self.step_s / 2)
        token_s: Vector = np.maximum.accumulate(hoped_s) / tokens
        token_s[1:] += self.prefill_s_per_token
        token_s *= 1 + _MIN_GAIN_PER_TOKEN * np.array(self.lengths)
        return token_s


def steady_work(requests: int, context_tokens: int, length: int, drafter: Drafter, *, coverage: float = 1) -> Work:
    """A step that only decodes, and both verifies and makes drafts of this length for a share of its requests."""
    target_tokens = requests * (1 + coverage * length)
    passes = drafter.passes(length)
    return Work(
        requests=requests,
        context_tokens=context_tokens,
        target_tokens=target_tokens,
        verifies=length > 0,
        draft_passes=passes,
        draft_tokens=draft_tokens(drafter, passes, requests, target_tokens),
    )


def draft_tokens(drafter: Drafter, passes: int, requests: int, target_tokens: float) -> float:
    """The first pass reads what the target has just read, and each pass has one more token for every request."""
    return target_tokens + passes * requests if passes and drafter is not Drafter.NGRAM else 0


def forecast(
    requests: Sequence[RequestState],
    survival: Vector,
    *,
    lengths: list[int],
    costs: CostModel,
    drafter: Drafter,
    coverage: float,
    lag_tokens: int,
    typical_output_tokens: float,
) -> Forecast:
    """`survival` is each draft token's chance, [requests, length], and `coverage` the share of drafts that are made."""
    output = np.array([request.output_tokens for request in requests])
    # This step gives one token, and the next gives one of its own after the accepted drafts.
    room = np.array([request.max_tokens for request in requests]) - output - 2
    usable = coverage * (np.arange(survival.shape[1]) < room[:, None])  # [requests, length]

    prefill_share = 0.0
    if drafter is Drafter.MODEL:
        expected = np.maximum(typical_output_tokens - output, np.maximum(output / 2, _MIN_REMAINING_TOKENS))
        remaining = np.maximum(1, np.minimum(room, expected)).sum()
        prompts = sum(request.prefill_tokens for request in requests)
        # Now the draft must catch up. In the long run, it must read the prompt of each request that joins.
        prefill_share = max(lag_tokens / remaining, prompts / (output.sum() + remaining) * (len(requests) > 1))

    context_tokens = sum(request.computed_tokens for request in requests)
    steps = [steady_work(len(requests), context_tokens, length, drafter, coverage=coverage) for length in lengths]
    step_s, deviation_s = costs.predict(steps)
    return Forecast(
        lengths=lengths,
        tokens=len(requests) + _sums_up_to(lengths, (usable * survival).sum(axis=0)),
        usable_drafts=usable.sum(axis=0),
        step_s=step_s,
        deviation_s=deviation_s,
        prefill_s_per_token=prefill_share * costs.draft_token_s,
    )


def _sums_up_to(lengths: list[int], by_position: Vector) -> Vector:
    """For each draft length, the sum over that draft's positions."""
    return np.concatenate([[0], by_position.cumsum()])[lengths]
