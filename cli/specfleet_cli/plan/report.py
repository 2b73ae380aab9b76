"""A plan as text, and as data for JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table

from specfleet_api.resource import Spec
from specfleet_api.util.quantity import format_bytes
from specfleet_cli.plan.hardware import Hardware
from specfleet_cli.plan.memory import MemoryPrediction
from specfleet_cli.plan.planner import ComponentPlan, Plan, SequenceCapacity
from specfleet_cli.plan.speed import SpeedPrediction

CAVEAT = "These are predictions from the models' configs, not measurements. None has been checked on a GPU."
VERDICTS = {True: "predicted to fit", False: "predicted NOT to fit", None: "no memory limit to compare with"}


def as_json(plan: Plan) -> dict[str, Any]:
    """Returns one entry of `predictions` in the output of `--json`."""
    speeds = [
        asdict(speed)
        | {"plain_cost_per_million": plan.cost(speed.plain_tokens_per_s)}
        | {"cost_per_million": plan.cost(speed.tokens_per_s)}
        for speed in plan.speeds
    ]
    return {
        "name": plan.name,
        "runtime": plan.spec.runtime,
        "fits": plan.fits,
        "warnings": plan.warnings,
        "assumed": {"acceptance": plan.acceptance, "context": plan.context, "replica_price": plan.replica_price},
        "engine": _component_json(plan.engine),
        "draft_worker": _component_json(plan.worker) if plan.worker else None,
        "sequences": [asdict(capacity) for capacity in plan.capacities],
        "loads": speeds,
        "prompt_tokens_per_s": plan.prompt_tokens_per_s,
        "prompt_cost_per_million": plan.cost(plan.prompt_tokens_per_s),
    }


def as_text(plan: Plan) -> Iterator[RenderableType]:
    """Yields the plan's paragraphs and tables, for the terminal."""
    yield f"{plan.name}: {VERDICTS[plan.fits]}"
    yield models_line(plan.spec)
    yield from (f"Warning: {warning}" for warning in plan.warnings)
    yield from _component_section(plan.engine, "the engine")
    if plan.worker:
        yield from _component_section(plan.worker, "a draft worker")
    if plan.speeds:
        yield from capacity_section(plan.capacities, plan.spec.batching.max_sequences)
        yield from _speedup_section(plan)
        yield from _throughput_section(plan)


def models_line(spec: Spec) -> str:
    return f"Target: {spec.target.model}\nDraft: {spec.draft.model if spec.draft else 'none'}"


def _component_json(component: ComponentPlan) -> dict[str, Any]:
    return {"hardware": asdict(component.hardware), "memory": asdict(component.memory)}


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left", overflow="fold")
    return table


def _component_section(component: ComponentPlan, role: str) -> Iterator[RenderableType]:
    settings = component.layout.settings
    count = settings.tensor_parallel if component.hardware.is_gpu else settings.nodes
    return memory_section(component.memory, component.hardware, role, count)


def memory_section(memory: MemoryPrediction, hardware: Hardware, role: str, count: int) -> Iterator[RenderableType]:
    """Yields the table of one device, of the `count` that a replica has."""
    unit = hardware.name if hardware.is_gpu else "CPU pod"
    where = f"the first {unit} of {count}" if count > 1 else f"one {unit}"
    yield f"\nPredicted memory of {role}, on {where}"
    table = _table("", "Size", "Bytes")
    for label, size in (
        ("Weights", memory.weight_bytes),
        ("Draft weights", memory.draft_bytes),
        ("KV pool", memory.kv_bytes),
        ("Host tier", 0 if hardware.is_gpu else memory.host_tier_bytes),
        ("Working memory", memory.working_bytes),
        ("CUDA context" if hardware.is_gpu else "Process", memory.process_bytes),
        ("Total", memory.total_bytes),
        ("Available", hardware.memory_bytes),
        ("Host tier, in the pod's memory", memory.host_tier_bytes if hardware.is_gpu else 0),
        *zip(("KV for a token", "Draft KV for a token"), memory.token_bytes, strict=False),
    ):
        if size:
            table.add_row(label, format_bytes(size), f"{size:,}")
    yield table
    if memory.problem:
        yield f"It does not fit: {memory.problem}."


def capacity_section(capacities: list[SequenceCapacity], max_sequences: int) -> Iterator[RenderableType]:
    yield f"\nPredicted sequences at once in a replica (maxSequences is {max_sequences})"
    table = _table("Tokens each", "Plain", *([] if capacities[0].speculating is None else ["Speculating"]))
    for capacity in capacities:
        table.add_row(
            *(str(count) for count in (capacity.tokens, capacity.plain, capacity.speculating) if count is not None)
        )
    yield table


def _speedup_section(plan: Plan) -> Iterator[RenderableType]:
    if plan.capacities[0].speculating is None:
        yield "\nNo speed-up is predicted without a draft model. What lookup gains depends on the text."
        return
    yield f"\nPredicted speed-up at an assumed acceptance of {plan.acceptance:g} (and the break-even)"
    table = _table("K", *(f"Load {speed.load}" for speed in plan.speeds))
    for k in range(1, plan.spec.speculation.max_k + 1):
        table.add_row(str(k), *(_speedup_cell(speed, k) for speed in plan.speeds))
    yield table


def _speedup_cell(speed: SpeedPrediction, k: int) -> str:
    if k > len(speed.depths):
        return "no room"
    depth = speed.depths[k - 1]
    break_even = "none" if depth.break_even is None else f"{depth.break_even:.0%}"
    return f"{depth.speedup:.2f}x ({break_even})"


def _throughput_section(plan: Plan) -> Iterator[RenderableType]:
    hardware = plan.engine.hardware
    priced = plan.replica_price is not None
    yield f"\nPredicted output of a replica in mode {plan.spec.speculation.mode}, at {plan.context} tokens of context"
    table = _table("Load", "K", "Tokens/s", "Plain", "ms a token", *(["Cost a million", "Plain"] if priced else []))
    for speed in plan.speeds:
        rates = (speed.tokens_per_s, speed.plain_tokens_per_s)
        throughputs = [f"{rate:,.1f}" for rate in rates]
        ms_per_token = f"{1000 * speed.load / speed.tokens_per_s:.1f}"
        costs = [f"{plan.cost(rate):.3f}" for rate in rates if priced]
        table.add_row(str(speed.load), str(speed.k), *throughputs, ms_per_token, *costs)
    yield table
    cost = f", at {plan.cost(plan.prompt_tokens_per_s):.3f} a million" if priced else ""
    yield f"Prompts come on top: {plan.prompt_tokens_per_s:,.0f} tokens/s{cost}."
    yield f"A replica costs {plan.replica_price:g} an hour." if priced else "--price adds costs."
    tflops = hardware.tflops_for(plan.engine.layout.shards[0].dtype.itemsize)
    yield f"The device is taken to have {hardware.bandwidth_gb_s:g} GB/s and {tflops:g} TFLOPS."
