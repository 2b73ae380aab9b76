"""Compares each step with plain decoding. The sizing of the next trees rests on the result."""

from typing import NamedTuple

from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.scheduling.batch import Batch, StepOutputs
from specfleet_engine.scheduling.draft_trees import DraftTrees
from specfleet_engine.util.arrays import Ints, total

_SMOOTHING = 0.05
_MAX_PROPOSING_STEPS = 2
"""Proposing counts as at most this many plain steps of lag. More is a stall, which the trees did not cause."""
_FRUITLESS_SHARE = 0.005
"""Planning that leads to no draft may take this share of the time."""
_MAX_REST_STEPS = 16


class DecodeTiming(NamedTuple):
    """A step without prefill, beside the plain step that it replaced."""

    step_s: float
    tokens_per_sequence: float
    plain_pass: PassSize
    plain_step_s: float
    """The measured time of verifying, scaled by the cost curve to `plain_pass`. So it shares the machine's noise."""
    slots: Ints
    """The context of each sequence in the pass."""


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

    def rest_steps(self, planning_s: float, plain_step_s: float) -> int:
        """How many steps to decode plainly after planning has taken this long, and found nothing to draft."""
        return min(int(planning_s / (_FRUITLESS_SHARE * plain_step_s)), _MAX_REST_STEPS)

    def update_speedup(
        self,
        batch: Batch,
        trees: DraftTrees,
        outputs: StepOutputs,
        *,
        propose_s: float,
        verify_s: float,
        catch_up_s: float,
    ) -> DecodeTiming | None:
        """Counts a step and returns its timing, unless it held a prefill, which would distort both.

        `catch_up_s` is the part of proposing in which the draft read prompts. It is paid once, so the rate omits it.
        """
        state = batch.state
        if len(outputs.sequences) != state.known_tokens:
            return None
        contexts = self._costs.windows.attended(state.slots)
        keys = total(contexts)
        all_keys = keys + batch.deferred_keys(self._costs.windows)
        plain_pass = PassSize(state.known_tokens + len(batch.deferred), all_keys, all_keys)
        plain_pass_s = self._costs.seconds(plain_pass)
        tree_pass = PassSize(len(trees.tokens), keys, int(contexts @ trees.sizes))
        timing = DecodeTiming(
            step_s=propose_s + verify_s,
            tokens_per_sequence=int(outputs.emitted.sum()) / plain_pass.tokens,
            plain_pass=plain_pass,
            plain_step_s=verify_s * plain_pass_s / self._costs.seconds(tree_pass),
            slots=state.slots,
        )
        # The sizer multiplies the speed-up by the curve's plain rate, so it is taken against the curve.
        speculated = batch.deferred or trees.num_drafts
        relative_step_time = (timing.step_s - catch_up_s) / (plain_pass_s if speculated else verify_s)
        self._relative_step_time += _SMOOTHING * (relative_step_time - self._relative_step_time)
        self._tokens_per_sequence += _SMOOTHING * (timing.tokens_per_sequence - self._tokens_per_sequence)
        return timing

    def update_lag(self, batch: Batch, trees: DraftTrees, outputs: StepOutputs, propose_s: float) -> None:
        """Adds to each decoding sequence's lag the tokens that plain decoding would have made, less those it got.

        plain tokens = 1 + (proposing time + the target's extra time for the drafts) / plain step time

        The target's times come from its cost curve, or the machine's noise would pass for lag.
        """
        state = batch.state
        decoding = state.decoding.nonzero()[0]
        count = len(decoding) + len(batch.deferred)
        if not count:
            return
        contexts = self._costs.windows.attended(state.slots)
        draft_pairs = int(contexts @ (trees.sizes - 1))
        with_drafts_s = self._costs.seconds(PassSize(state.known_tokens + trees.num_drafts, 0, draft_pairs))
        without_drafts_s = self._costs.seconds(PassSize(state.known_tokens + len(batch.deferred), 0, 0))
        keys = int(contexts @ state.decoding) + batch.deferred_keys(self._costs.windows)
        plain_s = self._costs.seconds(PassSize(count, keys, keys))
        plain_tokens = 1 + min(propose_s / plain_s, _MAX_PROPOSING_STEPS) + (with_drafts_s - without_drafts_s) / plain_s
        for index, lag in zip(decoding.tolist(), (plain_tokens - outputs.emitted[decoding]).tolist(), strict=True):
            state.sequences[index].lag_tokens += lag
        for sequence in batch.deferred:
            sequence.lag_tokens += plain_tokens
