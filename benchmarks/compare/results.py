"""A section's raw figures, as they are saved."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Self

SCREENING = -1
"""The round of a short run that only decides whether a peer's setting enters the rounds."""
PLAIN, ADAPTIVE, FIXED = "specfleet plain", "specfleet adaptive", "specfleet fixed"
SAMPLED, RANDOM = ", sampled", ", random draft"
"""Endings of those names."""


@dataclass(frozen=True)
class Reply:
    group: str | None
    prompt_tokens: int
    output_tokens: int
    ttft_s: float
    decode_s: float
    """From the first token to the last."""
    text: str = ""


@dataclass(frozen=True)
class Run:
    contender: str
    peer: str | None
    round: int
    concurrency: int
    duration_s: float
    replies: list[Reply]
    other_cores: float = 0.0
    """What the machine's other processes used meanwhile."""

    @property
    def disturbed(self) -> bool:
        return self.other_cores > 0.1

    @property
    def throughput(self) -> float:
        return sum(reply.output_tokens for reply in self.replies) / self.duration_s

    @property
    def ttft_s(self) -> float:
        return geometric_mean(reply.ttft_s for reply in self.replies)

    @property
    def group_rates(self) -> dict[str | None, float]:
        """Tokens a second after the first. A reply of one token has no rate."""
        return {r.group: (r.output_tokens - 1) / r.decode_s for r in self.replies if r.output_tokens > 1 and r.decode_s}

    @property
    def decode_rate(self) -> float:
        return geometric_mean(rates.values()) if (rates := self.group_rates) else 0.0


@dataclass
class Section:
    name: str
    setup: dict[str, str]
    """Hardware and versions."""
    options: dict[str, Any]
    weight_bytes: int = 0
    token_bytes: int = 0
    """What a plain step reads: the weights, and this much KV for each token so far."""
    bandwidths: list[float] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    minutes: float = 0.0
    finished: bool = False

    def add(self, run: Run) -> None:
        """A round may come in parts, so that contenders can take turns within it."""
        if earlier := self.rounds(run.contender, run.concurrency).get(run.round):
            self.runs.remove(earlier)
            seconds = earlier.duration_s + run.duration_s
            others = (earlier.other_cores * earlier.duration_s + run.other_cores * run.duration_s) / seconds
            run = replace(run, duration_s=seconds, replies=earlier.replies + run.replies, other_cores=others)
        self.runs.append(run)

    def rounds(self, contender: str, concurrency: int = 0) -> dict[int, Run]:
        return {
            run.round: run
            for run in self.runs
            if run.contender == contender and run.round != SCREENING and concurrency in (0, run.concurrency)
        }

    def save(self, folder: Path) -> None:
        partial = folder / f"{self.name}.partial"
        partial.write_text(json.dumps(asdict(self), indent=1))
        partial.replace(folder / f"{self.name}.json")

    @classmethod
    def read(cls, path: Path) -> Self:
        data = json.loads(path.read_bytes())
        runs = [Run(**run | {"replies": [Reply(**reply) for reply in run["replies"]]}) for run in data["runs"]]
        return cls(**data | {"runs": runs})
