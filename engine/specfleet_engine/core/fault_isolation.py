"""Finds the request that made a pass raise, so that it fails alone.

A pass that raises has committed nothing. Its requests then take a step each by themselves. One that raises again goes
on without drafts, and fails if that raises too.
"""

import logging
from collections import deque

from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.forward_batch import dummy_batch
from specfleet_engine.kv.pool import PagePool, PageTable
from specfleet_engine.scheduling.scheduler import Batch
from specfleet_engine.scheduling.sequence import Sequence

log = logging.getLogger(__name__)


class FaultIsolator:
    def __init__(self) -> None:
        self._suspects: deque[Sequence] = deque()

    def narrow(self, batch: Batch) -> Batch:
        """The next suspect alone, or the whole batch if there is none."""
        while self._suspects:
            if (suspect := self._suspects.popleft()) in batch.counts:
                return Batch(batch.spare_tokens, {suspect: batch.counts[suspect]})
        return batch

    def culprit(self, batch: Batch, error: Exception) -> Sequence | None:
        """None while there is more to try."""
        first, *others = batch.counts
        if others:
            log.warning("a step raised; its %d requests will be tried one by one", len(batch.counts), exc_info=error)
        elif first.speculates:
            log.warning("a request raised while it was drafted for, and goes on without drafts", exc_info=error)
            first.may_speculate = False
        else:
            return first
        self._suspects.extendleft(reversed(batch.counts))
        return None


def check_health(runner: ModelRunner, pool: PagePool) -> None:
    """Raises if even a pass that belongs to no request does."""
    table = PageTable(pool, runner.page_tokens)
    if table.grow(1):
        runner.run(dummy_batch(1, page=table.pages[0]))
        table.truncate(0)
