"""The draft's prefill: when it would be repaid, and how it is spread over steps so as not to stall the streams."""

from collections.abc import Collection

import numpy as np

from specfleet_api.generation import FinishReason
from specfleet_engine.executor.cost_model import CostCurve
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kv import prefix
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.scheduling.step_plan import WorkModel
from specfleet_engine.speculation.calibration import MovingAverage
from specfleet_engine.speculation.proposers.draft_cache import CHUNKS_PER_STEP, DraftCache
from specfleet_engine.speculation.sizing import Sizer
from specfleet_engine.util.arrays import Floats, Ints

INLINE_BACKLOG_TOKENS = 8
"""A backlog this short is computed in the pass of the first level. A longer one needs a catch-up of its own."""
_USUAL_REPLY_TOKENS = 40
"""The prior for a reply's length."""
_RECENT_REPLIES = 100
_FREE_CATCH_UP_TOKENS = 2
"""A catch-up that takes no longer than this many plainly decoded tokens may start at once."""
_OUTPUT_PER_CATCH_UP_TOKEN = 4
"""A dearer one waits until output_tokens >= 4 * (cost_tokens - 2), since a short reply may never repay it."""


class CatchUpPrice:
    """Spreads the cost of a catch-up over the rest of its reply, whose length it guesses from the recent ones."""

    def __init__(self, costs: CostCurve) -> None:
        self._costs = costs
        self._reply_tokens = MovingAverage(prior=_USUAL_REPLY_TOKENS, window=_RECENT_REPLIES)
        self._stopped_share = MovingAverage(prior=1, window=_RECENT_REPLIES)

    @property
    def usual_reply_tokens(self) -> float:
        """How long a reply runs if no limit ends it: recent tokens / recent replies that stopped by themselves.

        A reply that its limit cut off shows only that it would have been longer.
        """
        return self._reply_tokens.value / self._stopped_share.value

    def count_reply(self, sequence: Sequence) -> None:
        self._reply_tokens.add(sequence.output_tokens)
        self._stopped_share.add(sequence.finish_reason == FinishReason.STOP)

    def tokens_per_step(self, sizer: Sizer, backlogs: Ints, acceptance: Floats) -> Floats:
        """What each sequence's catch-up would cost it in each remaining step. It is 1 for one that must wait.

        cost_tokens = the batch's plain tokens/s * the catch-up's time
        remaining tokens = max(usual reply - output, output), within the request's limit
        tokens per step = cost_tokens * (1 + acceptance / 2) / remaining tokens

        The caller takes this from the acceptance at every depth. So the factor, which lies between those that are
        exact for one level and for many, is less than the tokens of a step.

        In a batch, a reply that ends too soon costs each request a small part of the catch-up. So there the usual
        length may stand in for the output that a lone request has to show.
        """
        state = sizer.state
        behind = backlogs > INLINE_BACKLOG_TOKENS
        # After a prefill, the larger batch that is coming may have no use for the draft.
        if state.prefilling or sizer.late:
            return behind.astype(float)
        pairs = backlogs * self._costs.windows.attended(state.slots // 2)
        cost_tokens = sizer.plain_tokens_per_s * self._costs.prefill_seconds(backlogs, pairs)
        remaining = np.maximum(self.usual_reply_tokens - state.output_tokens, state.output_tokens)
        remaining = np.minimum(remaining, state.max_depths).clip(min=1)
        shown = np.minimum(remaining, len(sizer.speculating) * state.output_tokens)
        waits = np.maximum(shown, state.output_tokens) < _OUTPUT_PER_CATCH_UP_TOKEN * (
            cost_tokens - _FREE_CATCH_UP_TOKENS
        )
        return np.where(waits, 1, cost_tokens * (1 + acceptance / 2) / remaining) * behind


class CatchUpBudget:
    """The draft's prefill work for one step. A catch-up that it cuts short goes first in the next."""

    def __init__(self, runner: ModelRunner) -> None:
        self._work = WorkModel(runner)
        self._work_left = CHUNKS_PER_STEP * self._work.step_work
        self._cut_short: Sequence | None = None
        self.resumed: Sequence | None = None
        """The sequence whose catch-up the last step cut short, until this step has continued it."""

    def begin_step(self, scheduled: Collection[Sequence]) -> None:
        self._work_left = CHUNKS_PER_STEP * self._work.step_work
        self.resumed = self._cut_short if self._cut_short in scheduled else None
        self._cut_short = None

    def limit(self, target_work: float) -> None:
        self._work_left = min(self._work_left, CHUNKS_PER_STEP * target_work)

    def allows(self, cache: DraftCache, sequence: Sequence) -> bool:
        """Whether it is worth taking pages for the sequence in this step."""
        has_turn = self._work_left > 0 and self.resumed in (None, sequence)
        return has_turn or cache.backlog(sequence) <= INLINE_BACKLOG_TOKENS

    def pay(self, cache: DraftCache, sequence: Sequence, spare: int = 1) -> bool:
        """Pays for the backlog of a sequence that has its pages, so that the caller may compute it.

        If that is too dear, it computes what it can afford, short of the last `spare` tokens, and returns False.
        """
        backlog = cache.backlog(sequence)
        if self.resumed is sequence:
            self.resumed = None
        if backlog <= INLINE_BACKLOG_TOKENS:
            return True
        table = cache.tables[sequence]
        context = self._work.context(table.computed)
        affordable = self._work.chunk_tokens(context, self._work_left)
        if backlog <= affordable + spare:
            self._work_left = max(0, self._work_left - self._work.chunk_work(context, backlog))
            return True
        cache.catch_up({sequence: table.num_computed_tokens + affordable})
        prefix.cache_pages(table, sequence.tokens)  # for the sequence's siblings
        self._work_left = 0
        self._cut_short = sequence
        return False
