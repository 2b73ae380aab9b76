"""Prints the GPU benchmarks' tables. `--dry-run` runs the same code on tiny shapes, under Triton's interpreter."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

_SECTIONS = ("attention", "passes", "adapters", "engine")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--only", choices=_SECTIONS, nargs="+", default=_SECTIONS)
    options = parser.parse_args()
    if options.dry_run:
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    with TemporaryDirectory() as folder:
        run(Path(folder), options.dry_run, options.only)


def run(folder: Path, dry: bool, sections: list[str]) -> None:
    """Imports Triton only here, after `main` has set its environment."""
    import torch
    import triton

    from benchmarks.gpu import attention, steps
    from benchmarks.gpu.attention import Case
    from benchmarks.gpu.timing import Bench
    from benchmarks.host import steps as host_steps
    from benchmarks.host.rig import Rig
    from benchmarks.shapes import save_shape
    from specfleet_api.generation import Sampling
    from specfleet_engine.models.hf_config import read_config

    if not dry and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. --dry-run checks the benchmark itself, without one.")
    bench = Bench.on(torch.device("cpu" if dry else "cuda"))
    name = "A dry run, whose figures mean nothing" if dry else torch.cuda.get_device_name()
    print(f"{name}; torch {torch.__version__}, triton {triton.__version__}; {bench.bytes_per_s / 1e9:,.0f} GB/s")
    names = ["tiny"] if dry else ["8B", "1B"]
    configs = {name: read_config(save_shape(folder / name, name)) for name in names}
    config = configs[names[0]]
    short_context = 20 if dry else 1000
    long_context = 40 if dry else 8000
    prompt_tokens = 16 if dry else 2048
    batch = 2 if dry else 32
    tree_rows = 4 if dry else 17
    if "attention" in sections:
        cases = [
            Case(count, long_context, rows)
            for rows in (1, tree_rows)
            for count in sorted({1, max(1, batch // 4), batch})
        ]
        attention.report(
            bench, config, [*cases, Case(batch, long_context, 2 if dry else 5), Case(1, prompt_tokens, prompt_tokens)]
        )
    if "passes" in sections:
        cases = [
            Case(1, short_context),
            Case(1, short_context, tree_rows),
            Case(batch, short_context),
            Case(1, prompt_tokens, prompt_tokens),
        ]
        steps.passes(bench, configs, cases)
    if "adapters" in sections:
        steps.adapters(
            bench, config, [Case(1, short_context), Case(1, short_context, tree_rows), Case(batch, short_context)]
        )
    if "engine" in sections:
        if dry:
            rig = Rig.modelled(folder, prompt_tokens=short_context, reply_tokens=8, kv_size="64Mi")
        else:
            rig = Rig.on_gpu(folder, prompt_tokens=short_context, reply_tokens=400)
        steps.plain_steps(bench, rig.engine, config, [short_context, long_context])
        rig.warm_up()
        timer = host_steps.PhaseTimer(rig)
        host_steps.report(rig, [1, 2] if dry else [1, 32, 128, 256], "with a draft that shares the noise", timer)
        greedy = replace(rig, sampling=Sampling(0, max_tokens=8 if dry else 128))
        host_steps.report(greedy, [1] if dry else [1, 32], "greedy, so that the draft is never right", timer)
        steps.divergence(rig, requests=2 if dry else 8, tokens=3 if dry else 32)


if __name__ == "__main__":
    main()
