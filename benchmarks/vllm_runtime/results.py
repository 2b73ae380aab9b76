"""The raw figures, which are saved after every run, and the arithmetic on them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

from pydantic import BaseModel

from benchmarks.vllm_runtime.settings import OURS, Draft

FILE = "results.json"
MIN_RATIOS = {Draft.GOOD: 0.93, Draft.RANDOM: 0.93, Draft.NONE: 0.97}
"""The share of the best stock setting's throughput that ours must reach."""
MAX_TRACE_RATIO = 0.85
"""The share of any stock setting's time per token that ours may take."""


@dataclass(frozen=True)
class Cell:
    """A draft and a number of requests at once."""

    draft: Draft
    load: int


@dataclass(frozen=True)
class Run:
    tokens: int
    seconds: float
    other_cores: float = 0.0
    """The mean number of cores that the machine's other processes used meanwhile."""

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds


@dataclass(frozen=True)
class Screening:
    """A setting's first run in a cell. All have the same prompts, and none counts towards a ratio."""

    cell: Cell
    setting: str
    run: Run


@dataclass(frozen=True)
class Pair:
    """Our run and a stock setting's, one straight after the other, with the same prompts."""

    cell: Cell
    baseline: str
    ours: Run
    theirs: Run

    @property
    def ratio(self) -> float:
        return self.ours.tokens_per_s / self.theirs.tokens_per_s


@dataclass(frozen=True)
class PhaseRun:
    """One setting's requests in one phase of the trace."""

    tpots_s: list[float]
    texts: list[str]
    mean_k: float | None
    tokens_per_step: float | None
    other_cores: float = 0.0


@dataclass(frozen=True)
class PhasePair:
    """Our run of a phase and a stock setting's, one straight after the other."""

    ours: PhaseRun
    theirs: PhaseRun


Play = list[PhasePair]
"""One pass through the trace by a stock setting and by ours."""


class Results(BaseModel):
    workload: dict[str, Any]
    """The options that must stay the same for runs to be compared."""
    plugin_digest: str = ""
    setup: dict[str, str] = {}
    prompts: dict[str, list[str]] = {}
    screenings: list[Screening] = []
    pairs: list[Pair] = []
    trace: list[str] = []
    """The phases, as they are typed."""
    plays: dict[str, list[Play]] = {}
    """By stock setting."""
    table: tuple[tuple[int, int, int], ...] = ()

    def screened(self, cell: Cell) -> dict[str, float]:
        """Returns the tokens a second of each setting in the cell's screening."""
        return {each.setting: each.run.tokens_per_s for each in self.screenings if each.cell == cell}

    def screened_stock(self, cell: Cell) -> dict[str, float]:
        return {name: speed for name, speed in self.screened(cell).items() if name != OURS}

    def paired(self, cell: Cell, baseline: str) -> list[Pair]:
        return [pair for pair in self.pairs if pair.cell == cell and pair.baseline == baseline]

    def ratios(self, cell: Cell) -> dict[str, list[float]]:
        """Returns our throughput over each baseline's, pair by pair."""
        baselines = dict.fromkeys(pair.baseline for pair in self.pairs if pair.cell == cell)
        return {baseline: [pair.ratio for pair in self.paired(cell, baseline)] for baseline in baselines}

    def best_baseline(self, cell: Cell) -> str | None:
        """Returns the baseline against which our median is the lowest."""
        ratios = self.ratios(cell)
        return min(ratios, key=lambda baseline: median(ratios[baseline]), default=None)

    def other_cores(self) -> Iterator[float]:
        yield from (run.other_cores for pair in self.pairs for run in (pair.ours, pair.theirs))
        phase_pairs = (pair for plays in self.plays.values() for play in plays for pair in play)
        yield from (run.other_cores for pair in phase_pairs for run in (pair.ours, pair.theirs))

    def traces(self, stock: Collection[str] | None = None) -> dict[str, list[PhaseRun]]:
        """Returns our trace and those of `stock` (by default all) on one scale, since the machine's speed drifts.

        In each phase, ours is the median of our runs. A stock setting's keeps its median ratio to our run beside it.
        """
        chosen = {name: plays for name, plays in self.plays.items() if stock is None or name in stock}
        if not chosen:
            return {}
        by_phase = zip(*(play for plays in chosen.values() for play in plays), strict=True)
        ours = [sorted((pair.ours for pair in pairs), key=_mean_s)[(len(pairs) - 1) // 2] for pairs in by_phase]
        traces = {OURS: ours}
        for name, plays in chosen.items():
            traces[name] = [_on_scale_of(run, pairs) for run, *pairs in zip(ours, *plays, strict=True)]
        return traces

    def trace_ratios(self, stock: str) -> list[float]:
        """Returns our mean time per token over a stock setting's, for each whole play."""
        return [
            mean_over_requests(pair.ours for pair in play) / mean_over_requests(pair.theirs for pair in play)
            for play in self.plays[stock]
        ]

    def forget(self, cells: Iterable[Cell], *, trace: bool, stock_too: bool) -> None:
        """Drops our runs in these cells and in the trace. A pair goes whole, since its halves belong together."""
        cells = set(cells)
        self.pairs = [pair for pair in self.pairs if pair.cell not in cells]
        self.screenings = [
            each for each in self.screenings if each.cell not in cells or not (stock_too or each.setting == OURS)
        ]
        if trace:
            self.plays = {}

    def save(self, folder: Path) -> None:
        """Replaces the file atomically, so that an interrupted benchmark leaves a whole one."""
        partial = (folder / FILE).with_suffix(".partial")
        partial.write_text(self.model_dump_json(indent=1))
        partial.replace(folder / FILE)


def _mean_s(run: PhaseRun) -> float:
    return fmean(run.tpots_s)


def _on_scale_of(ours: PhaseRun, pairs: Sequence[PhasePair]) -> PhaseRun:
    """Returns the stock setting's first run, scaled so that its ratio to `ours` is the median of the pairs' ratios."""
    ratio = median(_mean_s(pair.theirs) / _mean_s(pair.ours) for pair in pairs)
    run = pairs[0].theirs
    scale = ratio * _mean_s(ours) / _mean_s(run)
    return replace(run, tpots_s=[scale * tpot_s for tpot_s in run.tpots_s])


def mean_over_requests(phases: Iterable[PhaseRun]) -> float:
    """Returns the mean time per output token with each request counted once, so that a large phase weighs more."""
    return fmean(tpot_s for phase in phases for tpot_s in phase.tpots_s)


def mean_over_phases(phases: Iterable[PhaseRun]) -> float:
    """Returns the mean time per output token with each phase counted once."""
    return fmean(fmean(phase.tpots_s) for phase in phases)


def best_in_each_phase(traces: Iterable[list[PhaseRun]]) -> list[PhaseRun]:
    """Returns the trace of one who knew each phase's best setting, and could switch to it at no cost."""
    return [min(phase, key=_mean_s) for phase in zip(*traces, strict=True)]
