"""A plan as text, and as data for JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table

from specfleet_api.util.quantity import format_bytes
from specfleet_cli.plan.planner import Part, Plan
from specfleet_cli.plan.speed import Depth

CAVEAT = "These are predictions from the models' configs, not measurements. None has been checked on a GPU."


def data(plan: Plan) -> dict[str, Any]:
    speeds = [
        asdict(speed)
        | {"plain_cost_per_million": plan.cost(speed.plain_tokens_per_s)}
        | {"cost_per_million": plan.cost(speed.tokens_per_s)}
        for speed in plan.speeds
    ]
    return {
        "name": plan.name,
        "fits": plan.fits,
        "warnings": plan.warnings,
        "assumed": {"acceptance": plan.acceptance, "context": plan.context, "replica_price": plan.replica_price},
        "engine": _part_data(plan.engine),
        "draft_worker": plan.worker and _part_data(plan.worker),
        "sequences": [asdict(room) for room in plan.rooms],
        "loads": speeds,
        "prompt_tokens_per_s": plan.prompt_tokens_per_s,
        "prompt_cost_per_million": plan.cost(plan.prompt_tokens_per_s),
    }


def text(plan: Plan) -> Iterator[RenderableType]:
    spec = plan.spec
    verdict = {True: "predicted to fit", False: "predicted NOT to fit", None: "no memory limit to compare with"}
    yield f"{plan.name}: {verdict[plan.fits]}"
    yield f"Target: {spec.target.model}\nDraft: {spec.draft.model if spec.draft else 'none'}"
    yield from (f"Warning: {warning}" for warning in plan.warnings)
    yield from _memory(plan.engine, "the engine")
    if plan.worker:
        yield from _memory(plan.worker, "a draft worker")
    if plan.speeds:
        yield from _sequences(plan)
        yield from _speedups(plan)
        yield from _throughput(plan)


def _part_data(part: Part) -> dict[str, Any]:
    return {"hardware": asdict(part.hardware), "memory": asdict(part.memory)}


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left", overflow="fold")
    return table


def _memory(part: Part, role: str) -> Iterator[RenderableType]:
    memory, hardware, settings = part.memory, part.hardware, part.layout.settings
    count = settings.tensor_parallel if hardware.is_gpu else settings.nodes
    unit = hardware.name if hardware.is_gpu else "CPU pod"
    yield f"\nPredicted memory of {role}, on {f'the first {unit} of {count}' if count > 1 else f'one {unit}'}"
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


def _sequences(plan: Plan) -> Iterator[RenderableType]:
    yield f"\nPredicted sequences at once in a replica (maxSequences is {plan.spec.batching.max_sequences})"
    table = _table("Tokens each", "Plain", *([] if plan.rooms[0].speculating is None else ["Speculating"]))
    for room in plan.rooms:
        table.add_row(*(str(count) for count in (room.tokens, room.plain, room.speculating) if count is not None))
    yield table


def _speedups(plan: Plan) -> Iterator[RenderableType]:
    if plan.rooms[0].speculating is None:
        yield "\nNo speed-up is predicted without a draft model. What lookup gains depends on the text."
        return
    yield f"\nPredicted speed-up at an assumed acceptance of {plan.acceptance:g} (and the break-even)"
    table = _table("K", *(f"Load {speed.load}" for speed in plan.speeds))
    for k in range(1, plan.spec.speculation.max_k + 1):
        table.add_row(str(k), *(_cell(s.depths[k - 1]) if k <= len(s.depths) else "no room" for s in plan.speeds))
    yield table


def _cell(depth: Depth) -> str:
    return f"{depth.speedup:.2f}x ({'none' if depth.break_even is None else f'{depth.break_even:.0%}'})"


def _throughput(plan: Plan) -> Iterator[RenderableType]:
    hardware, priced = plan.engine.hardware, plan.replica_price is not None
    yield f"\nPredicted output of a replica in mode {plan.spec.speculation.mode}, at {plan.context} tokens of context"
    table = _table("Load", "K", "Tokens/s", "Plain", "ms a token", *(["Cost a million", "Plain"] if priced else []))
    for speed in plan.speeds:
        rates = speed.tokens_per_s, speed.plain_tokens_per_s
        figures = [*(f"{rate:,.1f}" for rate in rates), f"{1000 * speed.load / speed.tokens_per_s:.1f}"]
        table.add_row(str(speed.load), str(speed.k), *figures, *(f"{plan.cost(r):.3f}" for r in rates if priced))
    yield table
    cost = f", at {plan.cost(plan.prompt_tokens_per_s):.3f} a million" if priced else ""
    yield f"Prompts come on top: {plan.prompt_tokens_per_s:,.0f} tokens/s{cost}."
    yield f"A replica costs {plan.replica_price:g} an hour." if priced else "--price adds costs."
    tflops = hardware.tflops_for(plan.engine.layout.shards[0].dtype.itemsize)
    yield f"The device is taken to have {hardware.bandwidth_gb_s:g} GB/s and {tflops:g} TFLOPS."
