"""`specfleet bench quality`: what KV cache quantisation and eviction cost a model in quality."""

from pathlib import Path
from typing import Annotated

import typer

from specfleet_api.settings import Device, Dtype, EngineSettings, Eviction, KvDtype
from specfleet_cli.bench import outputs
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.commands import extras
from specfleet_cli.commands.measuring import bench_errors, option, read_numbers


def command(
    model: Annotated[str, typer.Argument(help="The target model: a hub id or a folder.")],
    draft: Annotated[str | None, option("Models", "--draft", "MODEL", "A draft, to measure acceptance.")] = None,
    dtype: Annotated[Dtype, option("Models", "--dtype", None, "As for serve.", case_sensitive=False)] = Dtype.AUTO,
    device: Annotated[Device, option("Models", "--device", None, "As for serve.", case_sensitive=False)] = Device.AUTO,
    kv_dtype: Annotated[str, option("Settings", "--kv-dtype", "LIST", "Formats, or none.")] = "fp8,int8,fp4",
    layers: Annotated[
        str | None, option("Settings", "--full-precision-layers", "N,...", "For each of those formats.")
    ] = None,
    eviction: Annotated[
        str, option("Settings", "--eviction", "LIST", "Rules, or none.")
    ] = "SlidingWindow,H2O,SnapKV,Sketch,Random",
    ratio: Annotated[str, option("Settings", "--kv-ratio", "R,...", "The shares that each rule drops.")] = "0.25,0.5",
    text: Annotated[
        Path | None, option("Text", "--text", "FILE", "Running text. By default, Python's language reference.")
    ] = None,
    windows: Annotated[int, option("Text", "--windows", "N", "Stretches of it to read.", min=1)] = 4,
    context: Annotated[int, option("Text", "--context", "N", "Tokens of each that are its prompt.", min=1)] = 512,
    scored: Annotated[int, option("Text", "--scored", "N", "Tokens after those that are scored.", min=1)] = 256,
    needles: Annotated[int, option("Text", "--needles", "N", "Numbers to hide in a prompt, in turn.", min=0)] = 5,
    json_path: Annotated[Path | None, option("Report", "--json", "FILE", "Write the figures as JSON.")] = None,
    plot_path: Annotated[Path | None, option("Report", "--plot", "FILE", "Write a plot as SVG.")] = None,
) -> None:
    """Measure what quantised KV formats and eviction cost a model."""
    ratios = read_numbers(ratio, float, "--kv-ratio")
    if not all(0.01 <= each <= 0.99 for each in ratios):
        raise typer.BadParameter(f"expected shares from 0.01 to 0.99, not {ratio!r}", param_hint="--kv-ratio")
    if plot_path and plot_path.suffix.lower() != ".svg":
        raise typer.BadParameter(f"the plot is SVG, so {plot_path.name} must end in .svg", param_hint="--plot")
    formats = _choices(kv_dtype, [kind for kind in KvDtype if kind != KvDtype.AUTO], "--kv-dtype")
    policies = _choices(eviction, [*Eviction, "Random"], "--eviction")
    if layers and not formats:
        raise typer.BadParameter("it needs a --kv-dtype", param_hint="--full-precision-layers")
    with bench_errors():
        extras.require("bench quality", "engine", ("torch", "transformers"), BenchError)
        from specfleet_cli.bench.quality import Study

        outputs.check_writable([json_path, plot_path], source=text)
        settings = EngineSettings(model, draft=draft, dtype=dtype, device=device)
        study = Study(settings, windows, context, scored, needles)
        try:
            study.run(text, [KvDtype(kind) for kind in formats], layers, policies, ratios)
        finally:
            if study.rows:
                study.publish(json_path, plot_path)


def _choices(text: str, known: list[str], flag: str) -> list[str]:
    """Parses a list of names from `known`, in any case and without repeats. `none` gives an empty list."""
    names = {name.lower(): str(name) for name in known}
    given = [word for word in text.lower().replace(",", " ").split() if word != "none"]
    if not set(given) <= names.keys():
        raise typer.BadParameter(f"expected some of {','.join(known)}, or none, not {text!r}", param_hint=flag)
    return [names[word] for word in dict.fromkeys(given)]
