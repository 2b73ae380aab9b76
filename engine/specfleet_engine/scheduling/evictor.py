"""KV eviction: keeps each sequence's cache within its budget."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.interface import AttentionScores
from specfleet_engine.kv.eviction_policies import EvictionPolicy
from specfleet_engine.scheduling.compaction import KvBudget, compact, slot_positions, surviving_slots
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.util.stats import Stats


@dataclass
class _History:
    """One sequence's policy, with the attention that it has observed."""

    policy: EvictionPolicy
    observed_until: int = 0
    """The position after the last token that the policy has observed."""


class Evictor:
    """Feeds attention scores to each sequence's eviction policy, and drops the tokens that it values least."""

    def __init__(
        self, runner: ModelRunner, make_policy: Callable[[], EvictionPolicy], kv_budget: KvBudget, stats: Stats
    ) -> None:
        assert not runner.windows.slide, "eviction moves tokens to slots where a sliding window would not find them"
        self.kv_budget = kv_budget
        self.window = make_policy().window
        """The policy's observation window."""
        self._runner = runner
        self._make_policy = make_policy
        self._stats = stats
        self._histories: dict[Sequence, _History] = {}

    def observed_tokens(self, scheduled_tokens: Mapping[Sequence, int]) -> dict[Sequence, int]:
        """For the sequences whose attention the policy needs, how many of their last scheduled tokens it observes."""
        observed = {}
        for sequence, count in scheduled_tokens.items():
            final_len = len(sequence.tokens) + sequence.max_depth
            if final_len <= self.kv_budget.max_tokens(final_len):
                continue  # it will never evict a token
            if self.window is not None:
                still_pending = sequence.pending - count
                count = min(count, self.window - still_pending)
            if count > 0:
                observed[sequence] = count
        return observed

    def observe(self, sequence: Sequence, scores: AttentionScores, observed_tokens: int, accepted: list[int]) -> None:
        """Gives the policy the attention of the tokens just computed, and of the `accepted` draft nodes."""
        started = time.perf_counter()
        table = sequence.kv
        context_len = table.computed
        history = self._histories.get(sequence)
        if not history or history.observed_until > table.num_computed_tokens - observed_tokens:
            history = _History(self._make_policy())  # it is new, or is being computed again after a preemption
            self._histories[sequence] = history
        positions = slot_positions(table, context_len + len(accepted))
        history.policy.observe(positions[:context_len], scores[0, :context_len], observed_tokens)
        accepted_slots = [context_len + node - 1 for node in accepted]
        for depth, node in enumerate(accepted, 1):
            weights = np.concatenate([scores[node, :context_len], scores[node, accepted_slots[:depth]]])
            history.policy.observe(positions[: context_len + depth], weights, 1)
        history.observed_until = table.num_computed_tokens + len(accepted)
        self._stats.compaction_seconds += time.perf_counter() - started

    def evict(self, sequence: Sequence) -> bool:
        """Evicts if the sequence is over its budget. Returns False if there is no room to copy its shared pages.

        A prompt stays whole until its prefill has ended.
        """
        started = time.perf_counter()
        table = sequence.kv
        held_tokens = table.computed
        if not sequence.decoding or held_tokens <= self.kv_budget.max_tokens(len(sequence.tokens)):
            return True
        policy = self._make_policy() if self.window == 0 else self._histories[sequence].policy
        kept = surviving_slots(table, policy, self.kv_budget.tokens_to_keep(len(sequence.tokens)))
        done = compact(self._runner, table, kept)
        self._stats.evicted_tokens += held_tokens - table.computed
        self._stats.compaction_seconds += time.perf_counter() - started
        return done

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)
