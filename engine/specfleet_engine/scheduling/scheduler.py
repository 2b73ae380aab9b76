"""The scheduler, which owns the batch and the target's KV pages."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from specfleet_api.generation import Chunk, InvalidRequest
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES
from specfleet_engine.kv import prefix
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.scheduling.batch import Batch, DraftTrees, Proposal, StepOutputs, VerifyResult
from specfleet_engine.scheduling.compaction import KvBudget
from specfleet_engine.scheduling.draft_tree import DraftTree
from specfleet_engine.scheduling.evictor import Evictor
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.scheduling.sequence_errors import SequenceErrors
from specfleet_engine.util.stats import Stats

_OFFLOAD_AHEAD_PAGES = 32
"""A GPU copies this many cached pages to the host tier during a pass, so that reusing one waits for no copy."""


class Scheduler:
    """Chooses each step's work, first come first served, under one token budget and one page pool.

    A sequence has known tokens and computed tokens, and each step lets the second catch up with the first. That one
    rule covers chunked prefill, decoding, and recomputing after a preemption.
    """

    def __init__(
        self,
        pool: PagePool,
        runner: ModelRunner,
        *,
        max_sequences: int,
        stats: Stats,
        errors: SequenceErrors,
        clock: Callable[[], float],
    ) -> None:
        self._pool = pool
        self._runner = runner
        self._max_sequences = max_sequences
        self._stats = stats
        self.errors = errors
        self._clock = clock
        self._run_alone: deque[Sequence] = deque()
        self._uncommitted: Batch | None = None
        self.sequences: dict[str, Sequence] = {}
        """Every unfinished sequence, by its request id."""
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """Oldest first. Once a batch has been scheduled, each holds pages for all its known tokens."""
        self.evictor: Evictor | None = None

    @property
    def kv_budget(self) -> KvBudget | None:
        return self.evictor.kv_budget if self.evictor else None

    def add(self, sequence: Sequence) -> None:
        if sequence.id in self.sequences:
            raise InvalidRequest("id", f"request id {sequence.id!r} is in use")
        self.sequences[sequence.id] = sequence
        self.waiting.append(sequence)
        self._update_gauges()

    def remove(self, sequence: Sequence) -> None:
        """Drops a finished or aborted sequence, and frees its pages."""
        del self.sequences[sequence.id]
        queue = self.running if sequence in self.running else self.waiting
        queue.remove(sequence)
        sequence.kv.truncate(0)
        prefix.discard_swapped(sequence.kv)
        if self.evictor:
            self.evictor.forget(sequence)
        self._update_gauges()

    def abandon_batch(self) -> Batch | None:
        """After a step has raised, returns its batch if that had been scheduled and none of it was committed."""
        batch = self._uncommitted
        self._uncommitted = None
        return batch

    def run_alone(self, sequences: Iterable[Sequence]) -> None:
        """Gives each of these sequences one of the next steps to itself."""
        self._run_alone.extendleft(reversed(list(sequences)))

    def schedule(self, defer: Callable[[Collection[Sequence]], list[Sequence]]) -> Batch:
        """Chooses the next batch. Of the chosen sequences, `defer` names those that should skip this pass."""
        started_at = self._clock()
        preempted = self._make_room_for_running()
        scheduled, spare_tokens = self._share_token_budget(may_admit=not preempted)
        self._update_gauges()
        while self._run_alone:
            sequence = self._run_alone.popleft()
            if sequence in scheduled:
                scheduled = {sequence: scheduled[sequence]}
                break
        # From here on, an error can be retried, so the batch is recorded before it is complete.
        self._uncommitted = Batch(scheduled, spare_tokens, deferred=(), observed_tokens={}, started_at=started_at)
        deferred = tuple(defer(scheduled.keys()))
        for sequence in deferred:
            del scheduled[sequence]
        observed = self.evictor.observed_tokens(scheduled) if self.evictor else {}
        self._uncommitted = replace(self._uncommitted, deferred=deferred, observed_tokens=observed)
        return self._uncommitted

    def reserve_slots(self, batch: Batch, proposal: Proposal) -> DraftTrees:
        """Gives KV slots to the proposed nodes, best first, and returns each sequence's tree of those that got one.

        Drafts take only free pages, so they never cause a preemption.
        """
        reserved: dict[Sequence, set[int]] = {}
        for sequence, node in proposal.nodes:
            nodes = reserved.setdefault(sequence, set())
            if len(nodes) < MAX_TREE_NODES and sequence.kv.grow(sequence.slots + len(nodes) + 1):
                nodes.add(node)
        if self._runner.on_gpu:
            self._pool.save_ahead(_OFFLOAD_AHEAD_PAGES)
        trees = {}
        for sequence in batch.scheduled_tokens:
            if sequence in reserved:
                trees[sequence] = proposal.trees[sequence].subtree(reserved[sequence])
            else:
                trees[sequence] = DraftTree(sequence.tokens[-1])
        return trees

    def commit(self, batch: Batch, result: VerifyResult) -> StepOutputs:
        """Appends the accepted tokens, keeps their KV, and frees the slots of the rejected drafts."""
        self._uncommitted = None
        outputs: dict[Sequence, Chunk] = {}
        for sequence, path in result.paths.items():
            try:
                chunk = sequence.extend(path.tokens, path.nodes) if path.tokens else None
                self._keep_accepted_kv(sequence, batch, result)
            except Exception as error:
                self.errors.report(sequence, error)
                continue
            if chunk:
                outputs[sequence] = chunk
                sequence.drafted += result.trees[sequence].num_drafts
                sequence.accepted += len(path.nodes) - 1
        return outputs

    def free_pages(self) -> None:
        """Removes the finished sequences, and evicts from those that are over their KV budget.

        It comes after the draft has freed its trees, or an eviction might reclaim draft pages without need.
        """
        for sequence in [sequence for sequence in self.running if sequence.finish_reason]:
            self.remove(sequence)
        if self.evictor:
            self._evict(self.evictor)

    def _make_room_for_running(self) -> bool:
        """Preempts the youngest sequences until the others fit, and says whether it preempted any."""
        before = len(self.running)
        index = 0
        while index < len(self.running):
            if self._allocate(self.running[index]):
                index += 1
            else:
                self._preempt_youngest()
        return len(self.running) < before

    def _share_token_budget(self, may_admit: bool) -> tuple[dict[Sequence, int], int]:
        """Returns the tokens that each sequence computes, and the tokens left. Admits while there is budget."""
        scheduled: dict[Sequence, int] = {}
        spare_tokens = self._runner.max_tokens - len(self.running)  # every running sequence computes at least one
        prefill_tokens = self._runner.prefill_tokens
        while True:
            if len(scheduled) == len(self.running):
                if not (may_admit and prefill_tokens > 0 and spare_tokens and self._admit_next()):
                    return scheduled, spare_tokens
                spare_tokens -= 1
            sequence = self.running[len(scheduled)]
            extra = max(0, min(sequence.pending - 1, spare_tokens, prefill_tokens - 1))
            scheduled[sequence] = 1 + extra
            spare_tokens -= extra
            if not sequence.decoding:
                prefill_tokens -= 1 + extra

    def _admit_next(self) -> bool:
        """Starts the first waiting sequence from its cached prefix, if there is room for it."""
        if not self.waiting or len(self.running) >= self._max_sequences:
            return False
        sequence = self.waiting[0]
        table = sequence.kv
        # The last token needs logits, and an eviction policy may need the attention scores of more.
        recomputed_tokens = max(1, self.evictor.window or 0) if self.evictor else 1
        cached = prefix.find(table, sequence.tokens, recomputed_tokens)
        slots = len(sequence.tokens) - cached.dropped
        shared_pages = self._pool.in_use(cached.keys)
        needed_pages = table.pages_short(slots) - shared_pages
        if self.kv_budget:
            max_slots = self.kv_budget.max_tokens(len(sequence.tokens))
            if slots > max_slots:  # its first eviction will copy the shared pages that it keeps
                needed_pages += min(shared_pages, table.pages_short(max_slots))
        # Leave each running sequence a page, or the newcomer would be preempted as soon as its prompt is done.
        if not self._pool.make_room(needed_pages + len(self.running)):
            return False
        prefix.attach(table, cached)
        if not self._allocate(sequence):
            prefix.swap_out(table)
            return False
        if not sequence.started_at:
            sequence.started_at = time.monotonic()
            sequence.cached_tokens = min(table.computed, sequence.prompt_tokens)
        self.running.append(self.waiting.popleft())
        return True

    def _allocate(self, sequence: Sequence) -> bool:
        """Finds pages for all of a sequence's known tokens, reclaiming the draft's pages if need be."""
        return self._pool.make_room(sequence.kv.pages_short(sequence.slots)) and sequence.kv.grow(sequence.slots)

    def _preempt_youngest(self) -> None:
        """Swaps the youngest sequence out. Any of its pages that are lost meanwhile are computed again."""
        prefix.swap_out(self.running[-1].kv)
        self.waiting.appendleft(self.running.pop())
        self._stats.preemptions += 1
        self._update_gauges()

    def _keep_accepted_kv(self, sequence: Sequence, batch: Batch, result: VerifyResult) -> None:
        """Moves the accepted nodes' KV into place behind the known tokens, and frees the rest of the tree."""
        table = sequence.kv
        accepted = result.paths[sequence].nodes[1:]
        table.computed += batch.scheduled_tokens[sequence]
        if self.evictor and sequence in batch.observed_tokens:
            self.evictor.observe(sequence, result.attention_scores[sequence], batch.observed_tokens[sequence], accepted)
        self._runner.keep(table, [table.computed + node - 1 for node in accepted])
        table.truncate(sequence.slots)
        prefix.cache_pages(table, sequence.tokens)

    def _evict(self, evictor: Evictor) -> None:
        """Brings each sequence within its KV budget, preempting others if that needs pages."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            try:
                done = sequence in self.errors.collected or evictor.evict(sequence)
            except Exception as error:
                self.errors.report(sequence, error)
                continue
            if done:
                index += 1
            else:
                self._preempt_youngest()

    def _update_gauges(self) -> None:
        """Publishes the load at once, so that a gateway does not route by stale figures during a long pass."""
        self._stats.running = len(self.running)
        self._stats.waiting = len(self.waiting)
        self._stats.kv_usage = self._pool.usage
        self._stats.cached_pages = self._pool.cached
