"""Puts one resource's plan together."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from specfleet_api.resource import Spec, SpeculationMode
from specfleet_cli.plan.errors import PlanError
from specfleet_cli.plan.hardware import Choice, Hardware, engine_hardware, memory_limit, worker_hardware
from specfleet_cli.plan.layout import Layout, engine_layout, fetch_config, with_head, worker_layout
from specfleet_cli.plan.memory import Memory, predict_memory, sequences
from specfleet_cli.plan.passes import Passes
from specfleet_cli.plan.speed import Drafting, Speed, predict_speed
from specfleet_engine.checkpoint.hub import fetch
from specfleet_engine.loader.head_source import HeadSource, open_head
from specfleet_engine.loader.source import check_target
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.hf_config import HeadFound, read_config
from specfleet_operator.render.pod import engine_settings

_USUAL_CONTEXT = 1024


@dataclass(frozen=True)
class Question:
    hardware: Choice
    acceptance: float
    context: int | None = None
    loads: tuple[int, ...] = ()
    price: float | None = None
    draft_price: float | None = None
    target_config: Path | None = None
    draft_config: Path | None = None


@dataclass(frozen=True)
class Room:
    """The sequences of one length that run at once in a replica."""

    tokens: int
    plain: int
    speculating: int | None
    """With the draft's KV too. None without a draft."""


@dataclass(frozen=True)
class Part:
    """The engines, or the draft workers."""

    hardware: Hardware
    layout: Layout
    memory: Memory


@dataclass(frozen=True)
class Plan:
    name: str
    spec: Spec
    acceptance: float
    context: int
    engine: Part
    worker: Part | None
    warnings: list[str]
    rooms: list[Room] = field(default_factory=list)
    """Empty if it does not fit, like the speeds."""
    speeds: list[Speed] = field(default_factory=list)
    prompt_tokens_per_s: float | None = None
    replica_price: float | None = None
    """For an hour, with its share of the draft pool."""

    @property
    def fits(self) -> bool | None:
        """None if a pod on a CPU has no limit to compare with."""
        parts = [part for part in (self.engine, self.worker) if part]
        if any(part.memory.problem for part in parts):
            return False
        return all(part.hardware.memory_bytes for part in parts) or None

    def cost(self, tokens_per_s: float | None) -> float | None:
        """For a million tokens."""
        return (
            None if self.replica_price is None or not tokens_per_s else self.replica_price / 3600 / tokens_per_s * 1e6
        )


def make_plan(name: str, spec: Spec, question: Question) -> Plan:
    hardware = engine_hardware(spec, question.hardware)
    if not question.target_config:
        check_target(spec.target.model)
    target = _config(spec.target.model, spec.target.revision, question.target_config)
    draft, head = _draft(spec, question, target)
    layout = with_head(engine_layout(spec, target, None), head) if head else engine_layout(spec, target, draft)
    if (context := question.context or min(_USUAL_CONTEXT, layout.max_len)) > layout.max_len:
        raise PlanError(f"--context is {context}, but a request may have at most {layout.max_len} tokens")
    pod_bytes = memory_limit(spec.resources) if hardware.is_gpu else hardware.memory_bytes
    tokens_each = 1 + (spec.speculation.k if spec.draft and spec.speculation.mode == SpeculationMode.FIXED else 0)
    engine, worker = Part(hardware, layout, predict_memory(layout, hardware, pod_bytes, context, tokens_each)), None
    if draft and spec.pool and spec.pool.replicas:
        device, own = worker_hardware(spec, question.hardware, hardware), worker_layout(spec, draft)
        worker = Part(device, own, predict_memory(own, device, None, context, 1))
    plan = Plan(name, spec, question.acceptance, context, engine, worker, _warnings(spec, target, draft, head))
    return plan if plan.fits is False else _with_speeds(plan, question)


def _config(model: str, revision: str | None, folder: Path | None) -> ModelConfig:
    return read_config(fetch(str(folder.absolute()))) if folder else fetch_config(model, revision)


def _draft(spec: Spec, question: Question, target: ModelConfig) -> tuple[ModelConfig | None, HeadSource | None]:
    try:
        return _config(spec.draft.model, spec.draft.revision, question.draft_config) if spec.draft else None, None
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


def _with_speeds(plan: Plan, question: Question) -> Plan:
    spec, layout, hardware = plan.spec, plan.engine.layout, plan.engine.hardware
    rooms = [_room(plan, tokens) for tokens in dict.fromkeys((plan.context, layout.max_len))]
    room, target = rooms[0], Passes(layout.shards[0], hardware, layout.kept(plan.context), spec.target.nodes)
    if too_many := [load for load in question.loads if load > room.plain]:
        raise PlanError(
            f"--load is {too_many[0]}, but a replica runs at most {room.plain} sequences of {room.tokens} tokens"
        )
    usual = [load for load in (1, 4, 16, 64, room.speculating, room.plain) if load and load <= room.plain]
    draft = _drafting(plan, target, room.speculating or 0)
    speeds = [
        predict_speed(target, draft, spec.speculation, load, layout.pass_tokens, plan.acceptance)
        for load in sorted(set(question.loads or usual))
    ]
    prompt_s = replace(target, context=plan.context // 2).seconds(1, layout.prefill_tokens)
    prompt_rate, price = layout.prefill_tokens / prompt_s, _replica_price(plan, question)
    return replace(plan, rooms=rooms, speeds=speeds, prompt_tokens_per_s=prompt_rate, replica_price=price)


def _room(plan: Plan, tokens: int) -> Room:
    layout, budget, worker = plan.engine.layout, plan.engine.memory.budget, plan.worker
    assert budget
    plain = min(sequences(layout, budget, tokens, 1), layout.settings.max_sequences, layout.pass_tokens)
    if worker and worker.memory.budget:
        drafted = int(sequences(worker.layout, worker.memory.budget, tokens) / _engines_per_worker(plan.spec))
        return Room(tokens, plain, min(plain, drafted))
    return Room(tokens, plain, min(plain, sequences(layout, budget, tokens)) if layout.settings.draft else None)


def _drafting(plan: Plan, target: Passes, most: int) -> Drafting | None:
    if worker := plan.worker:
        passes = Passes(worker.layout.shards[0], worker.hardware, plan.context)
        return Drafting(passes, most, _engines_per_worker(plan.spec))
    drafts = plan.engine.layout.shards[1:]
    return Drafting(replace(target, shard=drafts[0]), most) if drafts else None


def _engines_per_worker(spec: Spec) -> float:
    """Under autoscaling, at its most."""
    assert spec.pool
    return max(1, spec.autoscaling.max_replicas if spec.autoscaling else spec.replicas) / spec.pool.replicas


def _replica_price(plan: Plan, question: Question) -> float | None:
    if question.price is None:
        return None
    target = plan.spec.target
    price = question.price * (target.tensor_parallel if plan.engine.hardware.is_gpu else target.nodes)
    if plan.worker:
        each = question.price if question.draft_price is None else question.draft_price
        price += each / _engines_per_worker(plan.spec)
    return price
