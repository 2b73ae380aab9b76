"""`specfleet plan`: a resource's memory, speed and cost, before it is deployed."""

import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from specfleet_api.resource import RuntimeName
from specfleet_api.settings import StartupError
from specfleet_api.util.quantity import parse_bytes
from specfleet_cli.commands import extras
from specfleet_cli.commands.failures import fail, plain_errors
from specfleet_cli.plan.errors import PlanError
from specfleet_cli.plan.hardware import NAMES, HardwareFlags

if TYPE_CHECKING:
    from specfleet_cli.plan.manifest import Resource
    from specfleet_cli.plan.planner import Plan, PlanOptions
    from specfleet_cli.plan.vllm.planner import VllmPlan

EXIT_DOES_NOT_FIT = 3
"""The exit status when a resource is predicted not to fit."""
_ENGINE_MODULES = ("torch", "transformers", "safetensors", "huggingface_hub")
"""The modules of the `engine` extra that a plan imports."""
_BUNDLED = "a resource on the bundled engine, since speed and cost are not predicted under vLLM"


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"expected a number, not {value}")
    return value


def _number_option(text: str, minimum: float, maximum: float | None = None) -> Any:
    return typer.Option(help=text, min=minimum, max=maximum, callback=_finite, metavar="NUMBER")


def _parse_size(text: str) -> int:
    try:
        size = parse_bytes(text)
        if size < 1 << 20:
            raise ValueError(f"{text!r} is under 1Mi; give it a unit, as in 80Gi")
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    return size


def _config_folder_option(role: str) -> Any:
    text = f"A folder with the {role}'s config.json, for a model that is out of reach from here."
    return typer.Option(help=text, metavar="DIR", exists=True, file_okay=False)


def command(
    file: Annotated[str, typer.Option("--file", "-f", metavar="FILE", help="The manifest. - is standard input.")],
    name: Annotated[str | None, typer.Option(help="Plan only the resource of this name.")] = None,
    gpu: Annotated[str | None, typer.Option(help=f"{NAMES}. By default, the one in the node selector.")] = None,
    memory: Annotated[
        int | None,
        typer.Option(parser=_parse_size, metavar="SIZE", help="The memory of one GPU, or of one pod on a CPU."),
    ] = None,
    bandwidth: Annotated[float | None, _number_option("Its memory bandwidth, in GB/s.", 0.001)] = None,
    tflops: Annotated[float | None, _number_option("Its dense TFLOPS, in the model's dtype.", 0.001)] = None,
    link: Annotated[
        float | None, _number_option("GB/s from one rank to the next, under tensor parallelism.", 0.001)
    ] = None,
    acceptance: Annotated[float, _number_option("The draft's acceptance rate. Configs cannot tell it.", 0, 1)] = 0.7,
    context: Annotated[
        int | None, typer.Option(min=1, help="The tokens in a usual sequence. By default, 1024 or maxModelLen.")
    ] = None,
    load: Annotated[list[int] | None, typer.Option(min=1, help="Sequences at once. May be repeated.")] = None,
    price: Annotated[float | None, _number_option("For an hour of one GPU, or of one pod on a CPU.", 0)] = None,
    draft_gpu: Annotated[str | None, typer.Option(help="As --gpu, for a draft pool's workers.")] = None,
    draft_price: Annotated[
        float | None, _number_option("For an hour of one draft worker. By default, --price.", 0)
    ] = None,
    target_config: Annotated[Path | None, _config_folder_option("target")] = None,
    draft_config: Annotated[Path | None, _config_folder_option("draft")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False,
) -> None:
    """Predict whether a resource fits, and its speed and cost, from the models' configs alone."""
    with plain_errors(PlanError):
        found = _resources(file, name)
        specs = [resource.spec for resource in found]
        has_speeds = any(spec.runtime is RuntimeName.SPECFLEET for spec in specs)
        pool_devices = [spec.pool.device or spec.device for spec in specs if spec.pool and spec.pool.replicas]
        for flag, value, applies, need in (
            ("--gpu", gpu, any(spec.device == "cuda" for spec in specs), "a resource with device cuda"),
            ("--link", link, any(spec.target.tensor_parallel > 1 for spec in specs), "tensorParallel above 1"),
            ("--draft-gpu", draft_gpu, "cuda" in pool_devices, "a draft pool with device cuda"),
            ("--draft-price", draft_price, pool_devices and price is not None, "a draft pool and --price"),
            ("--load", load, has_speeds, _BUNDLED),
            ("--price", price, has_speeds, _BUNDLED),
            ("--target-config", target_config, len(specs) == 1, "one resource; choose it with --name"),
            ("--draft-config", draft_config, len(specs) == 1 and specs[0].draft, "one resource, with a draft"),
        ):
            if value is not None and not applies:
                raise PlanError(f"{flag} needs {need}")
        extras.require("plan", "engine", _ENGINE_MODULES, PlanError)
        from specfleet_cli.plan.planner import PlanOptions
        from specfleet_cli.plan.vllm.planner import VllmPlan

        hardware = HardwareFlags(
            gpu=gpu, draft_gpu=draft_gpu, memory_bytes=memory, bandwidth_gb_s=bandwidth, tflops=tflops, link_gb_s=link
        )
        options = PlanOptions(
            hardware=hardware,
            acceptance=acceptance,
            context=context,
            loads=tuple(load or ()),
            price=price,
            draft_price=draft_price,
            target_config=target_config,
            draft_config=draft_config,
        )
        plans = [_plan(resource, options) for resource in found]
    _print(plans, as_json)
    refusals = [f"{plan.name}: {plan.refusal}" for plan in plans if isinstance(plan, VllmPlan) and plan.refusal]
    if refusals:  # As it is written, such a resource would not start.
        fail("; ".join(refusals))
    if any(plan.fits is False for plan in plans):
        raise typer.Exit(EXIT_DOES_NOT_FIT)


def _resources(file: str, name: str | None) -> list["Resource"]:
    """Reads the manifest, and returns each resource that `--name` selects."""
    from specfleet_cli.plan.manifest import read_manifest

    place = "standard input" if file == "-" else file
    try:
        found = read_manifest(sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes())
    except OSError as error:
        raise PlanError(f"cannot read {place}: {error.strerror}") from error
    except PlanError as error:
        raise PlanError(f"{place}: {error}") from error
    chosen = [resource for resource in found if name in (None, resource.name)]
    if not chosen:
        names = ", ".join(resource.name for resource in found)
        raise PlanError(f"{place} has no resource named {name!r}, only {names}")
    return chosen


def _plan(resource: "Resource", options: "PlanOptions") -> "Plan | VllmPlan":
    """Makes one resource's plan, for vLLM if the bundled engine cannot load it. An error gets the resource's name."""
    from specfleet_cli.plan.planner import make_plan
    from specfleet_cli.plan.vllm.planner import make_vllm_plan, suggest_vllm
    from specfleet_engine.checkpoint.unsupported import UnsupportedModel

    make = make_vllm_plan if resource.spec.runtime is RuntimeName.VLLM else make_plan
    try:
        return make(resource.name, resource.spec, options)
    except UnsupportedModel as error:
        refusal = str(error)
    except (PlanError, StartupError) as error:
        raise PlanError(f"{resource.name}: {error}") from error
    try:
        return suggest_vllm(resource, options, refusal)
    except (PlanError, StartupError) as error:
        raise PlanError(f"{resource.name}: {refusal}, but it cannot be planned for vLLM: {error}") from error


def _print(plans: list["Plan | VllmPlan"], as_json: bool) -> None:
    from specfleet_cli.plan import report
    from specfleet_cli.plan.planner import Plan
    from specfleet_cli.plan.vllm import report as vllm_report

    if as_json:
        predictions = [report.as_json(plan) if isinstance(plan, Plan) else vllm_report.as_json(plan) for plan in plans]
        # A manifest may hold a date, which YAML has and JSON lacks.
        typer.echo(json.dumps({"note": report.CAVEAT, "predictions": predictions}, indent=2, default=str))
        return
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)
    console.print(report.CAVEAT, soft_wrap=True)
    for plan in plans:
        console.print()
        for piece in report.as_text(plan) if isinstance(plan, Plan) else vllm_report.as_text(plan):
            console.print(piece, soft_wrap=isinstance(piece, str))
