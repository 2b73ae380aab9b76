"""What the benchmarks that run on the local cluster share."""

import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from benchmarks import machine
from specfleet_cli.cluster.lifecycle import LocalCluster


@contextmanager
def local_cluster(vllm_env: Path | None = None) -> Iterator[LocalCluster]:
    with tempfile.TemporaryDirectory() as folder:
        cluster = LocalCluster(Path(folder))
        cluster.up(gpus=0, attached=True, vllm_env=vllm_env)
        try:
            yield cluster
        finally:
            cluster.down()


def conclude(result: Mapping[str, Any], goals: Mapping[str, bool], *, sharers: str, file: Path | None) -> NoReturn:
    """Prints the figures and the goals, saves the figures as JSON, and exits with 1 if a goal is missed."""
    print(f"On {machine.describe()}, shared by {sharers}:")
    width = max(map(len, result)) + 2
    for name, value in result.items():
        print(f"  {name:{width}}{round(value, 3) if isinstance(value, float) else value}")
    for goal, met in goals.items():
        print(f"{'met' if met else 'MISSED':8}{goal}")
    if file:
        file.write_text(json.dumps(result, indent=2) + "\n")
    sys.exit(0 if all(goals.values()) else 1)
