"""`specfleet bench`: load for any OpenAI-compatible server, and a report."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specfleet_api.settings import HTTP_PORT
from specfleet_cli.bench import outputs
from specfleet_cli.bench.workload import PromptSet, SyntheticShape
from specfleet_cli.commands import quality
from specfleet_cli.commands.measuring import bench_errors, option, read_numbers

if TYPE_CHECKING:
    from specfleet_cli.bench.report import Report

_CONCURRENCY = "1,8,32,128,256"
"""The levels of a sweep that names none."""
_MAX_TOKENS = 128
"""The reply length, unless `--max-tokens` or `--shape` sets it."""

app = typer.Typer(subcommand_metavar="[quality]")
app.command("quality")(quality.command)


@app.callback(invoke_without_command=True)
def command(
    context: typer.Context,
    url: Annotated[str, option("Server", "--url", "URL", "With or without /v1.")] = f"http://127.0.0.1:{HTTP_PORT}",
    model: Annotated[str, option("Server", "--model", "NAME", "By default, the first of /v1/models.")] = "",
    api_key: Annotated[
        str | None, option("Server", "--api-key", "KEY", "Sent as a bearer token.", envvar="SPECFLEET_API_KEY")
    ] = None,
    concurrency: Annotated[
        str | None,
        option("Load", "--concurrency", "N,...", f"Requests in flight. Without --rate, {_CONCURRENCY} by default."),
    ] = None,
    rate: Annotated[str | None, option("Load", "--rate", "R,...", "Poisson arrivals, in requests per second.")] = None,
    requests: Annotated[
        int | None,
        option("Load", "--requests", "N", "For each level. By default, 2 x concurrency (16 or more), or 64.", min=1),
    ] = None,
    prompts: Annotated[
        Path | None,
        option("Requests", "--prompts", "FILE", "JSON Lines, ShareGPT or plain lines. By default, a built-in set."),
    ] = None,
    shape: Annotated[
        str | None,
        option("Requests", "--shape", "IN:OUT", "Synthetic lengths: short (8-64:128), long (512:256) or your own."),
    ] = None,
    max_tokens: Annotated[
        int | None, option("Requests", "--max-tokens", "N", f"By default, {_MAX_TOKENS} or the shape's.", min=1)
    ] = None,
    ignore_eos: Annotated[
        bool | None,
        option("Requests", "--ignore-eos/--no-ignore-eos", None, "Go on past the end token. On with --shape."),
    ] = None,
    chat: Annotated[
        bool | None,
        option("Requests", "--chat/--no-chat", None, "Send text as a chat, not as a completion. Off with --shape."),
    ] = None,
    temperature: Annotated[float, option("Requests", "--temperature", "T", "0 is greedy.", min=0)] = 0,
    seed: Annotated[int, option("Requests", "--seed", "N", "For prompts, arrivals and sampling.")] = 0,
    cache_salt: Annotated[
        bool, option("Requests", "--cache-salt/--no-cache-salt", None, "Keep requests from sharing cached work.")
    ] = True,
    extra_body: Annotated[
        str, option("Requests", "--extra-body", "JSON", "Further fields for each request. null removes one.")
    ] = "{}",
    timeout: Annotated[float, option("Requests", "--timeout", "SECONDS", "For one whole request.")] = 1800,
    json_path: Annotated[Path | None, option("Report", "--json", "FILE", "Write the figures as JSON.")] = None,
    html_path: Annotated[Path | None, option("Report", "--html", "FILE", "Write a page with plots.")] = None,
) -> None:
    """Measure the throughput and latency of any OpenAI-compatible server."""
    if context.invoked_subcommand:
        _refuse_flags(context)
        return
    if prompts and shape is not None:
        raise typer.BadParameter("it makes its own prompts, so leave out --prompts", param_hint="--shape")
    if not math.isfinite(temperature):
        raise typer.BadParameter(f"expected a finite number, not {temperature}", param_hint="--temperature")
    if not 0 < timeout < math.inf:
        raise typer.BadParameter(f"expected seconds above 0, not {timeout:g}", param_hint="--timeout")
    rates = read_numbers(rate, float, "--rate")
    if concurrency is None and not rates:
        concurrency = _CONCURRENCY
    concurrencies = read_numbers(concurrency, int, "--concurrency")
    extra = _parse_extra_body(extra_body)
    with bench_errors():
        import asyncio

        from specfleet_cli.bench.client import Client
        from specfleet_cli.bench.report import Load, Report
        from specfleet_cli.bench.request import RequestOptions
        from specfleet_cli.bench.sweep import sweep

        client = Client(url, api_key)
        workload = PromptSet.read(prompts, seed) if shape is None else SyntheticShape.parse(shape, seed)
        outputs.check_writable([json_path, html_path], source=prompts)
        synthetic = shape is not None
        options = RequestOptions(
            model=model,
            max_tokens=max_tokens or (workload.output_tokens if isinstance(workload, SyntheticShape) else _MAX_TOKENS),
            temperature=temperature,
            seed=seed,
            ignore_eos=synthetic if ignore_eos is None else ignore_eos,
            chat=not synthetic if chat is None else chat,
            cache_salt=cache_salt,
            extra=extra,
            timeout_s=timeout,
        )
        loads = [Load(concurrency=level) for level in concurrencies] + [Load(rate_per_s=level) for level in rates]
        report = Report(client.root, workload.name, options)
        try:
            asyncio.run(sweep(client, workload, loads, requests=requests, report=report))
        finally:
            if report.levels:
                _publish(report, json_path, html_path)
    raise typer.Exit(1 if any(level.failed for level in report.levels) else 0)


def _refuse_flags(context: typer.Context) -> None:
    """Refuses flags that come before a subcommand, where they would have no effect."""
    for flag in context.command.params:
        source = context.get_parameter_source(flag.name or "")
        if source and source.name == "COMMANDLINE":
            message = f"it does not apply to `{context.invoked_subcommand}`, whose own flags go after that word"
            raise typer.BadParameter(message, param_hint=flag.opts[0])


def _publish(report: "Report", json_path: Path | None, html_path: Path | None) -> None:
    """Writes the report's files and prints its tables."""
    from specfleet_cli.bench import tables

    texts = {json_path: report.to_json()} if json_path else {}
    if html_path:
        from specfleet_cli.bench import page

        texts[html_path] = page.render(report)
    try:
        outputs.write(texts)  # first, because a closed stdout ends the process
    finally:
        tables.show(report)


def _parse_extra_body(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
        json.dumps(fields, allow_nan=False)  # raises on NaN and Infinity, which `loads` accepts but JSON lacks
        if not isinstance(fields, dict):
            raise ValueError
    except ValueError as error:
        message = f'expected a JSON object such as {{"top_p": 0.9}}, not {text!r}'
        raise typer.BadParameter(message, param_hint="--extra-body") from error
    return fields
