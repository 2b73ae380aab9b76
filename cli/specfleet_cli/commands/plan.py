"""`specfleet plan`: a resource's memory, speed and cost, before it is deployed."""

import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from specfleet_api.resource import Spec
from specfleet_api.settings import StartupError
from specfleet_api.util.quantity import parse_bytes
from specfleet_cli.commands import extras
from specfleet_cli.commands.failures import plain_errors
from specfleet_cli.plan.errors import PlanError
from specfleet_cli.plan.hardware import NAMES, Choice

if TYPE_CHECKING:
    from specfleet_cli.plan.planner import Plan, Question

EXIT_DOES_NOT_FIT = 3
_EXTRA = ("torch", "transformers", "safetensors", "huggingface_hub")


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"expected a number, not {value}")
    return value


def _number(text: str, least: float, most: float | None = None) -> Any:
    return typer.Option(help=text, min=least, max=most, callback=_finite, metavar="NUMBER")


def _size(text: str) -> int:
    try:
        if (size := parse_bytes(text)) < 1 << 20:
            raise ValueError(f"{text!r} is under 1Mi; give it a unit, as in 80Gi")
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    return size


def _folder(role: str) -> Any:
    text = f"A folder with the {role}'s config.json, for a model that is out of reach from here."
    return typer.Option(help=text, metavar="DIR", exists=True, file_okay=False)


def command(
    file: Annotated[str, typer.Option("--file", "-f", metavar="FILE", help="The manifest. - is standard input.")],
    name: Annotated[str | None, typer.Option(help="Plan only the resource of this name.")] = None,
    gpu: Annotated[str | None, typer.Option(help=f"{NAMES}. By default, the one in the node selector.")] = None,
    memory: Annotated[
        int | None, typer.Option(parser=_size, metavar="SIZE", help="The memory of one GPU, or of one pod on a CPU.")
    ] = None,
    bandwidth: Annotated[float | None, _number("Its memory bandwidth, in GB/s.", 0.001)] = None,
    tflops: Annotated[float | None, _number("Its dense TFLOPS, in the model's dtype.", 0.001)] = None,
    link: Annotated[float | None, _number("GB/s from one rank to the next, under tensor parallelism.", 0.001)] = None,
    acceptance: Annotated[float, _number("The draft's acceptance rate. Configs cannot tell it.", 0, 1)] = 0.7,
    context: Annotated[
        int | None, typer.Option(min=1, help="The tokens in a usual sequence. By default, 1024 or maxModelLen.")
    ] = None,
    load: Annotated[list[int] | None, typer.Option(min=1, help="Sequences at once. May be repeated.")] = None,
    price: Annotated[float | None, _number("For an hour of one GPU, or of one pod on a CPU.", 0)] = None,
    draft_gpu: Annotated[str | None, typer.Option(help="As --gpu, for a draft pool's workers.")] = None,
    draft_price: Annotated[float | None, _number("For an hour of one draft worker. By default, --price.", 0)] = None,
    target_config: Annotated[Path | None, _folder("target")] = None,
    draft_config: Annotated[Path | None, _folder("draft")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False,
) -> None:
    """Predict whether a resource fits, and its speed and cost, from the models' configs alone."""
    with plain_errors(PlanError):
        found = _resources(file, name)
        specs = [spec for _, spec in found]
        pools = [spec.pool.device or spec.device for spec in specs if spec.pool and spec.pool.replicas]
        for flag, value, applies, need in (
            ("--gpu", gpu, any(spec.device == "cuda" for spec in specs), "a resource with device cuda"),
            ("--link", link, any(spec.target.tensor_parallel > 1 for spec in specs), "tensorParallel above 1"),
            ("--draft-gpu", draft_gpu, "cuda" in pools, "a draft pool with device cuda"),
            ("--draft-price", draft_price, pools and price is not None, "a draft pool and --price"),
            ("--target-config", target_config, len(specs) == 1, "one resource; choose it with --name"),
            ("--draft-config", draft_config, len(specs) == 1 and specs[0].draft, "one resource, with a draft"),
        ):
            if value is not None and not applies:
                raise PlanError(f"{flag} needs {need}")
        extras.require("plan", "engine", _EXTRA, PlanError)
        from specfleet_cli.plan.planner import Question

        choice = Choice(gpu, draft_gpu, memory, bandwidth, tflops, link)
        prices, folders = (price, draft_price), (target_config, draft_config)
        question = Question(choice, acceptance, context, tuple(load or ()), *prices, *folders)
        plans = [_plan(*each, question) for each in found]
    _print(plans, as_json)
    if any(plan.fits is False for plan in plans):
        raise typer.Exit(EXIT_DOES_NOT_FIT)


def _resources(file: str, name: str | None) -> list[tuple[str, Spec]]:
    from specfleet_cli.plan.manifest import read_manifest

    place = "standard input" if file == "-" else file
    try:
        found = read_manifest(sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes())
    except OSError as error:
        raise PlanError(f"cannot read {place}: {error.strerror}") from error
    except PlanError as error:
        raise PlanError(f"{place}: {error}") from error
    if not (chosen := [each for each in found if name in (None, each[0])]):
        raise PlanError(f"{place} has no resource named {name!r}, only {', '.join(each[0] for each in found)}")
    return chosen


def _plan(name: str, spec: Spec, question: "Question") -> "Plan":
    from specfleet_cli.plan.planner import make_plan

    try:
        return make_plan(name, spec, question)
    except (PlanError, StartupError) as error:
        raise PlanError(f"{name}: {error}") from error


def _print(plans: list["Plan"], as_json: bool) -> None:
    from specfleet_cli.plan import report

    if as_json:
        typer.echo(json.dumps({"note": report.CAVEAT, "predictions": list(map(report.data, plans))}, indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)
    console.print(report.CAVEAT, soft_wrap=True)
    for plan in plans:
        console.print()
        for piece in report.text(plan):
            console.print(piece, soft_wrap=isinstance(piece, str))
