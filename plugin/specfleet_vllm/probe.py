"""Samples the draft while it does not pay, so that a change of traffic is noticed."""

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

    def end_step(self, seconds: float, *, trials: int, rate: float) -> None:
        self._budget_s += _TIME_SHARE * seconds
        self._collapsed = rate < _COLLAPSED_RATE
        self._owed_trials = _COLLAPSE_TRIALS if rate >= _HEALTHY_RATE else max(0, self._owed_trials - trials)

    def choose(
        self, candidates: Sequence[RequestState], costs: CostModel, drafter: Drafter, *, batch_size: int
    ) -> list[RequestState]:
        """The requests to probe in this step, which are usually none."""
        nearest = min(candidates, key=lambda request: request.lag_tokens)
        if self._collapsed and self._owed_trials:
            level = [request for request in candidates if request.lag_tokens <= nearest.lag_tokens]
            return level[: self._owed_trials]
        cost_s = _cost_s(nearest, costs, drafter, batch_size)
        if self._budget_s < cost_s:
            return []
        self._budget_s = 0
        return [nearest]


def _cost_s(request: RequestState, costs: CostModel, drafter: Drafter, requests: int) -> float:
    """What a probe of one request adds to a step. vLLM runs the draft for the whole batch."""
    plain = steady_work(requests, 0, 0, drafter)
    probe = steady_work(requests, 0, 1, drafter, coverage=1 / requests)
    if request.lag_tokens:
        catch_up_tokens = request.lag_tokens + 2 * requests
        probe = replace(probe, draft_passes=2, draft_tokens=probe.draft_tokens + catch_up_tokens)
    (plain_s, probe_s), _ = costs.predict([plain, probe])
    return float(max(probe_s - plain_s, 0.05 * plain_s))
