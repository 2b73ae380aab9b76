"""`specfleet simulate`: the operator's policy against a modelled fleet."""

import json
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from specfleet_api.util.duration import latency_s, seconds
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.outputs import check_writable
from specfleet_cli.commands import extras
from specfleet_cli.commands.failures import plain_errors
from specfleet_cli.simulate.scenarios import SCENARIOS

_EXTRA = ("matplotlib", "numpy")
_PLOT_KINDS = ("svg", "png")
_LONGEST_S = 3600

Name = StrEnum("Name", {name: name for name in SCENARIOS})  # type: ignore[misc]


def command(
    scenarios: Annotated[
        list[Name] | None, typer.Argument(help="Which to run. By default, all.", case_sensitive=False)
    ] = None,
    time_to_first_token: Annotated[str, typer.Option(metavar="TIME", help="The SLO's 99th percentile.")] = "150ms",
    time_per_output_token: Annotated[str, typer.Option(metavar="TIME", help="The SLO's 99th percentile.")] = "20ms",
    startup: Annotated[str, typer.Option(metavar="TIME", help="From a new pod to its first request.")] = "2m",
    scale_down_delay: Annotated[
        str, typer.Option(metavar="TIME", help="The operator's, and the HPA's stabilization window.")
    ] = "5m",
    seed: Annotated[int, typer.Option(min=0, help="For the arrivals and the counts.")] = 0,
    decisions: Annotated[bool, typer.Option("--decisions", help="Also list the operator's decisions.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a plot, as .svg or .png.")] = None,
    json_path: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write every series.")] = None,
) -> None:
    """Run the operator's policy against a modelled fleet, beside fixed K and plain decoding under an HPA."""
    first_token_s = _latency(time_to_first_token, "--time-to-first-token")
    per_token_s = _latency(time_per_output_token, "--time-per-output-token")
    startup_s = _duration(startup, "--startup")
    scale_down_delay_s = _duration(scale_down_delay, "--scale-down-delay")
    kind = plot.suffix[1:].lower() if plot else ""
    if plot and kind not in _PLOT_KINDS:
        raise typer.BadParameter(f"{plot} must end in .svg or .png", param_hint="--plot")
    if plot and json_path and plot.resolve() == json_path.resolve():
        raise typer.BadParameter(f"{plot} is also the file of --json", param_hint="--plot")
    with plain_errors(BenchError, OSError):
        extras.require("simulate", "bench", _EXTRA, BenchError)
        check_writable([plot, json_path], None)
        from specfleet_cli.simulate import compare, fleet, replica, report

        setup = fleet.Setup(
            replica.GPU,
            first_token_s=first_token_s,
            per_token_s=per_token_s,
            startup_s=startup_s,
            scale_down_delay_s=scale_down_delay_s,
            seed=seed,
        )
        console = Console(markup=False)
        done = {}
        for name in dict.fromkeys(map(str, scenarios or SCENARIOS)):
            with console.status(f"Simulating {name}"):
                done[name] = compare.compare(setup, SCENARIOS[name])
            console.print(report.table(name, done[name]))
            for time, change in done[name].decisions if decisions else ():
                typer.echo(f"{time:6.0f} s  {change.action:9}  {change.reason}")
        if json_path:
            json_path.write_text(json.dumps({name: report.data(each) for name, each in done.items()}))
        if plot:
            plot.write_bytes(report.plot(done, kind))


def _latency(text: str, flag: str) -> float:
    if not (re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?m?s", text) and 0.001 <= latency_s(text) <= 60):
        raise typer.BadParameter(f"expected a time from 1ms to 60s, such as 150ms, not {text!r}", param_hint=flag)
    return latency_s(text)


def _duration(text: str, flag: str) -> int:
    if not (text and re.fullmatch(r"([0-9]+h)?([0-9]+m)?([0-9]+s)?", text) and seconds(text) <= _LONGEST_S):
        raise typer.BadParameter(f"expected a time of at most 1h, such as 1m30s, not {text!r}", param_hint=flag)
    return seconds(text)
