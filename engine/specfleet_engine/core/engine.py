"""The step loop."""

import time
from collections.abc import Callable

from specfleet_api.generation import Chunk, InvalidRequest, ModelInfo, Request
from specfleet_api.policy import Policy
from specfleet_api.settings import EngineSettings
from specfleet_engine.core.fault_isolation import FaultIsolator, check_health
from specfleet_engine.core.input_processor import InputProcessor
from specfleet_engine.core.step_metrics import StepMetrics
from specfleet_engine.core.verifier import Verifier
from specfleet_engine.kv.pool import PageKind, PagePool, PageTable
from specfleet_engine.scheduling.evictor import Evictor
from specfleet_engine.scheduling.scheduler import Batch, Scheduler
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.draft_loader import DraftLoader
from specfleet_engine.speculation.proposers.draft_model import DraftModelProposer
from specfleet_engine.speculation.remote.proposer import RemoteProposer
from specfleet_engine.speculation.speculator import Speculator
from specfleet_engine.speculation.tree import Path, Tree
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from specfleet_engine.util.stats import Stats

_SAVED_AHEAD = 32
"""Pages that a GPU copies to the host tier beside a pass, so that none has to wait when it is taken."""


class Engine:
    """`load_engine` builds one. Any thread may call `prepare`; all else belongs to the thread that steps."""

    def __init__(
        self,
        settings: EngineSettings,
        info: ModelInfo,
        tokenizer: Tokenizer,
        eos_token_ids: frozenset[int],
        pool: PagePool,
        target: Verifier,
        speculator: Speculator,
        stats: Stats,
    ) -> None:
        self.info, self.tokenizer, self.pool, self.stats = info, tokenizer, pool, stats
        self.target, self.speculator = target, speculator
        self.scheduler = Scheduler(pool, settings.max_sequences, target.runner.max_tokens, target.runner.prefill_tokens)
        self._meter = StepMetrics(stats, target.runner.costs, speculator.draft_costs)
        self.drafts: DraftLoader | None = None
        """Absent where the draft cannot change."""
        self._max_k, self._intake = (
            settings.max_k,
            InputProcessor(info, tokenizer, eos_token_ids, settings.prefix_caching),
        )
        self._sequences: dict[str, Sequence] = {}
        self.on_failure: Callable[[str, Exception], object] | None = None
        """Hears of each request that has raised and is gone. Without it, `step` raises."""
        self._quarantine = FaultIsolator()
        self._retries = settings.tensor_parallel == 1  # after an error, ranks may no longer be at the same exchange
        self.set_evictor(target.evictor)
        self.set_policy(settings.policy)

    def step(self) -> list[Chunk]:
        if not self.busy:
            return []
        started = time.perf_counter()
        batch = self._quarantine.narrow(self.scheduler.next_batch())
        self._publish()  # or a prompt would count as waiting all through its first pass
        try:
            trees = self.speculator.propose(batch, self._meter.speedup)
            proposed = time.perf_counter()
            if self.target.runner.on_gpu:
                self.pool.save_ahead(_SAVED_AHEAD)
            sampling_metadata = self.target.score(batch, trees)
        except Exception as error:
            self._contain(batch, error)
            return []
        paths = [tree.walk(drawn) for tree, drawn in zip(trees, sampling_metadata, strict=True)]
        chunks = self.commit(batch, trees, paths)
        self._meter.count_step(batch, trees, chunks, proposed - started, time.perf_counter() - proposed)
        self.speculator.count_work(time.perf_counter() - started)
        self._publish()
        return chunks

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    @property
    def policy(self) -> Policy:
        return self.speculator.policy

    def set_policy(self, policy: Policy) -> None:
        if policy.k > self._max_k:
            raise ValueError(f"k is {policy.k}, and this engine's --max-k is {self._max_k}")
        self.speculator.set_policy(policy)
        self._publish()

    def set_draft(self, draft: DraftModelProposer | RemoteProposer | None) -> None:
        """Running requests go on with the new one."""
        self.speculator.set_draft(draft)
        self.pool.discard_all(PageKind.DRAFT)
        if self.speculator.model:
            self.speculator.model.cache.kv_budget = self.scheduler.kv_budget
        self._publish()

    def set_evictor(self, evictor: Evictor | None) -> None:
        """Only while no request is held."""
        self.target.evictor = evictor
        self.scheduler.fresh_tokens = (evictor and evictor.window) or 1
        self.scheduler.kv_budget = evictor.kv_budget if evictor else None
        if self.speculator.model:
            self.speculator.model.cache.kv_budget = self.scheduler.kv_budget

    def prepare(self, request: Request) -> Sequence:
        """Tokenises and checks a request."""
        return self._intake.prepare(request, PageTable(self.pool, self.target.runner.page_tokens))

    def add(self, sequence: Sequence) -> None:
        if sequence.id in self._sequences:
            raise InvalidRequest("id", f"request id {sequence.id!r} is in use")
        self._sequences[sequence.id] = sequence
        self.scheduler.waiting.append(sequence)
        self._publish()

    def abort(self, request_id: str) -> None:
        if sequence := self._sequences.get(request_id):
            self._remove(sequence)
            self._publish()

    def commit(self, batch: Batch, trees: list[Tree], paths: list[Path]) -> list[Chunk]:
        """Ends a step whose pass has run."""
        chunks, failures = [], {}
        self.target.save_states(batch, paths)
        for (sequence, count), tree, path in zip(batch.counts.items(), trees, paths, strict=True):
            try:
                chunk = self._extend(sequence, tree, path) if path.tokens else None
                self.target.keep(sequence, count, path)
            except Exception as error:
                failures[sequence] = error
                continue
            if chunk:
                chunks.append(chunk)
            if sequence.finish_reason:
                self._remove(sequence)
        for sequence, failure in failures.items():
            self._fail(sequence, failure)
        self._evict()  # last, since it may call in draft pages that still hold a tree
        return chunks

    def _extend(self, sequence: Sequence, tree: Tree, path: Path) -> Chunk:
        if not sequence.output_tokens:
            self._meter.count_prompt(sequence)
        chunk = sequence.extend(path.tokens, path.nodes)
        self._meter.count_drafts(tree, path)
        sequence.drafted += tree.drafts
        sequence.accepted += len(path.nodes) - 1
        self.speculator.accept(sequence, list(chunk.token_ids))
        return chunk

    def _contain(self, batch: Batch, error: Exception) -> None:
        if not (self.on_failure and self._retries and batch.counts):
            raise error
        for sequence in batch.counts:
            self.speculator.forget(sequence)
        self.pool.discard_all(PageKind.DRAFT)  # the draft counts its pages as written before its pass has run
        if culprit := self._quarantine.culprit(batch, error):
            self._fail(culprit, error)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not self.on_failure:
            raise error
        sequence.kv.truncate(0)  # so that the check has a page
        check_health(self.target.runner, self.pool)
        self.abort(sequence.id)
        self.on_failure(sequence.id, error)

    def _evict(self) -> None:
        evictor, running, index = self.target.evictor, self.scheduler.running, 0
        while evictor and index < len(running):
            try:
                fits = evictor.evict(running[index])
            except Exception as error:
                self._fail(running[index], error)
                continue
            if fits:
                index += 1
            else:
                self.scheduler.preempt()

    def _remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.id]
        self.scheduler.remove(sequence)
        self.speculator.forget(sequence)
        if self.target.evictor:
            self.target.evictor.forget(sequence)

    def _publish(self) -> None:
        stats, scheduler = self.stats, self.scheduler
        stats.running, stats.waiting = len(scheduler.running), len(scheduler.waiting)
        self._meter.draft = self.speculator.draft_costs
        if self._meter.draft is None:
            stats.level_cost = None
        stats.cached_pages = self.pool.cached
        stats.kv_usage, stats.preemptions, stats.k = self.pool.usage, scheduler.preemptions, self.speculator.k
