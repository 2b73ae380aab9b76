"""A section's raw figures. The field names are the keys of the saved JSON."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Self

SCREENING = -1
"""The round of a short run that only decides whether a peer's setting enters the rounds."""
PLAIN = "specfleet plain"
"""The contender with speculation off."""
ADAPTIVE = "specfleet adaptive"
"""The contender that sizes each step's draft itself."""
FIXED = "specfleet fixed"
"""The contender that always drafts K tokens."""
SAMPLED = ", sampled"
"""The suffix of a contender's name when it runs at a temperature above 0."""
RANDOM = ", random draft"
"""The suffix of a contender's name when its draft has random weights."""


@dataclass(frozen=True)
class Reply:
    """The token counts and timing of one request."""

    group: str | None
    prompt_tokens: int
    output_tokens: int
    ttft_s: float
    decode_s: float
    """From the first token to the last."""
    text: str = ""


@dataclass(frozen=True)
class Run:
    """One contender's replies in one round, at one concurrency."""

    contender: str
    peer: str | None
    round: int
    concurrency: int
    duration_s: float
    replies: list[Reply]
    other_cores: float = 0.0
    """The mean number of cores that the machine's other processes used meanwhile."""

    @property
    def disturbed(self) -> bool:
        return self.other_cores > 0.1

    @property
    def throughput(self) -> float:
        """Output tokens a second over the whole run, prefill included."""
        return sum(reply.output_tokens for reply in self.replies) / self.duration_s

    @property
    def ttft_s(self) -> float:
        return geometric_mean(reply.ttft_s for reply in self.replies)

    @property
    def group_rates(self) -> dict[str | None, float]:
        """Tokens a second after the first, by prompt group. A reply of one token has no rate."""
        return {r.group: (r.output_tokens - 1) / r.decode_s for r in self.replies if r.output_tokens > 1 and r.decode_s}

    @property
    def decode_rate(self) -> float:
        """The geometric mean of the groups' rates, or 0 if there is none."""
        rates = self.group_rates
        return geometric_mean(rates.values()) if rates else 0.0


@dataclass
class Section:
    """One experiment of the comparison, such as `single` or `load`, with all its runs."""

    name: str
    setup: dict[str, str]
    """Hardware and versions."""
    options: dict[str, Any]
    weight_bytes: int = 0
    """The weights that a plain decoding step reads."""
    token_bytes: int = 0
    """The KV that such a step reads for each token of context."""
    bandwidths: list[float] = field(default_factory=list)
    """The machine's memory bandwidth in bytes a second, measured between rounds."""
    runs: list[Run] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    minutes: float = 0.0
    finished: bool = False

    def add(self, run: Run) -> None:
        """Adds a run, merged with any earlier part of its round. Rounds come in parts when contenders take turns."""
        earlier = self.rounds(run.contender, run.concurrency).get(run.round)
        if earlier:
            self.runs.remove(earlier)
            seconds = earlier.duration_s + run.duration_s
            others = (earlier.other_cores * earlier.duration_s + run.other_cores * run.duration_s) / seconds
            run = replace(run, duration_s=seconds, replies=earlier.replies + run.replies, other_cores=others)
        self.runs.append(run)

    def rounds(self, contender: str, concurrency: int = 0) -> dict[int, Run]:
        """Returns a contender's runs by round, without the screening. Concurrency 0 matches any."""
        return {
            run.round: run
            for run in self.runs
            if run.contender == contender and run.round != SCREENING and concurrency in (0, run.concurrency)
        }

    def save(self, folder: Path) -> None:
        """Replaces NAME.json atomically, so that an interrupted benchmark leaves a whole file."""
        partial = folder / f"{self.name}.partial"
        partial.write_text(json.dumps(asdict(self), indent=1))
        partial.replace(folder / f"{self.name}.json")

    @classmethod
    def read(cls, path: Path) -> Self:
        data = json.loads(path.read_bytes())
        runs = [Run(**run | {"replies": [Reply(**reply) for reply in run["replies"]]}) for run in data["runs"]]
        return cls(**data | {"runs": runs})
