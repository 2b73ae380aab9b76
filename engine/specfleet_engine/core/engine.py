"""The engine and its step. Start reading here."""

from functools import partial

from specfleet_api.generation import Chunk, ModelInfo, Request
from specfleet_api.policy import Policy
from specfleet_engine.core.adapter_library import AdapterLibrary
from specfleet_engine.core.input_processor import InputProcessor
from specfleet_engine.core.output_processor import OutputProcessor
from specfleet_engine.core.overlap import Overlap
from specfleet_engine.core.step_metrics import StepMetrics
from specfleet_engine.core.verifier import Verifier
from specfleet_engine.kv.pool import PageKind, PagePool
from specfleet_engine.scheduling.adapter_slots import AdapterSlots
from specfleet_engine.scheduling.evictor import Evictor
from specfleet_engine.scheduling.scheduler import Scheduler
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.draft_loader import DraftLoader
from specfleet_engine.speculation.proposer import DraftProposer
from specfleet_engine.speculation.speculator import Speculator
from specfleet_engine.tokenizer.tokenizer import Tokenizer


class Engine:
    """Generates tokens for many requests at once, one step at a time. `load_engine` builds one.

    Any thread may call `prepare` and use `adapters`. Everything else belongs to the thread that steps.
    """

    def __init__(
        self,
        *,
        info: ModelInfo,
        tokenizer: Tokenizer,
        input_processor: InputProcessor,
        pool: PagePool,
        scheduler: Scheduler,
        speculator: Speculator,
        verifier: Verifier,
        metrics: StepMetrics,
        overlap: Overlap,
        draft_loader: DraftLoader | None,
        adapters: AdapterLibrary,
        adapter_slots: AdapterSlots,
    ) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self.pool = pool
        self.scheduler = scheduler
        self.speculator = speculator
        self.verifier = verifier
        self.runner = verifier.runner
        """The target model's runner."""
        self.metrics = metrics
        self.stats = metrics.stats
        self.overlap = overlap
        self.output_processor = OutputProcessor(overlap, scheduler.errors)
        self.draft_loader = draft_loader
        """None if this engine's draft cannot be swapped."""
        self.adapters = adapters
        self.adapter_slots = adapter_slots
        self._input_processor = input_processor

    def step(self) -> list[Chunk]:
        """Runs the target once over a batch, and returns the chunks that are ready.

        On a GPU, a step's tokens are turned into chunks during the next step's pass, unless they begin or end a reply.
        """
        if not self.busy:
            return []
        self.adapter_slots.admit()
        batch = self.scheduler.schedule(defer=self.speculator.choose_deferred)
        proposal = self.speculator.propose(batch)
        trees = self.scheduler.reserve_slots(batch, proposal)
        result = self.verifier.verify(batch, trees)
        outputs = self.scheduler.commit(batch, result)
        timing = self.speculator.update(batch, result, outputs)
        self.scheduler.free_pages(outputs)
        self.output_processor.add(result, outputs)
        self.overlap.defer(partial(self.metrics.record, batch, result, outputs, timing))
        if not self.busy:
            self.overlap.run()
        return self.output_processor.take()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.sequences or self.adapter_slots.waiting)

    def prepare(self, request: Request) -> Sequence:
        """Tokenises and checks a request. If it names an adapter, it keeps those weights to its end."""
        table = self.runner.new_table(self.pool)
        adapter = self.adapters.find(request)
        if adapter is None:
            return self._input_processor.prepare(request, table)
        sequence = self._input_processor.prepare(self.adapters.bind(request, adapter), table)
        sequence.adapter = adapter
        return sequence

    def add(self, sequence: Sequence) -> None:
        if sequence.adapter:
            self.adapter_slots.add(sequence)
        else:
            self.scheduler.add(sequence)

    def abort(self, request_id: str) -> None:
        """Drops a request, if it has not finished."""
        sequence = self.scheduler.sequences.get(request_id) or self.adapter_slots.discard(request_id)
        if sequence:
            self.output_processor.discard(request_id)
            if request_id in self.scheduler.sequences:
                self.scheduler.remove(sequence)
            self.speculator.forget(sequence)
            self.metrics.update_gauges()

    @property
    def policy(self) -> Policy:
        return self.speculator.policy

    def set_policy(self, policy: Policy) -> None:
        """Changes the mode and K, for running requests too."""
        self.speculator.set_policy(policy)
        self.metrics.update_gauges()

    def set_draft(self, draft: DraftProposer | None) -> None:
        """Replaces the draft model. Running requests go on with the new one."""
        self.speculator.set_draft(draft)
        self.pool.discard_all(PageKind.DRAFT)
        self.speculator.set_kv_budget(self.scheduler.kv_budget)
        self.metrics.update_gauges()

    def set_evictor(self, evictor: Evictor | None) -> None:
        """Changes how KV is evicted. Call it only while the engine has no request."""
        self.scheduler.set_evictor(evictor)
        self.speculator.set_kv_budget(self.scheduler.kv_budget)
