"""Loads another draft model beside a running engine, and makes its proposer."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

from specfleet_api.settings import DraftChoice, EngineSettings
from specfleet_engine.distributed.channel import RankLost
from specfleet_engine.executor.cost_model import CostCurve
from specfleet_engine.executor.draft_ranks import DraftRanks, OpenedDraft
from specfleet_engine.executor.leader import Leader
from specfleet_engine.executor.mirror import mirrored
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.cuda.graphs import deferred_captures
from specfleet_engine.kernels.interface import Compiled, ModelBackend
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.loader.draft_shards import FIRST_DRAFT, DraftShape, DraftShards, shape_of
from specfleet_engine.loader.rank import LoadedRank
from specfleet_engine.loader.source import ModelSource, memory_errors
from specfleet_engine.speculation.proposers.draft_model import DraftModelProposer
from specfleet_engine.speculation.proposers.factory import draft_model


class _LoadedDraft(NamedTuple):
    number: int
    source: ModelSource
    proposer: DraftModelProposer


class DraftLoader:
    """Fits a new draft model into the memory and the KV pool of an engine that is already serving.

    The draft that it replaces stays in memory as the standby, until it is released. Going back to the standby reads
    and compiles nothing, and its proposer still has its calibration.

    Its methods raise `StartupError`. Any thread may call them, but only one at a time, except for `open`.
    """

    def __init__(
        self,
        settings: EngineSettings,
        loaded_rank: LoadedRank,
        pool: PagePool,
        *,
        first: DraftModelProposer | None,
        leader: Leader | None,
    ) -> None:
        """`first` is the proposer of the draft that the engine starts with."""
        self.shards = DraftShards(settings, loaded_rank)
        self._ranks = DraftRanks(self.shards, leader)
        self._leader = leader
        self._process_group = loaded_rank.process_group
        self._kernels = loaded_rank.kernels
        self._vocabulary = loaded_rank.tokenizer.size
        self._stats = loaded_rank.stats
        self._max_tokens = loaded_rank.max_tokens
        self._pool = pool
        self._numbers = count(FIRST_DRAFT + 1)
        self._costs: dict[DraftShape, CostCurve] = {}
        """Drafts of one shape share a curve. So only the first is timed, and noise cannot favour one in a trial."""
        self._serving: _LoadedDraft | None = None
        self._standby: _LoadedDraft | None = None
        if first and loaded_rank.draft_source:
            self._serving = _LoadedDraft(FIRST_DRAFT, loaded_rank.draft_source, first)
            self._costs[shape_of(loaded_rank.draft_source)] = first.costs

    def open(self, choice: DraftChoice, store_location: str | None = None) -> OpenedDraft:
        """Downloads a draft, and makes every check that needs no weights."""
        return self._ranks.open(choice, store_location)

    def make_room(self, draft: OpenedDraft) -> bool:
        """Releases a standby that is another draft. Returns whether this one then fits beside the one that serves."""
        if self._is_standby(draft):
            return True
        self.release_standby()
        return self._ranks.fits_beside(draft)

    def read(self, draft: OpenedDraft, pause_s: float = math.inf) -> Callable[[], DraftModelProposer | None]:
        """Loads the weights and compiles their kernels. Returns a function to call between two steps.

        Call that function until it returns a proposer, which must then serve. It returns None after it has captured
        graphs for `pause_s`, and while there is no free page on which to run the model.
        """
        if self._is_standby(draft):
            return self._recall_standby
        number = next(self._numbers)
        self._ranks.load(number, draft)
        return partial(next, self._start(number, draft.source, pause_s))

    def release_standby(self) -> None:
        if self._standby:
            self._standby = None
            self.release_unused()

    def forget_learned(self, but: str) -> None:
        """Has the other learned drafts' copies removed from the disk, once they are released. They are user data."""
        self._ranks.forget_learned(but)

    def release_serving(self) -> None:
        """Frees the draft that was serving, once the engine has let go of it."""
        self._serving = None
        self.release_unused()

    def release_unused(self) -> None:
        """Frees what the ranks hold of any draft that neither serves nor stands by, such as one that failed to load."""
        self._ranks.keep_only([draft.number for draft in (self._serving, self._standby) if draft])

    def _is_standby(self, draft: OpenedDraft) -> bool:
        return self._standby is not None and self._standby.source is draft.source

    def _recall_standby(self) -> DraftModelProposer:
        recalled = self._standby
        assert recalled
        self._standby = self._serving
        self._serving = recalled
        return recalled.proposer

    def _start(self, number: int, source: ModelSource, pause_s: float) -> Iterator[DraftModelProposer | None]:
        """Does the work that no step may overlap. It yields None wherever steps may run, and at last the proposer."""
        program = None
        if source.ranks == 1:  # The ranks capture a sharded draft together, in one command.
            model, cache, _ = self.shards.loaded[number]
            with memory_errors():
                with deferred_captures() as captures:
                    program = self._kernels.compile(model, cache, self._max_tokens)
                while not captures.run(pause_s):  # These passes are all padding, so they write to no page.
                    yield None
        while not self._pool.make_room(1):
            yield None
        page = self._pool.take()
        try:
            runner = self._make_runner(number, source, page, program)
        finally:
            self._pool.release(page)
        proposer = draft_model(self._kernels, runner, self._pool, self._stats)
        self._standby = self._serving
        self._serving = _LoadedDraft(number, source, proposer)
        yield proposer

    def _make_runner(self, number: int, source: ModelSource, spare_page: int, program: Compiled | None) -> ModelRunner:
        model, cache, _ = self.shards.loaded[number]
        leader = self._leader if source.ranks > 1 else None
        backend: ModelBackend = self._kernels
        if leader and self._process_group:
            backend = mirrored(self._kernels, self._process_group, leader, number)
        shape = shape_of(source)
        try:
            with memory_errors():
                runner = ModelRunner(
                    model,
                    backend,
                    cache,
                    self._max_tokens,
                    self._vocabulary,
                    spare_page,
                    costs=self._costs.get(shape),
                    program=program,
                )
        except Exception as error:
            if leader:  # The ranks may no longer be at the same collective operation.
                leader.fail(RankLost(f"a new draft failed in its first pass, which the ranks run together: {error}"))
            raise
        self._costs[shape] = runner.costs
        return runner
