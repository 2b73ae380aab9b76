"""Samples the draft while it does not pay, so that a change of traffic is noticed."""

import math
from collections.abc import Sequence
from dataclasses import replace

from specfleet_vllm.cost_model import CostModel
from specfleet_vllm.goodput import Drafter, steady_work
from specfleet_vllm.step import RequestState

_TIME_SHARE = 0.015
"""The share of its time that a server spends on probes."""
_COLLAPSE_TRIALS = 24
"""After acceptance collapses, this many trials are made at once. The operator needs them to decide on a fallback."""
_COLLAPSED_RATE = 0.25
_HEALTHY_RATE = 0.5


class Probe:
    """A probe is a draft of one token, for the requests on which the draft model is least behind."""

    def __init__(self) -> None:
        self._budget_s = 0.0
        self._owed_trials = _COLLAPSE_TRIALS
        self._collapsed = False
        self._last_lags: dict[str, int] = {}
        """The lag of the request that was just probed. A long catch-up goes on for as long as that shrinks."""

    def end_step(self, seconds: float, *, trials: int, rate: float) -> None:
        self._budget_s += _TIME_SHARE * seconds
        self._collapsed = rate < _COLLAPSED_RATE
        self._owed_trials = _COLLAPSE_TRIALS if rate >= _HEALTHY_RATE else max(0, self._owed_trials - trials)

    def choose(
        self, requests: Sequence[RequestState], costs: CostModel, drafter: Drafter, *, room_tokens: int
    ) -> list[RequestState]:
        """The requests to probe in this step, which are usually none. One step can catch up on `room_tokens`."""
        candidates = [request for request in requests if request.samples]
        nearest = min(candidates, key=lambda request: request.lag_tokens)
        if self._collapsed and self._owed_trials:
            level = [request for request in candidates if request.lag_tokens <= nearest.lag_tokens]
            return level[: self._owed_trials]
        last_lags, self._last_lags = self._last_lags, {}
        probed = next((each for each in candidates if 0 < each.lag_tokens < last_lags.get(each.id, 0)), None)
        if not probed:
            if self._budget_s < _cost_s(requests, costs, drafter, nearest.lag_tokens, room_tokens):
                return []
            self._budget_s = 0
            probed = nearest
        self._last_lags = {probed.id: probed.lag_tokens}
        return [probed]


def _cost_s(
    requests: Sequence[RequestState], costs: CostModel, drafter: Drafter, lag_tokens: int, room_tokens: int
) -> float:
    """What a probe of one request costs. vLLM runs the draft for the whole batch, and on its prompts too."""
    plain = steady_work(len(requests), 0, 0, drafter)
    probe = steady_work(len(requests), 0, 1, drafter, coverage=1 / len(requests))
    if drafter is Drafter.MODEL:
        prompt_tokens = sum(request.new_tokens - 1 for request in requests)
        probe = replace(probe, draft_tokens=probe.draft_tokens + prompt_tokens)
    if lag_tokens:
        steps = math.ceil(lag_tokens / max(1, room_tokens - 1))  # Each step adds a token to the lag.
        step_tokens = probe.draft_tokens + 2 * len(requests)
        probe = replace(probe, draft_passes=2 * steps, draft_tokens=steps * step_tokens + lag_tokens)
    (plain_s, probe_s), _ = costs.predict([plain, probe])
    return float(max(probe_s - plain_s, 0.05 * plain_s))
