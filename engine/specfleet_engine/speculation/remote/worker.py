"""A draft worker's work: it keeps the KV of several targets' sequences, and grows a tree for each that asks."""

import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from specfleet_api.generation import Request
from specfleet_api.policy import K_LIMIT
from specfleet_api.settings import DraftQuantization, EngineSettings
from specfleet_engine.checkpoint.hub import fetch
from specfleet_engine.executor.cost_model import PassSize
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, SequenceSlice, TopK
from specfleet_engine.kv.pool import PagePool, PageTable
from specfleet_engine.loader.rank import load_rank
from specfleet_engine.loader.source import memory_errors
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.calibration import Calibration
from specfleet_engine.speculation.proposers.base import OPTIMISM, WEIGHTS, WIDTH, guess_of
from specfleet_engine.speculation.proposers.draft_cache import DraftCache
from specfleet_engine.speculation.remote.protocol import (
    DraftNode,
    DraftRequest,
    DraftResponse,
    RequestKind,
    SequenceDelta,
    WorkerInfo,
)
from specfleet_engine.speculation.remote.worker_handle import RIDING_TOKENS
from specfleet_engine.tokenizer.detokenizer import IncrementalDetokenizer
from specfleet_engine.tokenizer.tokenizer import Tokenizer

_FIRST_PASS_TOKENS = 8
"""Of each sequence's backlog, those that go into the pass of its root."""
_READS_IN_A_PREFILL = 6
"""A stretch of reading holds up drafts, so it is this much shorter than an engine's."""
_CALIBRATION = Calibration(WEIGHTS)
"""Only to choose which nodes to follow. The target has its own, which learns."""


class _Bud(NamedTuple):
    """A node that the model may be run on."""

    probability: float
    parent: int
    token: int


@dataclass(eq=False)
class _Tree:
    sequence: Sequence
    question: SequenceDelta
    rows: list[DraftNode] = field(default_factory=list)
    masks: list[int] = field(default_factory=lambda: [0])
    buds: list[_Bud] = field(default_factory=lambda: [_Bud(1, 0, 0)])


@dataclass(eq=False)
class _Job:
    target: Hashable
    ask: DraftRequest
    trees: list[_Tree]
    came_at: float


class DraftWorker:
    def __init__(self, runner: ModelRunner, pool: PagePool, tokenizer: Tokenizer) -> None:
        self.pool, self.tokenizer, self.busy_seconds = pool, tokenizer, 0.0
        self.sequences: dict[tuple[Hashable, int], Sequence] = {}
        self._runner, self._cache = runner, DraftCache(runner, pool)
        sizes = runner.costs.sizes
        self.greeting = WorkerInfo(tokenizer.digest, runner.max_len, sizes, [self._pass_s(size) for size in sizes])
        self._drafts, self._reads = deque[_Job](), deque[_Job]()
        self._reading = False

    @classmethod
    def load(cls, settings: EngineSettings, quantization: DraftQuantization = DraftQuantization.AUTO) -> "DraftWorker":
        if settings.max_model_len:  # it is the target's, and may be more than the draft has
            own = read_config(fetch(settings.model, settings.revision)).max_positions
            settings = replace(settings, max_model_len=min(settings.max_model_len, own))
        loaded_rank = load_rank(settings, quantization=quantization)
        ((model, cache),) = loaded_rank.models_and_caches
        with memory_errors():
            runner = ModelRunner(model, loaded_rank.kernels, cache, loaded_rank.max_tokens, loaded_rank.tokenizer.size)
        return cls(runner, PagePool(loaded_rank.budget.pages), loaded_rank.tokenizer)

    @property
    def busy(self) -> bool:
        return bool(self._drafts or self._reads)

    def take(self, target: Hashable, ask: DraftRequest, came_at: float) -> None:
        """Raises `ValueError` for what no target of ours would send."""
        for name in ask.forget:
            self._forget(target, name)
        trees = [_Tree(self._follow(target, question), question) for question in ask.questions]
        if trees:
            (self._drafts if ask.kind == RequestKind.DRAFT else self._reads).append(_Job(target, ask, trees, came_at))

    def drop(self, target: Hashable) -> None:
        for key in [key for key in self.sequences if key[0] == target]:
            self._forget(*key)

    def step(self) -> list[tuple[Hashable, DraftResponse]]:
        """Drafts for all who wait, in one batch, or reads one stretch. When both are due, they take turns."""
        started, done = time.monotonic(), list[_Job]()
        self._reading = bool(self._reads) and not (self._drafts and self._reading)
        if not self._reading:
            done, self._drafts = list(self._drafts), deque()
            self._draft(done)
        elif all(self._read(tree, self._reads[0].ask.kind) for tree in self._reads[0].trees):
            done = [self._reads.popleft()]
        now, pace = time.monotonic(), self._pass_s(1) / self.greeting.seconds[0]
        self.busy_seconds += now - started
        return [
            (job.target, DraftResponse(job.ask.number, [tree.rows for tree in job.trees], now - job.came_at, pace))
            for job in done
        ]

    def _follow(self, target: Hashable, question: SequenceDelta) -> Sequence:
        key, tokens = (target, question.sequence), self.tokenizer.checked(question.tokens, "tokens")
        if opening := question.opening:
            self._forget(*key)
            table = PageTable(self.pool, self._runner.page_tokens, salt=opening.salt)
            request, text = Request("", (), opening.sampling), IncrementalDetokenizer(self.tokenizer, [], ())
            self.sequences[key] = Sequence(request, [], text, table, self._runner.max_len, frozenset())
            self.sequences[key].prompt_tokens = opening.prompt_tokens
        if key not in self.sequences or not (tokens or self.sequences[key].tokens):
            raise ValueError(f"sequence {question.sequence} has no opening, or no tokens")
        self.sequences[key].tokens += tokens
        return self.sequences[key]

    def _forget(self, target: Hashable, name: int) -> None:
        if sequence := self.sequences.pop((target, name), None):
            self._cache.release(sequence)
            sequence.tokens = []  # jobs that still name it are answered with nothing

    def _fits(self, sequence: Sequence, fresh: int = 1) -> bool:
        known = len(sequence.tokens)
        return 0 < known <= self._runner.max_len and self._cache.grow(sequence, known, 0, fresh)

    def _read(self, tree: _Tree, kind: RequestKind) -> bool:
        """Whether it has finished with this sequence."""
        sequence, guesses = tree.sequence, min(tree.question.depth, K_LIMIT) * (kind == RequestKind.REPLAY)
        if not self._fits(sequence, guesses + 1):
            return True
        end, reached = len(sequence.tokens) - 1, self._cache.tables[sequence].num_computed_tokens
        guesses = min(guesses, end - reached, self._runner.max_tokens)
        if reached < end - max(0, guesses):
            stretch = self._runner.prefill_tokens // _READS_IN_A_PREFILL
            self._cache.catch_up({sequence: min(end - guesses, reached + stretch)})
            return False
        if guesses > 0:
            (rows,) = self._runner.run([self._cache.advance(sequence, end, guesses)], WIDTH)
            tree.rows = [DraftNode(0, 0, choices) for choices in rows]
        return True

    def _draft(self, jobs: list[_Job]) -> None:
        newest = {tree.sequence: (tree, job.ask) for job in jobs for tree in job.trees if tree.sequence.tokens}
        near = [one for one in newest if self._cache.backlog(one) <= 2 * RIDING_TOKENS and self._fits(one)]
        size = max(1, self._runner.max_tokens // _FIRST_PASS_TOKENS)
        for first in range(0, len(near), size):
            self._grow(dict(newest[sequence] for sequence in near[first : first + size]))

    def _grow(self, asks: dict[_Tree, DraftRequest]) -> None:
        ends = {tree.sequence: len(tree.sequence.tokens) for tree in asks}
        for sequence, end in ends.items():  # one that is asked twice at one length computes its root again
            table = self._cache.tables[sequence]
            table.computed = min(table.computed, end - 1)
        self._cache.catch_up({sequence: end - _FIRST_PASS_TOKENS for sequence, end in ends.items()})
        growing, forward_batch = (
            list(asks),
            [self._cache.advance(sequence, end, sampling_metadata=1) for sequence, end in ends.items()],
        )
        for level in range(1, K_LIMIT + 1):
            for tree, rows in zip(growing, self._runner.run(forward_batch, WIDTH), strict=True):
                self._branch(tree, rows, asks[tree], level)
            growing = self._worthwhile([tree for tree in growing if tree.buds], asks)
            if not (forward_batch := [self._span(tree, level) for tree in growing]):
                break
        for sequence in ends:
            self._cache.keep(sequence, [])

    def _branch(self, tree: _Tree, results: list[TopK], ask: DraftRequest, level: int) -> None:
        buds, width = [], WIDTH if ask.price else 1
        for bud, choices in zip(tree.buds, results, strict=True):
            probabilities = _CALIBRATION.probabilities(guess_of(choices, {}).features)
            choices = TopK(choices.tokens[:width], choices.probabilities[:width])
            pairs = zip(choices.tokens, probabilities, strict=False)
            buds += [_Bud(bud.probability * probability, len(tree.rows), token) for token, probability in pairs]
            tree.rows.append(DraftNode(bud.parent, bud.token, choices))
        likely = sorted((bud for bud in buds if bud.probability * tree.question.rate >= ask.floor), reverse=True)
        tree.buds, known = likely[: min(width, MAX_TREE_NODES + 1 - len(tree.rows))], len(tree.sequence.tokens)
        too_deep = level >= min(tree.question.depth, K_LIMIT) or known + level > self._runner.max_len
        if too_deep or not self._cache.grow(tree.sequence, known + len(tree.rows) - 1 + len(tree.buds), 0):
            tree.buds = []

    def _worthwhile(self, trees: list[_Tree], asks: dict[_Tree, DraftRequest]) -> list[_Tree]:
        """Those of the asks that hope to earn more from another level than their wait for it costs."""
        hopes: dict[int, float] = {}
        for tree in trees:
            ask = asks[tree]
            hope = sum(bud.probability * tree.question.rate - ask.floor for bud in tree.buds)
            hopes[id(ask)] = hopes.get(id(ask), 0) + hope
        level_s = self._pass_s(max(1, sum(len(tree.buds) for tree in trees)))
        return [tree for tree in trees if OPTIMISM * hopes[id(asks[tree])] >= asks[tree].price * level_s]

    def _span(self, tree: _Tree, level: int) -> SequenceSlice:
        table, first = self._cache.tables[tree.sequence], len(tree.rows) - 1
        masks = [tree.masks[bud.parent] | 1 << slot for slot, bud in enumerate(tree.buds, first)]
        tree.masks += masks
        position, count = len(tree.sequence.tokens) - 1 + level, len(masks)
        tokens, sampling_metadata = (
            [bud.token for bud in tree.buds],
            [tree.sequence.sampling_metadata(position)] * count,
        )
        return SequenceSlice(
            table.pages, table.computed + first, tokens, [position] * count, table.computed, masks, sampling_metadata
        )

    def _pass_s(self, tokens: int) -> float:
        return self._runner.costs.seconds(PassSize(tokens, 0, 0))
