"""A plan for vLLM as text, and as data for JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import yaml
from rich.console import RenderableType

from specfleet_cli.plan.report import VERDICTS, capacity_section, memory_section, models_line
from specfleet_cli.plan.vllm.planner import VllmPlan


def as_json(plan: VllmPlan) -> dict[str, Any]:
    """Returns one entry of `predictions`, which has the keys of the bundled engine's and some more."""
    return {
        "name": plan.name,
        "runtime": plan.spec.runtime,
        "fits": plan.fits,
        "warnings": plan.warnings,
        "assumed": {"acceptance": None, "context": plan.context, "replica_price": None},
        "engine": {"hardware": asdict(plan.hardware), "memory": asdict(plan.memory)},
        "draft_worker": None,
        "sequences": [asdict(capacity) for capacity in plan.capacities],
        "loads": [],
        "prompt_tokens_per_s": None,
        "prompt_cost_per_million": None,
        "weights_from": plan.weights_from,
        "unsized": plan.unsized,
        "refusal": plan.refusal,
        "manifest": plan.manifest,
    }


def as_text(plan: VllmPlan) -> Iterator[RenderableType]:
    """Yields the plan's paragraphs and tables, for the terminal."""
    spec = plan.spec
    verdict = "only partly sized" if plan.fits is None and plan.unsized else VERDICTS[plan.fits]
    yield f"{plan.name}, under vLLM: {verdict}"
    yield models_line(spec)
    yield from (f"Warning: {warning}" for warning in (*plan.unsized, *plan.warnings))
    count = spec.target.ranks if plan.hardware.is_gpu else spec.target.nodes
    yield from memory_section(plan.memory, plan.hardware, "vLLM", count)
    if plan.weights_from:
        yield f"The size of the weights comes from {plan.weights_from}."
    if plan.capacities:
        yield from capacity_section(plan.capacities, spec.batching.max_sequences)
    yield "\nUnder vLLM, speed and cost are not predicted, nor whether vLLM has this architecture."
    if plan.manifest:
        yield "\nThe bundled engine cannot load it. This manifest asks for vLLM:\n"
        yield "---\n" + yaml.safe_dump(plan.manifest, sort_keys=False).rstrip()
