"""Fills in `Stats` from what each step did."""

from specfleet_api.generation import Chunk
from specfleet_api.policy import K_LIMIT
from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.scheduling.scheduler import Batch
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.tree import Path, Tree
from specfleet_engine.util.stats import Stats

_USUAL_DEPTH = 4
"""The level cost is quoted at one depth, so that it does not move with the K that is chosen from it."""
_SMOOTHING = 0.05
_MOST_PROPOSING = 2
"""In plain steps. More is taken for a stall, which is no fault of the other requests' trees."""


class StepMetrics:
    def __init__(self, stats: Stats, target: CostCurve, draft: CostCurve | None) -> None:
        self._stats, self._target, self.draft = stats, target, draft
        self._plain_steps = self._tokens_per_sequence = 1.0
        self._trials_before: int | None = None
        self._quote(PassSize(1, 0, 0))

    @property
    def speedup(self) -> float:
        """Over the last few dozen steps, and never below plain decoding, which is always to be had."""
        return max(1, self._tokens_per_sequence / self._plain_steps)

    def count_prompt(self, sequence: Sequence) -> None:
        self._stats.prompt_tokens += sequence.prompt_tokens
        if sequence.kv.salt is not None:
            self._stats.prefix_queries += sequence.prompt_tokens
            self._stats.prefix_hits += sequence.cached_tokens

    def count_drafts(self, tree: Tree, path: Path) -> None:
        """Call it just before the proposers learn of the path."""
        stats, accepted = self._stats, len(path.nodes) - 1
        self._count_levels()
        self._trials_before = stats.trials
        if tree.drafts:
            stats.drafts += 1
            stats.draft_tokens += tree.drafts
            stats.accepted_tokens += accepted
            for position in range(accepted):
                stats.accepted_per_position[position] += 1

    def count_step(
        self, batch: Batch, trees: list[Tree], chunks: list[Chunk], propose_s: float, verify_s: float
    ) -> None:
        self._count_levels()
        self._count_lag(batch, trees, chunks, propose_s)
        seconds = propose_s + verify_s
        stats, tokens = self._stats, sum(len(chunk.token_ids) for chunk in chunks)
        stats.generation_tokens += tokens
        if len(chunks) != sum(batch.counts.values()):
            return  # a prompt was computed too
        keys = sum(sequence.slots for sequence in (*batch.counts, *batch.resting))
        plain = PassSize(len(chunks) + len(batch.resting), keys, keys)
        drafted = batch.resting or any(tree.drafts for tree in trees)
        stats.decode_seconds += seconds
        plain_s = self._target.seconds(plain) if drafted else verify_s
        stats.plain_seconds += plain_s * tokens / plain.tokens
        self._plain_steps += _SMOOTHING * (seconds / plain_s - self._plain_steps)
        self._tokens_per_sequence += _SMOOTHING * (tokens / plain.tokens - self._tokens_per_sequence)
        self._quote(plain)

    def _count_lag(self, batch: Batch, trees: list[Tree], chunks: list[Chunk], propose_s: float) -> None:
        """The target's pass counts at its expected time, or the machine's noise would pass for lag."""
        made = {chunk.request_id: len(chunk.token_ids) for chunk in chunks}
        stepped = (one for one, count in batch.counts.items() if count == 1 and one.id in made)
        if not (decoding := [*(one for one in stepped if one.output_tokens > made[one.id]), *batch.resting]):
            return
        seconds, known = self._target.seconds, sum(batch.counts.values())
        drafts = [(tree.drafts, one.slots) for one, tree in zip(batch.counts, trees, strict=True)]
        verified = PassSize(known + sum(nodes for nodes, _ in drafts), 0, sum(nodes * slots for nodes, slots in drafts))
        keys = sum(one.slots for one in decoding)
        plain_s = seconds(PassSize(len(decoding), keys, keys))
        extra_s = seconds(verified) - seconds(PassSize(known + len(batch.resting), 0, 0))
        due_tokens = 1 + min(propose_s / plain_s, _MOST_PROPOSING) + extra_s / plain_s
        for one in decoding:
            one.lag_tokens += due_tokens - made.get(one.id, 0)

    def _count_levels(self) -> None:
        """The last path added one trial for each level of the draft model that it reached, which lookup does not."""
        if self._trials_before is not None:
            for position in range(min(self._stats.trials - self._trials_before, K_LIMIT)):
                self._stats.trials_per_position[position] += 1
        self._trials_before = None

    def _quote(self, plain: PassSize) -> None:
        if not self.draft:
            return
        plain_s, wider = self._target.seconds(plain), 1 + _USUAL_DEPTH
        verify_s = self._target.seconds(PassSize(plain.tokens * wider, plain.keys, plain.pairs * wider)) - plain_s
        cost = (self.draft.seconds(plain) + max(0, verify_s) / _USUAL_DEPTH) / plain_s
        last = self._stats.level_cost or cost
        self._stats.level_cost = last + _SMOOTHING * (cost - last)
