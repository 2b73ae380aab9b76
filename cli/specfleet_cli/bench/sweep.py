"""Runs one level of load after another, and shows the progress."""

import resource
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from specfleet_cli.bench import speculation
from specfleet_cli.bench.client import Client
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.load import Options, Result, closed_loop, poisson
from specfleet_cli.bench.prompts import Prompt
from specfleet_cli.bench.report import Level, Load, Report
from specfleet_cli.bench.request import send
from specfleet_cli.bench.workload import Workload


async def sweep(
    client: Client, workload: Workload, loads: Sequence[Load], requests: int | None, report: Report
) -> None:
    """Adds each level to the report as it ends, so that an interrupted sweep keeps them."""
    console = Console(stderr=True, markup=False, highlight=False)
    _allow_many_connections()
    async with client:
        with console.status("Warming up"):
            report.options = replace(report.options, model=report.options.model or await client.first_model())
            await _warm_up(client, report.options)
        for load in loads:
            prompts = workload.take(request_count(load, requests))
            level = await _measure(client, load, prompts, report.options, console)
            report.levels.append(level)
            console.print(f"{load}: {level.tokens_per_s:,.1f} tokens/s, {level.failed} of {level.requests} failed")
    report.complete = True


def request_count(load: Load, asked: int | None) -> int:
    """Never fewer than the concurrency, or the level would not be what its name says."""
    if load.concurrency is None:
        return asked or 64
    return max(asked or max(16, 2 * load.concurrency), load.concurrency)


async def _warm_up(client: Client, options: Options) -> None:
    """Pays for what a server does only once, and finds a wrong model or key before any long wait."""
    short = replace(options, max_tokens=min(options.max_tokens, 16))
    if error := (await send(client, Prompt("Count from one to twenty."), short)).error:
        raise BenchError(f"the first request to {client.root} failed: {error}")


async def _measure(client: Client, load: Load, prompts: list[Prompt], options: Options, console: Console) -> Level:
    columns = (str(load), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.fields[failed]} failed")
    # Drawing shares the interpreter with the code that takes the times, so it is kept rare.
    progress = Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    )
    task, failed = progress.add_task("", total=len(prompts), failed=0), 0

    def advance(result: Result) -> None:
        nonlocal failed
        failed += result.error is not None
        progress.update(task, advance=1, failed=failed)

    before = await client.metrics()
    with progress:
        if load.rate_per_s is not None:
            run = await poisson(client, prompts, options, load.rate_per_s, advance)
        else:
            run = await closed_loop(client, prompts, options, load.concurrency or 1, advance)
    return Level.of(load, run, speculation.between(before, await client.metrics()))


def _allow_many_connections() -> None:
    """Each request in flight is an open file, and some systems start a process with a limit of 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = max(soft, 10240) if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
