"""The scheduler, which owns the batch and the target's KV pages."""

import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import partial

import numpy as np

from specfleet_api.generation import InvalidRequest
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES
from specfleet_engine.kv import prefix
from specfleet_engine.kv.pool import CachedPages, PagePool, count_pages
from specfleet_engine.scheduling.admission import Shortfall
from specfleet_engine.scheduling.batch import Batch, Proposal, StepOutputs, VerifyResult
from specfleet_engine.scheduling.compaction import KvBudget
from specfleet_engine.scheduling.draft_trees import DraftTrees
from specfleet_engine.scheduling.evictor import Evictor
from specfleet_engine.scheduling.policy import FairPolicy
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.scheduling.sequence_errors import SequenceErrors
from specfleet_engine.scheduling.shared_prompts import SharedPrompts
from specfleet_engine.scheduling.step_plan import StepPlan, WorkModel
from specfleet_engine.util.stats import Stats

_OFFLOAD_AHEAD_PAGES = 32
"""A GPU copies this many cached pages to the host tier during a pass, so that reusing one waits for no copy."""


class Scheduler:
    """Carries out its policy's choice of each step's work, under one token budget and one page pool.

    A sequence has known tokens and computed tokens, and each step lets the second catch up with the first. That one
    rule covers chunked prefill, decoding, and recomputing after a preemption.
    """

    def __init__(
        self,
        pool: PagePool,
        runner: ModelRunner,
        policy: FairPolicy,
        *,
        stats: Stats,
        errors: SequenceErrors,
        clock: Callable[[], float],
    ) -> None:
        self._pool = pool
        self._runner = runner
        self.policy = policy
        self._work = WorkModel(runner)
        self._prompts = SharedPrompts(pool, runner)
        self._stats = stats
        self.errors = errors
        self._clock = clock
        self._step_began = 0.0
        self._run_alone: deque[tuple[Sequence, int]] = deque()
        self._uncommitted: Batch | None = None
        self.sequences: dict[str, Sequence] = {}
        """Every unfinished sequence, by its request id."""
        self.waiting: dict[Sequence, None] = {}
        self.running: dict[Sequence, None] = {}
        """Once a batch has been scheduled, each holds pages for its known tokens, or for a pass of them."""
        self.evictor: Evictor | None = None

    @property
    def kv_budget(self) -> KvBudget | None:
        return self.evictor.kv_budget if self.evictor else None

    def set_evictor(self, evictor: Evictor | None) -> None:
        self.evictor = evictor
        self._prompts.recomputed_tokens = max(1, evictor.window or 0) if evictor else 1

    def add(self, sequence: Sequence) -> None:
        if sequence.id in self.sequences:
            raise InvalidRequest("id", f"request id {sequence.id!r} is in use")
        self.sequences[sequence.id] = sequence
        self.waiting[sequence] = None
        self._prompts.add(sequence)
        if self._prompts.has_siblings(sequence):  # the first of them has been charged for the prompt
            self.policy.on_added(sequence, self._prompts.recomputed_tokens + sequence.output_tokens)
        else:
            self.policy.on_added(sequence, self._uncached_tokens(sequence))
        self._update_gauges()

    def remove(self, sequence: Sequence) -> None:
        """Drops a finished or aborted sequence, and frees its pages."""
        del self.sequences[sequence.id]
        self.running.pop(sequence, None)
        self.waiting.pop(sequence, None)
        self.policy.on_removed(sequence)
        sequence.kv.truncate(0)
        self._prompts.remove(sequence)
        prefix.discard_swapped(sequence.kv)
        if self.evictor:
            self.evictor.forget(sequence)
        self._update_gauges()

    def abandon_batch(self) -> Batch | None:
        """After a step has raised, returns its batch if that had been scheduled and none of it was committed."""
        batch = self._uncommitted
        self._uncommitted = None
        return batch

    def overflows(self, sequence: Sequence, max_queue: int) -> bool:
        """Whether a new sequence that has had one step in which to start must be refused.

        Choices that only wait for their prompt do not count while the batch has places for them. And a caller's first
        sequence is refused only if callers, and not their choices, fill the queue. Each tenant has its own.
        """
        if sequence.started_at is not None:
            return False
        share = self.policy.share_of(sequence)
        if share.waiting <= max_queue:
            return False
        caller = self.policy.caller_of(sequence)
        if len(caller.running) + len(caller.waiting) == 1:
            return share.waiting_callers > max_queue
        followers = sum(self._prompts.follows(each) for each in self.waiting if each.tenant == sequence.tenant)
        return share.waiting - min(followers, self.policy.places - len(self.running)) > max_queue

    def run_alone(self, scheduled_tokens: Mapping[Sequence, int]) -> None:
        """Gives each of these sequences one of the next steps to itself, for so many tokens."""
        self._run_alone.extendleft(reversed(list(scheduled_tokens.items())))

    def schedule(self, defer: Callable[[Collection[Sequence]], list[Sequence]]) -> Batch:
        """Chooses the next batch. Of the chosen sequences, `defer` names those that should skip this pass."""
        self._step_began = self._clock()
        self._make_room_for_running()
        runner = self._runner
        # If logits are scarcer than tokens, one row of them is kept for each place in the batch.
        kept_rows = self.policy.places if runner.max_scored_rows < runner.max_tokens else 0
        plan = StepPlan(self._work, runner.max_tokens, runner.prefill_tokens, runner.max_scored_rows - kept_rows)
        self.policy.fill(plan, admit=partial(self._admit, plan))
        self._update_gauges()
        scheduled = self._next_to_run_alone() or plan.tokens
        spare_rows = runner.max_scored_rows - len(scheduled) - plan.scored_tokens
        spare_tokens = max(0, min(runner.max_tokens - sum(scheduled.values()), spare_rows))
        spare_work = max(0, plan.work_left) if plan.is_short else None
        if spare_work is not None:
            spare_tokens = min(spare_tokens, int(spare_work))
        started_at = self._clock()
        # From here on, an error can be retried, so the batch is recorded before it is complete.
        self._uncommitted = Batch(scheduled, spare_tokens, deferred=(), observed_tokens={}, started_at=started_at)
        deferred = tuple(defer(scheduled.keys()))
        for sequence in deferred:
            del scheduled[sequence]
        observed = self.evictor.observed_tokens(scheduled) if self.evictor else {}
        self._uncommitted = Batch(
            scheduled, spare_tokens, deferred, observed_tokens=observed, started_at=started_at, spare_work=spare_work
        )
        return self._uncommitted

    def reserve_slots(self, batch: Batch, proposal: Proposal) -> DraftTrees:
        """Gives KV slots to the proposed nodes, best first, and returns each sequence's tree of those that got one.

        Drafts take only free pages, so they never cause a preemption.
        """
        if self._runner.on_gpu:
            self._pool.save_ahead(_OFFLOAD_AHEAD_PAGES)
        trees = DraftTrees(*proposal)
        if not trees.num_drafts:
            return trees
        state = batch.state
        slots = state.slots[trees.owners] + trees.offsets - 1
        # Only a node in a page's first slot needs a page. A tree ends where one is refused, or where its masks do.
        opening = ((slots % self._runner.page_tokens == 0) & (trees.offsets > 0)).nonzero()[0]
        max_offsets = np.full(len(trees.sizes), MAX_TREE_NODES)
        for row in opening[trees.ranks[opening].argsort()].tolist():
            owner = trees.owners.item(row)
            offset = trees.offsets.item(row)
            if offset <= max_offsets[owner] and not state.sequences[owner].kv.grow(slots.item(row) + 1):
                max_offsets[owner] = offset - 1
        unplaced = trees.ranks[trees.offsets > max_offsets[trees.owners]]
        return DraftTrees(proposal.forest, np.delete(proposal.nodes, unplaced)) if len(unplaced) else trees

    def commit(self, batch: Batch, result: VerifyResult) -> StepOutputs:
        """Appends the accepted tokens, keeps their KV, and frees the slots of the rejected drafts."""
        self._uncommitted = None
        paths = result.paths
        outputs = StepOutputs([], paths.lengths.copy(), [], [])
        tokens = paths.tokens.tolist()
        offsets = (result.trees.offsets[paths.rows] - 1).tolist()  # of their slots, from the end of the known tokens
        end = 0
        sequences = zip(
            batch.scheduled_tokens.items(), paths.lengths.tolist(), result.trees.sizes.tolist(), strict=True
        )
        for index, ((sequence, count), length, tree_size) in enumerate(sequences):
            first = end
            end += length
            before = len(sequence.tokens)
            try:
                sequence.extend(tokens[first:end])
                sequence.kv.computed += count
                self._keep_accepted_kv(sequence, offsets[first + 1 : end], batch, result)
            except Exception as error:
                outputs.emitted[index] = 0
                self.errors.report(sequence, error)
                continue
            if not length:
                continue
            outputs.sequences.append(sequence)
            if tree_size > 1:
                sequence.drafted += tree_size - 1
                sequence.accepted += length - 1
            if count > 1 or before == sequence.prompt_tokens:
                self._prompts.on_prefilled(sequence)
                self.policy.on_prefilled(sequence)
            if sequence.first_token_at is None:
                sequence.first_token_at = self._clock()
                sequence.first_token_count = sequence.output_tokens
            if before == sequence.prompt_tokens:
                outputs.started.append(sequence)
            if sequence.finish_reason:
                outputs.emitted[index] = len(sequence.tokens) - before
                outputs.finished.append(sequence)
        self.policy.on_step(self._clock() - self._step_began)
        return outputs

    def free_pages(self, outputs: StepOutputs) -> None:
        """Removes the finished sequences, and evicts from those that are over their KV budget.

        It comes after the draft has freed its trees, or an eviction might reclaim draft pages without need.
        """
        for sequence in outputs.finished:
            self.remove(sequence)
        if self.evictor:
            self._evict(self.evictor)

    def _make_room_for_running(self) -> None:
        """Preempts sequences until the others have pages for their known tokens."""
        for sequence in [each for each in self.running if len(each.tokens) - each.kv.dropped > each.kv.slots]:
            while sequence in self.running and not self._allocate(sequence):
                self._preempt(self.policy.victim())

    def _next_to_run_alone(self) -> dict[Sequence, int]:
        while self._run_alone:
            sequence, count = self._run_alone.popleft()
            if sequence in self.running:
                return {sequence: min(count, sequence.pending)}
        return {}

    def _admit(self, plan: StepPlan, sequence: Sequence) -> Shortfall:
        """Starts a waiting sequence from its cached pages, if it fits or others must give way to it."""
        if self._prompts.awaits_leader(sequence):
            return Shortfall()
        cached = self._prompts.find(sequence)
        shortfall = self._shortfall(sequence, cached)
        while shortfall:  # it may still lack pages that it had expected to share with a victim
            victims = self.policy.victims_for(sequence, shortfall)
            if not victims:
                return shortfall
            for victim in victims:
                plan.discard(victim)
                self._preempt(victim)
            shortfall = self._shortfall(sequence, cached)
        self._prompts.attach(sequence, cached)
        if not self._allocate(sequence):
            prefix.swap_out(sequence.kv)
            return Shortfall(pages=1)
        sequence.started_at = sequence.started_at or time.monotonic()
        del self.waiting[sequence]
        self.running[sequence] = None
        self._prompts.on_admitted(sequence)
        self.policy.on_admitted(sequence)
        return Shortfall()

    def _shortfall(self, sequence: Sequence, cached: CachedPages) -> Shortfall:
        """What the sequence lacks. If it lacks nothing, the draft's pages have been reclaimed as far as it needs."""
        table = sequence.kv
        slots = len(sequence.tokens) - cached.dropped
        shared_pages = self._pool.in_use(cached.keys)
        needed_pages = table.pages_needed(slots, cached.computed) - shared_pages
        if self.kv_budget:
            max_slots = self.kv_budget.max_tokens(len(sequence.tokens))
            if slots > max_slots:  # its first eviction will copy the shared pages that it keeps
                needed_pages += min(shared_pages, table.pages_needed(max_slots))
        # Leave each running sequence a block, or the newcomer would be preempted as soon as its prompt is done.
        needed_pages += len(self.running) * table.groups
        places = len(self.running) + 1 - self.policy.places
        if places <= 0 and self._pool.make_room(needed_pages):
            return Shortfall()
        reclaimable_pages = count_pages(self._pool.reclaimable_tables)
        return Shortfall(places, needed_pages - self._pool.free - reclaimable_pages)

    def _uncached_tokens(self, sequence: Sequence) -> int:
        found = prefix.find(sequence.kv, sequence.tokens)
        return len(sequence.tokens) - found.computed - found.dropped

    def _allocate(self, sequence: Sequence) -> bool:
        """Finds pages for a sequence's known tokens, reclaiming the draft's pages if need be."""
        return self._pool.make_room(sequence.kv.pages_short(sequence.slots)) and sequence.kv.grow(sequence.slots)

    def _preempt(self, sequence: Sequence) -> None:
        """Swaps a sequence out. Any of its pages that are lost meanwhile are computed again."""
        prefix.swap_out(sequence.kv)
        del self.running[sequence]
        self.waiting[sequence] = None
        self.policy.on_preempted(sequence, self._uncached_tokens(sequence))
        self._stats.preemptions += 1
        self._update_gauges()

    def _keep_accepted_kv(self, sequence: Sequence, offsets: list[int], batch: Batch, result: VerifyResult) -> None:
        """Moves the accepted nodes' KV into place behind the known tokens, and frees the rest of the tree."""
        table = sequence.kv
        if self.evictor and sequence in batch.observed_tokens:
            nodes = [offset + 1 for offset in offsets]
            self.evictor.observe(sequence, result.attention_scores[sequence], batch.observed_tokens[sequence], nodes)
        if result.trees.num_drafts:
            self._runner.keep(table, offsets)
            table.truncate(len(sequence.tokens) - table.dropped)
        if table.computed >= (table.num_cached_pages + 1) * table.page_tokens:  # Most steps are spared the call.
            prefix.cache_pages(table, sequence.tokens)

    def _evict(self, evictor: Evictor) -> None:
        """Brings each sequence within its KV budget, preempting others if that needs pages."""
        for sequence in list(self.running):
            try:
                while sequence in self.running and not (sequence in self.errors.collected or evictor.evict(sequence)):
                    self._preempt(self.policy.victim())
            except Exception as error:
                self.errors.report(sequence, error)

    def _update_gauges(self) -> None:
        """Publishes the load at once, so that a gateway does not route by stale figures during a long pass."""
        self._stats.running = len(self.running)
        self._stats.waiting = len(self.waiting)
        self._stats.kv_usage = self._pool.usage
        self._stats.cached_pages = self._pool.cached
