"""Keeps each sequence's cache within its allowance, by one of the rules."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kv.eviction_policies import EvictionPolicy, TokenScores
from specfleet_engine.scheduling.compaction import KvBudget, compact, positions, survivors
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.util.stats import Stats


@dataclass
class _Watch:
    rule: EvictionPolicy
    num_computed_tokens: int = 0
    """The position after the last token that the rule has observed."""


class Evictor:
    def __init__(
        self, runner: ModelRunner, rule: Callable[[], EvictionPolicy], kv_budget: KvBudget, stats: Stats
    ) -> None:
        self._runner, self._rule, self.kv_budget, self._stats = runner, rule, kv_budget, stats
        self.window = rule().window
        self._watches: dict[Sequence, _Watch] = {}

    def observed_tokens(self, sequence: Sequence, count: int) -> int:
        """Of the next `count` known tokens, how many of the last the rule observes."""
        if (longest := len(sequence.tokens) + sequence.max_depth) <= self.kv_budget.most(longest):
            return 0  # it will never drop a token
        return count if self.window is None else max(0, min(count, self.window - (sequence.pending - count)))

    def observe(self, sequence: Sequence, tally: TokenScores, tokens: int, nodes: list[int]) -> None:
        """`tally` is from a pass that has just computed `tokens` watched ones. Only the accepted `nodes` count."""
        table, context_len, started = sequence.kv, sequence.kv.computed, time.perf_counter()
        watch = self._watches.get(sequence)
        if not watch or watch.num_computed_tokens > table.num_computed_tokens - tokens:  # it is being computed again
            watch = self._watches[sequence] = _Watch(self._rule())
        held, path = positions(table, context_len + len(nodes)), [context_len + node - 1 for node in nodes]
        watch.rule.observe(held[:context_len], tally[0, :context_len], tokens)
        for depth, node in enumerate(nodes, 1):
            weights = np.concatenate([tally[node, :context_len], tally[node, path[:depth]]])
            watch.rule.observe(held[: context_len + depth], weights, 1)
        watch.num_computed_tokens = table.num_computed_tokens + len(nodes)
        self._stats.compaction_seconds += time.perf_counter() - started

    def evict(self, sequence: Sequence) -> bool:
        """False if it lacks the room to copy shared pages. A prompt stays whole until it has been read to its end."""
        table, known, started = sequence.kv, len(sequence.tokens), time.perf_counter()
        if not sequence.decoding or (before := table.computed) <= self.kv_budget.most(known):
            return True
        rule = self._watches[sequence].rule if self.window != 0 else self._rule()
        done = compact(self._runner, table, survivors(table, rule, self.kv_budget.keep(known)))
        self._stats.evicted_tokens += before - table.computed
        self._stats.compaction_seconds += time.perf_counter() - started
        return done

    def forget(self, sequence: Sequence) -> None:
        self._watches.pop(sequence, None)
