"""The operator's rules on real engines, one section a run.

python -m benchmarks.control alone
"""

import argparse
import asyncio
from pathlib import Path

from benchmarks import machine
from benchmarks.control import sections
from benchmarks.control.alone import SCENARIOS, alone
from benchmarks.control.meltdown import meltdown
from benchmarks.control.model import model
from benchmarks.control.prompts import GROUPS
from specfleet_api.settings import Device, Dtype, EngineSettings
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.prompts import read_prompts

SECTIONS = {
    each.__name__: each for each in (alone, sections.settle, sections.steady, sections.collapse, meltdown, model)
}


def main() -> None:
    listing = "\n".join(f"{name:9} {section.__doc__}" for name, section in SECTIONS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=Path, help="a prompt file with groups; by default, built-in prompts")
    parser.add_argument("--group", default="code", help=f"built in: {', '.join(GROUPS)}")
    parser.add_argument("--tokens", type=int, default=64, help="the most in a reply")
    parser.add_argument("--seconds", type=float, default=80, help="for a scenario, a phase, or K to settle")
    parser.add_argument("--steady-seconds", type=float, default=600)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fixed", type=int, nargs="+", default=[1, 2, 3, 4, 6, 8, 12], help="for settle: the fixed Ks")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS), help="for alone")
    parser.add_argument("--kv-size", default="64Mi", help="for alone: the short pool, of 256 tokens or a few more")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, 8], help="for model: the batches")
    parser.add_argument("--plot", type=Path, default="build/meltdown.svg", help="for meltdown")
    args = parser.parse_args()

    try:
        given = args.prompts and [p.messages[-1].content for p in read_prompts(args.prompts) if p.group == args.group]
    except BenchError as error:
        parser.error(str(error))
    args.prompts = GROUPS.get(args.group) if given is None else given
    if not args.prompts:
        parser.error(f"no prompt is in the group {args.group}")
    settings = EngineSettings(args.model, draft=args.draft, dtype=Dtype.BFLOAT16, device=Device.CPU, max_model_len=1024)
    print(f"{machine.describe()}; {args.model} with {args.draft}", flush=True)
    asyncio.run(SECTIONS[args.section](settings, args))


if __name__ == "__main__":
    main()
