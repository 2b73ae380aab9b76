"""Counts what each step did. Nothing that is computed here steers the engine."""

from collections.abc import Callable

import numpy as np

from specfleet_engine.core.step_savings import StepSavings
from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.scheduling.batch import Batch, StepOutputs, VerifyResult
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.speculator import Speculator, StepTiming
from specfleet_engine.util.arrays import Ints, ints, total
from specfleet_engine.util.stats import Stats

_LEVEL_COST_DEPTH = 4
"""The level cost is always measured at this depth, so that it does not move with the K that is chosen from it."""
_LEVEL_COST_SMOOTHING = 0.05


class StepMetrics:
    """Fills in `Stats`, which the server exports as Prometheus metrics."""

    def __init__(
        self,
        stats: Stats,
        pool: PagePool,
        speculator: Speculator,
        target_costs: CostCurve,
        *,
        draft_kv_share: Callable[[], float | None],
    ) -> None:
        self.stats = stats
        self._pool = pool
        self._speculator = speculator
        self._target_costs = target_costs
        self._draft_kv_share = draft_kv_share
        self._savings = StepSavings(stats.savings, target_costs)
        self._update_level_cost(PassSize(tokens=1, keys=0, pairs=0), slots=ints([0]))

    def record(self, batch: Batch, result: VerifyResult, outputs: StepOutputs, timing: StepTiming) -> None:
        """Counts one step."""
        self.stats.generation_tokens += int(outputs.emitted.sum())
        for sequence in outputs.started:
            self._count_prompt(sequence)
        if result.trees.num_drafts:
            self._count_drafts(result)
        decode = timing.decode
        if decode:
            self.stats.decode_seconds += decode.step_s
            self.stats.plain_seconds += decode.plain_step_s * decode.tokens_per_sequence
            self._update_level_cost(decode.plain_pass, decode.slots)
        self._savings.record(batch, result, outputs, timing)
        self.update_gauges()

    def update_gauges(self) -> None:
        self.stats.k = self._speculator.k
        self.stats.kv_usage = self._pool.usage
        self.stats.cached_pages = self._pool.cached
        self.stats.draft_kv_share = self._draft_kv_share()
        if self._speculator.draft_costs is None:
            self.stats.level_cost = None

    def _count_prompt(self, sequence: Sequence) -> None:
        self.stats.prompt_tokens += sequence.prompt_tokens
        if sequence.kv.salt is not None:
            self.stats.prefix_queries += sequence.prompt_tokens
            self.stats.prefix_hits += sequence.cached_tokens

    def _count_drafts(self, result: VerifyResult) -> None:
        self.stats.drafts += int(np.count_nonzero(result.trees.sizes > 1))
        self.stats.draft_tokens += result.trees.num_drafts
        for position, count in enumerate(np.bincount(result.trees.depths[result.paths.rows])[1:].tolist()):
            self.stats.accepted_tokens += count
            self.stats.accepted_per_position[position] += count

    def _update_level_cost(self, plain_pass: PassSize, slots: Ints) -> None:
        """Smooths what one more draft token for each sequence adds to a step. The operator chooses K from it.

        level cost = (drafting a chain + the target's extra time for it) / its depth / a plain pass
        """
        draft = self._speculator.draft
        if not (draft and draft.costs):
            return
        rows = 1 + _LEVEL_COST_DEPTH
        verify_pass = PassSize(plain_pass.tokens * rows, plain_pass.keys, plain_pass.pairs * rows)
        plain_s = self._target_costs.seconds(plain_pass)
        extra_s = max(0, self._target_costs.seconds(verify_pass) - plain_s)
        draft_keys = total(draft.costs.windows.attended(slots))  # its windows may differ from the target's
        chain_s = draft.chain_seconds(PassSize(plain_pass.tokens, draft_keys, draft_keys), _LEVEL_COST_DEPTH)
        cost = (chain_s + extra_s) / _LEVEL_COST_DEPTH / plain_s
        previous = self.stats.level_cost or cost
        self.stats.level_cost = previous + _LEVEL_COST_SMOOTHING * (cost - previous)
