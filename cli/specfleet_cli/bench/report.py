"""What a sweep measured. The field names are the keys of the saved JSON report, so they must not change."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Self

import numpy as np

from specfleet_cli.bench.load import LoadRun
from specfleet_cli.bench.request import RequestOptions
from specfleet_cli.bench.speculation import SpeculationStats

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Load:
    """The load of one level: a number of concurrent requests, or an arrival rate. Exactly one is set."""

    concurrency: int | None = None
    rate_per_s: float | None = None

    def __str__(self) -> str:
        return f"{self.concurrency} at once" if self.concurrency else f"{self.rate_per_s:g} req/s"


@dataclass(frozen=True)
class Percentiles:
    """Percentiles of a latency over the requests that have one. They are None if no request has."""

    p50: float | None = None
    p95: float | None = None
    p99: float | None = None

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Self:
        known = [value for value in values if value is not None]
        return cls(*np.percentile(known, [50, 95, 99]).tolist()) if known else cls()


@dataclass(frozen=True)
class LevelResult:
    """The measurements at one level of load. `errors` counts the failed requests by cause, commonest first."""

    load: Load
    requests: int
    failed: int
    errors: dict[str, int]
    duration_s: float
    prompt_tokens: int
    output_tokens: int
    tokens_per_s: float
    ttft_s: Percentiles
    tpot_s: Percentiles
    speculation: SpeculationStats

    @classmethod
    def of(cls, load: Load, run: LoadRun, speculation: SpeculationStats) -> Self:
        errors = Counter(result.error for result in run.results if result.error)
        return cls(
            load=load,
            requests=len(run.results),
            failed=errors.total(),
            errors=dict(errors.most_common()),
            duration_s=run.duration_s,
            prompt_tokens=sum(result.prompt_tokens for result in run.results),
            output_tokens=sum(result.output_tokens for result in run.results),
            tokens_per_s=run.tokens_per_s,
            ttft_s=Percentiles.of(result.ttft_s for result in run.results),
            tpot_s=Percentiles.of(result.tpot_s for result in run.results),
            speculation=speculation,
        )


@dataclass
class Report:
    """A whole sweep: its settings and its finished levels. `complete` is false if it stopped early."""

    url: str
    workload: str
    options: RequestOptions
    started_at: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    complete: bool = False
    levels: list[LevelResult] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n"
