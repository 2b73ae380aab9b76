"""Makes one resource's plan: its memory, and if it fits, its capacity, speed and cost."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from specfleet_api.resource import Spec, SpeculationMode
from specfleet_cli.plan.errors import PlanError
from specfleet_cli.plan.hardware import Hardware, HardwareFlags, engine_hardware, memory_limit, worker_hardware
from specfleet_cli.plan.layout import Layout, engine_layout, fetch_config, with_head, worker_layout
from specfleet_cli.plan.memory import MemoryPrediction, predict_memory, sequences_in_pool
from specfleet_cli.plan.passes import PassCostModel
from specfleet_cli.plan.speed import DraftCostModel, SpeedPrediction, predict_speed
from specfleet_engine.checkpoint.hub import fetch
from specfleet_engine.loader.head_source import HeadSource, open_head
from specfleet_engine.loader.source import check_target, read_checkpoint_config
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.hf_config import HeadFound
from specfleet_operator.runtimes.specfleet import engine_settings

_DEFAULT_CONTEXT_TOKENS = 1024
"""The tokens in a sequence, unless `--context` says otherwise."""


@dataclass(frozen=True)
class PlanOptions:
    """What a plan needs beyond the resource. Each field is a flag of `specfleet plan`."""

    hardware: HardwareFlags
    acceptance: float
    context: int | None = None
    loads: tuple[int, ...] = ()
    price: float | None = None
    draft_price: float | None = None
    target_config: Path | None = None
    draft_config: Path | None = None


@dataclass(frozen=True)
class SequenceCapacity:
    """How many sequences of one length a replica runs at once. The field names are keys of the JSON output."""

    tokens: int
    plain: int
    speculating: int | None
    """With the draft's KV too. None without a draft."""


@dataclass(frozen=True)
class ComponentPlan:
    """The device, layout and memory of one kind of pod: the engines, or the draft workers."""

    hardware: Hardware
    layout: Layout
    memory: MemoryPrediction


@dataclass(frozen=True)
class Plan:
    """Everything that is predicted for one resource."""

    name: str
    spec: Spec
    acceptance: float
    context: int
    engine: ComponentPlan
    worker: ComponentPlan | None
    warnings: list[str]
    capacities: list[SequenceCapacity] = field(default_factory=list)
    """Empty if it does not fit, like the speeds."""
    speeds: list[SpeedPrediction] = field(default_factory=list)
    prompt_tokens_per_s: float | None = None
    replica_price: float | None = None
    """The price of one replica for an hour, with its share of the draft pool."""

    @property
    def fits(self) -> bool | None:
        """Whether every pod's memory suffices. None if a CPU pod has no limit to compare with."""
        components = [component for component in (self.engine, self.worker) if component]
        if any(component.memory.problem for component in components):
            return False
        return all(component.hardware.memory_bytes for component in components) or None

    def cost(self, tokens_per_s: float | None) -> float | None:
        """Returns the cost of a million tokens at this rate, or None without a price or a rate."""
        if self.replica_price is None or not tokens_per_s:
            return None
        return self.replica_price / 3600 / tokens_per_s * 1e6


def make_plan(name: str, spec: Spec, options: PlanOptions) -> Plan:
    """Plans a resource from its models' configs. Raises `PlanError` or `StartupError` if that is impossible."""
    hardware = engine_hardware(spec, options.hardware)
    if not options.target_config:
        check_target(spec.target.model)
    target = _read_model_config(spec.target.model, spec.target.revision, options.target_config)
    draft, head = _read_draft(spec, options, target)
    layout = with_head(engine_layout(spec, target, None), head) if head else engine_layout(spec, target, draft)
    context = usual_context(options, layout.max_len)
    pod_bytes = memory_limit(spec.resources) if hardware.is_gpu else hardware.memory_bytes
    tokens_each = 1 + (spec.speculation.k if spec.draft and spec.speculation.mode == SpeculationMode.FIXED else 0)
    memory = predict_memory(layout, hardware, pod_bytes=pod_bytes, context=context, tokens_each=tokens_each)
    worker = None
    if draft and spec.pool and spec.pool.replicas:
        worker = _draft_worker(spec, draft, worker_hardware(spec, options.hardware, hardware), context)
    plan = Plan(
        name=name,
        spec=spec,
        acceptance=options.acceptance,
        context=context,
        engine=ComponentPlan(hardware, layout, memory),
        worker=worker,
        warnings=_warnings(spec, target, draft, head),
    )
    return plan if plan.fits is False else _with_speeds(plan, options)


def usual_context(options: PlanOptions, max_len: int) -> int:
    """Returns the tokens in a usual sequence."""
    context = options.context or min(_DEFAULT_CONTEXT_TOKENS, max_len)
    if context > max_len:
        raise PlanError(f"--context is {context}, but a request may have at most {max_len} tokens")
    return context


def _draft_worker(spec: Spec, draft: ModelConfig, hardware: Hardware, context: int) -> ComponentPlan:
    layout = worker_layout(spec, draft)
    memory = predict_memory(layout, hardware, pod_bytes=None, context=context, tokens_each=1)
    return ComponentPlan(hardware, layout, memory)


def _read_model_config(model: str, revision: str | None, folder: Path | None) -> ModelConfig:
    """Reads a model's config, from `folder` if the user gave one."""
    return read_checkpoint_config(fetch(str(folder.absolute()))) if folder else fetch_config(model, revision)


def _read_draft(spec: Spec, options: PlanOptions, target: ModelConfig) -> tuple[ModelConfig | None, HeadSource | None]:
    """Reads the draft as (model config, trained head), of which at most one is set."""
    if not spec.draft:
        return None, None
    try:
        return _read_model_config(spec.draft.model, spec.draft.revision, options.draft_config), None
    except HeadFound as found:
        if spec.pool:
            raise
        return None, open_head(found.folder, found.kind, target, engine_settings(spec, spec.draft))


def _warnings(spec: Spec, target: ModelConfig, draft: ModelConfig | None, head: HeadSource | None) -> list[str]:
    warnings = []
    if head:
        warnings.append(
            "The draft is a trained head. Its config does not say whether it shares its embeddings or its matrices for"
            " logits, so none is taken to be shared, and its weights may take less."
        )
    if draft and draft.vocabulary != target.vocabulary:
        warnings.append(
            f"The target has {target.vocabulary} embeddings and the draft {draft.vocabulary}."
            " Unless that is only padding, their tokenizers differ, and the engine will refuse the draft."
        )
    if spec.pool and not spec.pool.replicas:
        warnings.append("The draft pool has no replicas, so the draft is not used.")
    return warnings


def _with_speeds(plan: Plan, options: PlanOptions) -> Plan:
    """Completes a plan that fits with its capacity, speed and price."""
    layout = plan.engine.layout
    capacities = [_capacity(plan, tokens) for tokens in dict.fromkeys((plan.context, layout.max_len))]
    target = PassCostModel(
        layout.shards[0], plan.engine.hardware, layout.cached_tokens(plan.context), plan.spec.target.nodes
    )
    draft = _draft_cost_model(plan, target, capacities[0].speculating or 0)
    speeds = [
        predict_speed(
            target, draft, plan.spec.speculation, load=load, pass_tokens=layout.pass_tokens, acceptance=plan.acceptance
        )
        for load in _loads(options.loads, capacities[0])
    ]
    # On average, a chunk of a prompt attends to half of the prompt.
    chunk_s = replace(target, context=plan.context // 2).seconds(1, layout.prefill_tokens)
    return replace(
        plan,
        capacities=capacities,
        speeds=speeds,
        prompt_tokens_per_s=layout.prefill_tokens / chunk_s,
        replica_price=_replica_price(plan, options),
    )


def _loads(requested: tuple[int, ...], capacity: SequenceCapacity) -> list[int]:
    """Returns the loads to predict: those of `--load`, or else a few up to the replica's capacity."""
    for load in requested:
        if load > capacity.plain:
            raise PlanError(
                f"--load is {load}, but a replica runs at most {capacity.plain} sequences of {capacity.tokens} tokens"
            )
    defaults = [
        load for load in (1, 4, 16, 64, capacity.speculating, capacity.plain) if load and load <= capacity.plain
    ]
    return sorted(set(requested or defaults))


def _capacity(plan: Plan, tokens: int) -> SequenceCapacity:
    layout = plan.engine.layout
    budget = plan.engine.memory.budget
    worker = plan.worker
    assert budget
    in_pool = sequences_in_pool(layout, budget, tokens, with_draft=False)
    plain = min(in_pool, layout.settings.max_sequences, layout.pass_tokens)
    if worker and worker.memory.budget:
        in_worker = sequences_in_pool(worker.layout, worker.memory.budget, tokens, with_draft=True)
        speculating = min(plain, int(in_worker / _engines_per_worker(plan.spec)))
    elif layout.settings.draft:
        speculating = min(plain, sequences_in_pool(layout, budget, tokens, with_draft=True))
    else:
        speculating = None
    return SequenceCapacity(tokens, plain, speculating)


def _draft_cost_model(plan: Plan, target: PassCostModel, max_sequences: int) -> DraftCostModel | None:
    worker = plan.worker
    if worker:
        passes = PassCostModel(worker.layout.shards[0], worker.hardware, plan.context)
        return DraftCostModel(passes, max_sequences, _engines_per_worker(plan.spec))
    drafts = plan.engine.layout.shards[1:]
    return DraftCostModel(replace(target, shard=drafts[0]), max_sequences) if drafts else None


def _engines_per_worker(spec: Spec) -> float:
    """Returns how many engines share a draft worker. Under autoscaling, it assumes `maxReplicas`."""
    assert spec.pool
    return max(1, spec.autoscaling.max_replicas if spec.autoscaling else spec.replicas) / spec.pool.replicas


def _replica_price(plan: Plan, options: PlanOptions) -> float | None:
    """Returns the hourly price of a replica's GPUs or CPU pods, plus its share of a draft worker."""
    if options.price is None:
        return None
    target = plan.spec.target
    price = options.price * (target.tensor_parallel if plan.engine.hardware.is_gpu else target.nodes)
    if plan.worker:
        worker_price = options.price if options.draft_price is None else options.draft_price
        price += worker_price / _engines_per_worker(plan.spec)
    return price
