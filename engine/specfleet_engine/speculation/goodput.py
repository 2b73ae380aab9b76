"""Compares each step with plain decoding. The sizing of the next trees rests on the result."""

from typing import NamedTuple

from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.scheduling.batch import Batch, DraftTrees, StepOutputs
from specfleet_engine.scheduling.sequence import Sequence

_SMOOTHING = 0.05
_MAX_PROPOSING_STEPS = 2
"""Proposing counts as at most this many plain steps of lag. More is a stall, which the trees did not cause."""


class DecodeTiming(NamedTuple):
    """A step without prefill, beside the plain step that it replaced."""

    step_s: float
    tokens_per_sequence: float
    plain_pass: PassSize
    plain_step_s: float
    """The measured time of verifying, scaled by the cost curve to `plain_pass`. So it shares the machine's noise."""


class GoodputTracker:
    """Tracks the batch's recent speed-up over plain decoding, and how far each sequence lags behind it."""

    def __init__(self, target_costs: CostCurve) -> None:
        self._costs = target_costs
        self._tokens_per_sequence = 1.0
        self._relative_step_time = 1.0

    @property
    def speedup(self) -> float:
        """Over the last few dozen steps: (tokens for each sequence) / (step time / plain step time).

        It is never below 1, since plain decoding is always to be had.
        """
        return max(1, self._tokens_per_sequence / self._relative_step_time)

    def update_speedup(
        self, batch: Batch, trees: DraftTrees, outputs: StepOutputs, *, propose_s: float, verify_s: float
    ) -> DecodeTiming | None:
        """Counts a step and returns its timing, unless it held a prefill, which would distort both."""
        if len(outputs) != sum(batch.scheduled_tokens.values()):
            return None
        plain_pass = _plain_pass([*batch.scheduled_tokens, *batch.deferred])
        plain_pass_s = self._costs.seconds(plain_pass)
        timing = DecodeTiming(
            step_s=propose_s + verify_s,
            tokens_per_sequence=sum(len(chunk.token_ids) for chunk in outputs.values()) / plain_pass.tokens,
            plain_pass=plain_pass,
            plain_step_s=verify_s * plain_pass_s / self._costs.seconds(_tree_pass(trees)),
        )
        # The sizer multiplies the speed-up by the curve's plain rate, so it is taken against the curve.
        speculated = batch.deferred or any(tree.num_drafts for tree in trees.values())
        relative_step_time = timing.step_s / (plain_pass_s if speculated else verify_s)
        self._relative_step_time += _SMOOTHING * (relative_step_time - self._relative_step_time)
        self._tokens_per_sequence += _SMOOTHING * (timing.tokens_per_sequence - self._tokens_per_sequence)
        return timing

    def update_lag(self, batch: Batch, trees: DraftTrees, outputs: StepOutputs, propose_s: float) -> None:
        """Adds to each decoding sequence's lag the tokens that plain decoding would have made, less those it got.

        plain tokens = 1 + (proposing time + the target's extra time for the drafts) / plain step time

        The target's times come from its cost curve, or the machine's noise would pass for lag.
        """
        emitted = dict.fromkeys(batch.deferred, 0)
        for sequence, chunk in outputs.items():
            is_first_output = sequence.output_tokens == len(chunk.token_ids)
            if batch.scheduled_tokens[sequence] == 1 and not is_first_output:
                emitted[sequence] = len(chunk.token_ids)
        if not emitted:
            return
        known_tokens = sum(batch.scheduled_tokens.values())
        draft_tokens = sum(tree.num_drafts for tree in trees.values())
        draft_pairs = sum(tree.num_drafts * sequence.slots for sequence, tree in trees.items())
        with_drafts_s = self._costs.seconds(PassSize(known_tokens + draft_tokens, 0, draft_pairs))
        without_drafts_s = self._costs.seconds(PassSize(known_tokens + len(batch.deferred), 0, 0))
        plain_s = self._costs.seconds(_plain_pass(list(emitted)))
        plain_tokens = 1 + min(propose_s / plain_s, _MAX_PROPOSING_STEPS) + (with_drafts_s - without_drafts_s) / plain_s
        for sequence, tokens in emitted.items():
            sequence.lag_tokens += plain_tokens - tokens


def _tree_pass(trees: DraftTrees) -> PassSize:
    """The pass that verifies these trees."""
    return PassSize(
        tokens=sum(len(tree.tokens) for tree in trees.values()),
        keys=sum(sequence.slots for sequence in trees),
        pairs=sum(sequence.slots * len(tree.tokens) for sequence, tree in trees.items()),
    )


def _plain_pass(sequences: list[Sequence]) -> PassSize:
    """The pass that decodes one token for each sequence."""
    keys = sum(sequence.slots for sequence in sequences)
    return PassSize(len(sequences), keys, keys)
