"""Prices each step against plain decoding, and credits the difference to the draft or to lookup."""

from weakref import WeakKeyDictionary

import numpy as np

from specfleet_engine.core.plain_calibration import PlainCalibration, TimedPass
from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.scheduling.batch import Batch, StepOutputs, VerifyResult
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.speculator import StepTiming
from specfleet_engine.util.arrays import total
from specfleet_store.savings import BySource, SavingsMeter, Totals


class StepSavings:
    """Feeds a `SavingsMeter` from the engine's steps."""

    def __init__(self, totals: Totals, target_costs: CostCurve) -> None:
        self._meter = SavingsMeter(totals)
        self._costs = target_costs
        self._joined_at: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()
        self._scale = 1.0
        """Measured time over the curve's, in the last step without prefill. The curve overprices a prefill."""
        self._plain_scale = 1.0
        """`_scale`, corrected for a plain pass."""
        self._calibration = PlainCalibration(target_costs)

    def record(self, batch: Batch, result: VerifyResult, outputs: StepOutputs, timing: StepTiming) -> None:
        decoded = int(np.count_nonzero(batch.state.decoding))
        if batch.state.prefilling:
            self._calibration.note_prefill()
        drafts, accepted = _drafts_by_source(result, outputs)
        drafts_s = self._price_pass(batch, result, timing, accepted=accepted, decoded=decoded) if decoded else 0
        draft_s = drafts_s / max(1, sum(drafts))
        extra_s = BySource(
            draft=drafts.draft * draft_s + timing.draft_s, lookup=drafts.lookup * draft_s + timing.lookup_s
        )
        self._meter.count_time(timing.step_s, extra_s)

        for sequence in outputs.started:
            self._joined_at[sequence] = self._meter.join(sequence.output_tokens)
        for sequence in outputs.finished:
            if sequence in self._joined_at:
                self._meter.leave(self._joined_at.pop(sequence), sequence.output_tokens)
        if len(outputs.finished) == len(batch.scheduled_tokens) and not batch.deferred:
            self._meter.go_idle()

    def _price_pass(
        self, batch: Batch, result: VerifyResult, timing: StepTiming, *, accepted: BySource, decoded: int
    ) -> float:
        """Counts the pass's tokens, and returns the time that its drafts added to it."""
        state = batch.state
        trees = result.trees
        contexts = self._costs.windows.attended(state.slots)
        keys = total(contexts)
        pairs = int(contexts @ state.counts)
        undrafted_s = self._costs.seconds(PassSize(state.known_tokens, keys, pairs))
        pairs += int(contexts @ (trees.sizes - 1))
        size = PassSize(state.known_tokens + trees.num_drafts, keys, pairs)
        drafted_s = self._costs.seconds(size)
        if state.prefilling:
            drafts_s = self._scale * (drafted_s - undrafted_s)
        else:
            correction = self._calibration.correction(TimedPass(size, trees.num_drafts, timing.verify_s))
            self._scale = timing.verify_s / drafted_s
            self._plain_scale = self._scale * min(correction, drafted_s / undrafted_s)
            drafts_s = self._scale * drafted_s - self._plain_scale * undrafted_s
        mean_keys = int(contexts @ state.decoding) // decoded

        def plain_step_s(requests: int) -> float:
            plain = PassSize(requests, requests * mean_keys, requests * mean_keys)
            return self._plain_scale * self._costs.seconds(plain)

        plain_batch = self._meter.plain_batch(decoded + len(batch.deferred))
        self._meter.count_tokens(
            accepted,
            decoded=decoded,
            batch=plain_batch,
            step_s=plain_step_s(decoded),
            batch_step_s=plain_step_s(plain_batch),
        )
        return drafts_s


def _drafts_by_source(result: VerifyResult, outputs: StepOutputs) -> tuple[BySource, BySource]:
    """The draft tokens that were verified, and those that were emitted. One that both sources had is lookup's."""
    trees = result.trees
    if not trees.num_drafts:
        return BySource(), BySource()
    forest = trees.forest
    is_draft = trees.depths > 0
    is_lookup = is_draft & (forest.hints[forest.parents[trees.nodes]] == trees.nodes)
    rows = result.paths.rows
    # A reply that ends may not take all of its path. The last token that it takes, the target made itself.
    emitted = rows[is_draft[rows] & (trees.depths[rows] < outputs.emitted[trees.owners[rows]])]
    lookups = int(np.count_nonzero(is_lookup))
    emitted_lookups = int(np.count_nonzero(is_lookup[emitted]))
    return BySource(trees.num_drafts - lookups, lookups), BySource(len(emitted) - emitted_lookups, emitted_lookups)
