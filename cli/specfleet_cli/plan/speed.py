"""Predicts the speed-up of each speculation depth K at one load, and the K that the resource would use."""

from bisect import bisect_left
from dataclasses import dataclass

from specfleet_api.goodput import speedup
from specfleet_api.resource import Speculation, SpeculationMode
from specfleet_cli.plan.passes import PassCostModel
from specfleet_engine.models.head_config import DFlashConfig

_ROUND_TRIP_S = 1e-3
"""The network time to a draft worker and back. It is assumed, not measured."""
_ACCEPTANCE_STEPS = 10_000
"""The search for the break-even tries acceptance rates in steps of 1 / this."""


@dataclass(frozen=True)
class DraftCostModel:
    """Predicts the time to draft, in the engine or in a draft pool."""

    passes: PassCostModel
    max_sequences: int
    """How many of one engine's sequences have room for their draft KV."""
    engines_per_worker: float | None = None
    """The engines that share one worker. None if the draft runs in the engine."""

    def seconds(self, load: int, k: int) -> float:
        """Returns the time to draft a chain of `k` tokens for each of an engine's `load` sequences."""
        head = self.passes.shard.head
        if isinstance(head, DFlashConfig):  # One pass over a block gives every depth.
            return self.passes.seconds(load, head.block_size) * (1 + head.context_share)
        if self.engines_per_worker is None:
            return k * self.passes.seconds(load)
        return k * self.passes.seconds(max(1, load * self.engines_per_worker)) + _ROUND_TRIP_S


@dataclass(frozen=True)
class DepthPrediction:
    """The predicted gain of drafting `k` tokens. The field names are keys of the JSON output."""

    k: int
    speedup: float
    break_even: float | None
    """The acceptance rate above which it beats plain decoding. None if even a perfect draft would not."""


@dataclass(frozen=True)
class SpeedPrediction:
    """The predicted speed of a replica that runs `load` sequences. The field names are keys of the JSON output."""

    load: int
    depths: list[DepthPrediction]
    """Each K from 1 that the forward pass and the draft's KV have room for."""
    k: int
    """The K that the resource's mode would use. 0 is plain decoding."""
    plain_tokens_per_s: float
    tokens_per_s: float


def predict_speed(
    target: PassCostModel,
    draft: DraftCostModel | None,
    speculation: Speculation,
    *,
    load: int,
    pass_tokens: int,
    acceptance: float,
) -> SpeedPrediction:
    """Compares each K with plain decoding, at level_cost = (speculative step time / plain step time - 1) / K."""
    plain_s = target.seconds(load)
    depths = []
    if draft and load <= draft.max_sequences:
        max_k = min(speculation.max_k, draft.passes.shard.max_depth, pass_tokens // load - 1)
        for k in range(1, max_k + 1):
            step_s = target.seconds(load, k + 1) + draft.seconds(load, k)
            level_cost = (step_s / plain_s - 1) / k
            depths.append(DepthPrediction(k, speedup(acceptance, k, level_cost), break_even(k, level_cost)))
    speedups = {0: 1.0} | {depth.k: depth.speedup for depth in depths}
    k = _choose_k(speculation, speedups, acceptance)
    return SpeedPrediction(
        load, depths, k, plain_tokens_per_s=load / plain_s, tokens_per_s=speedups[k] * load / plain_s
    )


def break_even(k: int, level_cost: float) -> float | None:
    """Finds the lowest acceptance rate at which the speed-up reaches 1. None if no rate gives a gain."""
    if speedup(1, k, level_cost) <= 1:
        return None
    return (
        bisect_left(range(_ACCEPTANCE_STEPS), 1.0, key=lambda step: speedup(step / _ACCEPTANCE_STEPS, k, level_cost))
        / _ACCEPTANCE_STEPS
    )


def _choose_k(speculation: Speculation, speedups: dict[int, float], acceptance: float) -> int:
    if speculation.mode == SpeculationMode.FIXED:
        return min(speculation.k, max(speedups))
    if speculation.mode == SpeculationMode.DISABLED or acceptance < speculation.fallback_below:
        return 0
    return max(speedups, key=speedups.__getitem__)
