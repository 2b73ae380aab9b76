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
from specfleet_cli.bench.load import closed_loop, poisson
from specfleet_cli.bench.prompts import Prompt
from specfleet_cli.bench.report import LevelResult, Load, Report
from specfleet_cli.bench.request import RequestOptions, RequestResult, send
from specfleet_cli.bench.workload import Workload


async def sweep(
    client: Client, workload: Workload, loads: Sequence[Load], *, requests: int | None, report: Report
) -> None:
    """Measures each load in turn. A level joins the report as it ends, so that an interrupted sweep keeps it."""
    console = Console(stderr=True, markup=False, highlight=False)
    _allow_many_connections()
    async with client:
        with console.status("Warming up"):
            report.options = replace(report.options, model=report.options.model or await client.first_model())
            await _warm_up(client, report.options)
        for load in loads:
            prompts = workload.take(request_count(load, requests))
            level = await _measure(client, load, prompts, options=report.options, console=console)
            report.levels.append(level)
            console.print(f"{load}: {level.tokens_per_s:,.1f} tokens/s, {level.failed} of {level.requests} failed")
    report.complete = True


def request_count(load: Load, asked: int | None) -> int:
    """Returns how many requests a level sends. It is never below the concurrency, which could not be reached."""
    if load.concurrency is None:
        return asked or 64
    return max(asked or max(16, 2 * load.concurrency), load.concurrency)


async def _warm_up(client: Client, options: RequestOptions) -> None:
    """Sends one short request, which pays the server's one-time costs and finds a wrong model or key early."""
    short = replace(options, max_tokens=min(options.max_tokens, 16))
    result = await send(client, Prompt("Count from one to twenty."), short)
    if result.error:
        raise BenchError(f"the first request to {client.root} failed: {result.error}")


async def _measure(
    client: Client, load: Load, prompts: list[Prompt], *, options: RequestOptions, console: Console
) -> LevelResult:
    """Runs one level under a progress bar, and scrapes the server's metrics before and after it."""
    columns = (str(load), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.fields[failed]} failed")
    # Drawing shares the interpreter with the code that takes the times, so it is kept rare.
    progress = Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    )
    task = progress.add_task("", total=len(prompts), failed=0)
    failed = 0

    def advance(result: RequestResult) -> None:
        nonlocal failed
        failed += result.error is not None
        progress.update(task, advance=1, failed=failed)

    before = await client.metrics()
    with progress:
        if load.rate_per_s is not None:
            run = await poisson(client, prompts, options, load.rate_per_s, on_result=advance)
        else:
            run = await closed_loop(client, prompts, options, load.concurrency or 1, on_result=advance)
    return LevelResult.of(load, run, speculation.stats_between(before, await client.metrics()))


def _allow_many_connections() -> None:
    """Raises the limit on open files. Each request in flight takes one, and some systems allow only 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = max(soft, 10240) if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
