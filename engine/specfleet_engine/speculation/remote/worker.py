"""The draft worker: keeps the draft KV of several engines' sequences, and grows trees for them."""

import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import islice

from specfleet_api.generation import Request
from specfleet_api.policy import K_LIMIT
from specfleet_api.settings import DraftQuantization, EngineSettings
from specfleet_engine.checkpoint.hub import fetch_config_files
from specfleet_engine.executor.cost_model import PassSize
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, ForwardBatch, SequenceSlice, TopK
from specfleet_engine.kv import prefix
from specfleet_engine.kv.pool import PagePool, PageTable
from specfleet_engine.loader.rank import load_rank
from specfleet_engine.loader.source import memory_errors
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.scheduling.draft_forest import DraftForest
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.calibration import Calibration
from specfleet_engine.speculation.proposers.draft_cache import DraftCache
from specfleet_engine.speculation.proposers.tree_growth import BRANCHING, INITIAL_WEIGHTS, LOOKAHEAD_BONUS, TreeGrowth
from specfleet_engine.speculation.remote.protocol import (
    MAX_DRAFT_BACKLOG_TOKENS,
    DraftNode,
    DraftRequest,
    DraftResponse,
    RequestKind,
    SequenceDelta,
    SequenceInit,
    WorkerInfo,
)
from specfleet_engine.tokenizer.detokenizer import IncrementalDetokenizer
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from specfleet_engine.util.arrays import ints

_INLINE_BACKLOG_TOKENS = 8
"""This much of each sequence's backlog is computed in the pass of its root."""
_PREFILL_CHUNK_DIVISOR = 6
"""A prefill chunk holds up drafts, so it is this many times shorter than an engine's."""
_CALIBRATION = Calibration(INITIAL_WEIGHTS)
"""It only chooses which nodes to expand. The engine has a calibration of its own, which learns."""


@dataclass(eq=False)
class _Task:
    """The work on one sequence of a request."""

    sequence: Sequence
    delta: SequenceDelta
    request: DraftRequest
    result: list[DraftNode] = field(default_factory=list)


@dataclass(eq=False)
class _Job:
    """The work on one request."""

    engine: Hashable
    request: DraftRequest
    tasks: list[_Task]
    arrived_at: float


class _BeamSearch:
    """Grows one task's tree. At each level it expands the few likeliest children of the level before."""

    def __init__(self, task: _Task, growth: TreeGrowth, root: int) -> None:
        self.task = task
        self.growth = growth
        self.root = root
        self.frontier = [root]

    def advance(self, predicted: list[TopK]) -> None:
        """Adds the predictions at the expanded frontier to the task's result, and chooses the next frontier."""
        forest = self.growth.forest
        request = self.task.request
        width = BRANCHING if request.tokens_per_s else 1
        children: list[int] = []
        for node, top_k in zip(self.frontier, predicted, strict=True):
            sent = TopK(top_k.tokens[:width], top_k.probabilities[:width])
            children += filter(None, [forest.child(node, token) for token in sent.tokens])
            token = 0 if node == self.root else forest.tokens.item(node)
            self.task.result.append(DraftNode(self._result_index(forest.parents.item(node)), token, sent))
        likely = [child for child in children if self._child_probability(child) >= request.min_probability]
        likely.sort(key=forest.probabilities.item, reverse=True)
        self.frontier = likely[: min(width, MAX_TREE_NODES + 1 - len(self.task.result))]

    def expected_gain(self) -> float:
        """The tokens that expanding the frontier would yield, beyond the cost of verifying the new nodes."""
        return sum(self._child_probability(node) - self.task.request.min_probability for node in self.frontier)

    def _child_probability(self, node: int) -> float:
        """The probability that the node's best child would be accepted."""
        return float(self.growth.forest.probabilities[node]) * self.task.delta.acceptance

    def _result_index(self, node: int) -> int:
        return 0 if node == self.root else 1 + self.growth.forest.draft_slots.item(node)


class DraftWorker:
    """Answers the requests of several engines with one draft model. One thread calls all its methods.

    An `engine` argument is any value that identifies the sender's connection.
    """

    def __init__(self, runner: ModelRunner, pool: PagePool, tokenizer: Tokenizer) -> None:
        self.runner = runner
        self.pool = pool
        self.busy_seconds = 0.0
        self.sequences: dict[tuple[Hashable, int], Sequence] = {}
        """By engine and sequence id."""
        sizes = runner.costs.sizes
        self.info = WorkerInfo(tokenizer.digest, runner.max_len, sizes, [self.pass_seconds(size) for size in sizes])
        self._tokenizer = tokenizer
        self._cache = DraftCache(runner, pool)
        self._draft_jobs: list[_Job] = []
        self._prefill_jobs: deque[_Job] = deque()
        self._prefilled_last = False

    @classmethod
    def load(cls, settings: EngineSettings, quantization: DraftQuantization = DraftQuantization.AUTO) -> "DraftWorker":
        if settings.max_model_len:  # it is the target's, and may be more than the draft has
            config = read_config(fetch_config_files(settings.model, settings.revision))
            draft_max_len = config.extended_to(settings.max_model_len).max_positions
            settings = replace(settings, max_model_len=min(settings.max_model_len, draft_max_len))
        rank = load_rank(settings, quantization=quantization)
        model, cache = rank.models_and_caches[0]
        with memory_errors():
            runner = ModelRunner(model, rank.kernels, cache, rank.max_tokens, rank.tokenizer.size)
        return cls(runner, PagePool(rank.pool_size.pages), rank.tokenizer)

    @property
    def busy(self) -> bool:
        return bool(self._draft_jobs or self._prefill_jobs)

    def pass_seconds(self, tokens: int) -> float:
        return self.runner.costs.seconds(PassSize(tokens, 0, 0))

    def add(self, engine: Hashable, request: DraftRequest, arrived_at: float) -> None:
        """Queues a request. Raises `ValueError` for one that no engine of ours would send."""
        for sequence_id in request.forget:
            self._forget(engine, sequence_id)
        tasks = [_Task(self._apply_delta(engine, delta), delta, request) for delta in request.sequences]
        if tasks:
            queue = self._draft_jobs if request.kind == RequestKind.DRAFT else self._prefill_jobs
            queue.append(_Job(engine, request, tasks, arrived_at))

    def disconnect(self, engine: Hashable) -> None:
        """Frees all of an engine's sequences."""
        for owner, sequence_id in list(self.sequences):
            if owner == engine:
                self._forget(engine, sequence_id)

    def step(self) -> list[tuple[Hashable, DraftResponse]]:
        """Drafts for all waiting requests in one batch, or prefills one chunk. If both are due, they take turns."""
        started = time.monotonic()
        drafts_turn = bool(self._draft_jobs) and self._prefilled_last
        prefill = bool(self._prefill_jobs) and not drafts_turn
        self._prefilled_last = prefill
        finished = []
        if not prefill:
            finished = self._draft_jobs
            self._draft_jobs = []
            self._draft(finished)
        elif all(self._prefill_chunk(task) for task in self._prefill_jobs[0].tasks):
            finished = [self._prefill_jobs.popleft()]
        now = time.monotonic()
        self.busy_seconds += now - started
        slowdown = self.pass_seconds(1) / self.info.seconds[0]
        responses = []
        for job in finished:
            trees = [task.result for task in job.tasks]
            responses.append((job.engine, DraftResponse(job.request.id, trees, now - job.arrived_at, slowdown)))
        return responses

    def _apply_delta(self, engine: Hashable, delta: SequenceDelta) -> Sequence:
        """Appends the new tokens to the worker's copy of a sequence, which it first creates if need be."""
        key = (engine, delta.sequence_id)
        tokens = self._tokenizer.check_ids(delta.tokens, "tokens")
        if delta.init:
            self._forget(*key)
            self.sequences[key] = self._new_sequence(delta.init)
        sequence = self.sequences.get(key)
        if sequence is None or not (tokens or sequence.tokens):
            raise ValueError(f"sequence {delta.sequence_id} has no init, or no tokens")
        sequence.tokens += tokens
        return sequence

    def _new_sequence(self, init: SequenceInit) -> Sequence:
        sequence = Sequence(
            request=Request("", (), init.sampling),
            prompt=[],
            detokenizer=IncrementalDetokenizer(self._tokenizer, [], ()),
            kv=PageTable(self.pool, self.runner.page_tokens, salt=init.salt),
            max_len=self.runner.max_len,
            eos_token_ids=frozenset(),
        )
        sequence.prompt_tokens = init.prompt_tokens  # the sampling noise is keyed by the position in the output
        return sequence

    def _forget(self, engine: Hashable, sequence_id: int) -> None:
        sequence = self.sequences.pop((engine, sequence_id), None)
        if sequence:
            self._cache.release(sequence)
            sequence.tokens = []  # the tasks that still name it get an empty result

    def _reserve(self, sequence: Sequence, uncached: int = 1) -> bool:
        length = len(sequence.tokens)
        if not 0 < length <= self.runner.max_len:
            return False
        return self._cache.reserve(sequence, length, headroom_pages=0, uncached=uncached)

    def _prefill_chunk(self, task: _Task) -> bool:
        """Computes the next chunk of a prefill or a probe. Returns True if the task has finished."""
        sequence = task.sequence
        predictions = min(task.delta.depth, K_LIMIT) if task.request.kind == RequestKind.PROBE else 0
        if not self._reserve(sequence, uncached=predictions + 1):
            return True
        end = len(sequence.tokens) - 1
        computed = self._cache.tables[sequence].num_computed_tokens
        predictions = max(0, min(predictions, end - computed, self.runner.max_tokens))
        if computed < end - predictions:
            chunk_tokens = self.runner.prefill_tokens // _PREFILL_CHUNK_DIVISOR
            self._cache.catch_up({sequence: min(end - predictions, computed + chunk_tokens)})
            prefix.cache_pages(self._cache.tables[sequence], sequence.tokens)  # for the request's other choices
            return False
        if predictions:
            forward_batch = ForwardBatch.of([self._cache.advance(sequence, end, sampled_rows=predictions)])
            task.result = [DraftNode(0, 0, top_k) for top_k in self.runner.run(forward_batch, BRANCHING).rows()]
        return True

    def _draft(self, jobs: list[_Job]) -> None:
        newest = {task.sequence: task for job in jobs for task in job.tasks if task.sequence.tokens}
        ready = [
            task
            for sequence, task in newest.items()
            if self._cache.backlog(sequence) <= 2 * MAX_DRAFT_BACKLOG_TOKENS and self._reserve(sequence)
        ]
        batch_size = max(
            1, min(self.runner.max_tokens // _INLINE_BACKLOG_TOKENS, self.runner.max_scored_rows // BRANCHING)
        )
        for first in range(0, len(ready), batch_size):
            self._grow_trees(ready[first : first + batch_size])

    def _grow_trees(self, tasks: list[_Task]) -> None:
        sequences = [task.sequence for task in tasks]
        for sequence in sequences:  # one that is asked for twice at the same length computes its root again
            table = self._cache.tables[sequence]
            table.computed = min(table.computed, len(sequence.tokens) - 1)
        self._cache.catch_up({sequence: len(sequence.tokens) - _INLINE_BACKLOG_TOKENS for sequence in sequences})
        growth = TreeGrowth(DraftForest(ints(sequence.tokens[-1] for sequence in sequences)), sequences, _CALIBRATION)
        searches = [_BeamSearch(task, growth, root) for root, task in enumerate(tasks)]
        level = 0
        while searches:
            level += 1
            choices = self.runner.run(ForwardBatch.of([self._slice(search) for search in searches]), BRANCHING)
            growth.expand(ints(node for search in searches for node in search.frontier), choices, min_probability=0)
            rows = iter(choices.rows())
            for search in searches:
                search.advance(list(islice(rows, len(search.frontier))))
            searches = self._worth_another_level([search for search in searches if self._can_deepen(search, level)])
        for sequence in sequences:
            self._cache.keep(sequence, [])

    def _slice(self, search: _BeamSearch) -> SequenceSlice:
        sequence = search.task.sequence
        known = self._cache.advance(sequence, len(sequence.tokens), sampled_rows=int(search.frontier == [search.root]))
        return search.growth.add_rows(known, search.root, search.frontier)

    def _can_deepen(self, search: _BeamSearch, level: int) -> bool:
        """Whether a search has a frontier within its limits. If so, this takes the KV slots for it."""
        task = search.task
        length = len(task.sequence.tokens)
        if not search.frontier or level >= min(task.delta.depth, K_LIMIT) or length + level > self.runner.max_len:
            return False
        tokens = length + search.growth.used_slots[search.root] + len(search.frontier)
        return self._cache.reserve(task.sequence, tokens, headroom_pages=0)

    def _worth_another_level(self, searches: list[_BeamSearch]) -> list[_BeamSearch]:
        """The searches of each request that expects more tokens from another level than its engine's wait costs."""
        gains: dict[int, float] = {}
        for search in searches:
            key = id(search.task.request)
            gains[key] = gains.get(key, 0) + search.expected_gain()
        level_s = self.pass_seconds(max(1, sum(len(search.frontier) for search in searches)))
        return [
            search
            for search in searches
            if LOOKAHEAD_BONUS * gains[id(search.task.request)] >= search.task.request.tokens_per_s * level_s
        ]
