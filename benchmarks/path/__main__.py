"""Measures the data path: `python -m benchmarks.path overhead|endpoint|routing|drafts|growth`."""

import argparse
import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import machine
from benchmarks.path import drafts, endpoint, growth, overhead, routing

SECTIONS = {"overhead": overhead, "endpoint": endpoint, "routing": routing, "drafts": drafts, "growth": growth}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--baseline", metavar="COMMIT", help="For endpoint: also measure the gateway of this commit.")
    options = parser.parse_args()
    if options.baseline and options.section != "endpoint":
        parser.error("only the section endpoint takes --baseline")
    baseline = {"baseline": options.baseline} if options.baseline else {}
    print(machine.describe(), flush=True)
    with TemporaryDirectory() as folder:
        asyncio.run(SECTIONS[options.section].run(Path(folder), options.rounds, **baseline))
